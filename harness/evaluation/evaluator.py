"""Carries out a planned evaluation and stores its scores. An interrupted evaluation resumes where it stopped."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from harness.data.tokens import TokenFiles
from harness.evaluation.model import LanguageModel, open_reference, open_run
from harness.evaluation.plan import Evaluation, ReferenceEvaluation, RunEvaluation
from harness.evaluation.scoring import RunningMean, accuracy, mean_loss, run_blocks
from harness.evaluation.tasks import FewShotTask
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.records import Record
from harness.runs.scores import (
    current_score,
    has_score_on_items,
    is_scorable,
    reference_file,
    score_file,
    store_accuracy,
    write_score,
)
from harness.runs.snapshot import own_snapshot, plugins_in
from harness.spec import RunSpec
from harness.storage import digest_of
from harness.training.ranks import joined
from slurm.job import Job
from slurm.locks import try_lock

SAVE_SECONDS = 30.0


class _PartialSums(Record):
    subject: str
    done: int
    sums: Any


class CheckpointedMean(RunningMean):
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

    def finish(self) -> None:
        self.file.unlink(missing_ok=True)
        self.job.saved_progress()


def evaluate(job: Job, evaluation: Evaluation, device: str) -> None:
    """Scores that are already stored are skipped, so this is safe to call again."""
    if isinstance(evaluation, RunEvaluation):
        _evaluate_run(job, evaluation, device)
    else:
        _evaluate_reference(job, evaluation, device)


@contextmanager
def _open_device(job: Job, kind: str) -> Iterator[torch.device]:
    torch.set_num_threads(job.cpus)
    # Evaluation has one rank. It uses `joined` only because that tells a GPU's faults from the code's.
    with joined(Job(job.name), kind) as ranks:
        yield ranks.device


def _evaluate_run(job: Job, evaluation: RunEvaluation, device_kind: str) -> None:
    run, limit = RunFolder(evaluation.folder), evaluation.limit
    if not is_scorable(run):
        return
    with try_lock(job, run.path / "scores" / "lock") as acquired:
        if not acquired:
            return
        tasks = [FewShotTask.load(files, shots, limit) for files, shots in evaluation.tasks]
        missing = [task for task in tasks if not has_score_on_items(run, task.name, task.shots, task.digest)]
        if not missing:
            return
        with _open_device(job, device_kind) as device:
            plugins = plugins_in(own_snapshot()) if run.spec.rule_code else ()
            model = open_run(run.path, "best", plugins, device)
            for task in missing:
                job.stop_if_requested()
                mean = CheckpointedMean(job, score_file(run, task.name, task.shots), task.digest)
                store_accuracy(run, task.name, task.shots, limit, task.digest, accuracy(model, task, mean))
                mean.finish()


def _evaluate_reference(job: Job, evaluation: ReferenceEvaluation, device_kind: str) -> None:
    output = Output(evaluation.out)
    for folder, tokens in evaluation.runs:
        if not (tokens / "manifest.json").exists():  # Tokenising failed, and its own job has reported that.
            continue
        spec, files = RunFolder(folder).spec, TokenFiles(tokens)
        file = reference_file(output, evaluation.model, spec)
        with try_lock(job, file.with_suffix(".lock")) as acquired:
            if current_score(file, "data_digest", files.digest) or not acquired:
                continue
            with _open_device(job, device_kind) as device:
                model = open_reference(evaluation.weights, device)
                mean = CheckpointedMean(job, file, files.digest)
                store_reference_loss(output, evaluation.model, model, spec, files, mean)
                mean.finish()


def store_reference_loss(
    output: Output, name: str, model: LanguageModel, spec: RunSpec, files: TokenFiles, mean: RunningMean
) -> float:
    """Scores a reference model on the blocks that `spec` validates on, and stores the loss for the report."""
    blocks = run_blocks(files, spec)
    loss = mean_loss(model, blocks, mean)
    inputs = {"dataset": spec.dataset, "model": name, "data_digest": files.digest}
    score = {"val_loss": loss, "blocks": len(blocks), "context": spec.model.context}
    write_score(reference_file(output, name, spec), inputs | score)
    return loss
