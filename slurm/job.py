"""What a task knows of the place where it runs, and how it answers a request to stop.

Jobs import this module first, so it needs nothing but the standard library.
"""

import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType


class Interrupted(Exception):
    """The task saw `stop_requested` and has saved its work."""


class NodeFault(Exception):
    """The machine or a peer failed, not the task: another node may well succeed."""


@dataclass
class Job:
    name: str = "local"
    rank: int = 0
    ranks: int = 1
    rank_on_node: int = 0
    cpus: int = 1
    # Shared by the ranks, and new for each attempt. `supervise.sh` reads and writes notes here.
    notes: Path | None = None
    signals: set[int] = field(default_factory=set)

    def catch_signals(self) -> None:
        """Only sets a flag: the task knows when it is safe to save."""

        def remember(number: int, _: FrameType | None) -> None:
            self.signals.add(number)

        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(number, remember)

    @property
    def stop_requested(self) -> bool:
        return bool(self.signals) or (self.notes is not None and (self.notes / "stop").exists())

    def stop_if_requested(self) -> None:
        """For tasks of one rank whose work is saved as they go."""
        if self.stop_requested:
            raise Interrupted

    def beat(self) -> None:
        """Tells the watchdog that work goes on. One rank suffices, as it waits for all the others."""
        if self.rank == 0:
            self.note("beat")

    def saved_progress(self) -> None:
        """Tells the supervisor that a restart would not begin where this attempt did."""
        self.note("progress")

    def take_stalled_seconds(self) -> float:
        """How long earlier attempts of this job hung before the watchdog ended them. Each is told once."""
        if self.notes is None or not (stalls := self.notes.parent / "stalls").exists():
            return 0.0
        seconds = sum(map(float, stalls.read_text().split()))
        stalls.unlink()
        return seconds

    def note(self, name: str, text: str = "") -> None:
        if self.notes is not None:
            (self.notes / name).write_text(text)


@dataclass(frozen=True)
class Task:
    """`call` is pickled, so keep it tiny and let it import what is heavy. It must be safe to call again."""

    key: str
    call: Callable[[Job], object]
    # A folder that goes first on the import path.
    code: Path
    # What a profile's overrides select by.
    labels: Mapping[str, str] = field(default_factory=dict)
    # The ids of SLURM jobs that must succeed first.
    needs: tuple[str, ...] = ()
