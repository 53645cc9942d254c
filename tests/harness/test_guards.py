"""What `reproduce` and `report` refuse, so that no hours are wasted and no results mixed."""

import pytest

from harness.cli.results import report
from harness.cost import Cost, runs_within
from harness.errors import InputError
from harness.launch.machines import LocalMachine
from harness.launch.reconcile import affordable
from harness.runs.output import Output
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import DataPaths, Selection
from slurm.locks import locked
from tests.harness.evaluation.samples import task_folders
from tests.tiny import TINY, interrupted, tiny_options, tiny_run, train_in_process

BASELINE = tiny_options("gd-lie-trotter", "off")


@pytest.fixture(scope="module")
def on_other_text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colleague")
    (folder / "text.jsonl").write_text(
        "".join(f'{{"text": "Other words, number {n}."}}\n' for n in range(300))
    )
    train_in_process(folder / "out", tiny_run(), data=DataPaths({"sotu": folder / "text.jsonl"}))
    return folder / "out"


@pytest.mark.parametrize(("budget", "runs"), [(0, 0), (3, 1), (9, 1), (10, 2), (12, 2), (24.5, 2), (26, 4)])
def test_a_run_that_does_not_fit_the_budget_starts_only_alone(budget, runs):
    assert runs_within(budget, [Cost(hours) for hours in (5, 5, 15, 1)]) == runs


def test_seven_hours_of_published_go_to_the_main_pair(tmp_path):
    grid = Grid(load_suite("published"))
    chosen = affordable(grid.expand().planned_runs, Output(tmp_path), LocalMachine(), 7)
    assert [(planned.spec.dataset, planned.spec.rule) for planned in chosen] == [
        ("tinystories", "gd-lie-trotter"),
        ("tinystories", "nesterov-lie-trotter"),
    ]


def test_reuse_never_puts_a_run_on_other_text_in_the_place_of_a_paused_one(on_other_text, cli, tmp_path):
    paused = interrupted(tmp_path, tiny_run(), 3)
    call = cli("reproduce", *BASELINE, "--out", tmp_path, "--reuse", on_other_text, code=2)
    assert "another copy of sotu" in call.err
    assert list(paused.checkpoints.glob("step-*"))


def test_a_report_never_pools_seeds_of_other_text(on_other_text, trained, tmp_path):
    trained(tmp_path, seed=1)
    with pytest.raises(InputError, match="another copy of sotu"):
        report([tmp_path, on_other_text], None, None, None, None)


def test_reuse_leaves_a_run_that_is_being_trained(trained, cli, tmp_path):
    trained(tmp_path / "there")
    with locked(Output(tmp_path / "here").run(tiny_run()).lock):
        call = cli("reproduce", *BASELINE, "--out", tmp_path / "here", "--reuse", tmp_path / "there", code=3)
    assert call.err.count("is not reused") == 1


def test_a_live_run_is_not_replaced(cli, tmp_path):
    live = interrupted(tmp_path, tiny_run(), 3)
    with locked(live.lock):
        call = cli("reproduce", *BASELINE, "--set", "optim.muon_lr=0.01", "--out", tmp_path, code=2)
    assert "still queued or running" in call.err
    assert [planned.id for planned in Output(tmp_path).planned_runs()] == [live.spec.id]


def test_a_sweep_that_diverges_throughout_is_a_failure(cli, tmp_path):
    (tmp_path / "wild.toml").write_text('extends = "quick"\n[[tune]]\noptim.muon_lr = [1e30]')
    only = {"rule": ["gd-lie-trotter"], "teleport": ["off"]}
    [trial] = Grid(load_suite(str(tmp_path / "wild.toml")), Selection(only, TINY)).expand().planned_runs
    train_in_process(tmp_path / "out", trial)
    call = cli("reproduce", tmp_path / "wild.toml", *BASELINE, "--out", tmp_path / "out", code=1)
    assert "seed 0: its whole sweep diverged" in call.err


def test_missing_scores_make_the_command_unfinished(trained, cli, tmp_path):
    """All runs are done, but the spent budget leaves their evaluation out."""
    trained(tmp_path / "out")
    (tmp_path / "scored.toml").write_text('extends = "quick"\n[downstream]\ndatasets = ["sotu"]\nlimit = 2')
    data = [word for task, path in task_folders(tmp_path).items() for word in ("--data", f"{task}={path}")]
    command = ["reproduce", tmp_path / "scored.toml", *BASELINE, *data, "--out", tmp_path / "out"]
    stopped = cli(*command, "--max-gpu-hours", 0, code=3).err
    assert "1 model(s) still lack scores" in stopped
    assert "raise --max-gpu-hours" in stopped
    cli(*command)
    assert "arc_easy_25shot_acc" in (tmp_path / "out" / "report" / "results.csv").read_text()
