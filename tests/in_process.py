"""The command line and its jobs inside the test's process, which saves importing torch for each call."""

import io
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from unittest.mock import patch

import pytest

from harness import cli, jobs
from harness.runs import damage, snapshot
from slurm.executor import Outcome, ignore
from slurm.job import Interrupted, Job
from slurm.local import LocalExecutor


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


@dataclass
class Call:
    code: int
    out: str = field(repr=False)
    err: str = field(repr=False)

    @property
    def text(self):
        return self.out + self.err


def yuriibench(*args, code=0, job=None):
    """Asserts the exit code unless that is given as None."""
    damage.warn.cache_clear()
    with (
        patch.object(sys, "argv", ["yuriibench", *map(str, args)]),
        patch.object(signal, "signal"),
        patch.object(LocalExecutor, "_run_all", _run_here(job)),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as exited,
    ):
        cli.main()
    call = Call(exited.value.code or 0, out.getvalue(), err.getvalue())
    assert code in (None, call.code), f"exit {call.code}\n{call.text}"
    return call
