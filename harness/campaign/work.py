"""One round of a `reproduce`: what is left to do, and the task that does each piece."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from harness import jobs
from harness.campaign.inputs import Inputs
from harness.evaluation.stage import Stage
from harness.runs.output import Output
from harness.runs.status import statuses, train_key
from harness.suites.cell import Cell
from slurm.job import Task


@dataclass(frozen=True)
class Work:
    output: Output
    cells: Sequence[Cell]  # of this call
    todo: Sequence[Cell]  # those to train now, each run once
    inputs: Inputs
    evaluation: Stage
    snapshot: Path
    budget: float | None

    def train_task(self, cell: Cell, has_gpu: bool) -> Task:
        run = self.output.run(cell)
        call = partial(
            jobs.train,
            folder=str(run.path),
            tokens=str(self.inputs.of(cell).folder),
            options=cell.options(has_gpu),
            budget=self.budget,
        )
        return Task(train_key(cell), call, self._code_for(cell), cell.labels())

    @cached_property
    def _failed(self) -> set[str]:
        return {status.cell.id for status in statuses(self.output, self.todo) if status.state == "failed"}

    def _code_for(self, cell: Cell) -> Path:
        """A paused run goes on with the code that it began with. A failed one gets today's, and so any fix."""
        for last in self.output.run(cell).attempts()[-1:]:
            earlier = self.snapshot.with_name(last.code)
            if last.saved_step and cell.id not in self._failed and earlier.is_dir():
                return earlier
        return self.snapshot

    def evaluation_tasks(self, has_gpu: bool) -> list[Task]:
        if self.budget is not None and self.output.gpu_hours() >= self.budget:
            return []
        training = {cell.id for cell in self.todo}
        cells = [cell for cell in self.cells if cell.id in training or self.output.run(cell).finished]
        tokens = {
            c.id: self.inputs.of(c).folder for c in cells if c.id in training or self.inputs.of(c).ready
        }
        on_gpu = has_gpu and any(cell.execution.device != "cpu" for cell in cells)
        return self.evaluation.tasks(cells, self.snapshot, "cuda" if on_gpu else "cpu", tokens)
