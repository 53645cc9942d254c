"""The command line and its jobs inside the test's process, which saves importing torch for each call."""

import signal
from unittest.mock import patch

from harness import jobs
from harness.runs import snapshot
from harness.terminal import warn
from slurm.executor import Outcome, ignore
from slurm.job import Interrupted, Job
from slurm.local import LocalExecutor
from tests.harness.watched import command


def _run_here(job):
    """Stands in for `LocalExecutor._run_all`. A job sees its task's snapshot, and takes its plugins from there."""

    def run_all(executor, tick=ignore):
        while executor._waiting:
            task = executor._waiting.pop(0)
            try:
                # The report is left to `reproduce`, which writes it too.
                if getattr(task.call, "func", None) is not jobs.report:
                    with patch.object(snapshot, "own_snapshot", lambda code=task.code: code):
                        task.call(job or Job())
                executor._outcomes[task.key] = Outcome("finished")
            except Interrupted:
                executor._outcomes[task.key] = Outcome("interrupted")
                executor.cancel()
            except Exception as error:
                executor._outcomes[task.key] = Outcome("failed", str(error))
            tick()

    return run_all


def jobs_here(job=None):
    return patch.object(LocalExecutor, "_run_all", _run_here(job))


def yuriibench(*words, code=0, job=None):
    """Like `command`, but it runs the jobs here too, as this `job`."""
    warn.cache_clear()
    with patch.object(signal, "signal"), jobs_here(job):
        return command(*words, code=code)
