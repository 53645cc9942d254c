"""Works out the state of each task, from squeue's answer, the jobs' notes and the backlog."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from slurm.backlog import Backlog
from slurm.commands import QueuedJob
from slurm.executor import Outcome, TaskKey
from slurm.secrets import redacted

_ERROR_LINE = re.compile(r"error|not found|no such file|denied|cancelled", re.IGNORECASE)
# These lines only say that a rank has ended, and not why.
_ECHO_LINE = re.compile(r"supervisor:|srun: (?!error|fatal)|srun: error: \S+: tasks? [\d,-]+:")
# From SLURM 25.05 on, the step daemon's lines begin with a time instead of its name.
_LINE_OF_SLURM = re.compile(r"srun:|slurmstepd|\[\d{4}-\d\d-\d\dT[\d:.+-]+\] error:")


@dataclass(frozen=True)
class Submitted:
    """One submission of one task."""

    folder: (
        Path  # For a task that waits for a job, this is the backlog's file, under which there are no notes.
    )
    index: int
    time: float
    job: QueuedJob | None  # None once SLURM has forgotten it
    number: int | None = None  # Submissions are numbered in order. One that will not run the task has none.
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
    def has_started(self) -> bool:
        return any(self.notes.glob("*/started"))

    @property
    def was_cut_off(self) -> bool:
        """Whether the site ended the job before the task was through, and will not start it again."""
        if (self.notes / "again").exists():
            return True
        if (self.notes / "ended").exists():
            return False
        if self.job:
            return self.job.state in ("BOOT_FAIL", "NODE_FAIL", "PREEMPTED")
        # SLURM has forgotten the job, whose supervisor had no time for a note. A node that dies leaves no line in
        # the log, and scancel leaves one without a cause. A requeued job was cancelled while it waited.
        is_supervised = (self.folder / f"task-{self.index}.pkl").exists()
        if not (is_supervised and self.has_started and self._job_log) or (self.notes / "requeued").exists():
            return False
        endings = re.findall(r"\*\*\* JOB .*", self._job_log.read_text(errors="replace"))
        return not endings or bool(re.search("DUE TO (PREEMPTION|NODE FAILURE)", endings[-1]))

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
            return cause if self.has_started else f"{cause}: {self._last_error()}"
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
        of_ranks = [line for line in errors if not _LINE_OF_SLURM.match(line)]
        return redacted((of_ranks or errors or own or ["its log is empty"])[-1].strip())


@dataclass(frozen=True)
class Queue:
    """What is known at one moment: all submissions, oldest first, and the tasks that should run.

    A task in the backlog starts out `waiting`, and is `served` once it has a job. If the site ends that job for
    good, the task is `cut_off`, and so waiting again. It is `hopeless` if a task that it needs has failed.
    """

    submissions: list[tuple[TaskKey, Submitted]]
    backlog: Backlog

    @cached_property
    def newest(self) -> dict[TaskKey, Submitted]:
        """Each task's newest submission, even if that was made for an earlier command."""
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
            if key in entries and one.number is not None and one.number >= entries[key].since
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
