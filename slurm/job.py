"""What a running task knows about its job, and how it learns that it should stop.

A job imports this module before its signal handlers are in place, so it uses only the standard library.
"""

import signal
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

LOOPBACK = "127.0.0.1"
# No task inherits these. They often name the scratch folder of a job that has ended, which torch then fails to make.
COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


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

        def remember(number: int, _: FrameType | None) -> None:
            self.signals.add(number)

        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(number, remember)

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
