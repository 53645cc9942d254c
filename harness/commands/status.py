"""`status` and `cancel`."""

import os
import signal
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.cost import Speed
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.status import REPORT_KEY, Status, statuses
from harness.terminal import duration, hours, notice, print_json, print_table
from slurm.commands import SlurmError
from slurm.executor import TaskKey
from slurm.submissions import Submitted


def explain_trouble(found: Sequence[Status]) -> None:
    for one in found:
        for text in one.notices:
            print(f"warning: {one.planned.title}: {text}")
        if one.state in ("failed", "diverged"):
            print(f"{one.state}: {one.planned.title}: {one.cause}\n  log: {one.log}")


def _hours_left(status: Status, found: Sequence[Status]) -> float:
    """Uses the run's own pace if it has one, else the other runs' pace, and else the assumed speed."""
    if (seconds := status.seconds_left) is not None:
        ranks = status.attempts[-1].ranks if status.attempts else 0
        return seconds * ranks / 3600
    flops_done, hours_spent = 0, 0.0
    for other in found:
        for attempt in other.attempts:
            if steps := attempt.step - attempt.from_step:
                flops_done += steps * other.planned.flops_per_step
                hours_spent += attempt.gpu_hours
    if not flops_done:
        return Speed().gpu_hours(status.planned, status.step)
    flops_left = status.planned.flops_per_step * (status.planned.spec.train.steps - status.step)
    return flops_left * hours_spent / flops_done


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
        "notices": status.notices,
        "gpu_hours_spent": status.gpu_hours,
        "gpu_hours_lost": status.lost_gpu_hours,
        "gpu_hours_left": hours_left,
    }


def _row(status: Status) -> list[object]:
    remark = status.cause if status.state in ("queued", "interrupted") else ""
    if status.state == "running" and status.seconds_left:
        remark = f"{duration(status.seconds_left)} left"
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
    counts = ", ".join(f"{number} {state}" for state, number in Counter(one.state for one in found).items())
    lost = sum(one.lost_gpu_hours for one in found)
    print(
        f"\n{counts}. GPU-hours: {hours(output.gpu_hours())} spent, {hours(lost)} of them lost, "
        f"about {hours(sum(left))} left."
    )
    if ranks := sum(one.attempts[-1].ranks for one in found if one.state == "running" and one.attempts):
        print(f"With the {ranks} device(s) now at work, that is about {duration(3600 * sum(left) / ranks)}.")
    explain_trouble(found)
    _show_other_jobs({key: job for key, job in jobs.items() if key.stage != "train"})


def _show_other_jobs(jobs: Mapping[TaskKey, Submitted]) -> None:
    # A job that failed to plan the next round no longer matters once another round has been queued.
    last_report = jobs[REPORT_KEY].time if REPORT_KEY in jobs else 0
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
    stopped = sum(map(_stop_if_local, output.all_runs()))
    print(f"Cancelled {cancelled} SLURM job(s) and stopped {stopped} local run(s). `reproduce` resumes them.")


def _stop_if_local(run: RunFolder) -> bool:
    """Asks the run's worker to save and stop, if one on this host is training it."""
    if not run.held or not (attempts := run.attempts()):
        return False
    last = attempts[-1]
    if last.job != "local" or last.host != socket.gethostname() or last.outcome is not None:
        return False
    try:
        os.kill(last.pid, signal.SIGTERM)
    except ProcessLookupError:
        return False
    return True
