"""Works out each run's state, from its own files and from squeue."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from harness.runs.output import Output
from harness.runs.records import Attempt
from harness.suites.planned import PlannedRun
from slurm.executor import TaskKey
from slurm.states import Submitted

State = Literal["pending", "queued", "running", "interrupted", "done", "diverged", "failed"]
FINISHED = ("done", "diverged")
LIVE = ("queued", "running")


@dataclass(frozen=True)
class Status:
    planned: PlannedRun
    attempts: list[Attempt]
    state: State = "pending"
    step: int = 0
    cause: str = ""
    log: Path | None = None

    @property
    def notices(self) -> list[str]:
        return [text for attempt in self.attempts for text in attempt.notices]

    @property
    def gpu_hours(self) -> float:
        return sum(attempt.gpu_hours for attempt in self.attempts)

    @property
    def lost_gpu_hours(self) -> float:
        """The hours spent in stalls, and those after an attempt's last checkpoint, whose steps are repeated."""
        ended = self.attempts[:-1] if self.state in ("running", *FINISHED) else self.attempts
        unsaved = sum(attempt.ranks * (attempt.seconds - attempt.saved_seconds) for attempt in ended)
        return (unsaved + sum(attempt.ranks * attempt.stalled_seconds for attempt in self.attempts)) / 3600

    @property
    def seconds_left(self) -> float | None:
        """An estimate from the pace of the latest attempt that made steps."""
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
        all_finished = all(output.run(planned).finished for planned in planned_runs)
        jobs = {} if all_finished else output.submissions.latest()
    return [_status(output, planned, jobs) for planned in planned_runs]


def _status(output: Output, planned: PlannedRun, jobs: Mapping[TaskKey, Submitted]) -> Status:
    run = output.run(planned)
    held, result, attempts = run.is_held(), run.result(), run.attempts()
    last = attempts[-1] if attempts else None
    submitted = jobs.get(train_key(planned))
    if submitted and not submitted.live and last and last.job == "local" and last.started > submitted.time:
        submitted = None  # the run has since been trained without SLURM
    in_queue = submitted.job if submitted and submitted.live else None
    local_log = run.log if run.log.exists() else None
    log = submitted.log if submitted else local_log
    status = Status(planned, attempts, step=last.saved_step if last else 0, log=log)

    if result:
        return replace(status, state=result.status, step=result.step, cause=result.cause)
    if held or (in_queue and in_queue.state == "RUNNING"):
        return replace(status, state="running", step=last.step if last and held else status.step)
    if in_queue:
        return replace(status, state="queued", cause=in_queue.reason if in_queue.reason != "None" else "")
    if submitted and (cause := submitted.failure()):
        return replace(status, state="failed", cause=cause)
    for key in submitted.needs if submitted and log is None else ():
        if key in jobs and (cause := jobs[key].failure()):
            what = "tokenising" if key.stage == "prepare" else key
            return replace(status, state="failed", cause=f"{what} failed: {cause}", log=jobs[key].log)
    if last:
        status = replace(
            status, state="failed" if last.outcome == "failed" else "interrupted", cause=last.cause
        )
    if submitted and not submitted.has_started and status.state != "failed":
        return replace(status, cause="its job was cancelled or never queued: repeat `reproduce`")
    return status
