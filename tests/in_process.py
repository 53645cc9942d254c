"""The command line and its jobs inside the test's process, which saves importing torch for each call."""

import signal
from unittest.mock import patch

from harness.launch.machines import LocalMachine
from harness.runs import snapshot
from slurm.local import InProcessExecutor
from tests.harness.watched import command


class InSnapshot(InProcessExecutor):
    def call(self, task, job):
        """A job sees its task's snapshot, and takes its plugins from there."""
        with patch.object(snapshot, "own_snapshot", lambda: task.code):
            task.call(job)


def jobs_here(job=None):
    return patch.object(LocalMachine, "executor", lambda *_: InSnapshot(job))


def yuriibench(*words, code=0, job=None):
    """Like `command`, but it runs the jobs here too, as this `job`."""
    with patch.object(signal, "signal"), jobs_here(job):
        return command(*words, code=code)
