"""The records of submitted jobs. They let any later process find those jobs, their logs and their failures."""

import json
import pickle
import re
import time
import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from slurm import commands, rank
from slurm.commands import QueuedJob, SlurmError, write_atomically
from slurm.executor import Outcome, Task, TaskKey
from slurm.locks import locked
from slurm.profile import Resources
from slurm.script import Script

FORMAT = 1
RECENT_SECONDS = 30
_ERROR_LINE = re.compile(r"error|not found|no such file|denied|cancelled", re.IGNORECASE)


@dataclass(frozen=True)
class Submitted:
    """One submission of one task."""

    folder: Path
    index: int
    time: float
    job: QueuedJob | None  # None once SLURM has forgotten it

    @property
    def live(self) -> bool:
        return self.job is not None and self.job.live

    @property
    def log(self) -> Path | None:
        logs = sorted(self.folder.glob("*_log.out"))
        own_name = re.compile(rf"\d+(_{self.index})?_0_log\.out")
        return next((log for log in logs if own_name.fullmatch(log.name)), None)

    @property
    def _notes(self) -> Path:
        return self.folder / "notes" / str(self.index)

    def outcome(self) -> Outcome:
        """How the job ended. Ask only once it is no longer live."""
        if cause := self.failure():
            return Outcome("failed", cause, self.log)
        # The first release's code writes no `finished` note, so for its jobs only squeue can tell.
        completed = self.job is not None and self.job.state == "COMPLETED"
        finished = completed or any(self._notes.glob("*/finished"))
        return Outcome("finished" if finished else "interrupted", log=self.log)

    def failure(self) -> str | None:
        """Why the job gave up, or None if it is live, has finished, or was cancelled."""
        if self.live:
            return None
        if (self._notes / "failure").exists():
            cause = (self._notes / "failure").read_text(errors="replace").strip()
            return cause if any(self._notes.glob("*/started")) else f"{cause}: {self._last_error()}"
        if self.log and not self._notes.exists() and "CANCELLED" not in (error := self._last_error()):
            return f"the job ended before its task began: {error}"
        return None

    def _last_error(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()[-50:] if self.log else []
        own = [line for line in lines if line.strip() and not line.startswith(("supervisor:", "srun:"))]
        errors = [line for line in own if _ERROR_LINE.search(line)]
        return (errors or own or ["its log is empty"])[-1].strip()


class SubmissionLog:
    """A folder with one subfolder for each call of sbatch. Only one process at a time may submit into it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._last_answer: dict[TaskKey, Submitted] = {}
        self._last_asked = 0.0

    def script(self, stage: str, code: Path, resources: Resources, dependency: str | None = None) -> Script:
        if re.search(r"[%\\\n]", str(self.folder)):
            raise SlurmError(f"SLURM cannot write logs under {self.folder}: choose a path without % or \\")
        # Job ids can repeat, so each submission gets a folder and a name of its own.
        name = f"{stage}-{uuid.uuid4().hex[:10]}"
        return Script(name, self.folder / f"{len(self._records()):04}-{name}", code, resources, dependency)

    def submit(self, script: Script, tasks: Sequence[Task]) -> list[str]:
        """Queues the tasks as one job array, and returns the id of each one's job."""
        from submitit.core.utils import DelayedSubmission, JobPaths

        pickles = [pickle.dumps(DelayedSubmission(partial(rank.run, task.call))) for task in tasks]
        # The record comes first, so that a submitter that dies cannot leave a job that nobody knows of.
        script.folder.mkdir(parents=True)
        record = {
            "format": FORMAT,
            "name": script.name,
            "ledger": str(self.folder),
            "time": time.time(),
            "keys": [str(task.key) for task in tasks],
        }
        write_atomically(script.folder / "tasks.json", json.dumps(record, indent=1).encode())
        text = script.text(len(tasks))
        (script.folder / "submission.sh").write_text(text)
        try:
            array = commands.submit(text)
        except SlurmError as error:
            raise SlurmError(f"sbatch refused {script.name}: {error}") from None
        ids = [f"{array}_{index}" for index in range(len(tasks))] if len(tasks) > 1 else [array]
        for job_id, pickled in zip(ids, pickles, strict=True):
            write_atomically(JobPaths(script.folder, job_id).submitted_pickle, pickled)
        return ids

    def _records(self) -> list[Path]:
        return sorted(self.folder.glob("*/tasks.json"))

    def latest(self) -> dict[TaskKey, Submitted]:
        """Each task's newest submission."""
        self._last_asked = time.time()
        self._last_answer = dict(self._submissions())
        return self._last_answer

    def recent(self) -> dict[TaskKey, Submitted]:
        """Like `latest`, for callers that ask often. It keeps the last answer for a while, or if squeue fails."""
        if time.time() - self._last_asked > RECENT_SECONDS:
            with suppress(SlurmError):
                self.latest()
        return self._last_answer

    def _live_jobs(self) -> list[QueuedJob]:
        return [submitted.job for _, submitted in self._submissions() if submitted.job and submitted.live]

    def _submissions(self) -> list[tuple[TaskKey, Submitted]]:
        """All submissions, oldest first. It asks squeue, unless every recorded job is known to have ended."""
        records = {path.parent: _read_record(path) for path in self._records()}
        # A record names the folder that it was made in, so a copy of a folder never claims the original's jobs.
        open_names = [
            record["name"]
            for folder, record in records.items()
            if record["ledger"] == str(self.folder) and not (folder / "ended").exists()
        ]
        live_last = sorted(commands.jobs_named(open_names), key=lambda job: job.live)
        jobs = {(job.name, job.index): job for job in live_last}
        return [
            (TaskKey.parse(key), Submitted(folder, index, record["time"], jobs.get((record["name"], index))))
            for folder, record in records.items()
            for index, key in enumerate(record["keys"])
        ]

    def close_if_idle(self) -> None:
        """Records that all jobs have ended, if they have, so that later calls need no SLURM."""
        if not self._live_jobs():
            for path in self._records():
                (path.parent / "ended").touch()

    def lock(self) -> AbstractContextManager[None]:
        """Only its holder may queue or cancel jobs."""
        return locked(self.folder.with_name("submit.lock"))

    def idle_gpu_hours(self, stage: str) -> float:
        """What the site has billed for GPUs that the stage's whole-node jobs had no task for."""
        return sum(float(file.read_text() or 0) for file in self.folder.glob(f"*-{stage}-*/idle-*")) / 3600

    def cancel_all(self) -> int:
        with self.lock():
            return self.cancel()

    def cancel(self) -> int:
        live = self._live_jobs()
        # Pending jobs go first, because the end of a running job would release those that wait for it.
        commands.cancel(job for job in reversed(live) if job.state == "PENDING")
        commands.cancel(job for job in live if job.state != "PENDING")
        return len(live)


def _read_record(path: Path) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(path.read_text())
    if record["format"] > FORMAT:
        raise SlurmError(
            f"{path} has format {record['format']}, and this release reads up to {FORMAT}: upgrade"
        )
    return record
