"""What an evaluation job runs. Each is safe to call again, and imports torch only if there is work."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from harness.data.tokens import TokenFiles
from harness.evaluation.copies import Copy
from harness.evaluation.exam import Exam
from harness.evaluation.scores import has_taken, reference_file, score_file
from harness.evaluation.tally import Tally
from harness.evaluation.texts import own_blocks
from harness.jobs import alone
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.snapshot import own_snapshot, plugins_in
from harness.spec import RunSpec
from harness.storage import read_json, write_json
from slurm.job import Job

if TYPE_CHECKING:
    import torch

    from harness.evaluation.model import LanguageModel

SAVE_SECONDS = 30.0


class SavedTally(Tally):
    """Kept beside the score that it will become, so that a job goes on where the last one stopped."""

    def __init__(self, job: Job, score: Path, subject: str) -> None:
        super().__init__()
        self.job, self.subject, self.file = job, subject, score.with_suffix(".partial")
        self.saved_at = time.monotonic()
        if self.file.exists() and (saved := read_json(self.file))["subject"] == subject:
            self.done, self.sums = saved["done"], saved["sums"]

    def advanced(self, total: int) -> None:
        self.job.beat()
        if self.job.stop_requested or time.monotonic() - self.saved_at >= SAVE_SECONDS:
            write_json(self.file, {"subject": self.subject, "done": self.done, "sums": self.sums})
            print(f"{self.file.stem}: {self.done:,} of {total:,}", flush=True)
            self.saved_at = time.monotonic()
            self.job.saved_progress()
            self.job.stop_if_requested()

    def close(self) -> None:
        self.file.unlink(missing_ok=True)
        self.job.saved_progress()


@contextmanager
def _on_device(job: Job, kind: str) -> Iterator["torch.device"]:
    import torch

    from harness.training.ranks import joined

    torch.set_num_threads(job.cpus)
    # For its handling of a GPU's faults. Scoring is one process's work, so there is nobody to join.
    with joined(Job(job.name), kind) as ranks:
        yield ranks.device


def score_run(
    job: Job, *, folder: str, tasks: Sequence[tuple[Copy, int]], limit: int | None, device: str
) -> None:
    """`tasks` pairs a task's data with a number of shots."""
    run = RunFolder(Path(folder))
    if not is_scorable(run):
        return
    with alone(job, run.path / "scores" / "lock") as is_mine:
        exams = [Exam.of(copy, shots, limit) for copy, shots in tasks] if is_mine else []
        if missing := [exam for exam in exams if not has_taken(run, exam)]:
            _take_exams(job, run, missing, limit, device)


def is_scorable(run: RunFolder) -> bool:
    return (run.result() or {}).get("status") == "done" and run.weights("best").exists()


def _take_exams(job: Job, run: RunFolder, exams: Sequence[Exam], limit: int | None, kind: str) -> None:
    from harness.evaluation.measures import accuracy
    from harness.evaluation.model import open_run

    with _on_device(job, kind) as device:
        model = open_run(run.path, "best", plugins_in(own_snapshot()) if run.spec.rule_code else (), device)
        for exam in exams:
            job.stop_if_requested()
            file = score_file(run, exam.task, exam.shots)
            tally = SavedTally(job, file, exam.digest)
            about = {"task": exam.task, "shots": exam.shots, "limit": limit, "exam": exam.digest}
            write_json(file, about | accuracy(model, exam, tally))
            tally.close()


def score_reference(
    job: Job, *, out: str, name: str, weights: Path, runs: Sequence[tuple[str, Path]], device: str
) -> None:
    """`runs` pairs a run's folder, whose spec says which blocks it validates on, with its token folder."""
    output = Output(Path(out))
    for folder, tokens in runs:
        if not (tokens / "manifest.json").exists():  # tokenising failed, and has said so
            continue
        spec, files = RunFolder(Path(folder)).spec, TokenFiles(tokens)
        file = reference_file(output, name, spec)
        with alone(job, file.with_suffix(".lock")) as is_mine:
            if is_mine and not (file.exists() and read_json(file)["data_digest"] == files.digest):
                from harness.evaluation.model import open_reference

                with _on_device(job, device) as opened:
                    tally = SavedTally(job, file, files.digest)
                    store_reference(output, name, open_reference(weights, opened), spec, files, tally)
                    tally.close()


def store_reference(
    output: Output, name: str, model: "LanguageModel", spec: RunSpec, files: TokenFiles, tally: Tally
) -> float:
    """Scores a reference model on the blocks that `spec` validates on, for the report."""
    from harness.evaluation.measures import mean_loss

    blocks = own_blocks(files, spec)
    loss = mean_loss(model, blocks, tally)
    about = {"dataset": spec.dataset, "model": name, "data_digest": files.digest}
    scored = {"val_loss": loss, "blocks": len(blocks), "context": spec.model.context}
    write_json(reference_file(output, name, spec), about | scored)
    return loss
