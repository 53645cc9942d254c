"""Runs a plan's tasks on SLURM, as job arrays joined by dependencies. The jobs outlive the process that submits them.

All of it is one step, `reconcile`, which gives a job to each wanted task that has none, as far as the queue has
room. A command takes that step when it starts and while it waits, and so does each job as it ends.
"""

import math
import os
import shutil
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from slurm import commands, secrets
from slurm.commands import NotQueued, QueuedJob, SlurmError
from slurm.executor import Executor, Outcome, Plan, Task, TaskKey, ignore
from slurm.job import run_rank
from slurm.locks import Busy, locked
from slurm.profile import Resources
from slurm.script import Sbatch
from slurm.states import Progress, Queue, Submission, SubmissionLog, Submitted, number_of

LONGEST_TICK_SECONDS = 10
SBATCH_TRIES = 3
# After an sbatch that gave no answer, the job is looked for after each of these pauses.
LOOK_AGAIN_SECONDS = [0, 2, 10, 30]
# The last job waits this long for room in the queue, since nothing would queue the rest once it has gone.
LAST_JOB_PAUSES = (2, 4, 8, 16, 30, 60, 60, 60, 60)
# A reconcile reads every task. While other jobs go on, ending jobs leave it out for this long for each task.
REST_SECONDS_A_TASK = 0.02


class SlurmExecutor(Executor):
    def __init__(
        self,
        log: SubmissionLog,
        resources: Callable[[str, Mapping[str, str]], Resources],
        name: str = "request",
        request: Callable[[], bytes] = lambda: b"{}",
        on_end: Sequence[str] = (),
        say: Callable[[str], None] = ignore,
    ) -> None:
        """`resources` gives what a task of that stage and those labels asks for.

        What `request` gives is stored under `name`. An ending job runs Python with the arguments `on_end`, which
        should make the plan again from that file, and call `after_job`.
        """
        self.log, self.resources, self.request, self.on_end, self.say = log, resources, request, on_end, say
        self.folder = log.requests / name
        self.queue, self.progress = Queue([], {}), Progress(since=0)
        self.tasks: dict[TaskKey, Task] = {}  # All that the plan has listed so far.
        self.waiting: dict[TaskKey, Task] = {}

    def start(self, plan: Plan) -> None:
        """Stores the request, and queues what fits. A task that has a live job is attached to that job."""
        with self.log.lock():
            self.queue = self.log.queue()
            if not self.queue.jobs:  # Then the earlier requests are done, or have been given up.
                self.log.drop_requests()
                self.queue.requests.clear()
            attached = {key: one for key, one in self.queue.newest.items() if one.goes_on}
            self.progress = Progress(since=self.log.next_number(), attached=set(map(str, attached)))
            self.folder.mkdir(parents=True, exist_ok=True)
            commands.write_atomically(self.folder / "request.json", self.request())
            self.reconcile(plan)
        kept = (key for key, one in attached.items() if key in self.tasks and not one.noted("superseded"))
        for stage, count in Counter(key.stage for key in kept).items():
            self.say(f"{stage}: attached to {count} job(s) in the queue, which keep their profile and budget")
        if self.waiting:
            self.say(f"{len(self.waiting)} more will be queued as jobs end ({self.progress.obstacle})")

    def run(self, plan: Plan, tick: Callable[[], None] = ignore) -> dict[TaskKey, Outcome]:
        self.start(plan)
        return self.wait(plan, tick)

    def wait(self, plan: Plan, tick: Callable[[], None] = ignore) -> dict[TaskKey, Outcome]:
        """Ctrl-C only ends the waiting. The jobs go on.

        squeue is asked once in `poll_seconds`, as sites request. In between, the jobs' own notes show their ends.
        """
        self.log.recent_seconds = math.inf  # `tick` shares this loop's answers from squeue.
        poll = min((self.resources(key.stage, {}).poll_seconds for key in self.tasks), default=0)
        began = asked = time.monotonic()
        while self.tasks:
            if time.monotonic() - asked >= poll or self._has_ended(self.log.queue_as_last_seen()):
                asked = time.monotonic()
                try:
                    if self._poll(plan):
                        break
                except SlurmError as error:
                    if isinstance(error, NotQueued) and not error.is_no_answer:
                        raise
                    self.say(f"warning: {error}; trying again")  # A controller that restarts keeps its jobs.
                    time.sleep(poll)
            tick()
            time.sleep(min(poll, LONGEST_TICK_SECONDS, 0.5 + (time.monotonic() - began) / 120))
        found = {key: self._submitted(key) for key in self.tasks}
        return {key: one.outcome() if one else Outcome("interrupted") for key, one in found.items()}

    def _has_ended(self, queue: Queue, counts_waiting: bool = True) -> bool:
        if counts_waiting and self.folder in queue.requests and queue.requests[self.folder].waiting:
            return False
        return not any(queue.newest[key].live for key in self.tasks if key in queue.newest)

    def _poll(self, plan: Plan) -> bool:
        """Reconciles unless the request was cancelled. Returns whether its tasks have ended."""
        # Without the lock, a job that is just being submitted would look like one that has ended.
        with self.log.lock():
            ended_before = {one.notes for one in self.queue.newest.values() if not (one.job and one.job.live)}
            is_open = self.refresh() and not self._was_cancelled(ended_before)
            if is_open:
                self.reconcile(plan)
            if not self._has_ended(self.queue, counts_waiting=is_open):
                return False
            if not any(one.live for _, one in self.queue.submissions):
                for folder in {one.folder for _, one in self.queue.submissions}:
                    (folder / "ended").touch()  # Later commands then need no SLURM.
            return True

    def _was_cancelled(self, ended_before: set[Path]) -> bool:
        """Whether the user has just ended all jobs with scancel. The waiting tasks must not take their places."""
        if any(job.goes_on for job in self.queue.jobs):
            return False
        just_ended = (key for key, one in self.queue.newest.items() if one.notes not in ended_before)
        return any(
            one.outcome().kind in ("live", "interrupted")
            and not self._is_void(one)
            and not self._lacks(one.needs)
            for one in filter(None, map(self._submitted, just_ended))
        )

    def refresh(self) -> bool:
        """Asks squeue, and reads what other processes have done. False if the request has been dropped."""
        self.queue = self.log.queue()
        self.progress = self.queue.requests.get(self.folder, self.progress)
        return self.folder in self.queue.requests

    def reconcile(self, plan: Plan) -> None:
        """Call it only under the log's lock. Raises `SlurmError` for a refusal that will not pass as jobs end."""
        self._arrays: dict[str, dict[str, int]] = defaultdict(dict)  # What it has queued, by stage and id.
        self.progress.obstacle = ""
        try:
            self._find_waiting(plan(self._outcome))
            self._fill_queue()
            # Superseded jobs are cancelled last, since they would reconcile again if this process were killed.
            if superseded := self._superseded_jobs():
                commands.cancel(superseded)
                self.queue = self.log.queue()
                self._fill_queue()
        except Exception as error:
            self.progress.obstacle = secrets.redacted(str(error))
            raise
        finally:
            self.progress.waiting, self.progress.time = _with_needs(self.waiting.values()), time.time()
            self.progress.write(self.folder / "progress.json")
            self.queue.requests[self.folder] = self.progress
            for stage, arrays in self._arrays.items():
                self.say(f"{stage}: queued {sum(arrays.values())} job(s) as {', '.join(arrays)}")

    # Which tasks need a job.

    def _submitted(self, key: TaskKey) -> Submitted | None:
        """The task's submission for this request. One that ended before the request was made does not count."""
        one = self.queue.newest.get(key)
        counts = one and (number_of(one.folder) >= self.progress.since or str(key) in self.progress.attached)
        return one if counts else None

    def _is_void(self, one: Submitted) -> bool:
        """Whether its task needs another job. SLURM cancels a job when the site kills one that it needs."""
        needed = filter(None, map(self._submitted, one.needs))
        return one.noted("superseded") or one.killed_by_site or any(map(self._is_void, needed))

    def _outcome(self, key: TaskKey) -> Outcome | None:
        if (one := self._submitted(key)) is None:
            return None
        return Outcome("live") if self._is_void(one) else one.outcome()

    def _lacks(self, needs: Iterable[TaskKey]) -> bool:
        return any(one.kind in ("failed", "interrupted") for one in filter(None, map(self._outcome, needs)))

    def _find_waiting(self, tasks: Sequence[Task]) -> None:
        self.tasks |= {task.key: task for task in tasks}
        self.waiting, failed = {}, dict[TaskKey, Task]()
        self._killed: dict[TaskKey, Submitted] = {}
        for task in tasks:
            if not failed.keys().isdisjoint(task.needs) or self._lacks(task.needs):
                failed[task.key] = task
                continue
            own = self._submitted(task.key)
            # Its job would not wait for a dependency that is queued only now. A cancelled one stays cancelled.
            is_early = not self.waiting.keys().isdisjoint([*task.needs, *task.after])
            if own and not self._is_void(own) and not (is_early and own.outcome().kind != "interrupted"):
                continue
            self.waiting[task.key] = task
            if own and own.killed_by_site:
                self._killed[task.key] = own
            if (old := self.queue.newest.get(task.key)) and (own or old.live):
                old.note("superseded")  # If that job starts again, it skips the task.
        self.progress.tasks, self.progress.dependency_failed = len(tasks), _with_needs(failed.values())

    def _superseded_jobs(self) -> list[QueuedJob]:
        pending = [one for _, one in self.queue.submissions if one.job and one.job.state == "PENDING"]
        in_use = {one.job for one in pending if not one.noted("superseded")}
        return list({one.job for one in pending if one.job and one.job not in in_use})

    # How many of them fit the queue.

    def _asked(self, task: Task) -> Resources:
        return self.resources(task.key.stage, task.labels)

    def _fill_queue(self) -> None:
        while group := self._next_group():
            asked = self._asked(group[0])
            jobs = min(asked.jobs_for(len(group)), self._room(group[0]))
            if jobs > 1:
                settings = commands.configuration(asked.cluster.partition(",")[0])
                jobs = min(jobs, max(1, int(settings.get("MaxArraySize", 1000))))
            # Where the limit is unknown, halving the array finds what fits.
            while jobs > 0 and not self._try_to_queue(group[: jobs * asked.tasks_per_job], jobs):
                jobs = min(jobs // 2, self._room(group[0]))
            if jobs <= 0:
                self.progress.obstacle = self.progress.obstacle or "waiting for room in the queue"
                return
        self.progress.obstacle = "waiting for jobs on another cluster" if self.waiting else ""

    def _next_group(self) -> list[Task]:
        """The first waiting task that can be queued, and those that can share its script."""
        group: list[Task] = []
        for task in self.waiting.values():
            fits = not group or self._script_inputs(task) == self._script_inputs(group[0])
            has_turn = fits and self.waiting.keys().isdisjoint([*task.needs, *task.after])
            if has_turn and self._cluster_for(task) is not None:
                group.append(task)
        if group and self._asked(group[0]).tasks_per_job > 1:
            group.sort(key=lambda task: -task.length)
        return group

    def _script_inputs(self, task: Task) -> object:
        return task.key.stage, self._asked(task), task.code, task.needs, self._avoided(task)

    def _avoided(self, task: Task) -> str:
        """The nodes on which the task's last job had a fault."""
        with suppress(KeyError, FileNotFoundError):
            return (self._killed[task.key].notes / "again").read_text().strip()
        return ""

    def _jobs_of(self, keys: Iterable[TaskKey]) -> list[QueuedJob]:
        found = map(self.queue.newest.get, keys)
        return list(dict.fromkeys(one.job for one in found if one and one.job and one.live))

    def _of_stage(self, stage: str) -> list[QueuedJob]:
        queued = (key for key in self.queue.newest if key not in self.waiting)
        return self._jobs_of(key for key in queued if key.stage == stage)

    def _cluster_for(self, task: Task) -> str | None:
        """None while the task depends on a job of another cluster, since SLURM's dependencies cannot span two."""
        asked = self._asked(task).cluster
        taken = {job.cluster or commands.own_cluster() for job in self._jobs_of([*task.needs, *task.after])}
        # With a list, sbatch would choose for each job. It chooses once, and all later jobs follow the first.
        taken = taken or {job.cluster for job in self.queue.jobs[:1] if job.cluster in asked.split(",")}
        if not taken:
            return asked
        is_allowed = len(taken) == 1 and (not asked or taken <= set(asked.split(",")))
        return taken.pop() if is_allowed else None

    def _room(self, task: Task) -> int:
        """How many jobs to try for at once."""
        asked, in_queue = self._asked(task), sum(job.goes_on for job in self.queue.jobs)
        room = sys.maxsize if asked.submit_limit is None else asked.submit_limit - in_queue
        if self.progress.seen_limit is not None:
            # The user's other jobs count too, so there may be more room than there was. One more job tests that.
            room = min(room, max(1, self.progress.seen_limit - in_queue))
        # Arrays take turns under max_jobs. So wait for room, because small arrays would run one after another.
        if asked.max_jobs and (room < len(self.waiting) or task.key in self._killed):
            room = min(room, asked.max_jobs - len(self._of_stage(task.key.stage)))
        return room

    # One call of sbatch.

    def _try_to_queue(self, tasks: Sequence[Task], jobs: int, tries: int = SBATCH_TRIES) -> bool:
        """Queues the tasks as one array. False if the site's limit on queued jobs leaves no room for it."""
        cluster = self._cluster_for(tasks[0]) or ""
        try:
            self._arrays[tasks[0].key.stage][self._submit(tasks, jobs, cluster)] = len(tasks)
        except NotQueued as error:
            if error.is_no_answer and tries > 1:
                return self._try_to_queue(tasks, jobs, tries - 1)
            is_our_own_doing = error.may_be_submit_limit and (jobs > 1 or self.queue.jobs)
            if not is_our_own_doing and not commands.is_full_queue(error, cluster):
                raise
            self.progress.obstacle = f"waiting for room in the queue, as {error}"
            self.progress.seen_limit = sum(job.goes_on for job in self.queue.jobs) + jobs - 1
            return False
        for task in tasks:
            del self.waiting[task.key]
        self.queue = self.log.queue_as_last_seen()
        return True

    def _dependency(self, tasks: Sequence[Task], jobs: int, cluster: str) -> str:
        # An array waits for all that any of its tasks does. A job that the site has killed may still be saving.
        killed = (task.key for task in tasks if task.key in self._killed)
        after = self._jobs_of([*(key for task in tasks for key in task.after), *killed])
        # SLURM limits each array by itself, so the arrays must take turns to keep one limit for all.
        most = self._asked(tasks[0]).max_jobs
        if most and len(others := self._of_stage(tasks[0].key.stage)) + jobs > most:
            after += others
        here = {job for job in after if not cluster or job.cluster in ("", *cluster.split(","))}
        # An array's id stands for all of its jobs, which keeps the dependencies of a large grid short.
        partly = {job.name for job in self.queue.jobs if job not in here}
        ids = {
            "afterok": [job.id for job in self._jobs_of(tasks[0].needs)],
            "afterany": sorted({job.id if job.name in partly else job.id.partition("_")[0] for job in here}),
        }
        return ",".join(":".join([kind, *found]) for kind, found in ids.items() if found)

    def _submit(self, tasks: Sequence[Task], jobs: int, cluster: str) -> str:
        """Returns the array's id. Its record comes first, so that it is known whatever happens to this process."""
        first, asked = tasks[0], self._asked(tasks[0])
        excluded = {"exclude": avoided} if (avoided := self._avoided(first)) else {}
        asked = asked.model_copy(update={"cluster": cluster, "sbatch": asked.sbatch | excluded})
        dependency = self._dependency(tasks, jobs, cluster)
        sbatch = Sbatch(self.log, first.key.stage, asked, first.code, self.on_end, dependency)
        sbatch.folder.mkdir(parents=True)
        self.log.idle_folder.mkdir(exist_ok=True)
        for index, task in enumerate(tasks):
            if task.key in self._killed:
                _carry_retry_counts(self._killed[task.key].notes, sbatch.folder / "notes" / str(index))
        record = Submission(
            name=sbatch.parameters["job_name"],
            ledger=str(self.log.folder),
            keys=[str(task.key) for task in tasks],
            needs=list(map(str, first.needs)),
            per_job=asked.tasks_per_job,
            cluster=cluster or commands.own_cluster(),
            id=None,
        )
        record.write(sbatch.folder / "tasks.json")
        error = SlurmError("sbatch printed no job id, and the job is not in the queue")
        try:
            sbatch.map_array(run_rank, [task.call for task in tasks])
        except SlurmError as refusal:
            error = refusal
        job_id, named = sbatch.answer or self._look_for(record, sbatch.folder, error)
        record.id, record.cluster = job_id, named or record.cluster
        record.write(sbatch.folder / "tasks.json")
        return job_id

    def _look_for(self, record: Submission, folder: Path, error: SlurmError) -> tuple[str, str]:
        """Searches the queue by name. Even a refusal may come from a wrapper that failed after queueing the job."""
        pauses = LOOK_AGAIN_SECONDS if error.is_no_answer else [0]
        is_surely_absent = not error.is_no_answer
        for pause in [] if error.may_be_submit_limit else pauses:
            time.sleep(pause)
            try:
                self.log.ask()
            except SlurmError:
                is_surely_absent = False
            if job := self.log.seen.get((record.name, 0)):
                return job.id.partition("_")[0], job.cluster
        if is_surely_absent:
            shutil.rmtree(folder)
        else:
            # The job may yet appear. The record keeps it known, and the note keeps it from running beside a retry.
            for index in range(len(record.keys)):
                Submitted(folder, index, record.time, None).note("superseded")
        raise NotQueued(f"sbatch did not queue {record.name}: {error}")


def _with_needs(tasks: Iterable[Task]) -> dict[str, list[str]]:
    return {str(task.key): list(map(str, task.needs)) for task in tasks}


def _carry_retry_counts(old: Path, new: Path) -> None:
    new.mkdir(parents=True)
    for name in ("attempts-without-progress", "faults", "stalls"):
        with suppress(FileNotFoundError):
            shutil.copyfile(old / name, new / name)


def _has_successor(queue: Queue) -> bool:
    """Whether a job is left that will reconcile as it ends."""
    going_on = (one for _, one in queue.submissions if one.goes_on)
    return any(not (one.noted("again") or one.noted("superseded")) for one in going_on)


def after_job(log: SubmissionLog, reopen: Callable[[Path], tuple[SlurmExecutor, Plan] | None]) -> None:
    """An ending job calls this. `reopen` gets each request's file, and returns None if this job cannot serve it."""
    requests = log.progress()
    is_resting = all(time.time() < one.time + REST_SECONDS_A_TASK * one.tasks for one in requests.values())
    if is_resting and os.environ.get("JOB_NEEDS_SUCCESSOR") == "0":
        with suppress(SlurmError):
            if _has_successor(SubmissionLog(log.folder, newest=10).queue()):
                return
    # The latest command goes first, so that its profile and budget hold for the tasks that several ask for.
    served = list(filter(None, (reopen(folder / "request.json") for folder in reversed(requests))))

    def leaves_tasks_behind() -> bool:
        with log.lock():
            found = [_reconcile_stored(executor, plan) for executor, plan in served]
        return any(found)

    if leaves_tasks_behind():
        # Only one job waits. The others leave, which makes the room that it waits for.
        with suppress(Busy), locked(log.folder.with_name("last-job.lock"), patience=0):
            for pause in LAST_JOB_PAUSES:
                time.sleep(pause)
                if not leaves_tasks_behind():
                    return


def _reconcile_stored(executor: SlurmExecutor, plan: Plan) -> bool:
    """Returns whether tasks may be left that no other job will queue."""
    try:
        if not executor.refresh():
            return False
        executor.reconcile(plan)
    except Exception as error:  # One request's fault must not hold up the others.
        print(f"the missing tasks could not be queued from this node: {error}")
        return isinstance(error, SlurmError) and error.is_no_answer
    return bool(executor.waiting) and not _has_successor(executor.queue)
