"""`status` and `cancel`."""

import os
import signal
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.cost import Speed
from harness.runs.output import Output
from harness.runs.status import REPORT_KEY, Status, statuses
from harness.terminal import duration, hours, notice, print_json, print_table
from slurm.commands import SlurmError
from slurm.executor import TaskKey
from slurm.submissions import Submitted


def explain_trouble(found: Sequence[Status]) -> None:
    for one in found:
        for text in (text for attempt in one.attempts for text in attempt.notices):
            print(f"warning: {one.planned.title}: {text}")
        if one.state in ("failed", "diverged"):
            print(f"{one.state}: {one.planned.title}: {one.cause}\n  log: {one.log}")


def _hours_left(status: Status, found: Sequence[Status]) -> float:
    """At the run's own pace; failing that at the pace of the other runs, or the assumed one."""
    if (seconds := status.seconds_left) is not None:
        return seconds * (status.attempts[-1].ranks if status.attempts else 0) / 3600
    paced = [
        (s.planned.flops_per_step * (a.step - a.from_step), a.gpu_hours) for s in found for a in s.attempts
    ]
    work, spent = sum(flops for flops, _ in paced), sum(used for flops, used in paced if flops)
    if not work:
        return Speed().gpu_hours(status.planned, status.step)
    return status.planned.flops_per_step * (status.planned.spec.train.steps - status.step) * spent / work


def _as_json(status: Status, hours_left: float) -> dict[str, Any]:
    return {
        "id": status.planned.id,
        **status.planned.axes(),
        "status": status.state,
        "step": status.step,
        "steps": status.planned.spec.train.steps,
        "cause": status.cause,
        "log": str(status.log) if status.log else None,
        "attempts": len(status.attempts),
        "notices": [text for attempt in status.attempts for text in attempt.notices],
        "gpu_hours_spent": status.gpu_hours,
        "gpu_hours_lost": status.lost_gpu_hours,
        "gpu_hours_left": hours_left,
    }


def _row(status: Status) -> list[object]:
    left = status.seconds_left if status.state == "running" else None
    remark = (
        f"{duration(left)} left"
        if left
        else status.cause
        if status.state in ("queued", "interrupted")
        else ""
    )
    steps = f"{status.step}/{status.planned.spec.train.steps}"
    return [status.planned.title, status.state, steps, len(status.attempts), hours(status.gpu_hours), remark]


def status(path: Path, as_json: bool) -> None:
    output = Output.existing(path)
    try:
        jobs = output.submissions.latest()
    except SlurmError as error:
        notice([f"the queue cannot be read ({error}), so this shows what the run folders say"])
        jobs = {}
    found = statuses(output, output.planned_runs(), jobs)
    left = [_hours_left(one, found) for one in found]
    if as_json:
        print_json({"runs": [_as_json(*pair) for pair in zip(found, left, strict=True)]})
        return
    print_table(["run", "status", "step", "attempts", "GPU-hours", ""], map(_row, found))
    tally = ", ".join(f"{number} {state}" for state, number in Counter(one.state for one in found).items())
    lost = sum(one.lost_gpu_hours for one in found)
    print(
        f"\n{tally}. GPU-hours: {hours(output.gpu_hours())} spent, {hours(lost)} of them lost, "
        f"about {hours(sum(left))} left."
    )
    if ranks := sum(one.attempts[-1].ranks for one in found if one.state == "running" and one.attempts):
        print(f"With the {ranks} device(s) now at work, that is about {duration(3600 * sum(left) / ranks)}.")
    explain_trouble(found)
    _show_other_jobs({key: job for key, job in jobs.items() if key.stage != "train"})


def _show_other_jobs(jobs: Mapping[TaskKey, Submitted]) -> None:
    # Each round ends in report jobs. Once a later round is queued, their failures are of no more interest.
    last_report = max((job.time for key, job in jobs.items() if key == REPORT_KEY), default=0)
    for key, job in jobs.items():
        is_outdated = key.stage == "report" and job.time < last_report
        if job.job and job.live:
            print(f"{key}: {job.job.state.lower()} as job {job.job.id}")
        elif not is_outdated and (cause := job.failure()):
            print(f"failed: {key}: {cause}\n  log: {job.log}")


def cancel(path: Path) -> None:
    output = Output.existing(path)
    with output.submit_lock():
        cancelled = output.submissions.cancel()
    stopped = 0
    for run in (run for run in output.all_runs() if run.held):
        for last in run.attempts()[-1:]:
            if (last.job, last.host, last.outcome) == ("local", socket.gethostname(), None):
                with suppress(ProcessLookupError):
                    os.kill(last.pid, signal.SIGTERM)
                    stopped += 1
    print(f"Cancelled {cancelled} SLURM job(s) and stopped {stopped} local run(s). `reproduce` resumes them.")
