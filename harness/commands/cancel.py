"""`cancel`: stops an output folder's SLURM jobs, and its runs on this machine."""

import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil  # type: ignore[import-untyped]

from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.terminal import notice
from slurm.local import END_NOW

SAVE_SECONDS = 30.0
END_SECONDS = 5.0


def cancel(path: Path) -> None:
    output = Output.existing(path)
    cancelled = output.submissions.cancel()
    local = [
        run
        for run in output.all_runs()
        if run.is_held() and all(a.job == "local" for a in run.attempts()[-1:])
    ]
    reachable = [run for run in local if _worker(run)]
    if hung := _still_running_after(signal.SIGTERM, reachable, SAVE_SECONDS):
        late = f"{len(hung)} run(s) did not save within {SAVE_SECONDS:g} s"
        notice([f"{late}, so they are ended now, and will resume from their last checkpoints"])
    for number in (END_NOW, signal.SIGKILL):
        hung = _still_running_after(number, hung, END_SECONDS)
    stopped = len(reachable) - len(hung)
    print(f"Cancelled {cancelled} SLURM job(s) and stopped {stopped} local run(s). `reproduce` resumes them.")
    if left := [*hung, *(run for run in local if run not in reachable and run.is_held())]:
        raise InputError(
            f"{len(left)} run(s) could not be stopped, such as {left[0].path.name}: {_why(left[0])}"
        )


def _worker(run: RunFolder) -> psutil.Process | None:
    """The recorded process, but only if it has the run's lock open. Ids are reused, and folders are copied."""
    for last in run.attempts()[-1:]:
        with suppress(psutil.Error):
            if last.host == socket.gethostname():
                process = psutil.Process(last.pid)
                if run.lock.resolve() in (Path(file.path) for file in process.open_files()):
                    return process
    return None


def _still_running_after(number: int, runs: Sequence[RunFolder], seconds: float) -> list[RunFolder]:
    for process in filter(None, map(_worker, runs)):
        with suppress(psutil.Error):
            process.send_signal(number)
            process.resume()  # A stopped process would not see the signal.
    deadline = time.monotonic() + seconds
    while (running := [run for run in runs if _worker(run)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    return running


def _why(run: RunFolder) -> str:
    if process := _worker(run):
        return f"its process {process.pid} outlasts SIGKILL, which points to a hung disk or GPU driver"
    if (attempts := run.attempts()) and (host := attempts[-1].host) != socket.gethostname():
        return f"it is being trained on {host}, so run `cancel` there"
    return "its lock is held, but not by a process of yours that trains it in this folder"
