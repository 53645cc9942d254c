"""Gives jobs to the backlog's waiting tasks, as far as the site's queue has room.

A command does this when it submits and while it waits. So does each job as it ends, by `python -m slurm.dispatch`,
which keeps the work going when no command is waiting.
"""

import itertools
import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from slurm import commands, secrets
from slurm.backlog import Entry
from slurm.commands import NotQueued, QueuedJob, SlurmError
from slurm.executor import TaskKey
from slurm.locks import Busy, locked
from slurm.states import Queue, Submitted
from slurm.submissions import SubmissionLog

SBATCH_TRIES = 3
# The last job waits this long for room in the queue, since nothing would queue the rest once it has gone.
LAST_JOB_PAUSES = (2, 4, 8, 16, 30, 60, 60, 60, 60)


class Dispatcher:
    """Use it only while holding the submission log's lock."""

    def __init__(self, log: SubmissionLog, queue: Queue) -> None:
        self.log, self.queue, self.backlog = log, queue, queue.backlog
        self._arrays: dict[str, list[str]] = defaultdict(list)  # what it has queued, by stage

    def _save(self) -> None:
        self.backlog.write()
        self.queue = self.log.queue_as_last_seen()

    def dispatch(self, say: Callable[[str], None]) -> None:
        """Raises `SlurmError` for a refusal that will not pass as jobs end."""
        if not self.queue.waiting:
            return
        self._renew_cut_off_tasks()
        before = Counter(key.stage for key in self.queue.waiting)
        try:
            self._fill_queue()
            # Superseded jobs are cancelled last, since they would dispatch again if this process were killed.
            if superseded := self._superseded_jobs():
                commands.cancel(superseded)
                self.queue = self.log.queue()
                self._fill_queue()
        except SlurmError as error:
            self.backlog.obstacle = str(error)
            raise
        finally:
            self._save()
            queued = before - Counter(key.stage for key in self.queue.waiting)
            for stage, arrays in self._arrays.items():
                say(f"{stage}: queued {queued[stage]} job(s) as {', '.join(arrays)}")

    def _renew_cut_off_tasks(self) -> None:
        """Asks for new jobs for them and for their dependents, whose present jobs wait for the old ones."""
        renewed: set[TaskKey] = set()
        for key, entry in self.backlog.entries.items():
            if (old := self.queue.served.get(key)) is None:
                continue
            # SLURM cancels a job whose need has not finished. Any other cancelled job was the user's choice.
            lost_a_need = not renewed.isdisjoint(entry.needs)
            runs_too_early = not renewed.isdisjoint(entry.after) and (
                old.live or old.outcome().kind == "finished"
            )
            if key in self.queue.cut_off or lost_a_need or runs_too_early:
                renewed.add(key)
                entry.since = self.log.next_number()
        self._save()
        for key in renewed:
            self.queue.newest[key].note("superseded")

    def _superseded_jobs(self) -> list[QueuedJob]:
        pending = [one for _, one in self.queue.submissions if one.job and one.job.state == "PENDING"]
        in_use = {one.job for one in pending if not one.is_superseded}
        return list({one.job for one in pending if one.job and one.job not in in_use})

    def _fill_queue(self) -> None:
        while group := self._next_group():
            resources = group[0].resources
            wanted = math.ceil(len(group) / resources.tasks_per_job)
            jobs = min(wanted, self._room(group[0]))
            if jobs > 1:
                jobs = min(jobs, commands.largest_array(resources.cluster.partition(",")[0]))
            # Where the limit is unknown, halving the array finds what fits.
            while jobs > 0 and not self._try_to_queue(group[: jobs * resources.tasks_per_job], jobs):
                jobs = min(jobs // 2, self._room(group[0]))
            if jobs <= 0:
                self.backlog.obstacle = self.backlog.obstacle or "waiting for room in the queue"
                return
        self.backlog.obstacle = ""
        if not all(_has_hidden_values(self.backlog.entries[key]) for key in self.queue.waiting):
            self.backlog.obstacle = "only another command's jobs have their secrets and set-up lines"
            if not self.queue.jobs:
                raise NotQueued(f"some tasks have no job, and {self.backlog.obstacle}: repeat that command")

    def _next_group(self) -> list[Entry]:
        """The first waiting task that can be queued, and those of its stage that can share its script."""
        waiting, earlier, ready = set(self.queue.waiting), set[TaskKey](), []
        for key, entry in self.backlog.entries.items():
            if key in waiting:
                has_turn = earlier.isdisjoint([*entry.needs, *entry.after])
                if has_turn and _has_hidden_values(entry) and self._cluster_for(entry) is not None:
                    ready.append(entry)
                earlier.add(key)
        group = [entry for entry in ready if self._script_inputs(entry) == self._script_inputs(ready[0])]
        if group and group[0].resources.tasks_per_job > 1:
            group.sort(key=lambda entry: -entry.length)
        return group

    def _script_inputs(self, entry: Entry) -> object:
        return entry.key.stage, entry.request, entry.code, entry.supervisor, entry.needs, self._avoided(entry)

    def _avoided(self, entry: Entry) -> str:
        """The nodes on which the task's last job had a fault."""
        with suppress(KeyError, FileNotFoundError):
            return (self._predecessors([entry])[entry.key].notes / "again").read_text().strip()
        return ""

    def _predecessors(self, entries: Iterable[Entry]) -> dict[TaskKey, Submitted]:
        """The submissions that the site cut off, and that the tasks' next jobs continue."""
        found = {entry.key: self.queue.newest.get(entry.key) for entry in entries}
        return {key: old for key, old in found.items() if old and old.is_superseded and old.was_cut_off}

    def _jobs_of(self, keys: Iterable[TaskKey]) -> list[QueuedJob]:
        found = (self.queue.newest.get(key) for key in keys if key not in self.queue.hopeless)
        return list(dict.fromkeys(one.job for one in found if one and one.job and one.live))

    def _cluster_for(self, entry: Entry) -> str | None:
        """None while the task depends on a job of another cluster, since SLURM's dependencies cannot span two."""
        asked: str = entry.request["cluster"]
        taken = {job.cluster or commands.own_cluster() for job in self._jobs_of([*entry.needs, *entry.after])}
        # With a list, sbatch would choose for each job. It chooses once, and all later jobs follow the first.
        taken = taken or {job.cluster for job in self.queue.jobs[:1] if job.cluster in asked.split(",")}
        if not taken:
            return asked
        is_allowed = len(taken) == 1 and (not asked or taken <= set(asked.split(",")))
        return taken.pop() if is_allowed else None

    def _of_stage(self, stage: str) -> list[QueuedJob]:
        return self._jobs_of(key for key in self.queue.served if key.stage == stage)

    def _room(self, entry: Entry) -> int:
        """How many jobs to try for at once."""
        resources, in_queue = entry.resources, sum(job.goes_on for job in self.queue.jobs)
        room = sys.maxsize if resources.submit_limit is None else resources.submit_limit - in_queue
        if self.backlog.seen_limit is not None:
            # The user's other jobs count too, so there may be more room than there was. One more job tests that.
            room = min(room, max(1, self.backlog.seen_limit - in_queue))
        # Arrays take turns under max_jobs. Small ones would then run one by one, so they wait in the backlog.
        comes_piecemeal = room < len(self.queue.waiting) or self._predecessors([entry])
        if resources.max_jobs and comes_piecemeal:
            room = min(room, resources.max_jobs - len(self._of_stage(entry.key.stage)))
        return room

    def _try_to_queue(self, entries: Sequence[Entry], jobs: int) -> bool:
        """Queues the tasks as one array. False if the site's limit on queued jobs leaves no room for it."""
        cluster = self._cluster_for(entries[0]) or ""
        for tries in itertools.count(1):
            try:
                self._submit(entries, jobs, cluster)
            except NotQueued as error:
                if error.is_no_answer and tries < SBATCH_TRIES:
                    continue
                is_our_own_doing = error.may_be_submit_limit and (jobs > 1 or self.queue.jobs)
                if not is_our_own_doing and not commands.is_full_queue(error, cluster):
                    raise
                self.backlog.obstacle = f"waiting for room in the queue, as {error}"
                self.backlog.seen_limit = sum(job.goes_on for job in self.queue.jobs) + jobs - 1
                return False
            break
        self.queue = self.log.queue_as_last_seen()
        return True

    def _submit(self, entries: Sequence[Entry], jobs: int, cluster: str) -> None:
        first, before = entries[0], self._predecessors(entries)
        resources, stage = first.resources, first.key.stage
        if avoided := self._avoided(first):
            resources = resources.model_copy(update={"sbatch": resources.sbatch | {"exclude": avoided}})
        # An array waits for all that any of its tasks does. A job that was cut off may still be saving.
        after = self._jobs_of([*(key for entry in entries for key in entry.after), *before])
        # SLURM limits each array by itself, so the arrays must take turns to keep one limit for all.
        if resources.max_jobs and len(others := self._of_stage(stage)) + jobs > resources.max_jobs:
            after += others
        ids = {
            "afterok": [job.id for job in self._jobs_of(first.needs)],
            "afterany": self._ids_of(after, cluster),
        }
        dependency = ",".join(":".join([kind, *found]) for kind, found in ids.items() if found)
        script = self.log.script(
            stage, Path(first.code), Path(first.supervisor), resources, dependency or None
        )
        self._arrays[stage].append(self.log.submit(script, entries, cluster, before))

    def _ids_of(self, jobs: Sequence[QueuedJob], cluster: str) -> list[str]:
        """An array's id stands for all of its jobs, which keeps the dependencies of a large grid short."""
        here = {job for job in jobs if not cluster or job.cluster in ("", *cluster.split(","))}
        partly = {job.name for job in self.queue.jobs if job not in here}
        return sorted({job.id if job.name in partly else job.id.partition("_")[0] for job in here})


def _has_hidden_values(entry: Entry) -> bool:
    return secrets.are_at_hand(str(entry.request))


def _dispatch_once(log: SubmissionLog) -> bool:
    """Returns whether tasks may be left that no other job will queue."""
    with log.lock():
        if not log.backlog_file.exists():  # `cancel` has removed it.
            return False
        try:
            dispatcher = Dispatcher(log, log.queue())
            dispatcher.dispatch(print)
        except SlurmError as error:
            if not error.is_no_answer:
                raise
            print(f"{error}; trying again")
            return True
    queue = dispatcher.queue
    will_run = set(queue.served) - queue.hopeless - queue.cut_off
    return bool(queue.waiting) and not any(queue.served[key].live for key in will_run)


def main() -> None:
    log = SubmissionLog(Path(sys.argv[1]))
    try:
        if not _dispatch_once(log):
            return
        # Only one job waits. The others leave, which makes the room that it waits for.
        with suppress(Busy), locked(log.folder.with_name("last-job.lock"), patience=0):
            for pause in LAST_JOB_PAUSES:
                time.sleep(pause)
                if not _dispatch_once(log):
                    return
    except SlurmError as error:
        sys.exit(f"the waiting tasks could not be queued from this node: {error}")


if __name__ == "__main__":
    main()
