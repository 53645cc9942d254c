"""Turns runs into jobs with dependencies: tokenising, then training, then evaluation, then the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import jobs
from harness.data.corpus import Corpus
from harness.evaluation.plan import EvalPlan
from harness.launch.inputs import Inputs
from harness.runs.output import Output
from harness.runs.status import REPORT_KEY, Status, statuses, train_key
from harness.suites.planned import PlannedRun
from slurm.executor import Executor, Task, TaskKey


@dataclass(frozen=True)
class JobPlan:
    """The work of one round. It is the same for every executor."""

    output: Output
    snapshot: Path
    inputs: Inputs
    evaluation: EvalPlan
    budget: float | None  # each training job stops itself once the folder has cost this much
    may_evaluate: bool
    planned_runs: Sequence[PlannedRun]  # all that the command asks for
    to_tokenise: Sequence[Corpus] = ()
    to_train: Sequence[PlannedRun] = ()
    reused: int = 0  # how many runs this round copied from other folders

    def tasks(self, executor: Executor) -> list[Task]:
        tasks = [*map(self._prepare_task, self.to_tokenise)]
        tasks += [self._train_task(status, executor) for status in statuses(self.output, self.to_train, {})]
        if self.may_evaluate:
            tasks += self.evaluation_tasks(executor)
        if tasks or self.reused:
            report = partial(jobs.report, out=str(self.output.path))
            tasks.append(Task(REPORT_KEY, report, self.snapshot, after=tuple(task.key for task in tasks)))
        return tasks

    def _prepare_task(self, corpus: Corpus) -> Task:
        call = partial(jobs.prepare, corpus=corpus)
        return Task(_prepare_key(corpus), call, self.snapshot, {"dataset": corpus.name})

    def _train_task(self, status: Status, executor: Executor) -> Task:
        planned, labels = status.planned, status.planned.labels()
        tokens = self.inputs.of(planned).folder
        call = partial(
            jobs.train,
            folder=str(self.output.run(planned).path),
            tokens=str(tokens),
            options=planned.options(executor.has_gpu("train", labels)),
            budget=self.budget,
        )
        needs = tuple(_prepare_key(corpus) for corpus in self.to_tokenise if corpus.folder == tokens)
        flops = planned.flops_per_step * (planned.spec.train.steps - status.step)
        return Task(train_key(planned), call, self.snapshot, labels, needs, length=flops)

    def evaluation_tasks(self, executor: Executor) -> list[Task]:
        """The jobs that make the missing scores of the finished runs, and of those that this round trains."""
        training = {planned.id: train_key(planned) for planned in self.to_train}
        scored = [run for run in self.planned_runs if run.id in training or self.output.run(run).finished]
        tokens = {run.id: self.inputs.of(run).folder for run in scored if run.id in training}
        on_gpu = executor.has_gpu("evaluate", {}) and any(run.execution.device != "cpu" for run in scored)
        tokenising = tuple(map(_prepare_key, self.to_tokenise))
        tasks = []
        for evaluation in self.evaluation.evaluations(scored, tokens):
            key = TaskKey("evaluate", evaluation.name)
            call = partial(jobs.evaluate, evaluation=evaluation, device="cuda" if on_gpu else "cpu")
            # A run's scores wait for its training. A reference model's only wait for the token files.
            after = (training[key.name],) if key.name in training else tokenising
            tasks.append(Task(key, call, self.snapshot, evaluation.labels, after=after))
        return tasks


def _prepare_key(corpus: Corpus) -> TaskKey:
    return TaskKey("prepare", corpus.folder.name)
