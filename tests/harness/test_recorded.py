"""A whole `quick` run against the losses that ship in the wheel."""

import shutil

import pytest

from harness.reporting.report import RECORD, judged
from harness.reporting.results import runs_in
from harness.runs.output import Output
from harness.storage import read_json
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from tests.tiny import move_loss, result_of, store_result, train_in_process

RUNS = Grid(load_suite("quick")).expand().planned_runs


@pytest.fixture(scope="module")
def trained_once(tmp_path_factory):
    out = tmp_path_factory.mktemp("recorded")
    train_in_process(out, RUNS[0])
    return out


@pytest.fixture
def output(trained_once, tmp_path):
    return Output(shutil.copytree(trained_once, tmp_path / "out"))


def checks_of(output):
    _, checks = judged(runs_in(output))
    return [check for check in checks if check.kind == "regression"]


def test_every_quick_run_is_recorded_on_every_platform():
    platforms = read_json(RECORD)["losses"].values()
    assert platforms
    assert all(set(runs) == {planned.id for planned in RUNS} for runs in platforms)


def test_a_loss_that_moved_fails_reproduce(output, cli):
    assert [check.verdict for check in checks_of(output)] == ["match"] * 3
    assert "All 3 losses match the ones recorded for this release." in cli("check", output.path).out
    run = output.run(RUNS[0])
    move_loss(run, -1, "train_loss", 0.05)
    assert [check.metric for check in checks_of(output) if check.fails()] == ["final_train_loss"]
    cli("reproduce", "--out", output.path, "--only", "rule=gd-lie-trotter", "--only", "teleport=off", code=1)


def test_an_unrecorded_platform_gets_the_wider_tolerance(output):
    [attempt] = output.run(RUNS[0]).attempts()
    attempt.versions["platform"] = "Plan9 mips"
    output.run(RUNS[0]).write_attempts([attempt])
    record, check = read_json(RECORD), checks_of(output)[0]
    assert check.tolerance == record["tolerance_elsewhere"] > record["tolerance"]
    assert "none are for Plan9 mips" in check.note


def test_a_run_on_other_text_is_not_compared_with_the_record(output):
    run = output.run(RUNS[0])
    [attempt] = run.attempts()
    attempt.data_digest = "other"
    run.write_attempts([attempt])
    store_result(run, result_of(run) | {"data_digest": "other"})
    assert checks_of(output) == []


def test_a_run_whose_attempts_and_result_were_both_lost_is_still_judged(output):
    run = output.run(RUNS[0])
    run.attempts_file.unlink()
    run.result_file.unlink()
    assert train_in_process(output.path, RUNS[0]).finished
    assert checks_of(output) == []
