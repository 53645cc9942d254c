"""The pool by itself, with callables that know nothing of training."""

import signal
import time
from functools import partial

import pytest

from slurm.job import Task
from slurm.local import Outcome, Pool, Slot
from tests.tiny import ROOT


def shout(job, text):
    print(text, job.cpus)


def fail(job):
    raise ValueError("two\nlines")


def crash(job):
    signal.raise_signal(signal.SIGKILL)


def wait_for_a_stop(job, started):
    started.touch()
    while True:
        job.stop_if_requested()
        time.sleep(0.01)


def pool(tmp_path, slots=1):
    return Pool([Slot(cpus=3, reuse_worker=True)] * slots, lambda task: tmp_path / task.key)


def test_a_failure_or_a_crash_spares_the_other_tasks(tmp_path):
    calls = {"a": partial(shout, text="first"), "b": fail, "c": crash, "d": partial(shout, text="last")}
    outcomes = pool(tmp_path).run([Task(key, call, ROOT) for key, call in calls.items()])
    assert outcomes == {
        "a": Outcome("finished"),
        "b": Outcome("failed", "two lines"),
        "c": Outcome("failed", "its process died with status -9 (perhaps the machine ran out of memory)"),
        "d": Outcome("finished"),
    }
    assert [(tmp_path / key).read_text() for key in "ad"] == ["first 3\n", "last 3\n"]


def test_ctrl_c_lets_running_tasks_stop_and_starts_no_more(tmp_path):
    started, pressed, runner = tmp_path / "started", [], pool(tmp_path)

    def press_once():
        if started.exists() and not pressed:
            pressed.append(True)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        runner.run(
            [Task("a", partial(wait_for_a_stop, started=started), ROOT), Task("b", fail, ROOT)], press_once
        )
    assert runner.outcomes == {"a": Outcome("interrupted")}
