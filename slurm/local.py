"""Runs tasks in parallel on this machine, each in a worker process."""

import os
import pickle
import select
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from slurm.job import Task

POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Slot:
    """Room for one task at a time."""

    cpus: int = 1
    env: Mapping[str, str] = field(default_factory=dict)
    # Saves the imports of the next task. Leave it off where a task could leave state behind, as on a GPU.
    reuse_worker: bool = False


@dataclass(frozen=True)
class Outcome:
    kind: Literal["finished", "interrupted", "failed"]
    cause: str = ""


class _Worker:
    def __init__(self, slot: Slot, code: Path) -> None:
        self.slot, self.code = slot, code
        path = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
        # -P keeps the working folder, which may hold a `baselines.py` of its own, off the import path.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "slurm.worker", str(slot.cpus)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **slot.env, "PYTHONPATH": path},
        )
        assert self.process.stdin
        assert self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout

    def fileno(self) -> int:
        return self.replies.fileno()

    def start(self, task: Task, log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        with suppress(BrokenPipeError):  # `outcome` reports a worker that has died
            pickle.dump((pickle.dumps(task.call), str(log)), self.requests)
            self.requests.flush()

    def outcome(self) -> Outcome:
        kind, _, cause = self.replies.readline().decode(errors="replace").strip().partition(" ")
        if kind in ("finished", "interrupted", "failed"):
            return Outcome(kind, cause)  # type: ignore[arg-type]
        status = self.process.wait()
        hint = " (perhaps the machine ran out of memory)" if status == -9 else ""
        return Outcome("failed", f"its process died with status {status}{hint}")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.replies.close()
        with suppress(BrokenPipeError):
            self.requests.close()


class Pool:
    """Stops starting tasks once one is interrupted. After Ctrl-C, running tasks may save; a second kills."""

    def __init__(self, slots: Sequence[Slot], log_of: Callable[[Task], Path]) -> None:
        self.free, self.log_of = deque(slots), log_of
        self.idle: list[_Worker] = []
        self.busy: dict[_Worker, Task] = {}
        self.waiting: deque[Task] = deque()
        self.outcomes: dict[str, Outcome] = {}

    def run(self, tasks: Sequence[Task], tick: Callable[[], None] = lambda: None) -> dict[str, Outcome]:
        """The outcomes of the tasks that were started, by key. `tick` is called a few times a second."""
        self.waiting.extend(tasks)
        try:
            try:
                self._drain(tick)
            except KeyboardInterrupt:
                self._stop()
                self._drain(tick)
                raise
        finally:
            for worker in [*self.idle, *self.busy]:
                worker.close()
        return self.outcomes

    def _drain(self, tick: Callable[[], None]) -> None:
        while self.waiting or self.busy:
            while self.waiting and (self.idle or self.free):
                self._start(self.waiting.popleft())
            for worker in select.select(list(self.busy), [], [], POLL_SECONDS)[0]:
                self._collect(worker)
            tick()

    def _start(self, task: Task) -> None:
        if self.idle and self.idle[-1].code != task.code:
            self._retire(self.idle.pop())
        warm = self.idle and self.idle[-1].code == task.code
        worker = self.idle.pop() if warm else _Worker(self.free.popleft(), task.code)
        worker.start(task, self.log_of(task))
        self.busy[worker] = task

    def _collect(self, worker: _Worker) -> None:
        task = self.busy.pop(worker)
        self.idle.append(worker)
        outcome = self.outcomes[task.key] = worker.outcome()
        if outcome.kind != "finished" or not worker.slot.reuse_worker:
            self._retire(self.idle.pop())
        if outcome.kind == "interrupted":
            self._stop()

    def _retire(self, worker: _Worker) -> None:
        worker.close()
        self.free.append(worker.slot)

    def _stop(self) -> None:
        self.waiting.clear()
        for worker in self.busy:
            worker.process.terminate()
