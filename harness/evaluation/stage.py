"""The evaluation stage of `reproduce`: what it needs before training, and its tasks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

from harness.data import hub
from harness.data.tokenizers import fetch_gpt2
from harness.errors import InputError, unknown
from harness.evaluation import jobs
from harness.evaluation.catalogue import BENCHMARKS, REFERENCES
from harness.evaluation.copies import Copy, hub_copy, local_copy
from harness.evaluation.exam import Exam
from harness.evaluation.references import fetch_reference, find_reference
from harness.evaluation.scores import has_reference, has_score, has_taken, reference_groups
from harness.evaluation.texts import cached_tokens
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.suites.file import Downstream
from harness.suites.planned import PlannedRun, once_each
from slurm.job import Task


def _wanted_references(downstream: Downstream) -> tuple[str, ...]:
    for name in downstream.references:
        if name not in REFERENCES:
            raise unknown("reference model", name, REFERENCES, "downstream.references")
    return downstream.references


def still_to_download(downstream: Downstream, data: Mapping[str, Path]) -> list[str]:
    if not downstream.datasets:
        return []
    tasks = [task for task, known in BENCHMARKS.items() if task not in data and not hub.downloaded(known.hub)]
    return tasks + [
        name for name in _wanted_references(downstream) if not find_reference(name, data.get("gpt2"))
    ]


@dataclass
class Stage:
    downstream: Downstream
    output: Output
    notices: list[str] = field(default_factory=list)
    # What could be had.
    exams: list[tuple[Copy, Exam]] = field(default_factory=list)
    references: dict[str, Path] = field(default_factory=dict)

    @classmethod
    def fetch(
        cls,
        downstream: Downstream,
        data: Mapping[str, Path],
        output: Output,
        planned_runs: Sequence[PlannedRun],
    ) -> Self:
        """Gets all that the missing scores need, so that no job needs the network."""
        stage = cls(downstream, output)
        chosen = [planned for planned in planned_runs if planned.spec.dataset in downstream.datasets]
        # A sweep's own runs are not scored, but while it lasts they stand for the runs that will follow it.
        scored = [replace(c, tuning=False) for c in chosen if not (c.tuning and output.run(c).finished)]
        if scored:
            stage._fetch_tasks(data, once_each(scored))
            stage._fetch_references(data.get("gpt2"), scored)
        return stage

    @contextmanager
    def _or_going_without(self, what: str) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            self.notices.append(f"going on without {what}: {error}")

    def _fetch_tasks(self, data: Mapping[str, Path], planned_runs: Sequence[PlannedRun]) -> None:
        runs = [self.output.run(planned) for planned in planned_runs]
        awaiting, limit = list(filter(_awaits_scores, runs)), self.downstream.limit
        for task, benchmark in BENCHMARKS.items():
            if task in data:
                self._add(local_copy(task, data[task]))
            elif not all(has_score(run, task, shots, limit) for run in awaiting for shots in benchmark.shots):
                with self._or_going_without(task):
                    self._add(hub_copy(task))
        if cleaned := [run for run in runs if _was_cleaned(run) and self._missing(run)]:
            self.notices.append(f"{len(cleaned)} run(s) cannot be scored, as their weights were removed")
        on_bpe = (
            self.output.run(planned) for planned in planned_runs if planned.spec.data.tokenizer != "bytes"
        )
        if any(_awaits_scores(run) and self._missing(run) for run in on_bpe):
            self._fetch_tokenizer(data.get("gpt2"))

    def _add(self, copy: Copy) -> None:
        items, examples = copy.items(), copy.examples()
        for shots in BENCHMARKS[copy.task].shots:
            exam = Exam(copy.task, shots, items[: self.downstream.limit], examples if shots else [])
            if exam.obstacle:
                self.notices.append(f"going on without {exam.title}: {exam.obstacle}")
                continue
            self.exams.append((copy, exam))
            # A limit is the suite's own choice, and needs no warning.
            if exam.shortfall and not self.downstream.limit and exam.shortfall not in self.notices:
                self.notices.append(exam.shortfall)

    def _fetch_tokenizer(self, local: Path | None) -> None:
        if local:
            fetch_gpt2(local)
            return
        exams, self.exams = self.exams, []
        with self._or_going_without("downstream scores"):
            fetch_gpt2()
            self.exams = exams

    def _fetch_references(self, local: Path | None, planned_runs: Sequence[PlannedRun]) -> None:
        if local and not local.is_dir():
            raise InputError(f"--data gpt2={local}: there is no such folder")
        groups = reference_groups(planned_runs)
        for name in _wanted_references(self.downstream):
            if not all(has_reference(self.output, name, group) for group in groups):
                with self._or_going_without(f"{name}, so the report will use its published loss"):
                    self.references[name] = fetch_reference(name, local)

    def _missing(self, run: RunFolder) -> list[tuple[Copy, int]]:
        return [(copy, exam.shots) for copy, exam in self.exams if not has_taken(run, exam)]

    def tasks(
        self, planned_runs: Sequence[PlannedRun], snapshot: Path, device: str, tokens: Mapping[str, Path]
    ) -> list[Task]:
        """For unfinished runs too, since on a cluster they are queued before training."""
        planned_runs = once_each(
            c for c in planned_runs if c.spec.dataset in self.downstream.datasets and not c.tuning
        )
        score = partial(jobs.score_run, limit=self.downstream.limit, device=device)
        tasks = []
        for planned in planned_runs:
            run = self.output.run(planned)
            if _awaits_scores(run) and (missing := self._missing(run)):
                call = partial(score, folder=str(run.path), tasks=missing)
                tasks.append(Task(f"evaluate/{planned.id}", call, snapshot, planned.labels()))
        return [*tasks, *self._reference_tasks(planned_runs, snapshot, device, tokens)]

    def _reference_tasks(
        self, planned_runs: Sequence[PlannedRun], snapshot: Path, device: str, tokens: Mapping[str, Path]
    ) -> Iterator[Task]:
        score = partial(jobs.score_reference, out=str(self.output.path), device=device)
        for dataset in dict.fromkeys(self.downstream.datasets):
            groups = reference_groups(planned for planned in planned_runs if planned.spec.dataset == dataset)
            for name, weights in self.references.items():
                lacking = (group for group in groups if not has_reference(self.output, name, group))
                if runs := list(filter(None, (self._with_tokens(group, tokens) for group in lacking))):
                    call = partial(score, name=name, weights=weights, runs=runs)
                    yield Task(f"evaluate/{name}-{dataset}", call, snapshot, {"dataset": dataset})

    def _with_tokens(
        self, group: Sequence[PlannedRun], tokens: Mapping[str, Path]
    ) -> tuple[str, Path] | None:
        """One run of the group, and its token folder."""
        for planned in group:
            run = self.output.run(planned)
            if files := cached_tokens(run):
                return str(run.path), files.folder
            # A finished run's own files would have been found by their digest.
            if planned.id in tokens and not run.finished:
                return str(run.path), tokens[planned.id]
        return None


def _awaits_scores(run: RunFolder) -> bool:
    return not run.finished or jobs.is_scorable(run)


def _was_cleaned(run: RunFolder) -> bool:
    return (run.result() or {}).get("status") == "done" and not run.weights("best").exists()
