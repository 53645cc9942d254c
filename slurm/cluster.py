"""Runs tasks on SLURM, as job arrays joined by dependencies. The jobs outlive the process that submits them."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from slurm import commands
from slurm.backlog import Entry
from slurm.commands import NotQueued, SlurmError
from slurm.dispatch import Dispatcher
from slurm.executor import Executor, Outcome, Task, TaskKey, ignore
from slurm.profile import Resources
from slurm.states import Queue
from slurm.submissions import SubmissionLog

OWN_CODE = Path(__file__).parent.parent
LONGEST_TICK_SECONDS = 10


class SlurmExecutor(Executor):
    def __init__(
        self,
        submissions: SubmissionLog,
        resources: Callable[[str, Mapping[str, str]], Resources],
        supervisor: Path = OWN_CODE,
        say: Callable[[str], None] = ignore,
    ) -> None:
        """`resources` gives the request for a task's stage and labels. `supervisor` holds a copy of this package."""
        self.submissions, self.resources, self.supervisor, self.say = submissions, resources, supervisor, say
        self._cancelled_earlier: set[TaskKey] = set()  # while other jobs went on

    def has_gpu(self, stage: str, labels: Mapping[str, str]) -> bool:
        return self.resources(stage, labels).gpus > 0

    def submit(self, tasks: Sequence[Task]) -> None:
        """Queues what the site has room for. The jobs queue the rest as they end."""
        if not tasks:
            return
        with self.submissions.lock():
            self._add_to_backlog(tasks, self.submissions.queue())
            dispatcher = Dispatcher(self.submissions, self.submissions.queue_as_last_seen())
            dispatcher.dispatch(self.say)
        if waiting := dispatcher.queue.waiting:
            self.say(f"{len(waiting)} more will be queued as jobs end ({dispatcher.backlog.obstacle})")

    def _add_to_backlog(self, tasks: Sequence[Task], queue: Queue) -> None:
        """A task that already has a live job is attached to that job instead of being queued again."""
        states, waiting, backlog = queue.tasks, set(queue.waiting), queue.backlog
        if not queue.jobs:  # Nothing is working on the earlier tasks, so they were cancelled or given up.
            backlog.entries.clear()
        since, attached, new = self.submissions.next_number(), Counter[str](), set[TaskKey]()
        for task in tasks:
            entry = Entry.of(task, self.resources(task.key.stage, task.labels), self.supervisor, since)
            old, found = backlog.entries.get(task.key), states.get(task.key)
            is_live = found is not None and found.live and not found.is_superseded
            if found and found.job and is_live and task.key not in waiting and found.lacks_task_file:
                commands.cancel([found.job])
                is_live = False
            # After scancel, a job stays in the queue while it saves. If it is being requeued instead, the note
            # makes it leave the task to the new job.
            if found and found.job and is_live and not found.job.goes_on:
                found.note("superseded")
                is_live = False
            # An earlier job would not wait for a dependency that is queued only now.
            if found and is_live and new.isdisjoint(task.after):
                attached[task.key.stage] += 1
                if old is None and found.number is not None:
                    entry.since = found.number
                    backlog.append([entry])
                continue
            if old and task.key in waiting:
                entry.after += [key for key in old.after if key not in entry.after]
            backlog.append([entry])
            new.add(task.key)
        backlog.write()
        for stage, count in attached.items():
            self.say(f"{stage}: attached to {count} job(s) in the queue, which keep their profile and budget")

    def outcomes(self) -> dict[TaskKey, Outcome]:
        return {key: found.outcome() for key, found in self.submissions.latest().items() if not found.live}

    def wait(self, keys: Sequence[TaskKey], tick: Callable[[], None] = ignore) -> dict[TaskKey, Outcome]:
        """Ctrl-C only ends the waiting. The jobs go on.

        squeue is asked once in `poll_seconds`, as sites request. In between, the jobs' own notes show their ends.
        """
        if not keys:
            return {}
        poll = self.resources(keys[0].stage, {}).poll_seconds
        self.submissions.recent_seconds = math.inf  # `tick` shares this loop's answers from squeue.
        began = asked = time.monotonic()
        while True:
            is_due = time.monotonic() - asked >= poll
            if is_due or self._have_ended(keys, self.submissions.queue_as_last_seen()):
                asked = time.monotonic()
                if (outcomes := self._poll(keys)) is not None:
                    return outcomes
            tick()
            time.sleep(min(poll, LONGEST_TICK_SECONDS, 0.5 + (time.monotonic() - began) / 120))

    def _poll(self, keys: Sequence[TaskKey]) -> dict[TaskKey, Outcome] | None:
        """Returns the outcomes if the tasks have ended, and else queues what it can."""
        try:
            # Without the lock, a job that is just being submitted would look like one that has ended.
            with self.submissions.lock():
                queue = self.submissions.queue()
                if self._have_ended(keys, queue):
                    return self._outcomes(keys, queue)
                if not self._was_cancelled(queue):
                    self._cancelled_earlier = _cancelled(queue)
                    Dispatcher(self.submissions, queue).dispatch(self.say)
        except SlurmError as error:
            if isinstance(error, NotQueued) and not error.is_no_answer:
                raise
            self.say(f"warning: {error}; trying again")  # A controller that restarts has not lost the jobs.
            time.sleep(self.resources(keys[0].stage, {}).poll_seconds)
        return None

    def _have_ended(self, keys: Sequence[TaskKey], queue: Queue) -> bool:
        if any(queue.tasks[key].live for key in keys if key in queue.tasks):
            return False
        return set(queue.waiting).isdisjoint(keys) or self._was_cancelled(queue)

    def _was_cancelled(self, queue: Queue) -> bool:
        """Whether the user has just ended all jobs with scancel. The waiting tasks must not take their places."""
        return not any(job.goes_on for job in queue.jobs) and bool(
            _cancelled(queue) - self._cancelled_earlier
        )

    def _outcomes(self, keys: Sequence[TaskKey], queue: Queue) -> dict[TaskKey, Outcome]:
        self.submissions.close_if_idle(queue)
        return {
            key: queue.tasks[key].outcome() if key in queue.tasks else Outcome("interrupted") for key in keys
        }

    def cancel(self) -> int:
        """This cancels every job in the submission log, whichever process queued it."""
        return self.submissions.cancel()


def _cancelled(queue: Queue) -> set[TaskKey]:
    """The tasks whose jobs are ending or have ended for no reason of their own or of the site's."""
    stopped = {
        key: one for key, one in queue.served.items() if not (one.live and one.job and one.job.goes_on)
    }
    return (
        {key for key, one in stopped.items() if one.outcome().kind == "interrupted"}
        - queue.hopeless
        - queue.cut_off
    )
