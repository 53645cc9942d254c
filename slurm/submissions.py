"""The records of submitted jobs. They let any later process find those jobs, their logs and their failures."""

import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from slurm import commands
from slurm.backlog import FORMAT, Backlog, Entry, read_record
from slurm.commands import NotQueued, QueuedJob, SlurmError, write_atomically
from slurm.executor import TaskKey
from slurm.locks import locked
from slurm.profile import Resources
from slurm.script import Script
from slurm.states import Queue, Submitted

RECENT_SECONDS = 60
# After an sbatch that gave no answer, the job is looked for after each of these pauses.
LOOK_AGAIN_SECONDS = [0, 2, 10, 30]


@dataclass(frozen=True)
class _Record:
    """One call of sbatch. The defaults are for the first release's records, which lack those keys."""

    name: str
    ledger: str  # the submission log that it was made in
    time: float
    keys: list[str]
    user: int
    per_job: int = 1
    cluster: str = ""
    id: str | None = ""  # None until sbatch has answered

    @classmethod
    def read(cls, folder: Path) -> Self:
        remedy = f"end its jobs with `scancel --name {folder.name.partition('-')[2]}`, then delete it"
        stored: dict[str, Any] = {"user": folder.stat().st_uid} | read_record(folder / "tasks.json", remedy)
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})

    def write(self, folder: Path) -> None:
        write_atomically(
            folder / "tasks.json", json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()
        )

    @property
    def is_confirmed(self) -> bool:
        return self.id is not None

    def pending_job(self, index: int) -> QueuedJob:
        """The job at that place in the array, as squeue would show it just after sbatch."""
        job_id = f"{self.id}_{index}" if len(self.keys) > self.per_job else str(self.id)
        return QueuedJob(job_id, self.name, index, "PENDING", "None", self.cluster)


class SubmissionLog:
    """A folder with one subfolder for each call of sbatch. The lock and the backlog lie beside it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.backlog_file = self.folder.with_name("backlog.json")
        self.recent_seconds: float = RECENT_SECONDS
        # squeue's last answer, by job name and index, and the names that it was asked for.
        self._jobs: dict[tuple[str, int], QueuedJob] = {}
        self._asked_for: set[str] = set()
        self._asked_at = 0.0

    def lock(self) -> AbstractContextManager[None]:
        """Only its holder may queue or cancel jobs."""
        return locked(self.folder.with_name("submit.lock"))

    def _records(self) -> dict[Path, _Record]:
        folders = sorted((path.parent for path in self.folder.glob("*/tasks.json")), key=_number_of)
        return {folder: _Record.read(folder) for folder in folders}

    def next_number(self) -> int:
        return 1 + max(map(_number_of, self.folder.glob("[0-9]*-*")), default=-1)

    def script(
        self, stage: str, code: Path, supervisor: Path, resources: Resources, dependency: str | None = None
    ) -> Script:
        if re.search(r"[%\\\n]", str(self.folder)):
            raise SlurmError(f"SLURM cannot write logs under {self.folder}: choose a path without % or \\")
        # Job ids can repeat, so each submission gets a folder and a name of its own.
        name = f"{stage}-{uuid.uuid4().hex[:10]}"
        return Script(
            name, self.folder / f"{self.next_number():04}-{name}", code, supervisor, resources, dependency
        )

    def submit(
        self,
        script: Script,
        entries: Sequence[Entry],
        cluster: str,
        predecessors: Mapping[TaskKey, Submitted],
    ) -> str:
        """Queues the tasks as one job array, and returns its id. A task keeps its predecessor's count of retries."""
        # All files come first, so that a job is known and can run, whatever happens to sbatch or to this process.
        script.folder.mkdir(parents=True)
        for index, entry in enumerate(entries):
            (script.folder / f"task-{index}.pkl").write_bytes(entry.pickled)
            if entry.key in predecessors:
                _carry_retry_counts(predecessors[entry.key].notes, script.folder / "notes" / str(index))
        text = script.text(len(entries))
        (script.folder / "submission.sh").write_text(text)
        record = _Record(
            name=script.name,
            ledger=str(self.folder),
            time=time.time(),
            keys=[str(entry.key) for entry in entries],
            user=os.getuid(),
            per_job=script.resources.tasks_per_job,
            cluster=cluster or commands.own_cluster(),
            id=None,
        )
        record.write(script.folder)
        job_id, named = self._sbatch(script.folder, record, text)
        replace(record, id=job_id, cluster=named or record.cluster).write(script.folder)
        return job_id

    def _sbatch(self, folder: Path, record: _Record, text: str) -> tuple[str, str]:
        """Returns the job's id and cluster. If sbatch does not give them, the queue is searched for the job's name."""
        try:
            if answer := commands.submit(text, record.cluster):
                return answer
            error = SlurmError("sbatch printed no job id, and the job is not in the queue")
        except SlurmError as refusal:
            error = refusal
        # Even a refusal may come from a wrapper that failed after it had queued the job.
        pauses = LOOK_AGAIN_SECONDS if error.is_no_answer else [0]
        is_surely_absent = not error.is_no_answer
        for pause in [] if error.may_be_submit_limit else pauses:
            time.sleep(pause)
            try:
                self._ask()
            except SlurmError:
                is_surely_absent = False
            if job := self._jobs.get((record.name, 0)):
                return job.id.partition("_")[0], job.cluster
        if is_surely_absent:
            shutil.rmtree(folder)
        else:
            # The job may yet appear. The record keeps it known, and the note keeps it from running beside a retry.
            for index in range(len(record.keys)):
                Submitted(folder, index, record.time, None).note("superseded")
        raise NotQueued(f"sbatch did not queue {record.name}: {error}")

    def _may_have_jobs(self, folder: Path, record: _Record) -> bool:
        # A record names the folder that it was made in, so a copy of a folder never claims the original's jobs.
        return record.ledger == str(self.folder) and not (folder / "ended").exists()

    def _ask(self) -> None:
        """Asks squeue on each cluster that has jobs of ours. Jobs are matched by name, as ids can repeat."""
        self._asked_at = time.time()
        records = [
            record for folder, record in self._records().items() if self._may_have_jobs(folder, record)
        ]
        users, names = sorted({record.user for record in records}), {record.name for record in records}
        clusters = sorted({cluster for record in records for cluster in record.cluster.split(",")})
        found = [job for cluster in clusters for job in commands.jobs_of(users, cluster) if job.name in names]
        self._jobs = {(job.name, job.index): job for job in sorted(found, key=lambda job: job.live)}
        # A job whose sbatch is still under way may be missing from this answer.
        self._asked_for = {record.name for record in records if record.is_confirmed}

    def queue(self) -> Queue:
        self._ask()
        return self.queue_as_last_seen()

    def queue_as_last_seen(self) -> Queue:
        """Reads the files anew, but keeps squeue's last answer. A job that was queued since counts as pending."""
        backlog = Backlog.read(self.backlog_file)
        return Queue(
            [found for item in self._records().items() for found in self._submissions(*item)], backlog
        )

    def _submissions(self, folder: Path, record: _Record) -> Iterator[tuple[TaskKey, Submitted]]:
        is_new = record.id and record.name not in self._asked_for and self._may_have_jobs(folder, record)
        for index, key in enumerate(record.keys):
            place = index // record.per_job
            job = self._jobs.get((record.name, place)) or (record.pending_job(place) if is_new else None)
            one = Submitted(folder, index, record.time, job, _number_of(folder), record.per_job)
            if record.is_confirmed or one.has_started:
                yield TaskKey.parse(key), one
            elif job:  # If it was given up for lost, it is listed only so that it can be cancelled.
                yield TaskKey.parse(key), replace(one, number=None) if one.is_superseded else one

    def latest(self) -> dict[TaskKey, Submitted]:
        """Each task's newest submission."""
        return self.queue().tasks

    def recent(self) -> dict[TaskKey, Submitted]:
        """Like `latest`, for callers that ask often. squeue's answer is kept for a minute, or while it fails."""
        if time.time() - self._asked_at > self.recent_seconds:
            with suppress(SlurmError):
                self._ask()
        return self.queue_as_last_seen().tasks

    def stranded(self) -> str | None:
        """Says so if tasks wait while no job is left to queue them. It uses squeue's last answer."""
        queue = self.queue_as_last_seen()
        if not queue.waiting or queue.jobs:
            return None
        cause = f" ({queue.backlog.obstacle})" if queue.backlog.obstacle else ""
        return f"{len(queue.waiting)} task(s) are not queued, and no job is left to queue them{cause}"

    def idle_gpu_hours(self, stage: str) -> float:
        """What the site has billed for GPUs that the stage's whole-node jobs had no task for."""
        return sum(float(file.read_text() or 0) for file in self.folder.glob(f"*-{stage}-*/idle-*")) / 3600

    def close_if_idle(self, queue: Queue) -> None:
        """Records that all tasks have ended, if they have, so that later calls need no SLURM."""
        if not queue.waiting and not any(one.live for _, one in queue.submissions):
            for folder in {one.folder for _, one in queue.submissions}:
                (folder / "ended").touch()

    def cancel(self) -> int:
        """Drops the waiting tasks, and cancels the jobs. Returns how many jobs there were."""
        with self.lock():
            self.backlog_file.unlink(missing_ok=True)
            queue = self.queue()
            # Pending jobs go first, because the end of a running job would release those that wait for it.
            commands.cancel(job for job in reversed(queue.jobs) if job.state == "PENDING")
            commands.cancel(job for job in queue.jobs if job.state != "PENDING")
            for _, one in queue.submissions:
                if one.live:  # The next `reproduce` must not attach to a job that is still saving.
                    one.note("ended")
        return len(queue.jobs)


def _number_of(folder: Path) -> int:
    return int(folder.name.partition("-")[0])


def _carry_retry_counts(old: Path, new: Path) -> None:
    new.mkdir(parents=True)
    for name in ("attempts-without-progress", "faults", "stalls"):
        with suppress(FileNotFoundError):
            shutil.copyfile(old / name, new / name)
