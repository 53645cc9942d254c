"""The records of submitted jobs. They let any later process find those jobs, their logs and their failures."""

import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from slurm import commands
from slurm.backlog import FORMAT, Backlog, Entry, read_record
from slurm.commands import NotQueued, QueuedJob, SlurmError, write_atomically
from slurm.executor import Outcome, TaskKey
from slurm.locks import locked
from slurm.profile import Resources
from slurm.script import Script

RECENT_SECONDS = 60
# After an sbatch that gave no answer, the job is looked for after each of these pauses.
LOOK_AGAIN_SECONDS = [0, 2, 10]
_ERROR_LINE = re.compile(r"error|not found|no such file|denied|cancelled", re.IGNORECASE)
# These lines only say that a rank has ended, and not why.
_ECHO_LINE = re.compile(r"supervisor:|srun: (?!error|fatal)|srun: error: \S+: tasks? [\d,-]+:")


@dataclass(frozen=True)
class Submitted:
    """One submission of one task."""

    folder: Path
    index: int
    time: float
    job: QueuedJob | None  # None once SLURM has forgotten it
    number: int = -1  # Submissions are numbered in order. A task that waits for a job has no number.
    per_job: int = 1

    @property
    def notes(self) -> Path:
        return self.folder / "notes" / str(self.index)

    @cached_property
    def live(self) -> bool:
        """A job notes when a task has ended, which is sooner than squeue is asked again."""
        return self.job is not None and self.job.live and not (self.notes / "ended").exists()

    @property
    def _job_log(self) -> Path | None:
        own_name = re.compile(rf"\d+(_{self.index // self.per_job})?_0_log\.out")
        return next(
            (log for log in sorted(self.folder.glob("*_log.out")) if own_name.fullmatch(log.name)), None
        )

    @property
    def log(self) -> Path | None:
        own = self.folder / f"task-{self.index}.log"
        return own if self.per_job > 1 and own.exists() else self._job_log

    @property
    def was_cut_off(self) -> bool:
        """Whether the site ended the job before the task was through, and will not start it again."""
        if (self.notes / "again").exists():
            return True
        ended_by_site = self.job is not None and self.job.state in ("BOOT_FAIL", "NODE_FAIL", "PREEMPTED")
        return ended_by_site and not (self.notes / "ended").exists()

    @property
    def is_superseded(self) -> bool:
        """Another job has the task, so this one skips it if it starts."""
        return (self.notes / "superseded").exists()

    @property
    def lacks_task_file(self) -> bool:
        """The first release wrote that file after sbatch had answered, and so not at all after a time-out."""
        names = [f"task-{self.index}.pkl", f"{self.job.id if self.job else ''}_submitted.pkl"]
        return not any((self.folder / name).exists() for name in names)

    def note(self, name: str) -> None:
        self.notes.mkdir(parents=True, exist_ok=True)
        (self.notes / name).touch()

    def outcome(self) -> Outcome:
        """How the task ended. Ask only once it is no longer live."""
        if cause := self.failure():
            return Outcome("failed", cause, self.log)
        # The first release's code writes no `finished` note, so for its jobs only squeue can tell.
        completed = self.job is not None and self.job.state == "COMPLETED"
        finished = completed or any(self.notes.glob("*/finished"))
        return Outcome("finished" if finished else "interrupted", log=self.log)

    def failure(self) -> str | None:
        """Why the job gave up, or None if it is live, has finished, or was cancelled."""
        if self.live:
            return None
        if (self.notes / "failure").exists():
            cause = (self.notes / "failure").read_text(errors="replace").strip()
            return cause if any(self.notes.glob("*/started")) else f"{cause}: {self._last_error()}"
        never_began = (
            self.log and not any(self.notes.glob("attempt-*")) and not (self.notes / "ended").exists()
        )
        if never_began and "CANCELLED" not in (error := self._last_error()):
            return f"the job ended before its task began: {error}"
        return None

    def _last_error(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()[-50:] if self.log else []
        own = [line for line in lines if line.strip() and not _ECHO_LINE.match(line)]
        errors = [line for line in own if _ERROR_LINE.search(line)]
        # When a rank has said what went wrong, srun's own errors merely follow from that.
        of_ranks = [line for line in errors if not line.startswith(("srun:", "slurmstepd"))]
        return (of_ranks or errors or own or ["its log is empty"])[-1].strip()


@dataclass(frozen=True)
class Queue:
    """What is known at one moment: all submissions, oldest first, and the tasks that should run."""

    submissions: list[tuple[TaskKey, Submitted]]
    backlog: Backlog

    @cached_property
    def newest(self) -> dict[TaskKey, Submitted]:
        return dict(self.submissions)

    @cached_property
    def jobs(self) -> list[QueuedJob]:
        """The jobs that are still in the queue, even if their tasks have ended."""
        return list(dict.fromkeys(one.job for _, one in self.submissions if one.job and one.job.live))

    @cached_property
    def served(self) -> dict[TaskKey, Submitted]:
        """The submission of each task in the backlog that has one."""
        entries = self.backlog.entries
        return {
            key: one
            for key, one in self.newest.items()
            if key in entries and one.number >= entries[key].since
        }

    @cached_property
    def hopeless(self) -> set[TaskKey]:
        """The tasks that will never start, since one that they need has failed or was cancelled."""
        needed = {key for entry in self.backlog.entries.values() for key in entry.needs}
        ended = (
            key for key in needed & set(self.served) if not self.served[key].live and key not in self.cut_off
        )
        found = {key for key in ended if self.served[key].outcome().kind != "finished"}
        causes = set(found)
        for key, entry in self.backlog.entries.items():
            if not found.isdisjoint(entry.needs):
                found.add(key)
        return found - causes

    @cached_property
    def cut_off(self) -> set[TaskKey]:
        return {key for key, one in self.served.items() if one.was_cut_off}

    @cached_property
    def waiting(self) -> list[TaskKey]:
        """The tasks that need a job."""
        lacking = (key for key in self.backlog.entries if key not in self.served or key in self.cut_off)
        return [key for key in lacking if key not in self.hopeless]

    @cached_property
    def tasks(self) -> dict[TaskKey, Submitted]:
        """Each task's state. One that waits counts as queued, as long as some job is left to queue it."""
        tasks = dict(self.newest)
        reason = self.backlog.obstacle or "waiting for a new job"
        stand_in = QueuedJob("", "", 0, "PENDING", reason) if self.jobs else None
        for key in self.waiting:
            tasks[key] = Submitted(self.backlog.path, 0, self.backlog.entries[key].time, stand_in)
        for key in self.hopeless:
            never_queued = Submitted(self.backlog.path, 0, self.backlog.entries[key].time, None)
            tasks[key] = replace(self.served.get(key, never_queued), job=None)
        return tasks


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

    def _records(self) -> dict[Path, dict[str, Any]]:
        return {
            path.parent: read_record(
                path, f"end its jobs with `scancel --name {_name_of(path.parent)}`, then delete it"
            )
            for path in sorted(self.folder.glob("*/tasks.json"), key=lambda path: _number_of(path.parent))
        }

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
        self, script: Script, entries: Sequence[Entry], cluster: str, before: Mapping[TaskKey, Submitted]
    ) -> str:
        """Queues the tasks as one job array, and returns its id. `before` has the jobs that these continue."""
        # All files come first, so that a job is known and can run, whatever happens to sbatch or to this process.
        script.folder.mkdir(parents=True)
        for index, entry in enumerate(entries):
            (script.folder / f"task-{index}.pkl").write_bytes(entry.pickled)
            if entry.key in before:
                _carry_retry_counts(before[entry.key].notes, script.folder / "notes" / str(index))
        text = script.text(len(entries))
        (script.folder / "submission.sh").write_text(text)
        record: dict[str, Any] = {
            "format": FORMAT,
            "name": script.name,
            "ledger": str(self.folder),
            "time": time.time(),
            "keys": [str(entry.key) for entry in entries],
            "per_job": script.resources.tasks_per_job,
            "user": os.getuid(),
            "cluster": cluster or commands.own_cluster(),
            "id": None,
        }
        _write_record(script.folder, record)
        record["id"], named = self._sbatch(script, text, record["cluster"])
        _write_record(script.folder, record | {"cluster": named or record["cluster"]})
        # The job is known to be in the queue, which saves asking.
        jobs = script.jobs_for(len(entries))
        for index in range(jobs):
            job_id = f"{record['id']}_{index}" if jobs > 1 else record["id"]
            job = QueuedJob(job_id, script.name, index, "PENDING", "None", named or record["cluster"])
            self._jobs[script.name, index] = job
        self._asked_for.add(script.name)
        return str(record["id"])

    def _sbatch(self, script: Script, text: str, cluster: str) -> tuple[str, str]:
        """Returns the job's id and cluster. If sbatch does not give them, the queue is searched for the job's name."""
        try:
            if answer := commands.submit(text, cluster):
                return answer
            error = SlurmError("sbatch printed no job id, and the job is not in the queue")
        except SlurmError as refusal:
            error = refusal
        # Even a refusal may come from a wrapper that failed after it had queued the job.
        pauses = LOOK_AGAIN_SECONDS if error.is_no_answer else [0]
        for pause in [] if error.may_be_submit_limit else pauses:
            time.sleep(pause)
            self._ask(self._records())
            if job := self._jobs.get((script.name, 0)):
                return job.id.partition("_")[0], job.cluster
        if error.is_no_answer:
            # The job may yet appear. The record keeps it known, and the note keeps it from running beside a retry.
            for index in range(len(list(script.folder.glob("task-*.pkl")))):
                Submitted(script.folder, index, 0, None).note("superseded")
        else:
            shutil.rmtree(script.folder)
        raise NotQueued(f"sbatch did not queue {script.name}: {error}")

    def _open(self, records: Mapping[Path, dict[str, Any]]) -> dict[Path, dict[str, Any]]:
        # A record names the folder that it was made in, so a copy of a folder never claims the original's jobs.
        own = {folder: record for folder, record in records.items() if record["ledger"] == str(self.folder)}
        return {folder: record for folder, record in own.items() if not (folder / "ended").exists()}

    def _ask(self, records: Mapping[Path, dict[str, Any]]) -> None:
        """Asks squeue on each cluster that has jobs of ours. Jobs are matched by name, as ids can repeat."""
        self._asked_at, unended = time.time(), self._open(records)
        users = sorted({record.get("user", folder.stat().st_uid) for folder, record in unended.items()})
        clusters = {one for record in unended.values() for one in record.get("cluster", "").split(",")}
        names = {record["name"] for record in unended.values()}
        found = [
            job
            for cluster in sorted(clusters)
            for job in commands.jobs_of(users, cluster)
            if job.name in names
        ]
        self._jobs = {(job.name, job.index): job for job in sorted(found, key=lambda job: job.live)}
        # A job whose sbatch is still under way may be missing from this answer.
        self._asked_for = {record["name"] for record in unended.values() if record.get("id", "") is not None}

    def queue(self, max_age: float = 0) -> Queue:
        """Asks squeue unless its last answer is at most `max_age` seconds old. The files are always read anew."""
        backlog, records = Backlog.read(self.backlog_file), self._records()
        if not max_age or time.time() - self._asked_at > max_age:
            self._ask(records)
        return Queue(list(self._submissions(records)), backlog)

    def _submissions(self, records: Mapping[Path, dict[str, Any]]) -> Iterator[tuple[TaskKey, Submitted]]:
        unended = self._open(records)
        for folder, record in records.items():
            name, per_job = record["name"], record.get("per_job", 1)
            is_unconfirmed = record.get("id", "") is None
            is_newer_than_answer = folder in unended and record.get("id") and name not in self._asked_for
            for index, key in enumerate(record["keys"]):
                job = self._jobs.get((name, index // per_job))
                if is_newer_than_answer:
                    job = job or QueuedJob(
                        record["id"], name, index // per_job, "PENDING", "None", record["cluster"]
                    )
                one = Submitted(folder, index, record["time"], job, _number_of(folder), per_job)
                if is_unconfirmed and one.is_superseded:
                    one = replace(one, number=-1)  # It is listed only so that it can be cancelled.
                if not is_unconfirmed or job or one.log:
                    yield TaskKey.parse(key), one

    def latest(self) -> dict[TaskKey, Submitted]:
        """Each task's newest submission."""
        return self.queue().tasks

    def recent(self) -> dict[TaskKey, Submitted]:
        """Like `latest`, for callers that ask often. squeue's answer is kept for a minute, or while it fails."""
        with suppress(SlurmError):
            return self.queue(self.recent_seconds).tasks
        return self.queue(float("inf")).tasks

    def stranded(self) -> str | None:
        """Says so if tasks wait while no job is left to queue them. It uses squeue's last answer."""
        queue = self.queue(float("inf"))
        if not queue.waiting or queue.jobs:
            return None
        cause = f" ({queue.backlog.obstacle})" if queue.backlog.obstacle else ""
        return f"{len(queue.waiting)} task(s) were never queued{cause}: repeat the command that queued the others"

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
                if one.job and one.job.state == "PENDING":
                    one.note("ended")
        return len(queue.jobs)

    cancel_all = cancel


def _number_of(folder: Path) -> int:
    return int(folder.name.partition("-")[0])


def _name_of(folder: Path) -> str:
    return folder.name.partition("-")[2]


def _write_record(folder: Path, record: Mapping[str, Any]) -> None:
    write_atomically(folder / "tasks.json", json.dumps(record, indent=1).encode())


def _carry_retry_counts(old: Path, new: Path) -> None:
    new.mkdir(parents=True)
    for name in ("attempts-without-progress", "faults", "stalls"):
        with suppress(FileNotFoundError):
            shutil.copyfile(old / name, new / name)
