"""Stored scores: where they are, whether they are up to date, and their columns in the results table."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.spec import RunSpec
from harness.storage import Damaged, digest_of, read_json, write_bytes, write_json
from harness.suites.downstream import BENCHMARKS, REFERENCE_CONTEXT, REFERENCES, Downstream
from harness.suites.planned import PlannedRun
from harness.terminal import warn

ACCURACY_COLUMNS = ("acc", "acc_norm", "acc_stderr", "acc_norm_stderr", "items")
# The name of each kind of score, with what such a file must hold.
_RUN_SCORES = {
    **{f"{task}-*shot": {*ACCURACY_COLUMNS, "shots", "limit", "exam", "complete"} for task in BENCHMARKS},
    "loss-on-*": {"name", "digest", "loss", "blocks", "tokens"},
}
_REFERENCE_SCORES = {f"{model}-*": {"dataset", "model", "data_digest", "val_loss"} for model in REFERENCES}


def trained_successfully(run: RunFolder) -> bool:
    result = run.result()
    return result is not None and result.status == "done"


def is_scorable(run: RunFolder) -> bool:
    return trained_successfully(run) and run.weights("best").exists()


def score_file(run: RunFolder, task: str, shots: int) -> Path:
    return run.path / "scores" / f"{task}-{shots}shot.json"


def loss_file(run: RunFolder, corpus: str) -> Path:
    return run.path / "scores" / f"loss-on-{corpus}.json"


def receipt(file: Path) -> Path:
    """An empty file which shows that a score was stored. It lies outside the scores' folder, and so outlasts it."""
    return file.parent.with_suffix(".stored") / file.name


def _checksum(file: Path, score: dict[str, Any]) -> str:
    """It covers the run's id and the file's name too, so that a score cannot pass for another."""
    run_id = file.parent.parent.name if file.parent.name == "scores" else None
    return digest_of([run_id, file.name, score], 16)


def write_score(file: Path, score: dict[str, Any]) -> None:
    write_json(file, score | {"checksum": _checksum(file, score)})
    write_bytes(receipt(file), b"")


def checked_score(file: Path) -> dict[str, Any] | None:
    """Returns None if the score was never stored, and raises Damaged if it is lost or has changed."""
    was_stored = receipt(file).exists()
    with suppress(FileNotFoundError, Damaged):
        score = read_json(file)
        if "checksum" in score:
            if score.pop("checksum") == _checksum(file, score):
                return score
        elif not was_stored:  # Format 1 has neither checksums nor receipts.
            kinds = (_RUN_SCORES | _REFERENCE_SCORES).items()
            if all(keys <= score.keys() for name, keys in kinds if file.match(f"{name}.json")):
                return score
    if not (was_stored or file.exists()):
        return None
    raise Damaged(
        f"{file} is {'damaged' if file.exists() else 'missing'}: the score is left out until `reproduce` or "
        "`eval` computes it again"
    )


def _read_score(file: Path) -> dict[str, Any] | None:
    try:
        return checked_score(file)
    except Damaged as error:
        warn(str(error))
        return None


def _files_in(folder: Path, names: Iterable[str]) -> list[Path]:
    places = (folder, folder.with_suffix(".stored"))
    return sorted(
        {folder / file.name for one in places for name in names for file in one.glob(f"{name}.json")}
    )


def stored_files(owner: RunFolder | Output) -> list[Path]:
    """The files of a run's scores or of a folder's reference losses, including those that have been lost."""
    if isinstance(owner, Output):
        return _files_in(owner.path / "references", _REFERENCE_SCORES)
    return _files_in(owner.path / "scores", _RUN_SCORES)


def score_problems(owner: RunFolder | Output) -> list[str]:
    """A sentence for each score that is lost or damaged."""
    problems = []
    for file in stored_files(owner):
        try:
            checked_score(file)
        except Damaged as error:
            problems.append(str(error))
    return problems


def current_score(file: Path, key: str, value: object) -> dict[str, Any] | None:
    """A score on a whole task is final. Any other is up to date only if it was made the same way."""
    score = _read_score(file)
    return score if score and (score.get("complete") or score[key] == value) else None


def store_accuracy(
    run: RunFolder, task: str, shots: int, limit: int | None, items_digest: str, score: dict[str, Any]
) -> None:
    inputs = {"task": task, "shots": shots, "limit": limit, "exam": items_digest}
    write_score(score_file(run, task, shots), inputs | score)


def has_score_on_items(run: RunFolder, task: str, shots: int, items_digest: str) -> bool:
    return bool(current_score(score_file(run, task, shots), "exam", items_digest))


def unscored_tasks(run: RunFolder, downstream: Downstream | None = None) -> list[str]:
    """The tasks on which the run lacks a score at one of the paper's numbers of shots.

    With `downstream`, a partial score counts only if it has that limit. This needs no task data, so it can
    decide whether to download them.
    """

    def has_score(file: Path) -> bool:
        return bool(current_score(file, "limit", downstream.limit) if downstream else _read_score(file))

    return [
        task
        for task, benchmark in BENCHMARKS.items()
        if not all(has_score(score_file(run, task, shots)) for shots in benchmark.shots)
    ]


def awaiting_scores(output: Output) -> set[str]:
    """The ids of the runs that lack a score which their suite asks for, or that have lost one."""
    datasets = output.listing().scored_datasets
    return {
        planned.id
        for planned in output.planned_runs()
        if (planned.spec.dataset in datasets and not planned.tuning and unscored_tasks(output.run(planned)))
        or score_problems(output.run(planned))
    }


def _read_scores(run: RunFolder, pattern: str) -> list[dict[str, Any]]:
    return list(filter(None, map(_read_score, _files_in(run.path / "scores", [pattern]))))


def score_columns(run: RunFolder) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for task, benchmark in BENCHMARKS.items():
        scores = sorted(_read_scores(run, f"{task}-*shot"), key=lambda score: score["shots"])
        for score in scores:
            prefix = f"{task}_{score['shots']}shot"
            columns |= {f"{prefix}_{key}": score[key] for key in ACCURACY_COLUMNS}
            columns[f"{prefix}_digest"] = score["exam"]
        # This column decides whether the paper's numbers apply, which other numbers of shots must not change.
        if compared := [score for score in scores if score["shots"] in benchmark.shots] or scores:
            columns[f"{task}_complete"] = all(score["complete"] for score in compared)
    for score in _read_scores(run, "loss-on-*"):
        columns |= {f"loss_on_{score['name']}": score["loss"], f"digest_on_{score['name']}": score["digest"]}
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
    if (score := _read_score(reference_file(output, model, group[0].spec))) is None:
        return False
    started = first_started(output, group)
    return started is None or started.data_digest() == score["data_digest"]


def reference_rows(output: Output) -> list[dict[str, Any]]:
    groups = reference_groups(output.planned_runs())
    files = (reference_file(output, model, group[0].spec) for group in groups for model in REFERENCES)
    stored = filter(None, map(_read_score, files))
    return [{key: row[key] for key in ("dataset", "model", "data_digest", "val_loss")} for row in stored]
