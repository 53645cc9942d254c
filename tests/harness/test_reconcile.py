"""What a stored request lets a job do, and what `reproduce` refuses before it changes a folder."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from harness.errors import InputError
from harness.launch import reconcile
from harness.launch.machines import ClusterProfile
from harness.runs.folder import RunFolder
from harness.runs.history import Command, Listing
from harness.runs.output import Output
from harness.runs.records import Attempt
from harness.runs.snapshot import source_digest
from harness.runs.status import statuses, train_key
from harness.suites.selection import DataPaths
from slurm import commands
from slurm.executor import Outcome, TaskKey
from slurm.locks import locked
from slurm.states import SubmissionLog, Submitted
from tests.in_process import yuriibench
from tests.tiny import DONE, store_result, tiny_options, tiny_run, train_in_process

BASELINE = tiny_options("gd-lie-trotter", "off")


def text_file(path, words="Some words"):
    path.write_text("".join(json.dumps({"text": f"{words}, number {n}."}) + "\n" for n in range(300)))
    return path


@pytest.fixture
def queued(tmp_path, monkeypatch):
    """Stores a request as `--no-wait` does, and gives a function that opens it as an ending job does."""

    def queue(*words):
        (tmp_path / "site.toml").write_text('gpus = 0\nsetup = ["wandb login FAKE-key"]')
        out = tmp_path / "out"
        earlier = set(out.glob("requests/*/request.json"))
        yuriibench("reproduce", *words, "--cluster", tmp_path / "site.toml", "--out", out, "--no-wait")
        [file], [snapshot] = set(out.glob("requests/*/request.json")) - earlier, (out / "code").iterdir()
        monkeypatch.setattr(reconcile, "own_snapshot", lambda: snapshot)
        assert "FAKE" not in file.read_text()
        return lambda: reconcile._reopen(Output(out), file)

    monkeypatch.setenv("YURIIBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        commands, "run", lambda name, *_, script="": "Submitted batch job 7" * (name == "sbatch")
    )
    monkeypatch.setattr(commands, "configuration", lambda _: {})
    with mock.patch.dict(os.environ):
        yield queue


def test_a_job_goes_on_after_a_sweep_without_the_users_files(queued, tmp_path):
    suite, text = tmp_path / "suite.toml", text_file(tmp_path / "text.jsonl")
    suite.write_text('extends = "quick"\n[[tune]]\noptim.muon_lr = [0.01, 0.03]')
    reopen = queued(suite, *BASELINE, "--data", f"sotu={text}")
    prepare, *trials, report = reopen()[1](lambda _: None)
    assert [task.needs for task in trials] == [(prepare.key,)] * 2
    assert report.after == (prepare.key, *(task.key for task in trials))
    yuriibench("prepare", suite, *BASELINE, "--data", f"sotu={text}")
    assert prepare.call.keywords["corpus"].ready
    assert prepare.call.keywords["corpus"].splits == {"train": [text]}
    suite.unlink()
    text.unlink()

    output = Output(tmp_path / "out")
    for planned in output.planned_runs():
        output.run(planned).write_attempts([Attempt("7", source_digest())])
        store_result(output.run(planned), DONE | {"final_val_loss": 1 / planned.spec.optim.muon_lr})
    best, _ = reopen()[1](lambda _: None)
    assert output.run_with_id(best.key.name).spec.optim.muon_lr == 0.03
    assert len(output.planned_runs()) == 3
    assert [task.key.stage for task in reopen()[1](lambda _: Outcome("failed"))] == ["report"]

    # A later command replaces the best run, and the earlier request must not bring it back.
    for seed, rate in ((0, 0.5), (7, 0.6)):
        output.add([later := tiny_run(seed=seed, **{"optim.muon_lr": rate})])
        assert [task.key.stage for task in reopen()[1](lambda _: None)] == ["report"]
        assert [planned.id for planned in output.planned_runs() if not planned.is_trial] == [later.id]


def test_a_job_adds_no_runs_of_a_suite_that_has_since_been_edited_and_submitted(
    queued, tmp_path, monkeypatch
):
    suite, output = tmp_path / "suite.toml", Output(tmp_path / "out")
    suite.write_text('extends = "quick"\n[[tune]]\noptim.muon_lr = [0.01, 0.03]')
    reopen = queued(suite, *BASELINE)
    for planned in output.planned_runs():
        output.run(planned).write_attempts([Attempt("7", source_digest())])
        store_result(output.run(planned), DONE)
    # The first request's jobs are still live.
    monkeypatch.setattr(SubmissionLog, "drop_requests", lambda _: None)
    suite.write_text(suite.read_text().replace("0.03", "0.03, 0.09"))
    queued(suite, *BASELINE)
    assert [task.key.stage for task in reopen()[1](lambda _: None)] == ["report"]
    assert all(planned.is_trial for planned in output.planned_runs())


def test_the_same_suite_with_another_plugin_is_no_edit_of_it():
    first = Command(suite="s", plugins=["a.py"], sources="1")
    for plugin, is_edit in (("a.py", True), ("b.py", False)):
        commands = [first, Command(suite="s", plugins=[plugin], sources="2")]
        assert Listing(runs=[], commands=commands).was_edited_since(first) == is_edit


def test_a_submission_with_nothing_to_train_renews_the_report_itself(queued, tmp_path):
    suite = tmp_path / "suite.toml"
    suite.write_text('extends = "quick"\n[report]\nnames = { gd-lie-trotter = "Plain" }')
    train_in_process(tmp_path / "out", tiny_run())
    queued(suite, *BASELINE)
    assert "Plain" in (tmp_path / "out/report/report.md").read_text()


def test_status_says_that_a_pending_run_has_lost_its_job(queued, tmp_path):
    queued(*BASELINE)  # This squeue lists no job.
    [run] = yuriibench("status", tmp_path / "out", "--json").json["runs"]
    assert (run["status"], run["cause"]) == (
        "pending",
        "its job was cancelled or never queued: repeat `reproduce`",
    )


def test_a_job_leaves_a_request_of_other_code_or_other_secrets(queued, monkeypatch):
    reopen = queued(*BASELINE)
    assert isinstance(reopen()[0].resources.__self__, ClusterProfile)
    with mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith("JOB_HIDDEN_")]:
            del os.environ[name]
        assert reopen() is None
    monkeypatch.setattr(reconcile, "own_snapshot", lambda: Path("other"))
    assert reopen() is None


def test_a_data_set_is_not_blamed_for_the_failure_of_one_with_a_longer_name(tmp_path):
    (tmp_path / "notes" / "0").mkdir(parents=True)
    (tmp_path / "notes" / "0" / "failure").write_text("bad text")
    base, jobs, runs = tiny_run(), {}, []
    for name in ("wiki", "wiki-de"):
        runs.append(
            replace(base, spec=type(base.spec).model_validate(base.spec.model_dump() | {"dataset": name}))
        )
        need = TaskKey("prepare", f"{name}-bytes-0")
        jobs[train_key(runs[-1])] = Submitted(tmp_path / name, 0, 0, None, needs=(need,))
    jobs[need] = Submitted(tmp_path, 0, 0, None)
    wiki, german = statuses(Output(tmp_path), runs, jobs)
    assert (wiki.state, german.state) == ("pending", "failed")
    assert "tokenising failed: bad text" in german.cause


def test_a_refused_retrain_moves_nothing_and_plan_warns_of_other_code(tmp_path):
    out = tmp_path / "out"
    run = train_in_process(out, tiny_run())
    assert "source digest" not in yuriibench("plan", *BASELINE, "--out", out).err
    probe = run.probe()
    other = {rule: [number + 1 for number in numbers] for rule, numbers in probe.training.items()}
    probe.model_copy(update={"code": ["other"], "training": other}).write(run.probe_file)
    assert (
        "1 stored run(s) were trained by code with another" in yuriibench("plan", *BASELINE, "--out", out).err
    )
    (tmp_path / "bad.jsonl").write_text("{broken")
    command = ["reproduce", *BASELINE, "--out", out, "--retrain", "--data", f"sotu={tmp_path / 'bad.jsonl'}"]
    assert "bad.jsonl" in yuriibench(*command, code=2).err
    assert run.finished
    assert not (out / "replaced").exists()


@pytest.mark.parametrize("name", ["report.md", "figures/loss.png"])
def test_the_users_own_report_is_refused_before_training(name, tmp_path):
    (own := tmp_path / "report" / name).parent.mkdir(parents=True)
    own.write_text("mine")
    assert str(own) in yuriibench("reproduce", *BASELINE, "--out", tmp_path, code=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["report"]


def start(output, planned, data=None, budget=None):
    """Trains a run that is listed already, as a job does."""
    with mock.patch.object(Output, "add"):
        return train_in_process(output.path, planned, data=data, budget=budget)


def test_only_the_first_run_to_start_reads_the_others_and_none_mixes_copies_of_a_data_set(tmp_path):
    output, runs = Output(tmp_path / "out"), [tiny_run(seed=seed) for seed in range(4)]
    output.add(runs)
    start(output, runs[0], budget=1)
    with mock.patch.object(RunFolder, "attempts", autospec=True, side_effect=RunFolder.attempts) as read:
        start(output, runs[1], budget=1)
    assert {call.args[0].path.name for call in read.call_args_list} == {runs[0].id, runs[1].id}
    other = DataPaths({"sotu": text_file(tmp_path / "text.jsonl")})
    with pytest.raises(InputError, match="began on other tokens"):
        start(output, runs[2], other)
    assert output.run(runs[2]).data_digest() is None
    for planned in runs[:2]:
        shutil.rmtree(output.run(planned).path)
    assert start(output, runs[2], other).finished


def test_a_jobs_budget_counts_what_every_other_run_spends(tmp_path):
    output, runs = Output(tmp_path), [tiny_run(seed=seed) for seed in range(3)]
    output.add(runs)
    first, second, third = map(output.run, runs)

    def spend(run, hours):
        run.write_attempts([*run.attempts(), Attempt("local", "code", seconds=3600 * hours)])

    spend(third, 1)
    with locked(first.lock):
        assert output.gpu_hours_left_for(first, 10) == 9
        for run in (second, third, second):
            with locked(run.lock):
                output.gpu_hours_left_for(run, None)
                spend(run, 2)
                assert output.gpu_hours_left_for(first, 10) == output.gpu_hours_left(10)
    assert output.gpu_hours() == 7
