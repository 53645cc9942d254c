"""Stored scores: their records, where they are, and their columns in the results table."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field

from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.records import CHECKSUM_LENGTH, Record
from harness.spec import RunSpec
from harness.storage import Damaged, digest_of, write_bytes
from harness.suites.downstream import BENCHMARKS, REFERENCE_CONTEXT, REFERENCES, Downstream
from harness.suites.planned import PlannedRun
from harness.terminal import warn
from paper_tables.table import grouped

_ACCURACY_COLUMNS = ("acc", "acc_norm", "acc_stderr", "acc_norm_stderr", "items", "digest")


class Score(Record):
    digest: str  # Of the items or tokens that were scored.
    checksum: str | None = ""  # It is None for a score that was stored without one.

    def is_current(self, digest: str) -> bool:
        """Whether it makes a score on the inputs with this digest unnecessary."""
        return self.digest == digest

    def checksum_at(self, path: Path) -> str:
        """It covers the run's id and the file's name too, so that a score cannot pass for another."""
        run_id = path.parent.parent.name if path.parent.name == "scores" else None
        return digest_of([run_id, path.name, self.model_dump(exclude={"checksum"})], CHECKSUM_LENGTH)

    def stored(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)

    def write(self, path: Path) -> None:
        write_bytes(path, self.model_copy(update={"checksum": self.checksum_at(path)}).as_bytes())
        write_bytes(receipt(path), b"")


class Accuracy(Score):
    digest: str = Field(alias="exam")
    task: str
    shots: int
    limit: int | None
    acc: float
    acc_norm: float
    acc_stderr: float | None
    acc_norm_stderr: float | None
    items: int
    complete: bool

    def is_current(self, digest: str) -> bool:
        """A score on the whole task is never replaced."""
        return self.complete or super().is_current(digest)


class Loss(Score):
    name: str  # Of the text.
    loss: float
    blocks: int
    tokens: int


class ReferenceLoss(Score):
    """A reference model's loss on the validation blocks of a data set's runs."""

    digest: str = Field(alias="data_digest")
    dataset: str
    model: str
    val_loss: float
    blocks: int
    context: int


_FILES: dict[str, type[Score]] = {
    **{f"scores/{task}-*shot.json": Accuracy for task in BENCHMARKS},
    "scores/loss-on-*.json": Loss,
    **{f"references/{model}-*.json": ReferenceLoss for model in REFERENCES},
}


def score_file(run: RunFolder, task: str, shots: int) -> Path:
    return run.path / "scores" / f"{task}-{shots}shot.json"


def loss_file(run: RunFolder, corpus: str) -> Path:
    return run.path / "scores" / f"loss-on-{corpus}.json"


def reference_file(output: Output, model: str, spec: RunSpec) -> Path:
    """The name comes from settings, because a job is planned before there are tokens to take a digest of."""
    key = digest_of([spec.dataset, spec.data.stored(), spec.model.context, spec.eval.tokens], 10)
    return output.path / "references" / f"{model}-{spec.dataset}-{key}.json"


def receipt(file: Path) -> Path:
    """An empty file which shows that a score was stored. It lies outside the scores' folder, and so outlasts it."""
    return file.parent.with_suffix(".stored") / file.name


def stored_files(owner: RunFolder | Output) -> list[Path]:
    """The files of a run's scores or of a folder's reference losses, including those that have been lost."""
    patterns = [*_FILES, *(pattern.replace("/", ".stored/") for pattern in _FILES)]
    found = (file for pattern in patterns for file in owner.path.glob(pattern))
    return sorted({file.parent.with_suffix("") / file.name for file in found})


def checked_score(file: Path) -> Score | None:
    """Returns None if the score was never stored, and raises Damaged if it is lost or has changed."""
    was_stored = receipt(file).exists() or file.exists()
    with suppress(Damaged):
        score = next(kind for pattern, kind in _FILES.items() if file.match(pattern)).read(file)
        if score and score.checksum in (None, score.checksum_at(file)):
            return score
    if not was_stored:
        return None
    raise Damaged(
        f"{file} is {'damaged' if file.exists() else 'missing'}: the score is left out until `reproduce` or "
        "`eval` computes it again"
    )


def read_score(file: Path, complain: Callable[[str], None] = warn) -> Score | None:
    """A lost or damaged score is named, and counts as absent."""
    try:
        return checked_score(file)
    except Damaged as error:
        complain(str(error))
        return None


def score_problems(owner: RunFolder | Output) -> list[str]:
    problems: list[str] = []
    for file in stored_files(owner):
        read_score(file, problems.append)
    return problems


def trained_successfully(run: RunFolder) -> bool:
    result = run.result()
    return result is not None and result.status == "done"


def is_scorable(run: RunFolder) -> bool:
    return trained_successfully(run) and run.weights("best").exists()


def is_missing(file: Path, digest: str) -> bool:
    """Whether a score on the inputs with this digest has yet to be stored in the file."""
    score = read_score(file)
    return score is None or not score.is_current(digest)


def unscored_tasks(run: RunFolder, downstream: Downstream | None = None) -> list[str]:
    """The tasks on which the run lacks a score at one of the paper's numbers of shots.

    With `downstream`, a partial score counts only if it has that limit. This needs no task data, so it can
    decide whether to download them.
    """

    def has_score(task: str, shots: int) -> bool:
        score = read_score(score_file(run, task, shots))
        if not isinstance(score, Accuracy):
            return False
        return score.complete or not downstream or score.limit == downstream.limit

    return [task for task in BENCHMARKS if not all(has_score(task, n) for n in BENCHMARKS[task].shots)]


def awaiting_scores(output: Output) -> set[str]:
    """The ids of the runs that lack a score which their suite asks for, or that have lost one."""
    datasets = output.listing().scored_datasets
    return {
        planned.id
        for planned in output.planned_runs()
        if (planned.spec.dataset in datasets and not planned.is_trial and unscored_tasks(output.run(planned)))
        or score_problems(output.run(planned))
    }


def score_columns(run: RunFolder) -> dict[str, Any]:
    scores = list(map(read_score, stored_files(run)))
    columns: dict[str, Any] = {}
    for task, benchmark in BENCHMARKS.items():
        on_task = [score for score in scores if isinstance(score, Accuracy) and score.task == task]
        for score in sorted(on_task, key=lambda score: score.shots):
            columns |= {f"{task}_{score.shots}shot_{key}": getattr(score, key) for key in _ACCURACY_COLUMNS}
        # This column decides whether the paper's numbers apply, which other numbers of shots must not change.
        if compared := [score for score in on_task if score.shots in benchmark.shots] or on_task:
            columns[f"{task}_complete"] = all(score.complete for score in compared)
    for loss in (score for score in scores if isinstance(score, Loss)):
        columns |= {f"loss_on_{loss.name}": loss.loss, f"digest_on_{loss.name}": loss.digest}
    return columns


def reference_groups(planned_runs: Iterable[PlannedRun]) -> list[list[PlannedRun]]:
    """The runs that can be compared with GPT-2, grouped by their token files.

    The report looks up a reference loss by the token files alone, so a group is left out unless all of its
    runs validate on the same blocks.
    """
    on_gpt2 = (run for run in planned_runs if run.spec.data.tokenizer == "gpt2" and not run.is_trial)
    groups = grouped(on_gpt2, lambda run: (run.spec.dataset, run.spec.data))
    return [
        group
        for group in groups.values()
        if len({(planned.spec.model.context, planned.spec.eval.tokens) for planned in group}) == 1
        and group[0].spec.model.context <= REFERENCE_CONTEXT
    ]


def first_started(output: Output, group: Iterable[PlannedRun]) -> RunFolder | None:
    """The first run that has recorded which token files it trains on."""
    return next((run for run in map(output.run, group) if run.data_digest()), None)


def has_reference(output: Output, model: str, group: list[PlannedRun]) -> bool:
    score, started = read_score(reference_file(output, model, group[0].spec)), first_started(output, group)
    return score is not None and (started is None or started.data_digest() == score.digest)


def reference_rows(output: Output) -> list[dict[str, Any]]:
    groups = reference_groups(output.planned_runs())
    files = (reference_file(output, model, group[0].spec) for group in groups for model in REFERENCES)
    columns = {"dataset", "model", "digest", "val_loss"}
    return [score.model_dump(include=columns, by_alias=True) for score in map(read_score, files) if score]
