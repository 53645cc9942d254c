"""What a cluster does to a run, done for real on the local SLURM. No loss may change by a bit."""

import shutil
import signal

import psutil
import pytest

from tests.slurm.conftest import Trial, preempt, slurm
from tests.tiny import log_of, losses, tiny_run, train_in_process
from tests.waiting import last_attempt, until

pytestmark = pytest.mark.slurm
# Paced, this many steps outlast every disturbance. Once the pace is lifted they take seconds.
STEPS = 600


@pytest.fixture(scope="module")
def undisturbed(local_slurm, cli, tmp_path_factory):
    """By the number of ranks: two on SLURM, and one in this process."""
    two = Trial(cli, tmp_path_factory.mktemp("two"))
    cli(*two.command(steps=STEPS, nodes=2))
    planned = tiny_run("nesterov-euler", "on", **{"train.steps": STEPS, "teleportation.until": 0.5})
    return {1: losses(train_in_process(tmp_path_factory.mktemp("one"), planned)), 2: losses(two.run)}


def start(trial, *more, **profile):
    trial.pace.touch()
    trial.cli(*trial.command("--no-wait", *more, steps=STEPS, **profile))
    return trial.stepping()


def finish(trial):
    trial.pace.unlink()
    trial.drained()
    assert [run["status"] for run in trial.statuses()] == ["done"], trial.log()
    assert [line["step"] for line in log_of(trial.run)] == list(range(STEPS + 1))
    return losses(trial.run)


def test_time_limit_preemption_and_a_killed_rank(trial, undisturbed):
    start(trial, nodes=2, time_limit=2, warning_seconds=59)
    trial.stepping(attempt=2)
    assert "the time limit is near: requeued" in trial.log()
    preempt()
    trial.stepping(attempt=3)
    until(lambda: (last := trial.run.attempts()[-1]).saved_step > last.from_step)
    trial.rank(1).kill()
    trial.stepping(attempt=4)
    assert finish(trial) == undisturbed[2]
    assert "PREEMPTION" in trial.log()
    attempts = trial.run.attempts()
    assert attempts[1].from_step == attempts[0].step
    assert all(attempt.from_step > 0 for attempt in attempts[1:])
    assert (trial.out / "report" / "report.html").exists()


def test_preemption_with_grace_loses_no_step(trial, undisturbed):
    start(trial, nodes=2, partition="grace")
    preempt()
    second = trial.stepping(attempt=2)
    assert trial.run.attempts()[0].cause == f"asked to stop, and saved at step {second.from_step}"
    assert finish(trial) == undisturbed[2]


def test_a_cancelled_run_stays_cancelled_and_resumes_under_another_profile(trial, undisturbed):
    start(trial)
    other = slurm("sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 300")
    try:
        shutil.copytree(trial.out / "slurm", trial.folder / "copy" / "slurm")
        shutil.copy(trial.out / "suite.json", trial.folder / "copy")
        assert "Cancelled 0 SLURM" in trial.cli("cancel", trial.folder / "copy").out
        trial.cli("cancel", trial.out)
        trial.drained()
        assert slurm("squeue", "-h", "-o", "%i") == other
    finally:
        slurm("scancel", other)
    [status] = trial.statuses()
    assert (status["status"], status["attempts"]) == ("interrupted", 1)
    assert trial.run.attempts()[0].outcome == "interrupted"
    trial.cli(*trial.command("--no-wait", steps=STEPS, partition=["grace", "debug"]))
    assert trial.stepping(attempt=2).from_step == status["step"] > 0
    assert finish(trial) == undisturbed[1]


def test_a_frozen_rank_is_noticed_and_the_run_moves_to_the_other_node(trial, undisturbed):
    start(trial, ranks=2, stall_minutes=0.5)
    frozen = trial.rank(1)
    bad_node = frozen.environ()["SLURMD_NODENAME"]
    frozen.send_signal(signal.SIGSTOP)
    trial.stepping(attempt=2)
    assert trial.rank(0).environ()["SLURMD_NODENAME"] != bad_node
    assert finish(trial) == undisturbed[2]
    assert "no progress for 30 s" in trial.log()
    assert [attempt.stalled_seconds for attempt in trial.run.attempts()] == [0, 30]
    [status] = trial.statuses()
    assert status["gpu_hours_spent"] > status["gpu_hours_lost"] >= 2 * 30 / 3600


def test_requeue_works_through_a_wrapper_that_hides_slurms_commands(trial, undisturbed):
    first = start(trial, launcher=trial.container())
    assert trial.rank(0).environ()["PATH"] == str(trial.folder / "bin")
    slurm("scancel", "--batch", "--signal=USR2", first.job)
    trial.stepping(attempt=2)
    assert finish(trial) == undisturbed[1]
    assert (trial.out / "report" / "report.html").exists()


def test_a_budget_stop_resumes_to_the_same_losses(trial, undisturbed):
    trial.pace.touch()
    trial.cli(*trial.command("--max-gpu-hours", 30 / 3600, steps=STEPS, nodes=2), code=3)
    [status] = trial.statuses()
    assert (status["status"], status["attempts"]) == ("interrupted", 1)
    assert "budget" in status["cause"]
    assert status["gpu_hours_spent"] >= 30 / 3600
    trial.cli(*trial.command("--no-wait", steps=STEPS, nodes=2))
    assert finish(trial) == undisturbed[2]


def test_a_fault_of_the_machine_is_retried_only_so_often(trial):
    start(trial, retries=1)
    trial.rank(0).kill()
    trial.stepping(attempt=2)
    trial.rank(0).kill()
    trial.drained()
    [status] = trial.statuses()
    assert (status["status"], status["attempts"]) == ("failed", 2)
    assert "all 1 retries are used" in status["cause"]


def test_the_last_task_of_an_array_is_requeued_alone_even_if_it_cannot_save_in_time(trial):
    """Its plain job id is the whole array's. Its first look at the queue fails, as a busy controller's can."""
    flaky = trial.folder / "squeue"
    flaky.write_text(f'#!/bin/sh\nmkdir {trial.folder}/asked && exit 1\nexec {shutil.which("squeue")} "$@"\n')
    flaky.chmod(0o755)
    start(trial, "--seeds", "2", warning_seconds=3, setup=[f"export PATH={trial.folder}:$PATH"])
    first, last = trial.output.all_runs()
    attempt = until(lambda: last_attempt(last))
    psutil.Process(attempt.pid).send_signal(signal.SIGSTOP)
    slurm("scancel", "--batch", "--signal=USR2", attempt.job)
    until(lambda: last_attempt(last, 2))
    assert "no checkpoint within warning_seconds" in trial.log()
    assert (trial.folder / "asked").exists()
    assert len(first.attempts()) == 1
