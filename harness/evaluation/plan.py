"""The scores that `reproduce` still has to compute: what they need downloaded, and the jobs that compute them."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

from harness.data import hub
from harness.data.tokenizers import fetch_gpt2
from harness.data.tokens import TokenFiles, cached_tokens
from harness.errors import InputError, unknown
from harness.evaluation.scoring import Measure, RunningMean, reference_measure, task_measure
from harness.evaluation.tasks import FewShotTask, TaskFiles
from harness.runs import scores, snapshot
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.records import Record
from harness.storage import digest_of
from harness.suites.downstream import BENCHMARKS, REFERENCES, Downstream, fetch_reference, find_reference
from harness.suites.planned import PlannedRun, once_each
from harness.suites.selection import DataPaths
from harness.terminal import notice
from slurm.job import Job
from slurm.locks import try_lock

SAVE_SECONDS = 30.0


class Evaluation(NamedTuple):
    """One job's work: a run's missing scores, or a reference model's loss on a data set."""

    name: str
    labels: Mapping[str, str]
    call: Callable[..., None]  # It takes the job and a `device`, and skips the scores that are stored.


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


class _Available(NamedTuple):
    files: TaskFiles
    shots: int
    digest: str  # Of the items and their prompts.


@dataclass
class EvalPlan:
    """The tasks and reference models that are available. It holds only plain values, and is stored with the request."""

    downstream: Downstream
    tasks: list[_Available] = field(default_factory=list)
    references: dict[str, Path] = field(default_factory=dict)

    @classmethod
    def fetch(
        cls, downstream: Downstream, data: DataPaths, output: Output, planned_runs: Sequence[PlannedRun]
    ) -> Self:
        """Downloads everything that the missing scores need, so that no job needs the network."""
        plan = cls(downstream)
        # A sweep's own runs are never scored, but an unfinished one stands in for the runs that will follow it.
        to_score = [
            replace(planned, is_trial=False)
            for planned in planned_runs
            if planned.spec.dataset in downstream.datasets
            and not (planned.is_trial and output.run(planned).finished)
        ]
        if runs := list(map(output.run, once_each(to_score))):
            plan._fetch_tasks(data.tasks, runs)
            plan._fetch_tokenizer(data.gpt2, runs)
            groups = scores.reference_groups(to_score)
            for name in _wanted_references(downstream):
                if not all(scores.has_reference(output, name, group) for group in groups):
                    with _skip_if_unavailable(f"{name}, so the report will use its published loss"):
                        plan.references[name] = fetch_reference(name, data.gpt2)
        return plan

    def _fetch_tasks(self, local: Mapping[str, Path], runs: Sequence[RunFolder]) -> None:
        scorable = list(filter(_can_still_be_scored, runs))
        for task in BENCHMARKS:
            if task in local:
                self._add_task(TaskFiles.at(task, local[task]))
            elif any(task in scores.unscored_tasks(run, self.downstream) for run in scorable):
                with _skip_if_unavailable(task):
                    self._add_task(TaskFiles.from_hub(task))
        cleaned = [run for run in runs if scores.trained_successfully(run) and not scores.is_scorable(run)]
        if count := sum(bool(self._missing_scores(run)) for run in cleaned):
            notice(f"{count} run(s) cannot be scored, as their weights were removed")

    def _add_task(self, files: TaskFiles) -> None:
        items, examples = files.items()[: self.downstream.limit], files.examples()
        for shots in BENCHMARKS[files.task].shots:
            task = FewShotTask(files.task, shots, items, examples if shots else [])
            with _skip_if_unavailable(task.title):
                task.require_enough_examples()
                self.tasks.append(_Available(files, shots, task.digest))
                # The suite chose its limit itself, so a limit needs no warning.
                if task.why_incomplete and not self.downstream.limit:
                    notice(task.why_incomplete)

    def _fetch_tokenizer(self, local: Path | None, runs: Sequence[RunFolder]) -> None:
        """Runs on GPT-2's BPE need its files to encode the prompts."""
        on_bpe = (run for run in runs if run.spec.data.tokenizer != "bytes" and _can_still_be_scored(run))
        try:
            if any(map(self._missing_scores, on_bpe)):
                fetch_gpt2(local)
        except (InputError, OSError) as error:
            if local:  # The user named these files, so a fault in them is an error.
                raise
            notice(f"going on without downstream scores: {error}")
            self.tasks = []

    def _missing_scores(self, run: RunFolder) -> list[_Available]:
        files = ((one, scores.score_file(run, one.files.task, one.shots)) for one in self.tasks)
        return [one for one, file in files if scores.is_missing(file, one.digest)]

    def evaluations(
        self, output: Output, planned_runs: Sequence[PlannedRun], tokens: Mapping[str, Path]
    ) -> Iterator[Evaluation]:
        """The evaluations that are still to be done. `tokens` gives each run's token folder by its id.

        Unfinished runs are included, because a cluster queues their evaluation before they have trained.
        """
        datasets = self.downstream.datasets
        to_score = once_each(run for run in planned_runs if run.spec.dataset in datasets and not run.is_trial)
        for planned in to_score:
            if _can_still_be_scored(run := output.run(planned)) and (missing := self._missing_scores(run)):
                call = partial(_score_run, run.path, missing, self.downstream.limit)
                yield Evaluation(planned.id, planned.labels(), call)
        for group, (model, weights) in product(scores.reference_groups(to_score), self.references.items()):
            known = filter(None, (_with_tokens(output.run(planned), tokens) for planned in group))
            if not scores.has_reference(output, model, group) and (pair := next(known, None)):
                name = scores.reference_file(output, model, group[0].spec).stem
                call = partial(_score_reference, output.path, model, weights, *pair)
                yield Evaluation(name, {"dataset": group[0].spec.dataset}, call)


@contextmanager
def _skip_if_unavailable(what: str) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        notice(f"going on without {what}: {error}")


def _with_tokens(run: RunFolder, tokens: Mapping[str, Path]) -> tuple[Path, Path] | None:
    """The run's folder and its token folder, if that is known."""
    if files := cached_tokens(run.data_digest()):
        return run.path, files.folder
    # A finished run's files were not found by their digest, so `tokens` would give it other ones.
    return (run.path, tokens[run.spec.id]) if run.spec.id in tokens and not run.finished else None


class _PartialSums(Record):
    subject: str
    done: int
    sums: Any


class _CheckpointedMean(RunningMean):
    """Saves its sums next to the future score file, and resumes from them if the inputs are the same."""

    def __init__(self, job: Job, score: Path, inputs_digest: str) -> None:
        super().__init__()
        self.job, self.inputs_digest, self.file = job, inputs_digest, score.with_suffix(".partial")
        self.saved_at = time.monotonic()
        saved = _PartialSums.read_or_warn(self.file, "this score is computed from the start")
        if saved and saved.subject == self._digest(saved.done, saved.sums):
            self.done, self.sums = saved.done, saved.sums

    def _digest(self, done: object, sums: object) -> str:
        """It covers the sums too, so that damaged ones never reach a score."""
        return digest_of([self.inputs_digest, done, sums])

    def after_chunk(self, total: int) -> None:
        self.job.beat()
        if self.job.stop_requested or time.monotonic() - self.saved_at >= SAVE_SECONDS:
            subject = self._digest(self.done, self.sums)
            _PartialSums(subject=subject, done=self.done, sums=self.sums).write(self.file)
            print(f"{self.file.stem}: {self.done:,} of {total:,}", flush=True)
            self.saved_at = time.monotonic()
            self.job.saved_progress()
            self.job.stop_if_requested()


def _store_missing(
    job: Job, lock: Path, measures: Sequence[Measure], device: str, model: Callable[..., Any]
) -> None:
    """`model` opens the model on a device. An interrupted measure resumes where it stopped."""
    import torch

    from harness.training.ranks import joined

    with try_lock(job, lock) as acquired:
        missing = [measure for measure in measures if scores.is_missing(measure.file, measure.digest)]
        if not (acquired and missing):
            return
        torch.set_num_threads(job.cpus)
        # Evaluation has one rank. It uses `joined` only because that tells a GPU's faults from the code's.
        with joined(Job(job.name), device) as ranks:
            opened = model(ranks.device)
            for measure in missing:
                job.stop_if_requested()
                mean = _CheckpointedMean(job, measure.file, measure.digest)
                measure.store(measure.compute(opened, mean))
                mean.file.unlink(missing_ok=True)
                job.saved_progress()


def _score_run(folder: Path, tasks: Sequence[_Available], limit: int | None, job: Job, device: str) -> None:
    from harness.evaluation.model import open_run

    if scores.is_scorable(run := RunFolder(folder)):
        measures = [task_measure(run, FewShotTask.load(one.files, one.shots, limit), limit) for one in tasks]
        plugins = snapshot.plugins_in(snapshot.own_snapshot()) if run.spec.rule_code else ()
        model = partial(open_run, folder, "best", plugins)
        _store_missing(job, folder / "scores" / "lock", measures, device, model)


def _score_reference(
    out: Path, name: str, weights: Path, run: Path, tokens: Path, job: Job, device: str
) -> None:
    """The run's spec picks the blocks of the token folder."""
    from harness.evaluation.model import open_reference

    if (tokens / "manifest.json").exists():  # Otherwise tokenising failed, and its own job has said so.
        measure = reference_measure(Output(out), name, RunFolder(run).spec, TokenFiles(tokens))
        lock = measure.file.with_suffix(".lock")
        _store_missing(job, lock, [measure], device, partial(open_reference, weights))
