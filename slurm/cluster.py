"""Runs tasks on SLURM, as job arrays joined by dependencies. The jobs outlive the process that submits them."""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from slurm import commands
from slurm.commands import SlurmError
from slurm.executor import Executor, Outcome, Task, TaskKey, ignore
from slurm.profile import Resources
from slurm.submissions import SubmissionLog

LONGEST_POLL_SECONDS = 30


class SlurmExecutor(Executor):
    def __init__(
        self,
        submissions: SubmissionLog,
        resources: Callable[[str, Mapping[str, str]], Resources],
        lock: Callable[[], AbstractContextManager[object]] = nullcontext,
        say: Callable[[str], None] = ignore,
    ) -> None:
        """`resources` gives the request for a task's stage and labels. `lock` keeps other submitters out."""
        self.submissions, self.resources, self.lock, self.say = submissions, resources, lock, say
        self._job_ids: dict[TaskKey, str] = {}
        self._arrays: dict[str, set[str]] = {}  # the ids of each array that this executor queued

    def has_gpu(self, stage: str, labels: Mapping[str, str]) -> bool:
        return self.resources(stage, labels).gpus > 0

    def submit(self, tasks: Sequence[Task]) -> None:
        """A task that already has a live job is attached to that job instead of being queued again."""
        if not tasks:
            return
        with self.lock():
            latest = self.submissions.latest()
            live = {key: found.job.id for key, found in latest.items() if found.job and found.live}
            queued: set[TaskKey] = set()
            for stage, of_stage in itertools.groupby(tasks, lambda task: task.key.stage):
                attached, new = {}, []
                for task in of_stage:
                    # An earlier job would not wait for a dependency that was queued just now.
                    if task.key in live and queued.isdisjoint(task.after):
                        attached[task.key] = live[task.key]
                    else:
                        new.append(task)
                        queued.add(task.key)
                if attached:
                    self._job_ids |= attached
                    self.say(
                        f"{stage}: attached to {len(attached)} job(s) in the queue, "
                        "which keep their profile and budget"
                    )
                if new:
                    self._queue(stage, new)

    def _queue(self, stage: str, tasks: Sequence[Task]) -> None:
        arrays: list[str] = []
        for resources, array in self._split_into_arrays(tasks):
            waits_for = {
                "afterok": self._ids_of(array[0].needs),
                "afterany": self._ids_of(key for task in array for key in task.after),
            }
            # SLURM limits each array by itself, so the arrays must take turns to keep one limit for all.
            if resources.max_jobs:
                waits_for["afterany"] += arrays[-1:]
            dependency = ",".join(":".join([kind, *ids]) for kind, ids in waits_for.items() if ids)
            script = self.submissions.script(stage, array[0].code, resources, dependency or None)
            ids = self.submissions.submit(script, array)
            self._job_ids.update(zip((task.key for task in array), ids, strict=True))
            arrays.append(_array_of(ids[0]))
            self._arrays[arrays[-1]] = set(ids)
        self.say(f"{stage}: queued {len(tasks)} job(s) as {', '.join(arrays)}")

    def _split_into_arrays(self, tasks: Sequence[Task]) -> list[tuple[Resources, list[Task]]]:
        """Groups the tasks that can share a script, and splits each group at the site's largest array."""
        groups: dict[object, tuple[Resources, list[Task]]] = {}
        for task in tasks:
            resources = self.resources(task.key.stage, task.labels)
            # An array waits for all that any of its tasks does, so it cannot hold a task and its dependency.
            within_stage = tuple(key for key in task.after if key.stage == task.key.stage)
            shared = (resources.model_dump_json(), task.code, task.needs, within_stage)
            _, group = groups.setdefault(shared, (resources, []))
            group.append(task)
        limit = commands.largest_array() if len(tasks) > 1 else 1
        return [
            (resources, group[first : first + limit])
            for resources, group in groups.values()
            for first in range(0, len(group), limit)
        ]

    def _ids_of(self, keys: Iterable[TaskKey]) -> list[str]:
        """An array's id stands for all of its jobs, which keeps the dependencies of a large grid short."""
        ids = {self._job_ids[key] for key in keys}
        whole_arrays = {array for array, members in self._arrays.items() if members <= ids}
        return sorted(whole_arrays | {one for one in ids if _array_of(one) not in whole_arrays})

    def outcomes(self) -> dict[TaskKey, Outcome]:
        return {key: found.outcome() for key, found in self.submissions.latest().items() if not found.live}

    def wait(self, keys: Sequence[TaskKey], tick: Callable[[], None] = ignore) -> dict[TaskKey, Outcome]:
        """Ctrl-C only ends the waiting. The jobs go on."""
        began = time.monotonic()
        while keys:
            try:
                latest = self.submissions.latest()
            except SlurmError as error:  # a controller that restarts has not lost the jobs
                self.say(f"warning: {error}; trying again")
                time.sleep(LONGEST_POLL_SECONDS)
                continue
            tick()
            if not any(latest[key].live for key in keys):
                with self.lock():
                    self.submissions.close_if_idle()
                return {key: latest[key].outcome() for key in keys}
            # Poll often at first, to suit short jobs, and then rarely, as sites ask.
            time.sleep(min(LONGEST_POLL_SECONDS, 1 + (time.monotonic() - began) / 60))
        return {}

    def cancel(self) -> int:
        """This cancels every job in the submission log, whichever process queued it."""
        with self.lock():
            return self.submissions.cancel()


def _array_of(job_id: str) -> str:
    return job_id.partition("_")[0]
