"""Trains on this machine: one run on each GPU, or else as many as the cores allow."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from harness import places
from harness.cost import Speed
from harness.errors import InputError
from harness.launch.progress import ProgressDisplay
from harness.launch.work import Work
from harness.runs.folder import Attempt, RunFolder
from harness.runs.status import LIVE, statuses, train_key
from harness.storage import Busy, locked
from harness.suites.planned import PlannedRun
from harness.terminal import duration, hours, say
from slurm.job import Task
from slurm.local import Pool, Slot

ASSUMED_CORE_FLOPS = 50e9
LONGEST_CPU_SECONDS = 2 * 86400
WAIT_SECONDS = 2


def visible_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    # Asked in a child, so that this process needs neither torch nor a CUDA context.
    asked = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    found = int(subprocess.run(asked, capture_output=True, text=True).stdout.strip() or 0)
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (chosen.split(",") if chosen else [str(index) for index in range(found)])[:found]


class ThisMachine:
    def __init__(self, jobs: int | None) -> None:
        self.jobs = jobs

    @cached_property
    def gpus(self) -> list[str]:
        return visible_gpus()

    def refuse_impossible(self, suite: str, planned_runs: Sequence[PlannedRun]) -> None:
        wanting = [planned for planned in planned_runs if planned.execution.device != "cpu"]
        if not wanting or self.gpus:
            return
        if any(planned.execution.device == "cuda" for planned in wanting):
            raise InputError(
                "exec.device is cuda, but torch finds no GPU here: use --cluster, or another device"
            )
        flops = sum(planned.flops_per_step * planned.spec.train.steps for planned in wanting)
        seconds = flops / ASSUMED_CORE_FLOPS / places.usable_cpus()
        if seconds > LONGEST_CPU_SECONDS:
            raise InputError(
                f"{len(wanting)} runs of {suite} would cost about {hours(sum(map(Speed().gpu_hours, wanting)))} "
                f"GPU-hours on {Speed().basis}, or {duration(seconds)} on this machine, which has no GPU. "
                "Submit them with --cluster PROFILE, or run the grid in miniature with `yuriibench reproduce "
                "laptop`. To train here all the same, add --set exec.device=cpu."
            )

    def _slots(self, planned_runs: Sequence[PlannedRun], tasks: int) -> list[Slot]:
        cpus = places.usable_cpus()
        if any(planned.execution.device != "cpu" for planned in planned_runs) and self.gpus:
            count = self.jobs or len(self.gpus)
            devices = (self.gpus[index % len(self.gpus)] for index in range(count))
            return [Slot(max(1, cpus // count), {"CUDA_VISIBLE_DEVICES": device}) for device in devices]
        threads = max((planned.execution.threads or 1 for planned in planned_runs), default=1)
        count = min(tasks, self.jobs or max(1, cpus // threads))
        return [Slot(max(1, cpus // count), reuse_worker=True)] * count

    def train(self, work: Work) -> bool:
        """False if the runs were told to stop."""
        output, left = work.output, list(work.todo)
        with ProgressDisplay(output, work.planned_runs) as progress:
            while left:
                jobs = output.submissions.latest()
                progress.update(jobs, force=True)
                # A run that another submitter has is waited for, and taken over if that one goes.
                taken = {status.planned.id for status in statuses(output, left, jobs) if status.state in LIVE}
                free = [planned for planned in left if planned.id not in taken]
                if not free:
                    time.sleep(WAIT_SECONDS)
                elif not self._train(work, free, progress):
                    return False
                left = [planned for planned in left if planned.id in taken or output.run(planned).held]
                left = [planned for planned in left if not output.run(planned).finished]
            progress.update(force=True)
        return True

    def _train(self, work: Work, planned_runs: Sequence[PlannedRun], progress: ProgressDisplay) -> bool:
        runs = {train_key(planned): work.output.run(planned) for planned in planned_runs}
        slots = self._slots(planned_runs, len(planned_runs))
        tasks = [work.train_task(planned, has_gpu=bool(slots[0].env)) for planned in planned_runs]
        outcomes = Pool(slots, lambda task: runs[task.key].log).run(tasks, progress.update)
        for task in tasks:
            if task.key in outcomes and outcomes[task.key].kind == "failed":
                _record_failure(runs[task.key], task, outcomes[task.key].cause)
        return all(outcome.kind != "interrupted" for outcome in outcomes.values())

    def evaluate(self, work: Work) -> list[str]:
        """Returns a line for each evaluation that failed."""
        slots = self._slots(work.planned_runs, len(work.planned_runs))
        tasks = work.evaluation_tasks(has_gpu=bool(slots[0].env))
        if not tasks:
            return []
        say(f"Evaluating {len(tasks)} model(s)")

        def log_of(task: Task) -> Path:
            return work.output.path / "logs" / f"{task.key.replace('/', '-')}.txt"

        outcomes = Pool(slots, log_of).run(tasks)
        failed = [task for task in tasks if task.key in outcomes and outcomes[task.key].kind == "failed"]
        return [f"{task.key}: {outcomes[task.key].cause} (log: {log_of(task)})" for task in failed]


def _record_failure(run: RunFolder, task: Task, cause: str) -> None:
    """For a worker that died, or could not write, before it recorded the cause itself."""
    with suppress(Busy), locked(run.lock, patience=1):
        attempts = run.attempts()
        if attempts and attempts[-1].outcome == "failed":
            return
        if not attempts or attempts[-1].outcome is not None:
            saved = attempts[-1].saved_step if attempts else 0
            attempts.append(Attempt("local", task.code.name, from_step=saved, step=saved, saved_step=saved))
        attempts[-1].outcome, attempts[-1].cause = "failed", cause
        try:
            run.write_attempts(attempts)
        except OSError as error:
            raise InputError(
                f"{run.path} failed, as {cause}, and cannot be written to: {error.strerror}"
            ) from None
