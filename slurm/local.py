"""Runs tasks on this machine: in parallel in worker processes, or one by one in this process."""

import os
import pickle
import queue
import select
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slurm.executor import Executor, Outcome, Plan, Task, TaskKey, ignore
from slurm.job import COMPILER_CACHES, Job, collect_garbage_rarely
from slurm.secrets import redact_output

POLL_SECONDS = 0.25
TAKEN_RETRY_SECONDS = 2
# This ends a worker even if it hangs. Unlike SIGKILL, it shows that the task was cancelled and has not failed.
END_NOW = signal.SIGUSR1


@dataclass(frozen=True)
class Slot:
    """Room for one task at a time."""

    cpus: int = 1
    gpu: Mapping[str, str] | None = None  # The environment variables that give a task its GPU.


def python_environment(code: Path) -> dict[str, str]:
    """The environment of a child process that imports from `code`."""
    env = {name: value for name, value in os.environ.items() if name not in COMPILER_CACHES}
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, [str(code), env.get("PYTHONPATH")]))}


def _outcome(ending: str, cause: str, log: Path | None = None) -> Outcome:
    return Outcome("failed" if cause else "finished" if ending == "finished" else "interrupted", cause, log)


class InProcessExecutor(Executor):
    """Runs one task after another in this process, which suits tests and debuggers. An interrupted one ends all."""

    def __init__(self, job: Job | None = None) -> None:
        self.job = job
        self.outcomes: dict[TaskKey, Outcome] = {}
        self.is_stopping = False

    def run(self, plan: Plan, tick: Callable[[], None] = ignore) -> dict[TaskKey, Outcome]:
        while tasks := self.new_tasks(plan):
            for task in tasks:
                if self.is_stopping or self.lacks_a_need(task):
                    self.outcomes[task.key] = Outcome("interrupted")
                else:
                    self.end(task, _outcome(*(self.job or Job()).perform(partial(self.call, task))))
                tick()
        return self.outcomes

    def new_tasks(self, plan: Plan) -> list[Task]:
        wanted = () if self.is_stopping else plan(self.outcomes.get)
        return [task for task in wanted if task.key not in self.outcomes]

    def call(self, task: Task, job: Job) -> None:
        task.call(job)

    def lacks_a_need(self, task: Task) -> bool:
        return any(self.outcomes[key].kind != "finished" for key in task.needs if key in self.outcomes)

    def end(self, task: Task, outcome: Outcome) -> None:
        self.outcomes[task.key] = outcome
        self.is_stopping |= outcome.kind == "interrupted"


class _Worker:
    def __init__(self, slot: Slot, code: Path) -> None:
        self.slot, self.code = slot, code
        env = python_environment(code) | dict(slot.gpu or {})
        # -P keeps the working folder, which may hold a `baselines.py` of its own, off the import path.
        command = [sys.executable, "-P", "-u", "-m", __name__, str(slot.cpus)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
        assert self.process.stdin
        assert self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout

    def fileno(self) -> int:
        return self.replies.fileno()

    def start(self, task: Task, log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        with suppress(BrokenPipeError):  # `outcome` reports a worker that has died.
            pickle.dump((pickle.dumps(task.call), str(log)), self.requests)
            self.requests.flush()

    def outcome(self, log: Path) -> Outcome:
        ending, _, cause = self.replies.readline().decode(errors="replace").strip().partition(" ")
        if ending or (status := self.process.wait()) == -END_NOW:
            return _outcome(ending, cause, log)
        hint = " (perhaps the machine ran out of memory)" if status == -9 else ""
        return Outcome("failed", f"its process died with status {status}{hint}", log)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.replies.close()
        with suppress(BrokenPipeError):
            self.requests.close()


class LocalExecutor(InProcessExecutor):
    """Gives each task to a worker. Ctrl-C lets the running ones save and stop, and a second one kills them."""

    def __init__(
        self,
        slots: Callable[[], Sequence[Slot]],
        log_of: Callable[[TaskKey], Path],
        is_taken: Callable[[TaskKey], bool] = lambda _: False,
        say: Callable[[str], None] = ignore,
    ) -> None:
        """`is_taken` tells whether another process is doing a task's work. Such a task waits until it is not."""
        super().__init__()
        self.slots, self.log_of, self.is_taken, self.say = slots, log_of, is_taken, say
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, Task] = {}
        self._waiting: list[Task] = []
        self._free: deque[Slot] = deque()
        # The slots are chosen once, so that no timing decides how many threads a task gets.
        self._has_slots = False
        self._retry_at: dict[TaskKey, float] = {}
        self._stages_begun: set[str] = set()
        self._has_news = True  # Whether a task has ended since the plan was asked.

    def run(self, plan: Plan, tick: Callable[[], None] = ignore) -> dict[TaskKey, Outcome]:
        try:
            self._watch(plan, tick)
        except (KeyboardInterrupt, Exception):  # The running tasks may save first.
            self.is_stopping = True
            self._watch(plan, ignore)  # `tick` may be what has failed.
            raise
        finally:
            for worker in [*self._idle, *self._busy]:
                worker.close()
            self._idle, self._busy = [], {}
        return self.outcomes

    def _watch(self, plan: Plan, tick: Callable[[], None]) -> None:
        while True:
            if self.is_stopping:
                self.outcomes |= {task.key: Outcome("interrupted") for task in self._waiting}
                self._waiting = []
                for worker in self._busy:
                    worker.process.terminate()
            self._start_ready_tasks()
            if self._has_news and (self._idle or self._free or not self._busy):
                self._ask(plan)
            elif self._waiting or self._busy:
                for worker in select.select(list(self._busy), [], [], POLL_SECONDS)[0]:
                    self._collect(worker)
                tick()
            else:
                return

    def _ask(self, plan: Plan) -> None:
        """A slot is empty, and the tasks that have ended may have led to new ones."""
        self._has_news, tasks = False, self.new_tasks(plan)
        self.outcomes |= {task.key: Outcome("live") for task in tasks}
        if tasks and not self._has_slots:
            self._free, self._has_slots = deque(self.slots()), True
        self._waiting += tasks

    def end(self, task: Task, outcome: Outcome) -> None:
        super().end(task, outcome)
        self._has_news = True

    def _start_ready_tasks(self) -> None:
        for task in list(self._waiting):
            if not (self._idle or self._free):
                return
            before = (self.outcomes.get(key) for key in (*task.needs, *task.after))
            if Outcome("live") in before or time.monotonic() < self._retry_at.get(task.key, 0):
                continue
            if self.lacks_a_need(task):
                self.outcomes[task.key], self._has_news = Outcome("interrupted"), True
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
        if outcome.kind == "finished" and not self.is_stopping and self.is_taken(task.key):
            self._waiting.insert(0, task)  # Another process began this work just before the task did.
        else:
            self.end(task, outcome)

    def _retire(self, worker: _Worker) -> None:
        worker.close()
        self._free.append(worker.slot)


def _work(cpus: int) -> None:
    """A worker process. It runs the tasks that arrive on standard input, and dies with its parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    collect_garbage_rarely()
    job = Job(cpus=cpus)
    job.catch_signals()
    redact_output()
    replies = os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
    inbox: queue.SimpleQueue[tuple[bytes, str]] = queue.SimpleQueue()

    def receive() -> None:
        try:
            while True:
                inbox.put(pickle.load(sys.stdin.buffer))
        finally:  # The pipe closes however the parent ends, SIGKILL included, and on any POSIX system.
            os._exit(0)

    threading.Thread(target=receive, daemon=True).start()
    while True:
        call, log = inbox.get()
        with Path(log).open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        print(*job.perform(pickle.loads(call)), file=replies)


if __name__ == "__main__":
    _work(int(sys.argv[1]))
