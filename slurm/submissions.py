"""Submits tasks as job arrays, and finds them again from the records that it keeps in one folder."""

import json
import re
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slurm import commands, rank
from slurm.commands import QueuedJob, SlurmError
from slurm.job import Task
from slurm.profile import Resources
from slurm.script import Script

FORMAT = 1
_TELLING_LINE = re.compile(r"error|not found|no such file|denied|cancelled", re.IGNORECASE)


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
        in_array = re.compile(rf"\d+(_{self.index})?_0_log\.out")
        return next((log for log in logs if in_array.fullmatch(log.name)), None)

    def failure(self) -> str | None:
        """Why the job gave up, or None if it is live, finished, or was merely cancelled."""
        notes = self.folder / "notes" / str(self.index)
        if self.live:
            return None
        if (notes / "failure").exists():
            cause = (notes / "failure").read_text(errors="replace").strip()
            return cause if any(notes.glob("*/started")) else f"{cause}: {self._last_complaint()}"
        if self.log and not notes.exists() and "CANCELLED" not in (complaint := self._last_complaint()):
            return f"the job ended before its task began: {complaint}"
        return None

    def _last_complaint(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()[-50:] if self.log else []
        own = [line for line in lines if line.strip() and not line.startswith(("supervisor:", "srun:"))]
        telling = [line for line in own if _TELLING_LINE.search(line)]
        return (telling or own or ["its log is empty"])[-1].strip()


class SubmissionLog:
    """Callers must not submit into one ledger at the same time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()

    def script(self, stage: str, code: Path, resources: Resources, dependency: str | None = None) -> Script:
        if re.search(r"[%\\\n]", str(self.folder)):
            raise SlurmError(f"SLURM cannot write logs under {self.folder}: choose a path without % or \\")
        # A new folder and name each time: submitit would return an old result when a job id repeats.
        name = f"{stage}-{uuid.uuid4().hex[:10]}"
        return Script(name, self.folder / f"{len(self._records()):04}-{name}", code, resources, dependency)

    def submit(
        self, stage: str, tasks: Sequence[tuple[Task, Resources]], after_any: Sequence[str] = ()
    ) -> list[str]:
        """Queues the tasks in their order, in as few arrays as they allow, and returns the arrays' ids."""
        ids: list[str] = []
        limit = commands.largest_array()
        for resources, group in _arrays(tasks):
            for first in range(0, len(group), limit):
                # SLURM limits each array by itself, so only a chain keeps a limit over all of them.
                earlier = [*after_any, *(ids[-1:] if resources.max_jobs else ())]
                waits = {"afterok": group[0].needs, "afterany": earlier}
                dependency = ",".join(":".join([kind, *jobs]) for kind, jobs in waits.items() if jobs)
                script = self.script(stage, group[0].code, resources, dependency or None)
                ids.append(self._submit_array(script, group[first : first + limit]))
        return ids

    def _submit_array(self, script: Script, tasks: Sequence[Task]) -> str:
        import submitit
        from submitit.core.utils import FailedJobError

        # Recorded first: a submitter that dies in between must not leave a job that nobody knows of.
        script.folder.mkdir(parents=True)
        record = {"format": FORMAT, "name": script.name, "ledger": str(self.folder), "time": time.time()}
        draft = script.folder / "tasks.draft"
        draft.write_text(json.dumps(record | {"keys": [task.key for task in tasks]}, indent=1))
        draft.replace(script.folder / "tasks.json")
        executor = submitit.SlurmExecutor(script.folder, python=script.launch())
        executor.update_parameters(**script.parameters())
        try:
            with commands.clean_environment():
                jobs = executor.submit_array([partial(rank.run, task.call) for task in tasks])
        except FailedJobError as error:
            raise SlurmError(f"sbatch refused {script.name}: {' '.join(str(error).split())}") from None
        return jobs[0].job_id.split("_")[0]

    def _records(self) -> list[Path]:
        return sorted(self.folder.glob("*/tasks.json"))

    def latest(self) -> dict[str, Submitted]:
        """Each task's newest submission, by key."""
        return dict(self._submissions())

    def _live_jobs(self) -> list[QueuedJob]:
        return [submitted.job for _, submitted in self._submissions() if submitted.job and submitted.live]

    def _submissions(self) -> list[tuple[str, Submitted]]:
        """Oldest first. Asks squeue, unless every recorded job is known to have ended."""
        records = {path.parent: json.loads(path.read_text()) for path in self._records()}
        # The jobs of a folder that was copied here belong to the original.
        open_names = [
            record["name"]
            for folder, record in records.items()
            if record["ledger"] == str(self.folder) and not (folder / "ended").exists()
        ]
        live_last = sorted(commands.jobs_named(open_names), key=lambda job: job.live)
        jobs = {(job.name, job.index): job for job in live_last}
        return [
            (key, Submitted(folder, index, record["time"], jobs.get((record["name"], index))))
            for folder, record in records.items()
            for index, key in enumerate(record["keys"])
        ]

    def close_if_idle(self) -> None:
        """Remembers that all jobs have ended, so that later calls need no SLURM."""
        if not self._live_jobs():
            for path in self._records():
                (path.parent / "ended").touch()

    def cancel(self) -> int:
        live = self._live_jobs()
        # Waiting jobs go first, or the end of a running one would release them.
        commands.cancel(job for job in reversed(live) if job.state == "PENDING")
        commands.cancel(job for job in live if job.state != "PENDING")
        return len(live)


def _arrays(tasks: Sequence[tuple[Task, Resources]]) -> list[tuple[Resources, list[Task]]]:
    """Groups the tasks that can share a script, in the order of each group's first."""
    groups: dict[object, tuple[Resources, list[Task]]] = {}
    for task, resources in tasks:
        groups.setdefault((resources.model_dump_json(), task.code, task.needs), (resources, []))[1].append(
            task
        )
    return list(groups.values())
