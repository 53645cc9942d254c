"""`reproduce` on this machine, through the real command, undisturbed and disturbed."""

import json
import os
import shutil
import signal

import pandas as pd
import psutil
import pytest

from harness.runs.output import Output
from tests.tiny import log_of, losses, tiny_options, tiny_run, train_in_process
from tests.waiting import PACED_PLUGIN, alive, last_attempt, running, until

PAIR = tiny_options("gd-lie-trotter,nesterov-lie-trotter", "off")
PACED = ["--plugin", PACED_PLUGIN, *tiny_options("paced-euler", "on"), "--seeds", "2"]


@pytest.fixture(scope="module")
def finished(cli, tmp_path_factory):
    """From a folder whose own files have the names of our packages."""
    folder = tmp_path_factory.mktemp("work")
    (folder / "slurm").mkdir()
    for name in ("baselines.py", "harness.py", "slurm/__init__.py"):
        (folder / name).write_text("raise SystemExit('the working folder was imported')")
    return folder / "results" / "quick", cli("reproduce", *PAIR, cwd=folder)


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "out")


def states(cli, out):
    return [run["status"] for run in cli("status", out, "--json").json["runs"]]


def test_it_ends_in_a_table_and_a_report(finished, cli):
    out, call = finished
    assert "nesterov-lie-trotter" in call.out
    assert call.out.endswith("Report: results/quick/report/report.html\n")
    assert "\x1b" not in call.out + call.err
    table = pd.read_csv(out / "report" / "results.csv").set_index("id")
    assert set(table.protocol) == {"modified"}
    for run in Output(out).all_runs():
        assert table.final_val_loss[run.spec.id] == log_of(run)[-1]["val_loss"]
    checks = cli("check", out, "--json", code=3).json["checks"]
    assert [check["verdict"] for check in checks if check["kind"] == "pairing"] == ["match"]


def test_a_second_call_trains_and_draws_nothing(out, cli):
    before = {
        file: file.stat().st_mtime_ns for file in [*out.glob("runs/*/*.json*"), *out.glob("report/*.html")]
    }
    assert "2 runs, 0 to train" in cli("reproduce", *PAIR, "--out", out).err
    assert before == {file: file.stat().st_mtime_ns for file in before}


def test_other_settings_take_a_runs_place_and_a_divergence_spares_the_rest(out, cli):
    wild = tiny_options("gd-lie-trotter", "off", **{"optim.muon_lr": 1e30})
    assert "optim.muon_lr 0.02 → 1e+30" in cli("plan", *wild, "--out", out).out
    call = cli("reproduce", *wild, "--out", out, code=1)
    assert "replace earlier ones" in call.err
    assert states(cli, out) == ["diverged", "done"]
    assert len(Output(out).all_runs()) == 3
    cli("check", out, code=1)
    for run in Output(out).all_runs():
        json.loads(run.metrics.read_text().splitlines()[-1], parse_constant=pytest.fail)


def test_finished_runs_are_not_passed_off_as_those_of_other_text(out, cli, tmp_path):
    (tmp_path / "other.jsonl").write_text(
        "".join(f'{{"text": "Other words, number {n}."}}\n' for n in range(300))
    )
    call = cli("reproduce", *PAIR, "--out", out, "--data", f"sotu={tmp_path / 'other.jsonl'}", code=2)
    assert "began on other tokens" in call.err


def test_check_against_gates_on_earlier_losses(out, cli, tmp_path):
    cli("check", out, "--against", out / "report" / "results.csv", "--tolerance", "0")
    table = pd.read_csv(out / "report" / "results.csv")
    table.assign(final_val_loss=table.final_val_loss + 0.01).to_csv(tmp_path / "moved.csv", index=False)
    moved = cli("check", out, "--against", tmp_path / "moved.csv", "--json", code=1).json["checks"]
    assert {check["metric"] for check in moved if check["verdict"] == "mismatch"} == {"final_val_loss"}


@pytest.mark.parametrize(
    ("name", "codes"), [("ic-first", (0, 0)), ("gm-openwebtext", (0, 1)), ("gm-tinystories", (1, 1))]
)
def test_check_takes_other_peoples_tables(name, codes, cli, shared):
    table = shared / "results" / f"{name}.csv"
    cli("check", table, code=codes[0], env={"PYTHONIOENCODING": "ascii"})
    cli("check", table, "--strict", code=codes[1])


def test_reuse_takes_runs_from_another_folder_without_writing_to_it(finished, cli, tmp_path):
    def listing():
        return {path: path.stat().st_mtime_ns for path in finished[0].rglob("*")}

    before, options = listing(), [*PAIR, "--reuse", finished[0], "--out", tmp_path]
    planned = cli("plan", *options, "--seeds", "2", "--json").json["runs"]
    assert [(run["action"], run["remaining_gpu_hours"] > 0) for run in planned] == [("reuse", False)] * 2 + [
        ("new", True)
    ] * 2
    assert "0 to train, 2 reused" in cli("reproduce", *options).err
    assert list(map(losses, Output(tmp_path).all_runs())) == list(map(losses, Output(finished[0]).all_runs()))
    assert Output(tmp_path).gpu_hours() == 0
    assert listing() == before


def test_clean_asks_first_and_causes_no_retraining(out, cli, trained, tmp_path):
    assert "--yes" in cli("clean", out, code=2).err
    assert "best.safetensors" in cli("clean", out, "--dry-run").out
    assert len(list(out.rglob("*.safetensors"))) == 4
    paused = Output(out).all_runs()[0]
    (paused.path / "result.json").rename(tmp_path / "result.json")
    cli("clean", out, "--yes")
    assert {file.parent for file in out.rglob("*.safetensors")} == {paused.checkpoints}
    (tmp_path / "result.json").rename(paused.path / "result.json")
    assert "0 to train" in cli("reproduce", *PAIR, "--out", out).err

    trained(tmp_path / "more", seed=1)
    cli("report", out, tmp_path / "more", "--only", "rule=gd-lie-trotter", "--out", tmp_path / "merged")
    assert pd.read_csv(tmp_path / "merged" / "results.csv").seed.tolist() == [0, 1]


def test_a_file_of_a_later_format_is_refused_not_misread(out, cli):
    listed = json.loads((out / "suite.json").read_text())
    (out / "suite.json").write_text(json.dumps(listed | {"format": 99}))
    assert "upgrade yuriibench" in cli("status", out, code=2).err
    assert "no output folder" in cli("status", out / "runs", code=2).err


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    return [losses(train_in_process(out, tiny_run("nesterov-euler", "on", seed))) for seed in (0, 1)]


def test_no_disturbance_changes_a_loss_or_leaves_a_worker(undisturbed, cli, tmp_path):
    out, pace = tmp_path / "out", tmp_path / "pace"
    pace.touch()
    command = ["reproduce", *PACED, "--out", out, "--jobs", "1", "--set", "exec.checkpoint_seconds=0.5"]
    disturbances = [
        (lambda process: os.killpg(process.pid, signal.SIGINT), 3),  # Ctrl-C
        (lambda process: process.kill(), -9),
        (lambda _: cli("cancel", out), 3),
    ]
    for number, (disturb, code) in enumerate(disturbances, 1):
        with running(*command, env={"PACE": pace}) as process:
            until(
                lambda n=number: (
                    any(last_attempt(r) for r in Output(out).all_runs() if r.is_held()) and attempts(out) >= n
                )
            )
            workers = psutil.Process(process.pid).children(recursive=True)
            disturb(process)
            assert process.wait(60) == code
        assert workers
        until(lambda w=workers: not alive(w), 20)
        assert "interrupted" in states(cli, out)

    # Two submitters at once share the rest between them.
    before = attempts(out)
    unfinished = sum(not run.finished for run in Output(out).all_runs())
    with running(*command) as first, running(*command) as second:
        assert (first.wait(180), second.wait(180)) == (0, 0)
    assert attempts(out) == before + unfinished
    assert list(map(losses, Output(out).all_runs())) == undisturbed


def attempts(out):
    return sum(len(run.attempts()) for run in Output(out).all_runs())


def test_a_failure_is_explained_and_a_budget_stop_resumes(undisturbed, cli, tmp_path):
    out, pace = tmp_path / "out", tmp_path / "pace"
    command = ["reproduce", *PACED, "--out", out, "--jobs", "1"]
    pace.write_text("break")
    call = cli(*command, "--only", "seed=0", env={"PACE": pace}, code=1)
    assert "ValueError: the rule was told to break" in call.out
    [failed] = cli("status", out, "--json").json["runs"]
    assert failed["status"] == "failed"
    assert "Traceback" in (out / failed["log"]).read_text()

    budget = failed["gpu_hours_spent"] + 0.5 / 3600
    pace.write_text("")
    assert "raise --max-gpu-hours" in cli(*command, "--max-gpu-hours", budget, env={"PACE": pace}, code=3).err
    assert states(cli, out) == ["interrupted", "pending"]
    cli(*command)
    assert list(map(losses, Output(out).all_runs())) == undisturbed


def test_a_sweep_is_followed_by_its_best_on_other_seeds(cli, tmp_path):
    (tmp_path / "tuned.toml").write_text('extends = "quick"\n[[tune]]\noptim.muon_lr = [1e30, 1e-6, 0.02]')
    call = cli("reproduce", "tuned.toml", *tiny_options("gd-euler", "off"), cwd=tmp_path)
    assert "diverged" in call.err
    table = pd.read_csv(tmp_path / "results" / "tuned" / "report" / "results.csv")
    assert table[~table.tuning][["seed", "tuned", "status"]].values.tolist() == [
        [0, "optim.muon_lr=0.02", "done"]
    ]
