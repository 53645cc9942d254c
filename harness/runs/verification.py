"""Checks an output folder's files against each other. It only reads them, and needs neither torch nor the data."""

import csv
import io
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from harness.errors import InputError
from harness.runs.folder import WEIGHTS, RunFolder, checkpoint_is_whole, result_checksum
from harness.runs.metrics_log import first_line
from harness.runs.output import Output
from harness.runs.scores import checked_score, stored_files
from harness.runs.snapshot import BUNDLED_CODE, is_whole
from harness.storage import Damaged, parsing, read_json
from harness.suites.planned import LABELS

# A check raises Damaged at the first thing that is wrong with its files.
FileCheck = Callable[[], object]
_LOSSES = ("best_val_loss", "final_val_loss", "final_train_loss")


def _failures(checks: Iterable[FileCheck]) -> list[str]:
    messages = []
    for check in checks:
        try:
            check()
        except InputError as error:
            messages.append(str(error))
    return list(dict.fromkeys(messages))


def folder_problems(output: Output) -> list[str]:
    """What is wrong with the files that belong to no single run."""
    snapshots = (path for path in sorted(output.path.glob("code/[!.]*")) if path.name != BUNDLED_CODE)
    return _failures(
        [
            partial(_check_list, output),
            *(partial(command.read_sources, output.path) for command in output.commands()),
            *(partial(_check_snapshot, snapshot) for snapshot in snapshots),
            *(partial(checked_score, file) for file in stored_files(output)),
            partial(_check_report, output),
        ]
    )


def run_problems(run: RunFolder) -> list[str]:
    return _failures(
        [
            *(partial(check, run) for check in (_check_spec, _check_log, _check_result, _check_data)),
            *(partial(_check_weights, run, which) for which in WEIGHTS),
            partial(_check_checkpoints, run),
            *(partial(checked_score, file) for file in stored_files(run)),
        ]
    )


def _listed(file: Path) -> Iterator[tuple[Any, ...]]:
    with parsing(file):
        for entry in read_json(file)["runs"]:
            yield entry["id"], *(entry[name] for name in LABELS)


def _check_list(output: Output) -> None:
    if not output.list_file.exists():
        raise Damaged(f"{output.list_file} is missing")
    listed = list(_listed(output.list_file))
    for (run_id, *_), planned in zip(listed, output.planned_runs(), strict=True):
        if planned.id != run_id:
            raise Damaged(f"{output.list_file} gives {run_id} the settings of another run, {planned.id}")
    # Earlier releases wrote no backup.
    backed_up = _listed(output.backup_file) if output.backup_file.exists() else ()
    for run_id, *labels in backed_up:
        if (run_id, *labels) not in listed:
            raise Damaged(f"{output.list_file} does not list {run_id} as {output.backup_file.name} does")


def _check_snapshot(snapshot: Path) -> None:
    if not is_whole(snapshot):
        raise Damaged(f"the code snapshot {snapshot} no longer has the digest that its name gives")


def _check_report(output: Output) -> None:
    table = output.report / "results.csv"
    if not table.exists():
        return
    runs = {run.path.name: run for run in output.all_runs()}
    try:
        if not (rows := list(csv.DictReader(io.StringIO(table.read_text(errors="replace"))))):
            raise ValueError
        for row in rows:
            result = runs[row["id"]].result() if row["id"] in runs and row["status"] == "done" else None
            for key in _LOSSES:
                if result and not math.isclose(float(row[key]), result[key], rel_tol=1e-9):
                    raise Damaged(
                        f"{table} gives {row['id']} the {key} {row[key]}, and its result {result[key]}"
                    )
    except (csv.Error, KeyError, TypeError, ValueError):
        raise Damaged(f"{table} is damaged: `yuriibench report` writes it again") from None


def _check_spec(run: RunFolder) -> None:
    if not run.path.exists():  # A listed run whose folder was deleted is simply pending.
        return
    if (found := run.stored_spec().id) != run.path.name:
        raise Damaged(f"{run.spec_file} has the settings of another run, {found}")


def _check_log(run: RunFolder) -> None:
    run.checked_metric_bytes()
    if result := run.result():
        with parsing(run.metrics):
            if [line["step"] for line in run.metric_lines()] != list(range(result["step"] + 1)):
                raise Damaged(f"{run.metrics} does not have each step once, from 0 to {result['step']}")


def _check_result(run: RunFolder) -> None:
    result = run.stored_result()
    if result is None:
        if run.lost_result:
            raise Damaged(f"{run.result_file} is missing: `yuriibench reproduce` rebuilds it")
        return
    if result.get("id") != run.path.name:
        raise Damaged(f"{run.result_file} is that of another run, {result.get('id')}")
    if result["status"] == "done" and result.get("step") != run.spec.train.steps:
        raise Damaged(f"{run.result_file} ends at step {result.get('step')} of {run.spec.train.steps}")
    if run.lost_checksums:
        raise Damaged(f"{run.checksums_file} is missing or damaged")
    if run.checksums().get(run.result_file.name) not in (None, result_checksum(result)):
        raise Damaged(f"{run.result_file} has changed since the run finished")


def _check_data(run: RunFolder) -> None:
    records = [run.result() or {}, first_line(run.metrics)]
    digests = [attempt.data_digest for attempt in run.stored_attempts()]
    digests += [record.get("data_digest", "") for record in records]
    if len(distinct := list(dict.fromkeys(filter(None, digests)))) > 1:
        files = f"{run.attempts_file}, {run.result_file.name} and {run.metrics.name}"
        raise Damaged(f"{files} name different token files: {' and '.join(distinct)}")


def _check_weights(run: RunFolder, which: str) -> None:
    if not run.finished:
        return
    try:
        path = run.checked_weights(which)
    except Damaged:
        raise
    except InputError:  # The run diverged, or its weights were removed on purpose.
        return
    try:
        # Earlier releases recorded no checksum, but opening the file shows whether it was cut short.
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise Damaged(f"{path} is damaged ({error})") from None


def _check_checkpoints(run: RunFolder) -> None:
    if run.held:  # Training replaces them while we would read them.
        return
    found, attempts = run.newest_checkpoints(), run.attempts()
    for checkpoint in found:
        if not checkpoint_is_whole(checkpoint):
            raise Damaged(f"{checkpoint} is damaged, as its checksum has changed")
    if attempts and attempts[-1].saved_step and not (run.finished or run.trained_to_the_end):
        newest = f"step-{attempts[-1].saved_step:09}"
        if not any(name.startswith(newest) for name in (*(path.name for path in found), *run.removed())):
            raise Damaged(f"{run.checkpoints / newest}-*.safetensors is missing")
