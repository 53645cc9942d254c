"""`cancel`: stops an output folder's SLURM jobs, and its runs on this machine."""

import os
import signal
import socket
from pathlib import Path

from harness.runs.folder import RunFolder
from harness.runs.output import Output


def cancel(path: Path) -> None:
    output = Output.existing(path)
    cancelled = output.submissions.cancel()
    stopped = sum(map(_stop_if_local, output.all_runs()))
    print(f"Cancelled {cancelled} SLURM job(s) and stopped {stopped} local run(s). `reproduce` resumes them.")


def _stop_if_local(run: RunFolder) -> bool:
    """Asks the run's worker to save and stop, if one on this host is training it."""
    if not run.held or not (attempts := run.attempts()):
        return False
    last = attempts[-1]
    if last.job != "local" or last.host != socket.gethostname() or last.outcome is not None:
        return False
    try:
        os.kill(last.pid, signal.SIGTERM)
    except ProcessLookupError:
        return False
    return True
