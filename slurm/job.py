"""What a running task knows about its job, and how it learns that it should stop.

A job imports this module before its signal handlers are in place, so it uses only the standard library.
"""

import gc
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from slurm.secrets import redact_output, redacted

LOOPBACK = "127.0.0.1"
# No task inherits these. They often name the scratch folder of a job that has ended, which torch then fails to make.
COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def collect_garbage_rarely() -> None:
    """By default, a quarter of the time of importing torch or pandas goes to searching their objects for cycles."""
    gc.set_threshold(100_000)


class Interrupted(Exception):
    """The task saw `stop_requested` and has saved its work."""


class NodeFault(Exception):
    """The machine or another rank failed, not the task, so a retry on another node may succeed."""


@dataclass
class Job:
    name: str = "local"
    rank: int = 0
    ranks: int = 1
    rank_on_node: int = 0
    cpus: int = 1
    # The name or address at which the other ranks can reach this one.
    host: str = LOOPBACK
    # On SLURM, the ranks and `supervise.sh` talk through small files in this folder. Each attempt has its own.
    notes: Path | None = None
    signals: set[int] = field(default_factory=set)

    def catch_signals(self) -> None:
        """The handler only sets a flag, because only the task knows when it is safe to save."""
        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(number, lambda received, _: self.signals.add(received))

    @property
    def stop_requested(self) -> bool:
        return bool(self.signals) or (self.notes is not None and (self.notes / "stop").exists())

    def stop_if_requested(self) -> None:
        """This suits a task with one rank that has just saved its work."""
        if self.stop_requested:
            raise Interrupted

    def beat(self) -> None:
        """Sends the watchdog a heartbeat. Rank 0 is enough, because it hangs whenever another rank does."""
        if self.rank == 0:
            self.note("beat")

    def saved_progress(self) -> None:
        """Tells the supervisor that this attempt has saved some work, so another one is worth starting."""
        self.note("progress")

    def take_stalled_seconds(self) -> float:
        """How long earlier attempts hung before the watchdog ended them. Each stall is reported only once."""
        if self.notes is None or not (stalls := self.notes.parent / "stalls").exists():
            return 0.0
        seconds = sum(map(float, stalls.read_text().split()))
        stalls.unlink()
        return seconds

    def suspended_seconds(self) -> float:
        """How long SLURM has kept this attempt suspended, which costs no GPU-hours."""
        if self.notes is None or not (suspensions := self.notes / "suspensions").exists():
            return 0.0
        return sum(map(float, suspensions.read_text().split()))

    def note(self, name: str, text: str = "") -> None:
        if self.notes is not None:
            (self.notes / name).write_text(text)

    def perform(
        self, call: Callable[["Job"], object]
    ) -> tuple[Literal["finished", "interrupted", "fault", "error"], str]:
        """Calls a task. Returns how it ended, and the cause of a failure in one line."""
        try:
            call(self)
        except Interrupted:
            return "interrupted", ""
        except Exception as error:
            with suppress(OSError):  # On a full disk, only the cause that we return can still be passed on.
                traceback.print_exc()
            cause = redacted(" ".join(str(error).split())) or type(error).__name__
            return "fault" if isinstance(error, NodeFault) else "error", cause
        return "finished", ""


def run_rank(call: Callable[[Job], object]) -> None:
    """What submitit calls on each rank of a SLURM job. It notes how the task ended, for `supervise.sh` to act on."""
    env = os.environ
    array = env.get("SLURM_ARRAY_JOB_ID")
    job = Job(
        name=f"{array}_{env['SLURM_ARRAY_TASK_ID']}" if array else env["SLURM_JOB_ID"],
        rank=int(env["SLURM_PROCID"]),
        ranks=int(env["SLURM_NTASKS"]),
        rank_on_node=int(env["SLURM_LOCALID"]),
        cpus=int(env.get("SLURM_CPUS_PER_TASK", "1")),
        notes=Path(env["JOB_NOTES"]),
    )
    if int(env["SLURM_JOB_NUM_NODES"]) > 1:
        job.host = env.get("JOB_HOST") or env["SLURMD_NODENAME"]
    job.catch_signals()  # submitit's handlers ignore SIGTERM, and would requeue in the middle of a step.
    redact_output()
    job.note("started")
    ending, cause = job.perform(call)
    if ending == "interrupted":
        job.note("terminated" if signal.SIGTERM in job.signals else "paused")
    else:
        job.note(f"{ending}.{job.rank}" if cause else ending, cause)
    os._exit(bool(cause))  # The exit hooks can hang, on a broken process group or on a tracker's upload.
