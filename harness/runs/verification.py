"""Lists all that is wrong with an output folder's files. It only reads them."""

import csv
import io
import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.runs.integrity import FileCheck, checks_of
from harness.runs.output import Output
from harness.runs.scores import checked_score, stored_files
from harness.runs.snapshot import BUNDLED_CODE, is_whole
from harness.storage import Damaged, parsing, read_json
from harness.suites.planned import LABELS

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
            *(partial(command.read_sources, output.path) for command in output.listing().commands),
            *(partial(_check_snapshot, snapshot) for snapshot in snapshots),
            *(partial(checked_score, file) for file in stored_files(output)),
            partial(_check_report, output),
        ]
    )


def run_problems(run: RunFolder) -> list[str]:
    return _failures(
        [
            *checks_of(run),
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
                if result and not math.isclose(float(row[key]), loss := getattr(result, key), rel_tol=1e-9):
                    raise Damaged(f"{table} gives {row['id']} the {key} {row[key]}, and its result {loss}")
    except (csv.Error, KeyError, TypeError, ValueError):
        raise Damaged(f"{table} is damaged: `yuriibench report` writes it again") from None
