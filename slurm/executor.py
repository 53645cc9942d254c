"""The interface through which tasks are run. `local.py` and `cluster.py` implement it.

To run one task, call `executor.submit([Task(key, call, code)])` and then `executor.wait([key])[key]`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Self

from slurm.job import Job


class TaskKey(NamedTuple):
    """Identifies a piece of work across submissions. Stored records spell it `stage/name`."""

    stage: str
    name: str

    def __str__(self) -> str:
        return f"{self.stage}/{self.name}"

    @classmethod
    def parse(cls, text: str) -> Self:
        stage, _, name = text.partition("/")
        return cls(stage, name)


@dataclass(frozen=True)
class Task:
    key: TaskKey
    # This is pickled, so keep it small and let it import heavy modules itself. It may be called again.
    call: Callable[[Job], object]
    # The folder that comes first on the task's import path.
    code: Path
    # A cluster profile's overrides select tasks by these.
    labels: Mapping[str, str] = field(default_factory=dict)
    # These tasks must finish first. If one of them does not, this task never starts.
    needs: tuple[TaskKey, ...] = ()
    # These tasks must end first, in any way.
    after: tuple[TaskKey, ...] = ()
    # How long it takes, in any unit. Tasks of like length share a whole-node job, so that few GPUs idle.
    length: float = 0


@dataclass(frozen=True)
class Outcome:
    """How a task ended. One that was cancelled, or that never started, counts as interrupted."""

    kind: Literal["finished", "interrupted", "failed"]
    cause: str = ""
    log: Path | None = None


def ignore(*_: object) -> None:
    """The default for a callback."""


class Executor(ABC):
    @abstractmethod
    def has_gpu(self, stage: str, labels: Mapping[str, str]) -> bool:
        """Whether such a task would be given a GPU."""

    @abstractmethod
    def submit(self, tasks: Sequence[Task]) -> None:
        """Queues the tasks, in order of priority. Each must come after the tasks that it depends on."""

    @abstractmethod
    def outcomes(self) -> dict[TaskKey, Outcome]:
        """The outcomes of the tasks that have ended by now."""

    @abstractmethod
    def wait(self, keys: Sequence[TaskKey], tick: Callable[[], None] = ignore) -> dict[TaskKey, Outcome]:
        """Returns these tasks' outcomes once all have ended. It calls `tick` now and then meanwhile."""

    @abstractmethod
    def cancel(self) -> int:
        """Drops the waiting tasks, and asks the running ones to save and stop. Returns how many there were."""
