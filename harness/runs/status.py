"""Where each run stands, from its own files and from squeue."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from harness.runs.folder import Attempt
from harness.runs.output import Output
from harness.suites.planned import PlannedRun
from slurm.executor import TaskKey
from slurm.submissions import Submitted

State = Literal["pending", "queued", "running", "interrupted", "done", "diverged", "failed"]
FINISHED = ("done", "diverged")
LIVE = ("queued", "running")
REPORT_KEY = TaskKey("report", "all")


@dataclass(frozen=True)
class Status:
    planned: PlannedRun
    attempts: list[Attempt]
    state: State = "pending"
    step: int = 0
    cause: str = ""
    log: Path | None = None

    @property
    def gpu_hours(self) -> float:
        return sum(attempt.gpu_hours for attempt in self.attempts)

    @property
    def lost_gpu_hours(self) -> float:
        """Spent in stalls, or after an attempt's last checkpoint, on work that has to be done again."""
        ended = self.attempts[:-1] if self.state in ("running", *FINISHED) else self.attempts
        unsaved = sum(attempt.ranks * (attempt.seconds - attempt.saved_seconds) for attempt in ended)
        return (unsaved + sum(attempt.ranks * attempt.stalled_seconds for attempt in self.attempts)) / 3600

    @property
    def seconds_left(self) -> float | None:
        """At the pace of the latest attempt that made steps."""
        if self.state in FINISHED:
            return 0.0
        for attempt in reversed(self.attempts):
            if pace := attempt.seconds_a_step:
                return pace * (self.planned.spec.train.steps - self.step)
        return None


def train_key(planned: PlannedRun) -> TaskKey:
    return TaskKey("train", planned.id)


def statuses(
    output: Output, planned_runs: Iterable[PlannedRun], jobs: Mapping[TaskKey, Submitted] | None = None
) -> list[Status]:
    """`jobs` must be read before the folders: a job that ends in between then still shows its result."""
    planned_runs = list(planned_runs)
    if jobs is None:
        jobs = (
            {}
            if all(output.run(planned).finished for planned in planned_runs)
            else output.submissions.latest()
        )
    return [_status(output, planned, jobs) for planned in planned_runs]


def _status(output: Output, planned: PlannedRun, jobs: Mapping[TaskKey, Submitted]) -> Status:
    run = output.run(planned)
    held, result, attempts = run.held, run.result(), run.attempts()
    last = attempts[-1] if attempts else None
    job = jobs.get(train_key(planned))
    if job and last and last.job == "local" and last.started > job.time and not job.live:
        job = None  # the run has since moved to this machine
    log = job.log if job else run.log if run.log.exists() else None
    status = Status(planned, attempts, step=max((a.saved_step for a in attempts[-1:]), default=0), log=log)
    if result:
        return replace(status, state=result["status"], step=result["step"], cause=result.get("cause", ""))
    if held or (job and job.job and job.job.state == "RUNNING"):
        return replace(status, state="running", step=last.step if last and held else status.step)
    if job and job.job and job.live:
        return replace(status, state="queued", cause=job.job.reason if job.job.reason != "None" else "")
    if job and (cause := job.failure()):
        return replace(status, state="failed", cause=cause)
    if job and not job.log:  # it never started: see whether the tokenising that it waited for failed
        for key, earlier in jobs.items():
            is_its_data = key.stage == "prepare" and key.name.startswith(f"{planned.spec.dataset}-")
            if is_its_data and (cause := earlier.failure()):
                return replace(status, state="failed", cause=f"tokenising failed: {cause}", log=earlier.log)
    if last is None:
        return status
    return replace(status, state="failed" if last.outcome == "failed" else "interrupted", cause=last.cause)
