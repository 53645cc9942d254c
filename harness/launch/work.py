"""One round of a `reproduce`: what is left to do, and the task that does each piece."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from harness import jobs
from harness.evaluation.plan import EvalPlan
from harness.launch.inputs import Inputs
from harness.runs.output import Output
from harness.runs.status import statuses, train_key
from harness.suites.planned import PlannedRun
from slurm.job import Task


@dataclass(frozen=True)
class Work:
    output: Output
    planned_runs: Sequence[PlannedRun]  # of this call
    todo: Sequence[PlannedRun]  # those to train now, each run once
    inputs: Inputs
    evaluation: EvalPlan
    snapshot: Path
    budget: float | None

    def train_task(self, planned: PlannedRun, has_gpu: bool) -> Task:
        run = self.output.run(planned)
        call = partial(
            jobs.train,
            folder=str(run.path),
            tokens=str(self.inputs.of(planned).folder),
            options=planned.options(has_gpu),
            budget=self.budget,
        )
        return Task(train_key(planned), call, self._code_for(planned), planned.labels())

    @cached_property
    def _failed(self) -> set[str]:
        return {status.planned.id for status in statuses(self.output, self.todo) if status.state == "failed"}

    def _code_for(self, planned: PlannedRun) -> Path:
        """A paused run goes on with the code that it began with. A failed one gets today's, and so any fix."""
        for last in self.output.run(planned).attempts()[-1:]:
            earlier = self.snapshot.with_name(last.code)
            if last.saved_step and planned.id not in self._failed and earlier.is_dir():
                return earlier
        return self.snapshot

    def evaluation_tasks(self, has_gpu: bool) -> list[Task]:
        if self.budget is not None and self.output.gpu_hours() >= self.budget:
            return []
        training = {planned.id for planned in self.todo}
        planned_runs = [
            planned
            for planned in self.planned_runs
            if planned.id in training or self.output.run(planned).finished
        ]
        tokens = {
            c.id: self.inputs.of(c).folder
            for c in planned_runs
            if c.id in training or self.inputs.of(c).ready
        }
        on_gpu = has_gpu and any(planned.execution.device != "cpu" for planned in planned_runs)
        call = partial(jobs.evaluate, device="cuda" if on_gpu else "cpu")
        return [
            Task(f"evaluate/{each.name}", partial(call, evaluation=each), self.snapshot, each.labels)
            for each in self.evaluation.evaluations(planned_runs, tokens)
        ]
