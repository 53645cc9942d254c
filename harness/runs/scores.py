"""Stored scores: where they are, whether they are up to date, and their columns in the results table."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.spec import RunSpec
from harness.storage import digest_of, read_json
from harness.suites.downstream import BENCHMARKS, REFERENCE_CONTEXT, REFERENCES, Downstream
from harness.suites.planned import PlannedRun

_COLUMNS = ("acc", "acc_norm", "acc_stderr", "acc_norm_stderr", "items")


def trained_successfully(run: RunFolder) -> bool:
    result = run.result()
    return result is not None and result["status"] == "done"


def is_scorable(run: RunFolder) -> bool:
    return trained_successfully(run) and run.weights("best").exists()


def score_file(run: RunFolder, task: str, shots: int) -> Path:
    return run.path / "scores" / f"{task}-{shots}shot.json"


def _has_score(file: Path, key: str, value: object) -> bool:
    """A score on the whole task is final. A partial score is up to date only if it was made the same way."""
    if not file.exists():
        return False
    score = read_json(file)
    return bool(score["complete"] or score[key] == value)


def has_score_on_items(run: RunFolder, task: str, shots: int, items_digest: str) -> bool:
    return _has_score(score_file(run, task, shots), "exam", items_digest)


def has_score_at_limit(run: RunFolder, task: str, shots: int, limit: int | None) -> bool:
    """This weaker test needs no task data, so it can decide whether to download them."""
    return _has_score(score_file(run, task, shots), "limit", limit)


def unscored_tasks(run: RunFolder, downstream: Downstream | None = None) -> list[str]:
    """The tasks on which the run lacks a score at one of the paper's numbers of shots.

    With `downstream`, a partial score counts only if it has that limit. This needs no task data, so it can
    decide whether to download them.
    """

    def has_score(file: Path) -> bool:
        return _has_score(file, "limit", downstream.limit) if downstream else file.exists()

    return [
        task
        for task, benchmark in BENCHMARKS.items()
        if not all(has_score(score_file(run, task, shots)) for shots in benchmark.shots)
    ]


def awaiting_scores(output: Output) -> set[str]:
    """The ids of the runs that lack a score which their suite asks for."""
    datasets = output.scored_datasets()
    return {
        planned.id
        for planned in output.planned_runs()
        if planned.spec.dataset in datasets and not planned.tuning and unscored_tasks(output.run(planned))
    }


def score_columns(run: RunFolder) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for task, benchmark in BENCHMARKS.items():
        files = {shots: score_file(run, task, shots) for shots in benchmark.shots}
        scores = {shots: read_json(file) for shots, file in files.items() if file.exists()}
        for shots, score in scores.items():
            columns |= {f"{task}_{shots}shot_{key}": score[key] for key in _COLUMNS}
        if scores:
            columns[f"{task}_complete"] = all(score["complete"] for score in scores.values())
    return columns


def _validation_key(spec: RunSpec) -> str:
    """Runs of one output folder have the same key if they validate on the same blocks."""
    return digest_of([spec.dataset, spec.data.stored(), spec.model.context, spec.eval.tokens], 10)


def reference_groups(planned_runs: Iterable[PlannedRun]) -> list[list[PlannedRun]]:
    """The runs that can be compared with GPT-2, grouped by their token files.

    The report looks up a reference loss by the token files alone, so a group is left out unless all of its
    runs validate on the same blocks.
    """
    groups = defaultdict(list)
    for planned in planned_runs:
        if planned.spec.data.tokenizer == "gpt2" and not planned.tuning:
            groups[planned.spec.dataset, planned.spec.data].append(planned)
    return [
        group
        for group in groups.values()
        if len({_validation_key(planned.spec) for planned in group}) == 1
        and group[0].spec.model.context <= REFERENCE_CONTEXT
    ]


def reference_file(output: Output, model: str, spec: RunSpec) -> Path:
    return output.path / "references" / f"{model}-{spec.dataset}-{_validation_key(spec)}.json"


def first_started(output: Output, group: Iterable[PlannedRun]) -> RunFolder | None:
    """The first run that has recorded which token files it trains on."""
    return next((run for run in map(output.run, group) if run.data_digest()), None)


def has_reference(output: Output, model: str, group: list[PlannedRun]) -> bool:
    file = reference_file(output, model, group[0].spec)
    if not file.exists():
        return False
    started = first_started(output, group)
    return started is None or started.data_digest() == read_json(file)["data_digest"]


def reference_rows(output: Output) -> list[dict[str, Any]]:
    groups = reference_groups(output.planned_runs())
    files = (reference_file(output, model, group[0].spec) for group in groups for model in REFERENCES)
    stored = (read_json(file) for file in files if file.exists())
    return [{key: row[key] for key in ("dataset", "model", "data_digest", "val_loss")} for row in stored]
