"""Stored scores: where they are, whether they still stand, and their place in the results table."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.evaluation.catalogue import BENCHMARKS, REFERENCE_CONTEXT, REFERENCES
from harness.evaluation.exam import Exam
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.spec import RunSpec
from harness.storage import digest_of, read_json
from harness.suites.planned import PlannedRun

_COLUMNS = ("acc", "acc_norm", "acc_stderr", "acc_norm_stderr", "items")


def score_file(run: RunFolder, task: str, shots: int) -> Path:
    return run.path / "scores" / f"{task}-{shots}shot.json"


def has_score(run: RunFolder, task: str, shots: int, limit: int | None) -> bool:
    """For when the task's data are not at hand: whether the run was scored on some copy, at this limit."""
    file = score_file(run, task, shots)
    return file.exists() and ((score := read_json(file))["complete"] or score["limit"] == limit)


def has_taken(run: RunFolder, exam: Exam) -> bool:
    """A score on part of a task gives way to one on other items. A score on the whole task never does."""
    file = score_file(run, exam.task, exam.shots)
    return file.exists() and ((score := read_json(file))["complete"] or score["exam"] == exam.digest)


def awaiting_scores(output: Output) -> set[str]:
    """The ids of the runs that lack a score which their suite asks for."""
    datasets = output.scored_datasets()
    exams = [(task, shots) for task, benchmark in BENCHMARKS.items() for shots in benchmark.shots]
    return {
        planned.id
        for planned in output.planned_runs()
        if planned.spec.dataset in datasets
        and not planned.tuning
        and not all(score_file(output.run(planned), *exam).exists() for exam in exams)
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


def _blocks_key(spec: RunSpec) -> str:
    """Equal for the runs of an output folder that validate on the same blocks."""
    return digest_of([spec.dataset, spec.data.model_dump(), spec.model.context, spec.eval.tokens], 10)


def reference_groups(planned_runs: Iterable[PlannedRun]) -> list[list[PlannedRun]]:
    """The runs that GPT-2 can be set beside, grouped by their token files.

    The report finds a reference by those files alone, so all of a group must validate on the same blocks.
    """
    groups = defaultdict(list)
    for planned in planned_runs:
        if planned.spec.data.tokenizer == "gpt2" and not planned.tuning:
            groups[planned.spec.dataset, planned.spec.data].append(planned)
    return [
        group
        for group in groups.values()
        if len({_blocks_key(planned.spec) for planned in group}) == 1
        and group[0].spec.model.context <= REFERENCE_CONTEXT
    ]


def reference_file(output: Output, model: str, spec: RunSpec) -> Path:
    return output.path / "references" / f"{model}-{spec.dataset}-{_blocks_key(spec)}.json"


def has_reference(output: Output, model: str, group: list[PlannedRun]) -> bool:
    file = reference_file(output, model, group[0].spec)
    trained_on = next(filter(None, (output.run(planned).data_digest() for planned in group)), None)
    return file.exists() and trained_on in (None, read_json(file)["data_digest"])


def reference_rows(output: Output) -> list[dict[str, Any]]:
    groups = reference_groups(output.planned_runs())
    files = (reference_file(output, model, group[0].spec) for group in groups for model in REFERENCES)
    stored = (read_json(file) for file in files if file.exists())
    return [{key: row[key] for key in ("dataset", "model", "data_digest", "val_loss")} for row in stored]
