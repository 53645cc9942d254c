"""The interface through which tasks are run. `local.py` and `cluster.py` implement it.

An executor is given a plan, which is a function that lists the tasks that are still wanted. It asks the plan again as
tasks end, and starts those that it has not started yet. So a plan may grow with its results.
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
    code: Path  # This folder comes first on the task's import path.
    labels: Mapping[str, str] = field(default_factory=dict)  # A profile's overrides select tasks by these.
    # These must finish first. If one of them does not, this task never starts.
    needs: tuple[TaskKey, ...] = ()
    after: tuple[TaskKey, ...] = ()  # These must end first, in any way.
    # How long it takes, in any unit. Tasks of like length share a whole-node job, so that few GPUs idle.
    length: float = 0


@dataclass(frozen=True)
class Outcome:
    """What has become of a task. One that was cancelled counts as interrupted."""

    kind: Literal["live", "finished", "interrupted", "failed"]
    cause: str = ""
    log: Path | None = None


# Gives None for a task that has not been started.
OutcomeOf = Callable[[TaskKey], Outcome | None]
# Lists the tasks in order of priority, each after those that it depends on.
Plan = Callable[[OutcomeOf], Sequence[Task]]


def ignore(*_: object) -> None:
    """The default for a callback."""


class Executor(ABC):
    @abstractmethod
    def run(self, plan: Plan, tick: Callable[[], None] = ignore) -> dict[TaskKey, Outcome]:
        """Returns the outcomes once all of the plan's tasks have ended. It calls `tick` now and then meanwhile."""
