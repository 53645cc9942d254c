"""A purge or an interrupted copy hits single files. None may change a result without a word."""

import contextlib
import errno
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
import torch

import paper_tables
from harness import storage
from harness.errors import InputError
from harness.runs import snapshot
from harness.runs.metrics import MetricsWriter
from harness.runs.output import Output
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import Selection
from harness.training.weights import load_model, load_with_step
from slurm.job import Job
from tests.in_process import yuriibench
from tests.releases import SAMPLES
from tests.tiny import (
    TINY,
    StopsAfter,
    interrupted,
    losses,
    result_of,
    tiny_options,
    tiny_run,
    train_in_process,
)

SETTINGS = {"model.layers": 1, "train.steps": 6, "eval.every": 2, "data.documents": 40}
OPTIONS = tiny_options("gd-lie-trotter", "off", **SETTINGS)
GRID = Grid(
    load_suite("quick"), Selection({"rule": ["gd-lie-trotter"], "teleport": ["off"]}, TINY | SETTINGS)
)


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


def zero_second_half(file):
    size = file.stat().st_size
    halve(file)
    os.truncate(file, size)


HARMS = {
    "deleted": Path.unlink,
    "emptied": lambda file: os.truncate(file, 0),
    "halved": halve,
    "zeroed": zero_second_half,
}


@pytest.fixture(scope="module", autouse=True)
def _few_files():
    """The report and the snapshot get a few files each, since hundreds of cases copy and rewrite them."""

    def write_table(results, checks, folder, **options):
        storage.write_bytes(folder / "results.csv", results.runs.to_csv().encode())
        curves = results.curves.reindex(columns=["step", "train_loss", "val_loss"])
        storage.write_bytes(folder / ".figures", (curves.to_csv() + results.energies.to_csv()).encode())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paper_tables, "write_report", write_table)
        patch.setattr(snapshot, "_own_sources", lambda: {"slurm/worker.py": b"# A stand-in."})
        snapshot.source_digest.cache_clear()
        yield
    snapshot.source_digest.cache_clear()


@pytest.fixture(scope="module")
def folders(_few_files, tmp_path_factory):
    paused, finished = (tmp_path_factory.mktemp(state) / "out" for state in ("paused", "finished"))
    for _ in range(2):  # It then has two checkpoints.
        yuriibench("reproduce", *OPTIONS, "--out", paused, job=StopsAfter(steps=2), code=3)
    shutil.copytree(paused, finished)
    yuriibench("reproduce", *OPTIONS, "--out", finished)
    return {"paused": paused, "finished": finished}


@pytest.fixture
def finished(folders, tmp_path):
    return Output(shutil.copytree(folders["finished"], tmp_path / "out"))


def stored_files(out):
    """All the code snapshot's files are treated alike, so one stands for them."""
    files = (file.relative_to(out) for file in sorted(out.rglob("*")) if file.is_file())
    return [
        file
        for file in files
        if (file.parts[0] != "code" or file.name == "worker.py") and file.name != ".figures"
    ]


# Each of these runs one command. It returns what the user gets from it, and all that the command itself printed.


def report(out):
    call = yuriibench("report", out, code=None)
    if call.code:
        return call.code, call
    columns = ["id", "status", "best_val_loss", "final_val_loss", "batch_digest", "data_digest", "hardware"]
    table = pd.read_csv(out / "report" / "results.csv")[columns]
    return [table.to_csv(), (out / "report" / ".figures").read_text()], call


def evaluated(which):
    def evaluate(out):
        [run] = (out / "runs").iterdir()
        call = yuriibench("eval", run, "--task", "loss", "--weights", which, "--json", code=None)
        return call.code or call.json, call

    return evaluate


def reproduce(out):
    call = yuriibench("reproduce", *OPTIONS, "--out", out, code=None)
    [run] = (out / "runs").iterdir()
    if call.code:
        return call.code, call
    result = json.loads((run / "result.json").read_text()) | {"seconds": 0}
    with contextlib.suppress(OSError, ValueError):
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return [result, [(line.get("train_loss"), line.get("val_loss")) for line in lines]], call
    return "a broken log", call


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("state", ["paused", "finished"])
def test_each_damaged_file_changes_nothing_or_is_named(state, harm, folders, tmp_path):
    commands = [report, *map(evaluated, ["latest"] if state == "paused" else ["best", "final"]), reproduce]

    def observe(file):
        out = shutil.copytree(folders[state], tmp_path / "out", copy_function=shutil.copyfile)
        if file:
            HARMS[harm](out / file)
        yield from (command(out) for command in commands)
        shutil.rmtree(out)

    undisturbed = [outcome for outcome, _ in observe(None)]
    assert not any(isinstance(outcome, int | str) for outcome in undisturbed)
    assert undisturbed[-1] == reproduce(shutil.copytree(folders["finished"], tmp_path / "whole"))[0]
    silent = []
    for file in stored_files(folders[state]):
        if harm != "deleted" and not (folders[state] / file).stat().st_size:
            continue
        # A checkpoint that is gone can be named only by its step.
        names = [file.name, *([f"checkpoint of step {int(file.name[5:14])}"] if "step-" in file.name else [])]
        for (outcome, call), expected, command in zip(observe(file), undisturbed, commands, strict=True):
            if outcome != expected and not any(name in call.out + call.err for name in names):
                silent.append((str(file), command.__name__, call.out, call.err))
    assert silent == []


@pytest.mark.parametrize("harm", ["deleted", "zeroed"])
def test_a_lost_result_is_rebuilt_without_training(harm, finished):
    [run] = finished.all_runs()
    result, log, steps = (
        result_of(run),
        run.metrics.read_bytes(),
        [(a.from_step, a.step) for a in run.attempts()],
    )
    HARMS[harm](run.result_file)
    assert (
        "result.json was lost, and was rebuilt"
        in yuriibench("reproduce", *OPTIONS, "--out", finished.path).out
    )
    assert (result_of(run), run.metrics.read_bytes()) == (result, log)
    assert [(a.from_step, a.step) for a in run.attempts()] == steps
    yuriibench("verify", finished.path)


def test_a_cleaned_runs_result_is_rebuilt_from_its_log(finished):
    [run] = finished.all_runs()
    result = result_of(run)
    yuriibench("clean", finished.path, "--yes")
    run.result_file.unlink()
    assert "lacks the learned scalars" in yuriibench("reproduce", *OPTIONS, "--out", finished.path).out
    assert result_of(run) == {key: result[key] for key in result.keys() - {"scalars", "energies"}}


def test_a_run_that_was_killed_before_its_checksums_gets_them(finished):
    [run] = finished.all_runs()
    attempts = run.attempts()
    attempts[-1].outcome = None
    run.write_attempts(attempts)
    run.result_file.unlink()
    run.checksums_file.unlink()
    yuriibench("reproduce", *OPTIONS, "--out", finished.path)
    yuriibench("verify", finished.path)


def test_a_diverged_runs_lost_result_is_named(tmp_path):
    train_in_process(tmp_path, tiny_run(**{"optim.adamw_lr": 1e30}))
    [run] = Output(tmp_path).all_runs()
    assert result_of(run)["status"] == "diverged"
    run.result_file.unlink()
    assert "result.json is missing" in yuriibench("verify", tmp_path, code=1).out


def test_an_edited_spec_is_never_trained_under_the_old_id(folders, tmp_path):
    output = Output(tmp_path)
    output.add(GRID.expand().planned_runs)
    [run] = output.all_runs()
    run.spec_file.write_text(run.spec_file.read_text().replace('"clip": 1.0', '"clip": 0.001'))
    assert "spec.json is damaged" in yuriibench("reproduce", *OPTIONS, "--out", tmp_path).err
    assert losses(run) == losses(Output(folders["finished"]).all_runs()[0])


def test_verify_passes_neither_an_emptied_table_nor_a_replay_of_nothing(finished, tmp_path):
    HARMS["emptied"](finished.report / "results.csv")
    assert "results.csv is damaged" in yuriibench("verify", finished.path, code=1).out
    Output(tmp_path / "new").add(GRID.expand().planned_runs)
    assert "nothing to replay" in yuriibench("verify", tmp_path / "new", "--replay", 2, code=2).err


def test_missing_cleaned_and_damaged_weights_are_told_apart(finished):
    [run] = finished.all_runs()
    zero_second_half(run.weights("best"))
    for command in (["eval", run.path, "--task", "loss"], ["export", run.path, "--out", finished.path / "x"]):
        assert "best.safetensors is damaged" in yuriibench(*command, code=2).err
    run.weights("best").unlink()
    yuriibench("clean", finished.path, "--yes")
    with pytest.raises(InputError, match=r"best\.safetensors is missing"):
        load_model(run.path, "best")
    with pytest.raises(InputError, match="no final weights: it was cleaned"):
        load_model(run.path, "final")


def test_a_run_with_half_a_log_is_trained_and_not_reused(finished, tmp_path):
    [run] = finished.all_runs()
    expected = losses(run)
    halve(run.metrics)
    call = yuriibench("reproduce", *OPTIONS, "--out", tmp_path / "new", "--reuse", finished.path)
    assert f"not reused, because {run.metrics} has lost lines" in call.err
    assert list(map(losses, Output(tmp_path / "new").all_runs())) == [expected]


def test_without_its_attempts_a_paused_run_still_refuses_other_text(folders, tmp_path):
    out = shutil.copytree(folders["paused"], tmp_path / "out")
    Output(out).all_runs()[0].attempts_file.unlink()
    (tmp_path / "other.jsonl").write_text(
        "".join(f'{{"text": "Other words, number {n}."}}\n' for n in range(300))
    )
    call = yuriibench("reproduce", *OPTIONS, "--out", out, "--data", f"sotu={tmp_path}/other.jsonl", code=2)
    assert "began on other tokens" in call.err


def test_a_lost_list_comes_back_from_its_backup_or_is_named(finished):
    other_run = ["reproduce", *OPTIONS, "--only", "seed=1", "--out", finished.path]
    finished.list_file.unlink()
    assert "its backup is read" in yuriibench(*other_run).err
    assert [planned.spec.seed for planned in finished.planned_runs()] == [0, 1]
    finished.list_file.unlink()
    finished.backup_file.unlink()
    assert "suite.json is missing" in yuriibench("status", finished.path, code=2).err
    yuriibench(*other_run)
    assert sorted(planned.spec.seed for planned in finished.planned_runs()) == [0, 1]

    finished.list_file.unlink()
    finished.backup_file.unlink()
    assert "the report lacks 2 other run(s)" in yuriibench(*other_run, "--set", "train.steps=2").err


@pytest.fixture
def first_release(tmp_path):
    """It has a finished run and a paused one, and neither has checksums, or digests in its log."""
    sample = shutil.copytree(SAMPLES / "format-1", tmp_path / "sample")
    return ["reproduce", sample / "suite.toml", "--out", sample / "out"], Output(sample / "out")


def test_the_first_releases_result_is_rebuilt_too(first_release):
    command, output = first_release
    yuriibench("verify", output.path)
    run = output.all_runs()[0]
    stored = result_of(run)
    run.result_file.unlink()
    yuriibench(*command, "--only", "teleport=off")
    rebuilt = result_of(run)
    for key in ("scalars", "energies"):  # Another processor may give other last bits.
        for ours, theirs in zip(rebuilt.pop(key), stored.pop(key), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-5)
    assert rebuilt == rebuilt | {key: stored[key] for key in stored.keys() - {"batch_digest"}}


def test_without_its_attempts_the_first_releases_run_resumes_only_on_its_own_text(first_release):
    command, output = first_release
    shutil.rmtree(output.all_runs()[0].path)
    [run] = output.all_runs()
    run.attempts_file.unlink()
    text = output.path.parent / "text" / "train.txt"
    original = text.read_text()
    text.write_text(original[::-1])
    assert "began on other tokens" in yuriibench(*command, "--only", "teleport=on", code=2).err
    text.write_text(original)
    yuriibench(*command, "--only", "teleport=on")
    assert run.attempts()[-1].from_step == 5


def test_todays_snapshot_is_restored_and_keeps_no_foreign_file(tmp_path, capsys):
    taken = snapshot.take_snapshot(tmp_path, {})
    (taken / "slurm" / "worker.py").unlink()
    planted = [taken / "sitecustomize.py", taken / "harness" / "__pycache__" / "jobs.cpython-311.pyc"]
    for file in planted:
        storage.write_bytes(file, b"raise SystemExit")
    assert snapshot.is_whole(snapshot.take_snapshot(tmp_path, {}))
    assert not any(file.exists() for file in planted)
    assert f"{taken} had been changed" in capsys.readouterr().err
    assert len(list(tmp_path.glob(".*/sitecustomize.py"))) == 1


@dataclass
class MovesTheFolder(Job):
    source: Path | None = None

    @property
    def stop_requested(self):
        if self.source.exists():
            self.source.rename(self.source.with_name("moved"))
        return False


def test_a_folder_that_is_moved_during_training_gives_one_error_and_resumes(folders, tmp_path):
    out = shutil.copytree(folders["paused"], tmp_path / "out")
    call = yuriibench("reproduce", *OPTIONS, "--out", out, job=MovesTheFolder(source=out), code=2)
    assert f"{out} was moved or deleted" in call.err
    assert not out.exists()
    yuriibench("reproduce", *OPTIONS, "--out", tmp_path / "moved")
    assert (
        report(tmp_path / "moved")[0] == report(shutil.copytree(folders["finished"], tmp_path / "whole"))[0]
    )


def test_a_write_that_fails_names_its_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    log = MetricsWriter(tmp_path / "metrics.jsonl", 0, 0)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: '.*/result\.json'"):
        storage.write_json(tmp_path / "result.json", {})
    with pytest.raises(OSError, match=r"No space left on device: '.*/metrics\.jsonl'"):
        log.sync()
    log.close()


@pytest.mark.parametrize(
    "name", ["suite.json", "spec.json", "attempts.json", "result.json", "checksums.json"]
)
@pytest.mark.parametrize(
    "content",
    [
        [],
        {"format": 1},
        {"format": 1, "status": "done"},
        {"format": 1, "runs": [1], "attempts": [1], "sha256": 1},
    ],
)
def test_json_of_another_shape_is_a_problem_and_no_traceback(name, content, finished):
    next(finished.path.rglob(name)).write_text(json.dumps(content))
    assert name in yuriibench("verify", finished.path, code=1).out


def test_the_latest_weights_are_read_while_training_replaces_them(tmp_path, monkeypatch):
    run = interrupted(tmp_path, tiny_run(), 2)
    assert load_with_step(run.path, "latest")[1] == 2
    listed = type(run).newest_checkpoints

    def list_and_train_on(self):
        monkeypatch.undo()
        found = listed(self)
        interrupted(tmp_path, tiny_run(), 1, 1)
        return found

    monkeypatch.setattr(type(run), "newest_checkpoints", list_and_train_on)
    assert load_with_step(run.path, "latest")[1] == 4
    from_file = torch.UntypedStorage.from_file

    def train_on_and_open(*arguments, **options):
        monkeypatch.undo()
        interrupted(tmp_path, tiny_run(), 1, 1)
        return from_file(*arguments, **options)

    monkeypatch.setattr(torch.UntypedStorage, "from_file", train_on_and_open)
    assert load_with_step(run.path, "latest")[1] == 6
    train_in_process(tmp_path, tiny_run())
    assert load_with_step(run.path, "latest")[1] == 12
