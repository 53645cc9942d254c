"""The tasks that should run, kept in a file, so that any job can queue those that have no job yet.

A task has no job while the site's queue has no room for it, and again if the site has ended its job for good.
"""

import base64
import json
import pickle
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from slurm import rank
from slurm.commands import SlurmError, write_atomically
from slurm.executor import Task, TaskKey
from slurm.profile import Resources

FORMAT = 1


def read_record(path: Path, remedy: str) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(path.read_text())
        version = int(record["format"])
    except (ValueError, KeyError, TypeError):
        raise SlurmError(f"{path} is damaged: {remedy}") from None
    if version > FORMAT:
        raise SlurmError(f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade")
    return record


@dataclass
class Entry:
    """A task with all that its job needs. Reading one runs no code, as the call stays pickled."""

    key: TaskKey
    call: str
    code: str
    supervisor: str
    request: dict[str, Any]
    needs: list[TaskKey]
    after: list[TaskKey]
    length: float
    # Only a submission with this number or a later one counts for the task. Raising it asks for a new job.
    since: int
    time: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        self.key = TaskKey(*self.key)  # JSON has only lists.
        self.needs, self.after = ([TaskKey(*key) for key in keys] for keys in (self.needs, self.after))

    @classmethod
    def of(cls, task: Task, resources: Resources, supervisor: Path, since: int) -> Self:
        from submitit.core.utils import DelayedSubmission

        call = base64.b64encode(pickle.dumps(DelayedSubmission(partial(rank.run, task.call)))).decode()
        paths, request = (str(task.code), str(supervisor)), resources.model_dump(mode="json")
        return cls(task.key, call, *paths, request, list(task.needs), list(task.after), task.length, since)

    @property
    def pickled(self) -> bytes:
        return base64.b64decode(self.call)

    @property
    def resources(self) -> Resources:
        return Resources.model_validate(self.request)


@dataclass
class Backlog:
    path: Path
    # In order of priority. A task depends only on those before it.
    entries: dict[TaskKey, Entry] = field(default_factory=dict)
    # The most jobs of ours that the queue can hold, going by the site's last refusal.
    seen_limit: int | None = None
    # Why the waiting tasks are not queued, in the site's words.
    obstacle: str = ""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = read_record(path, "delete it, and repeat the command that queued the jobs")
        except FileNotFoundError:
            return cls(path)
        if stored["path"] != str(path):  # A copy of a folder must not run the original's tasks.
            return cls(path)
        entries = (Entry(**entry) for entry in stored["entries"])
        return cls(path, {entry.key: entry for entry in entries}, stored["seen_limit"], stored["obstacle"])

    def write(self) -> None:
        entries = [asdict(entry) for entry in self.entries.values()]
        state = {"seen_limit": self.seen_limit, "obstacle": self.obstacle, "entries": entries}
        write_atomically(self.path, json.dumps({"format": FORMAT, "path": str(self.path), **state}).encode())

    def append(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.entries.pop(entry.key, None)
            self.entries[entry.key] = entry
