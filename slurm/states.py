"""The state of each task, from the records of what was submitted, the jobs' notes and squeue's answer."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from slurm import commands
from slurm.commands import QueuedJob, SlurmError
from slurm.executor import Outcome, TaskKey
from slurm.locks import locked
from slurm.secrets import redacted

FORMAT = 1
_ERROR_LINE = re.compile(r"error|not found|no such file|denied|cancelled", re.IGNORECASE)
# These lines only say that a rank has ended, and not why.
_ECHO_LINE = re.compile(r"supervisor:|srun: (?!error|fatal)|srun: error: \S+: tasks? [\d,-]+:")
# From SLURM 25.05 on, the step daemon's lines begin with a time instead of its name.
_LINE_OF_SLURM = re.compile(r"srun:|slurmstepd|\[\d{4}-\d\d-\d\dT[\d:.+-]+\] error:")


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True)

    format: int = Field(default=FORMAT, le=FORMAT)
    time: float = Field(default_factory=time.time)

    @classmethod
    def read(cls, path: Path, remedy: str) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            if (first := error.errors()[0])["loc"] == ("format",):
                newer = f"{path} has format {first['input']}, and this release reads up to {FORMAT}"
                raise SlurmError(f"{newer}: upgrade") from None
            raise SlurmError(f"{path} is damaged: {remedy}") from None

    def write(self, path: Path) -> None:
        commands.write_atomically(path, self.model_dump_json(indent=1).encode())


class Submission(_Record):
    """One call of sbatch."""

    name: str
    ledger: str  # The log that it was made in, so that a copy of a folder never claims the original's jobs.
    keys: list[str]
    needs: list[str] = []
    user: int = Field(default_factory=os.getuid)
    per_job: int = 1
    cluster: str = ""
    id: str | None = ""  # None until sbatch has answered.


class Progress(_Record):
    """How far a request has come, as the last reconcile found."""

    # A submission counts for the request if it has this number or a later one, or if its task was live at first.
    since: int
    attached: set[str] = set()
    tasks: int = 0
    # The tasks that have no job, each with those that it needs.
    waiting: dict[str, list[str]] = {}
    dependency_failed: dict[str, list[str]] = {}
    obstacle: str = ""  # Why tasks are waiting, in the site's words.
    seen_limit: int | None = None  # The most jobs of ours that fit the queue, going by the last refusal.


@dataclass(frozen=True)
class Submitted:
    """One submission of one task. A task that has none yet stands in with its request's folder."""

    folder: Path
    index: int
    time: float
    job: QueuedJob | None  # None once SLURM has forgotten it.
    per_job: int = 1
    needs: tuple[TaskKey, ...] = ()

    @cached_property
    def notes(self) -> Path:
        return self.folder / "notes" / str(self.index)

    def note(self, name: str) -> None:
        self.notes.mkdir(parents=True, exist_ok=True)
        (self.notes / name).touch()

    def noted(self, name: str) -> bool:
        return (self.notes / name).exists()

    @cached_property
    def live(self) -> bool:
        """A job notes when a task has ended, which is sooner than squeue is asked again."""
        return self.job is not None and self.job.live and not self.noted("ended")

    @property
    def goes_on(self) -> bool:
        """After scancel, a job stays live while it saves."""
        return self.live and self.job is not None and self.job.goes_on

    @property
    def _job_log(self) -> Path | None:
        own_name = re.compile(rf"\d+(_{self.index // self.per_job})?_0_log\.out")
        logs = sorted(self.folder.glob("*_log.out"))
        return next((log for log in logs if own_name.fullmatch(log.name)), None)

    @property
    def log(self) -> Path | None:
        own = self.folder / f"task-{self.index}.log"
        return own if self.per_job > 1 and own.exists() else self._job_log

    @property
    def has_started(self) -> bool:
        return any(self.notes.glob("*/started"))

    @property
    def killed_by_site(self) -> bool:
        """Whether the site ended the job before the task was through, and will not start it again."""
        if self.noted("again") or self.noted("ended"):
            return self.noted("again")
        if self.job:
            return self.job.state in commands.KILLED_BY_SITE
        # SLURM has forgotten the job, whose supervisor had no time for a note. A node that dies leaves no line in
        # the log, and scancel leaves one without a cause. A requeued job was cancelled while it waited.
        if not (self.has_started and self._job_log) or self.noted("requeued"):
            return False
        endings = re.findall(r"\*\*\* JOB .*", self._job_log.read_text(errors="replace"))
        return not endings or bool(re.search("DUE TO (PREEMPTION|NODE FAILURE)", endings[-1]))

    def outcome(self) -> Outcome:
        if self.live:
            return Outcome("live")
        if cause := self.failure():
            return Outcome("failed", cause, self.log)
        return Outcome("finished" if any(self.notes.glob("*/finished")) else "interrupted", log=self.log)

    def failure(self) -> str | None:
        """Why the job gave up, or None if it is live, has finished, or was cancelled."""
        if self.live:
            return None
        if self.noted("failure"):
            cause = (self.notes / "failure").read_text(errors="replace").strip()
            return cause if self.has_started else f"{cause}: {self._last_error()}"
        never_began = not self.noted("ended") and not any(self.notes.glob("attempt-*")) and self.log
        if never_began and "CANCELLED" not in (error := self._last_error()):
            return f"the job ended before its task began: {error}"
        return None

    def _last_error(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()[-50:] if self.log else []
        own = [line for line in lines if line.strip() and not _ECHO_LINE.match(line)]
        errors = [line for line in own if _ERROR_LINE.search(line)]
        # When a rank has said what went wrong, srun's own errors merely follow from that.
        of_ranks = [line for line in errors if not _LINE_OF_SLURM.match(line)]
        return redacted((of_ranks or errors or own or ["its log is empty"])[-1].strip())


class Queue:
    """What is known at one moment: all submissions, oldest first, and each request's progress by its folder."""

    def __init__(self, submissions: list[tuple[TaskKey, Submitted]], requests: dict[Path, Progress]) -> None:
        self.submissions, self.requests, self.newest = submissions, requests, dict(submissions)
        # These are still in the queue, even if their tasks have ended.
        self.jobs = list(dict.fromkeys(one.job for _, one in submissions if one.job and one.job.live))

    @cached_property
    def tasks(self) -> dict[TaskKey, Submitted]:
        """Each task's state. One that waits counts as queued, as long as some job is left to queue it."""
        tasks = dict(self.newest)
        for folder, progress in self.requests.items():
            pending = QueuedJob("", "", 0, "PENDING", progress.obstacle) if self.jobs else None
            for name, needs in (progress.waiting | progress.dependency_failed).items():
                if (key := TaskKey.parse(name)) not in tasks or tasks[key].time <= progress.time:
                    job = pending if name in progress.waiting else None
                    tasks[key] = Submitted(folder, 0, progress.time, job, 1, tuple(map(TaskKey.parse, needs)))
        return tasks

    def stranded(self) -> str | None:
        """Says so if tasks wait while no job is left to queue them."""
        for folder, progress in {} if self.jobs else self.requests.items():
            waiting = sum(self.tasks[TaskKey.parse(name)].folder == folder for name in progress.waiting)
            if waiting or (progress.obstacle and not progress.waiting):
                cause = f" ({progress.obstacle})" if progress.obstacle else ""
                return f"{waiting or 'Some'} task(s) are not queued, and no job is left to queue them{cause}"
        return None


class SubmissionLog:
    """A folder with one subfolder for each call of sbatch. The lock and the requests lie beside it."""

    def __init__(self, folder: Path, newest: int = 0) -> None:
        """With `newest`, only that many submissions are read."""
        self.folder, self.newest = folder.resolve(), newest
        self.requests, self.idle_folder = self.folder.with_name("requests"), self.folder.with_name("idle")
        self.recent_seconds = 60.0
        # squeue's last answer, by job name and index, and the names that it was asked for.
        self.seen: dict[tuple[str, int], QueuedJob] = {}
        self._asked_for: set[str] = set()
        self._asked_at = 0.0

    def lock(self) -> AbstractContextManager[None]:
        """Only its holder may queue or cancel jobs."""
        return locked(self.folder.with_name("submit.lock"))

    def _folders(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*-*"), key=number_of)

    def next_number(self) -> int:
        return 1 + max(map(number_of, self._folders()), default=-1)

    def new_folder(self, stage: str) -> Path:
        """Job ids can repeat, so each submission gets a folder and a job name of its own."""
        if re.search(r"[%\\\n]", str(self.folder)):
            raise SlurmError(f"SLURM cannot write logs under {self.folder}: choose a path without % or \\")
        return self.folder / f"{self.next_number():04}-{stage}-{uuid.uuid4().hex[:10]}"

    def _records(self) -> Iterator[tuple[Path, Submission]]:
        for folder in self._folders()[-self.newest :]:
            remedy = f"end its jobs with `scancel --name {folder.name.partition('-')[2]}`, then delete it"
            with suppress(FileNotFoundError):
                yield folder, Submission.read(folder / "tasks.json", remedy)

    def progress(self) -> dict[Path, Progress]:
        """Each request's progress, oldest first."""
        found, remedy = {}, "delete it, and repeat the command that queued the jobs"
        for file in self.requests.glob("*/progress.json"):
            with suppress(FileNotFoundError):
                found[file.parent] = Progress.read(file, remedy)
        return dict(sorted(found.items(), key=lambda item: item[1].since))

    def _may_have_jobs(self, folder: Path, record: Submission) -> bool:
        return record.ledger == str(self.folder) and not (folder / "ended").exists()

    def ask(self) -> None:
        """Asks squeue on each cluster that has jobs of ours. Jobs are matched by name, as ids can repeat."""
        self._asked_at = time.time()
        records = [record for folder, record in self._records() if self._may_have_jobs(folder, record)]
        users, names = sorted({record.user for record in records}), {record.name for record in records}
        clusters = sorted({cluster for record in records for cluster in record.cluster.split(",")})
        found = [job for cluster in clusters for job in commands.jobs_of(users, cluster) if job.name in names]
        self.seen = {(job.name, job.index): job for job in sorted(found, key=lambda job: job.live)}
        # A job whose sbatch is still under way may be missing from this answer.
        self._asked_for = {record.name for record in records if record.id is not None}

    def queue(self) -> Queue:
        self.ask()
        return self.queue_as_last_seen()

    def queue_as_last_seen(self) -> Queue:
        """Reads the files anew, but keeps squeue's last answer. A job that was queued since counts as pending."""
        requests = self.progress()
        return Queue([found for item in self._records() for found in self._submissions(*item)], requests)

    def _submissions(self, folder: Path, record: Submission) -> Iterator[tuple[TaskKey, Submitted]]:
        is_new = record.id and record.name not in self._asked_for and self._may_have_jobs(folder, record)
        needs = tuple(map(TaskKey.parse, record.needs))
        for index, key in enumerate(record.keys):
            place = index // record.per_job
            if (job := self.seen.get((record.name, place))) is None and is_new:
                job_id = f"{record.id}_{place}" if len(record.keys) > record.per_job else str(record.id)
                job = QueuedJob(job_id, record.name, place, "PENDING", "None", record.cluster)
            one = Submitted(folder, index, record.time, job, record.per_job, needs)
            if record.id is not None or job or one.has_started:
                yield TaskKey.parse(key), one

    def latest(self) -> dict[TaskKey, Submitted]:
        """Each task's newest submission."""
        return self.queue().tasks

    def recent(self) -> dict[TaskKey, Submitted]:
        """Like `latest`, for callers that ask often. squeue's answer is kept for a minute, or while it fails."""
        if time.time() - self._asked_at > self.recent_seconds:
            with suppress(SlurmError):
                self.ask()
        return self.queue_as_last_seen().tasks

    def idle_gpu_hours(self, stage: str) -> float:
        """What the site has billed for GPUs that the stage's whole-node jobs had no task for."""
        return sum(float(file.read_text() or 0) for file in self.idle_folder.glob(f"{stage}-*")) / 3600

    def drop_requests(self) -> None:
        shutil.rmtree(self.requests, ignore_errors=True)

    def cancel(self) -> int:
        """Drops the requests, and cancels the jobs. Returns how many jobs there were."""
        with self.lock():
            self.drop_requests()
            queue = self.queue()
            # Pending jobs go first, because the end of a running job would release those that wait for it.
            commands.cancel(job for job in reversed(queue.jobs) if job.state == "PENDING")
            commands.cancel(job for job in queue.jobs if job.state != "PENDING")
            for _, one in queue.submissions:
                if one.live:  # The next `reproduce` must not attach to a job that is still saving.
                    one.note("ended")
        return len(queue.jobs)


def number_of(folder: Path) -> int:
    return int(folder.name.partition("-")[0])
