"""The SLURM executor by itself, with callables that know nothing of training."""

import atexit
import time
from functools import partial

import pytest

from slurm.cluster import SlurmExecutor
from slurm.profile import Resources
from tests.slurm.test_local import crash, fail, growing_plan, key, run, task
from tests.waiting import until

pytestmark = pytest.mark.slurm


def small_request(stage, labels):
    return Resources(gpus=0, cpus=1, poll_seconds=2)


@pytest.fixture
def executor(trial):
    return SlurmExecutor(trial.output.submissions, small_request)


def hang_at_exit(job):
    atexit.register(time.sleep, 3600)


def submit_once_cancelled(job, log, started):
    started.touch()
    until(lambda: job.stop_requested)
    SlurmExecutor(log, small_request, "late").start(lambda _: [task("late", fail)])


def test_outcomes_and_dependencies_are_those_of_the_local_executor(executor):
    """The last task also shows that a library's exit hook cannot hold a job up."""
    tasks = [task("a", fail), task("b", crash, needs="a"), task("c", hang_at_exit, after="a")]
    outcomes = run(executor, tasks)
    assert [outcomes[name].kind for name in "abc"] == ["failed", "interrupted", "finished"]
    assert "ValueError" in outcomes["a"].log.read_text()
    assert (outcomes["a"].cause, outcomes["b"].log) == ("two lines", None)


def test_a_cancelled_job_cannot_queue_another(executor, trial):
    started = trial.folder / "started"
    executor.start(lambda _: [task("a", partial(submit_once_cancelled, log=executor.log, started=started))])
    until(started.exists)
    assert executor.log.cancel() == 1
    trial.drained()
    assert list(executor.log.queue().newest) == [key("a")]


def test_a_plan_may_grow_with_its_results(executor):
    assert [outcome.kind for outcome in executor.run(growing_plan).values()] == [
        "finished",
        "finished",
        "failed",
    ]
