"""Runs tasks in parallel on this machine, each in a worker process."""

import os
import pickle
import select
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm.executor import Executor, Outcome, Task, TaskKey, ignore
from slurm.job import COMPILER_CACHES

POLL_SECONDS = 0.25
TAKEN_RETRY_SECONDS = 2
# This ends a worker even if it hangs. Unlike SIGKILL, it shows that the task was cancelled and has not failed.
END_NOW = signal.SIGUSR1


@dataclass(frozen=True)
class Slot:
    """Room for one task at a time."""

    cpus: int = 1
    gpu: Mapping[str, str] | None = None  # The environment variables that give a task its GPU.


class _Worker:
    def __init__(self, slot: Slot, code: Path) -> None:
        self.slot, self.code = slot, code
        path = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
        env = {name: value for name, value in os.environ.items() if name not in COMPILER_CACHES}
        env |= {**(slot.gpu or {}), "PYTHONPATH": path}
        # -P keeps the working folder, which may hold a `baselines.py` of its own, off the import path.
        command = [sys.executable, "-P", "-u", "-m", "slurm.worker", str(slot.cpus)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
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

    def outcome(self, log: Path) -> Outcome:
        kind, _, cause = self.replies.readline().decode(errors="replace").strip().partition(" ")
        if kind in ("finished", "interrupted", "failed"):
            return Outcome(kind, cause, log)  # type: ignore[arg-type]
        if (status := self.process.wait()) == -END_NOW:
            return Outcome("interrupted", log=log)
        hint = " (perhaps the machine ran out of memory)" if status == -9 else ""
        return Outcome("failed", f"its process died with status {status}{hint}", log)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.replies.close()
        with suppress(BrokenPipeError):
            self.requests.close()


class LocalExecutor(Executor):
    """Tasks run only during `wait`. When one of them is interrupted, all the others are cancelled."""

    def __init__(
        self,
        slots: Sequence[Slot],
        log_of: Callable[[TaskKey], Path],
        is_taken: Callable[[TaskKey], bool] = lambda _: False,
        say: Callable[[str], None] = ignore,
    ) -> None:
        """`is_taken` tells whether another process is doing a task's work. Such a task waits until it is not."""
        self.slots, self.log_of, self.is_taken, self.say = slots, log_of, is_taken, say
        self._free = deque(slots)
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, Task] = {}
        self._waiting: list[Task] = []
        self._retry_at: dict[TaskKey, float] = {}
        self._outcomes: dict[TaskKey, Outcome] = {}
        self._stages_begun: set[str] = set()
        self._stopping = False

    def has_gpu(self, stage: str, labels: Mapping[str, str]) -> bool:
        return self.slots[0].gpu is not None

    def submit(self, tasks: Sequence[Task]) -> None:
        self._stopping = False
        self._waiting += tasks
        for task in tasks:
            self._outcomes.pop(task.key, None)

    def outcomes(self) -> dict[TaskKey, Outcome]:
        return dict(self._outcomes)

    def wait(self, keys: Sequence[TaskKey], tick: Callable[[], None] = ignore) -> dict[TaskKey, Outcome]:
        """Runs all submitted tasks. Ctrl-C lets the running ones save and stop, and a second one kills them."""
        try:
            self._run_all(tick)
        except KeyboardInterrupt:
            self.cancel()
            self._run_all(tick)
            raise
        finally:
            for worker in [*self._idle, *self._busy]:
                self._retire(worker)
            self._idle, self._busy = [], {}
        return {key: self._outcomes[key] for key in keys}

    def cancel(self) -> int:
        count = len(self._waiting) + len(self._busy)
        self._stopping = True
        self._outcomes |= {task.key: Outcome("interrupted") for task in self._waiting}
        self._waiting = []
        for worker in self._busy:
            worker.process.terminate()
        return count

    def _run_all(self, tick: Callable[[], None]) -> None:
        while self._waiting or self._busy:
            self._start_ready_tasks()
            for worker in select.select(list(self._busy), [], [], POLL_SECONDS)[0]:
                self._collect(worker)
            tick()

    def _start_ready_tasks(self) -> None:
        for task in list(self._waiting):
            if not (self._idle or self._free):
                return
            has_turn = all(key in self._outcomes for key in (*task.needs, *task.after))
            if not has_turn or time.monotonic() < self._retry_at.get(task.key, 0):
                continue
            if any(self._outcomes[key].kind != "finished" for key in task.needs):
                self._outcomes[task.key] = Outcome("interrupted")
            elif self.is_taken(task.key):
                self._retry_at[task.key] = time.monotonic() + TAKEN_RETRY_SECONDS
                continue
            else:
                self._start(task)
            self._waiting.remove(task)

    def _start(self, task: Task) -> None:
        if (stage := task.key.stage) not in self._stages_begun:
            self._stages_begun.add(stage)
            self.say(f"{stage}: running {sum(other.key.stage == stage for other in self._waiting)} job(s)")
        if self._idle and self._idle[-1].code == task.code:
            worker = self._idle.pop()
        else:
            if not self._free:
                self._retire(self._idle.pop())
            worker = _Worker(self._free.popleft(), task.code)
        self._busy[worker] = task
        worker.start(task, self.log_of(task.key))

    def _collect(self, worker: _Worker) -> None:
        task = self._busy[worker]
        outcome = worker.outcome(self.log_of(task.key))
        del self._busy[worker]
        # Keeping a worker saves the next task's imports. On a GPU, a task could leave state behind.
        if outcome.kind == "finished" and worker.slot.gpu is None:
            self._idle.append(worker)
        else:
            self._retire(worker)
        if outcome.kind == "finished" and not self._stopping and self.is_taken(task.key):
            self._waiting.insert(0, task)  # another process began this work just before the task did
            return
        self._outcomes[task.key] = outcome
        if outcome.kind == "interrupted":
            self.cancel()

    def _retire(self, worker: _Worker) -> None:
        worker.close()
        self._free.append(worker.slot)
