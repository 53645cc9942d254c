"""Decides which scores `reproduce` still has to compute, and downloads what they need before training."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from harness.data import hub
from harness.data.tokenizers import fetch_gpt2
from harness.data.tokens import cached_tokens
from harness.errors import InputError, unknown
from harness.evaluation.references import fetch_reference, find_reference
from harness.evaluation.tasks import FewShotTask, TaskFiles
from harness.runs import scores
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.suites.downstream import BENCHMARKS, REFERENCES, Downstream
from harness.suites.planned import PlannedRun, once_each
from harness.suites.selection import DataPaths


@dataclass(frozen=True)
class RunEvaluation:
    """One job's work: a run's missing scores on the downstream tasks."""

    name: str
    labels: Mapping[str, str]
    folder: Path
    tasks: Sequence[tuple[TaskFiles, int]]  # Each task's files, with a number of shots.
    limit: int | None


@dataclass(frozen=True)
class ReferenceEvaluation:
    """One job's work: a reference model's loss on the validation blocks of a data set's runs."""

    name: str
    labels: Mapping[str, str]
    out: Path
    model: str
    weights: Path
    runs: Sequence[tuple[Path, Path]]  # A run's folder, whose spec picks the blocks, with its token folder.


Evaluation = RunEvaluation | ReferenceEvaluation


def _wanted_references(downstream: Downstream) -> tuple[str, ...]:
    for name in downstream.references:
        if name not in REFERENCES:
            raise unknown("reference model", name, REFERENCES, "downstream.references")
    return downstream.references


def still_to_download(downstream: Downstream, data: DataPaths) -> list[str]:
    if not downstream.datasets:
        return []
    from_hub = [task for task in BENCHMARKS if task not in data.tasks]
    tasks = [task for task in from_hub if not hub.downloaded(BENCHMARKS[task].hub)]
    models = [name for name in _wanted_references(downstream) if not find_reference(name, data.gpt2)]
    return tasks + models


def _can_still_be_scored(run: RunFolder) -> bool:
    return not run.finished or scores.is_scorable(run)


@dataclass
class EvalPlan:
    downstream: Downstream
    output: Output
    # The tasks and reference models that are available. The notices say why any other is not.
    tasks: list[tuple[TaskFiles, FewShotTask]] = field(default_factory=list)
    references: dict[str, Path] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    @classmethod
    def fetch(
        cls, downstream: Downstream, data: DataPaths, output: Output, planned_runs: Sequence[PlannedRun]
    ) -> Self:
        """Downloads everything that the missing scores need, so that no job needs the network."""
        plan = cls(downstream, output)
        # A sweep's own runs are never scored, but an unfinished one stands in for the runs that will follow it.
        to_score = [
            replace(planned, tuning=False)
            for planned in planned_runs
            if planned.spec.dataset in downstream.datasets
            and not (planned.tuning and output.run(planned).finished)
        ]
        if to_score:
            plan._fetch_tasks(data.tasks, once_each(to_score))
            plan._fetch_tokenizer(data.gpt2, to_score)
            plan._fetch_references(data.gpt2, to_score)
        return plan

    @contextmanager
    def _skip_if_unavailable(self, what: str) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            self.notices.append(f"going on without {what}: {error}")

    def _fetch_tasks(self, local: Mapping[str, Path], planned_runs: Sequence[PlannedRun]) -> None:
        runs = [self.output.run(planned) for planned in planned_runs]
        scorable = [run for run in runs if _can_still_be_scored(run)]
        for task in BENCHMARKS:
            if task in local:
                self._add_task(TaskFiles.at(task, local[task]))
            elif any(task in scores.unscored_tasks(run, self.downstream) for run in scorable):
                with self._skip_if_unavailable(task):
                    self._add_task(TaskFiles.from_hub(task))
        cleaned = [run for run in runs if scores.trained_successfully(run) and not scores.is_scorable(run)]
        if count := sum(bool(self._missing_scores(run)) for run in cleaned):
            self.notices.append(f"{count} run(s) cannot be scored, as their weights were removed")

    def _add_task(self, files: TaskFiles) -> None:
        items, examples = files.items()[: self.downstream.limit], files.examples()
        for shots in BENCHMARKS[files.task].shots:
            task = FewShotTask(files.task, shots, items, examples if shots else [])
            with self._skip_if_unavailable(task.title):
                task.require_enough_examples()
                self.tasks.append((files, task))
                # The suite chose its limit itself, so a limit needs no warning.
                warning = None if self.downstream.limit else task.why_incomplete
                if warning and warning not in self.notices:
                    self.notices.append(warning)

    def _fetch_tokenizer(self, local: Path | None, planned_runs: Sequence[PlannedRun]) -> None:
        """Runs on GPT-2's BPE need its files to encode the prompts."""
        runs = [
            self.output.run(planned) for planned in planned_runs if planned.spec.data.tokenizer != "bytes"
        ]
        if not any(_can_still_be_scored(run) and self._missing_scores(run) for run in runs):
            return
        try:
            fetch_gpt2(local)
        except (InputError, OSError) as error:
            if local:  # The user named these files, so a fault in them is an error.
                raise
            self.notices.append(f"going on without downstream scores: {error}")
            self.tasks = []

    def _fetch_references(self, local: Path | None, planned_runs: Sequence[PlannedRun]) -> None:
        groups = scores.reference_groups(planned_runs)
        for name in _wanted_references(self.downstream):
            if not all(scores.has_reference(self.output, name, group) for group in groups):
                with self._skip_if_unavailable(f"{name}, so the report will use its published loss"):
                    self.references[name] = fetch_reference(name, local)

    def _missing_scores(self, run: RunFolder) -> list[tuple[TaskFiles, int]]:
        return [
            (files, task.shots)
            for files, task in self.tasks
            if not scores.has_score_on_items(run, task.name, task.shots, task.digest)
        ]

    def evaluations(self, planned_runs: Sequence[PlannedRun], tokens: Mapping[str, Path]) -> list[Evaluation]:
        """The evaluations that are still to be done. `tokens` gives each run's token folder by its id.

        Unfinished runs are included, because a cluster queues their evaluation before they have trained.
        """
        to_score = once_each(
            planned
            for planned in planned_runs
            if planned.spec.dataset in self.downstream.datasets and not planned.tuning
        )
        return [*self._run_evaluations(to_score), *self._reference_evaluations(to_score, tokens)]

    def _run_evaluations(self, planned_runs: Sequence[PlannedRun]) -> Iterator[RunEvaluation]:
        for planned in planned_runs:
            run = self.output.run(planned)
            if _can_still_be_scored(run) and (missing := self._missing_scores(run)):
                yield RunEvaluation(planned.id, planned.labels(), run.path, missing, self.downstream.limit)

    def _reference_evaluations(
        self, planned_runs: Sequence[PlannedRun], tokens: Mapping[str, Path]
    ) -> Iterator[ReferenceEvaluation]:
        for dataset in dict.fromkeys(self.downstream.datasets):
            groups = scores.reference_groups(p for p in planned_runs if p.spec.dataset == dataset)
            for model, weights in self.references.items():
                unscored = [group for group in groups if not scores.has_reference(self.output, model, group)]
                runs = [run for group in unscored if (run := self._run_with_tokens(group, tokens))]
                if runs:
                    name, labels = f"{model}-{dataset}", {"dataset": dataset}
                    yield ReferenceEvaluation(name, labels, self.output.path, model, weights, runs)

    def _run_with_tokens(
        self, group: Sequence[PlannedRun], tokens: Mapping[str, Path]
    ) -> tuple[Path, Path] | None:
        """The folder and the token folder of the group's first run whose token files are known."""
        for planned in group:
            run = self.output.run(planned)
            if files := cached_tokens(run.data_digest()):
                return run.path, files.folder
            # A finished run's files were not found by their digest, so `tokens` would give it other ones.
            if planned.id in tokens and not run.finished:
                return run.path, tokens[planned.id]
        return None
