"""Reads a CSV of results. Anything ambiguous is an error, and anything left out is named in a warning."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from paper_tables import protocol
from paper_tables.cells import (
    COUNTS,
    CURVE_PARSERS,
    NOT_GIVEN,
    YES_OR_NO,
    column_name,
    name_in,
    parser_of,
    setting_value,
)
from paper_tables.csv_file import CsvFile
from paper_tables.errors import TableError
from paper_tables.names import LOSSES, likely_typo_of, normalise, spellings
from paper_tables.results import DEFAULTS, REQUIRED, UNFINISHED, Results, Run
from paper_tables.table import join_distinct

Rows = dict[int, dict[str, Any]]  # Each row's cells, by line number.
# A column of one of these names holds yes or no. Each maps to the answer that matters, and what that answer means.
YES_OR_NO_COLUMNS = {
    **dict.fromkeys(
        ("useteleport", "useteleportation", "teleported", "teleportenabled", "teleportationenabled"),
        (True, "teleport", "on"),
    ),
    **dict.fromkeys(("finished", "completed", "done"), (False, "status", "interrupted")),
    **dict.fromkeys(("crashed", "failed"), (True, "status", "failed")),
    "diverged": (True, "status", "diverged"),
}
# In the W&B export of the harness's own runs, we know that these columns hold the last value.
LOGGED_BY_THE_HARNESS = {"val_loss": "final_val_loss", "train_loss": "final_train_loss"}


def read_results(path: Path, own_names: Collection[str] = ()) -> pd.DataFrame:
    """The `runs` table of `read_table`, without its warnings."""
    return read_table(path, own_names).runs


def read_table(path: Path, own_names: Collection[str] = (), *, is_baseline: bool = False) -> Results:
    """Reads a CSV that has the columns dataset, size, rule and at least one loss.

    `own_names` are the user's own rules, data sets and sizes, which may look like typos of ours.
    A baseline must show that it is whole, because a run that it lost would go unchecked.
    """
    file = CsvFile.open(path, REQUIRED, column_name)
    if {"state", "train.steps"} <= set(file.header) and not set(LOSSES) & set(file.header):
        file.titles = [LOGGED_BY_THE_HARNESS.get(title, title) for title in file.titles]
    rows = _cells(file)
    _check_loss_columns(file)
    records = _parsed(file, rows, own_names)
    _check_last_row(file, rows, records, is_baseline)
    warnings = file.warnings()
    if is_baseline and not file.ends_with_line_break:
        warnings.append(
            f"{path} does not end with a line break, so it may be cut off in row {max(rows)}, and later rows "
            "may be lost. If it is whole, add the line break."
        )
    for line, record in records.items():
        _settle_status(record, rows[line])
    warnings += _settle_protocol(file, rows, records)
    warnings += _drop_superseded(file, records)
    warnings += _ignored(file, rows)
    warnings += [
        f"{path}: {column} does not say which optimiser it is for, so it only had to be at most the paper's "
        "highest learning rate. Name it muon_lr or adamw_lr to have it compared."
        for column in file.header
        if protocol.setting_in(column) == "lr" and any(row["protocol"] == "paper" for row in records.values())
    ]
    runs = pd.DataFrame(list(records.values()))
    others = {name: _numbers_if_all_are(runs[name]) for name in file.header if name and not parser_of(name)}
    return Results(runs.assign(**others), warnings=tuple(warnings))


def read_curves(path: Path, own_names: Collection[str] = ()) -> tuple[Rows, list[str]] | None:
    """The rows and the warnings of a CSV with a validation in each row, or None if it is a table of results.

    The rows are typed as in `read_table`. A row whose `val_loss` is empty holds no validation, and is left out.
    """
    file = CsvFile.open(path, REQUIRED, column_name)
    columns = set(file.header)
    if not {"step", "val_loss"} <= columns or columns & {*LOSSES, "state"}:
        return None
    # The first release wrote these columns for miniatures too, which must not be judged as the paper's runs.
    if {"id", "control", "tuning"} <= columns and "protocol" not in columns:
        raise TableError(
            f"{path} does not say whether its runs follow the paper's protocol. If an earlier release wrote it, "
            "run `yuriibench report` on its output folder. Otherwise add a protocol column: paper or modified."
        )
    rows = {line: cells for line, cells in _cells(file).items() if _is_given(cells, "val_loss")}
    if not rows:
        raise TableError(f"{path} has no row with a val_loss. Add a row for each validation.")
    records = _parsed(file, rows, own_names, of_curves=True)
    for line, cells in rows.items():
        if not _is_given(cells, "step"):
            raise file.error(line, "the step is empty. Give the step of every validation.")
        del cells["step"]  # It is not the length of the run.
    return records, [
        *file.warnings(),
        *_settle_protocol(file, rows, records),
        *_ignored(file, rows, CURVE_PARSERS),
    ]


def _cells(file: CsvFile) -> Rows:
    first = next(filter(None, file.header))
    rows = file.rows(first_column_is_free_text=first not in REQUIRED and parser_of(first) in (None, str))
    if not rows:
        raise TableError(f"{file.path} has a header but no rows. Add a row for each run.")
    _check_decimal_marks(file, rows)
    return rows


def _is_given(cells: dict[str, str], column: str) -> bool:
    return cells.get(column, "").casefold() not in NOT_GIVEN


def _ignored(file: CsvFile, rows: Rows, also_read: Collection[str] = ()) -> list[str]:
    def is_read(column: str) -> bool:
        if normalise(column) in YES_OR_NO_COLUMNS:  # A column called `finished` may hold dates instead.
            cells = (cells.get(column, "").casefold().removesuffix(".0") for cells in rows.values())
            return all(cell in YES_OR_NO or cell in NOT_GIVEN for cell in cells)
        return bool(parser_of(column) or protocol.setting_in(column) or column in also_read)

    unnamed = [f"column {number} (it has no name)" for number in sorted(file.unnamed)]
    names = ", ".join([*unnamed, *(column for column in file.header if column and not is_read(column))])
    return [f"{file.path}: these columns were ignored, and change no verdict: {names}."] if names else []


# Checks of the table as a whole.


def _check_loss_columns(file: CsvFile) -> None:
    columns = list(filter(None, file.header))
    absent = spellings(loss for loss in LOSSES if loss not in columns)
    for title, column in zip(file.titles, file.header, strict=True):
        if column in LOSSES and re.search(
            r"\b(bits?|bp[bc]|ppl|perplexity|std|sd)\b|[%×]", title, re.IGNORECASE
        ):
            raise TableError(f"{file.path}: the column {title!r} is not a loss in nats a token. Convert it.")
        if not parser_of(column) and (meant := likely_typo_of(column, absent, similarity=0.92)):
            raise TableError(f"{file.path}: the column {column!r} is unknown. Did you mean {meant}?")
    if len(absent) == len(LOSSES):
        raise TableError(
            f"{file.path}: none of the columns ({', '.join(columns)}) says which loss it holds. "
            f"Name one {', '.join(LOSSES[:-1])} or {LOSSES[-1]}."
        )


def _check_decimal_marks(file: CsvFile, rows: Rows) -> None:
    """`1,250` is 1.25 or 1250. It is read as its column expects, unless the table's other numbers contradict that."""
    numbers = [
        (line, column, cell)
        for line, cells in rows.items()
        for column, cell in cells.items()
        if (parser_of(column) or CURVE_PARSERS.get(column, str)) is not str
    ]
    counts = (*COUNTS, "step")
    decimals = {
        mark: cell for _, column, cell in numbers if column not in counts for mark in ",." if mark in cell
    }
    # A stray comma among points is far more common than the reverse, so commas are blamed first.
    for mark, other in (",.", ".,"):
        for line, column, cell in numbers:
            witness = decimals.get(mark if column in counts else other)
            if witness and re.fullmatch(rf"[1-9]\d{{0,2}}[{mark}]\d{{3}}", cell):
                readings = f"{cell.replace(mark, '.')} or {cell.replace(mark, '')}"
                raise file.error(
                    line,
                    f"{column} {cell!r} may mean {readings}, as the table also has {witness!r}. "
                    "Use one decimal mark, and no mark between thousands.",
                )


def _check_last_row(file: CsvFile, rows: Rows, records: Rows, is_baseline: bool) -> None:
    """Finds the cuts that leave a row with all its cells, or that leave something like a footnote."""
    last = max(rows)
    if file.ends_with_line_break:
        if is_baseline and "recipe" in file.header and len(rows[last]) < len(set(file.header) - {""}):
            raise file.cut_off()
        return
    lost_its_loss = last == len(file.lines) and not any(rows[last].get(loss) for loss in LOSSES)
    # The harness ends its tables with a line break.
    may_be_cut = "recipe" in file.header or last < len(file.lines)
    if (lost_its_loss and records[last]["status"] == "done") or (is_baseline and may_be_cut):
        raise file.cut_off()


# From cells of text to the values of a run.


def _parsed(file: CsvFile, rows: Rows, own_names: Collection[str], of_curves: bool = False) -> Rows:
    blank = dict.fromkeys(filter(None, file.header), "")
    records = {}
    for line, cells in rows.items():
        try:
            records[line] = _record(blank | cells, own_names, of_curves)
        except ValueError as error:
            raise file.error(line, str(error)) from error
    return records


def _record(cells: dict[str, str], own_names: Collection[str], of_curves: bool) -> dict[str, Any]:
    record: dict[str, Any] = {}
    implied = {}
    for column, cell in cells.items():
        parser = parser_of(column) or (CURVE_PARSERS.get(column, str) if of_curves else str)
        try:
            if column in REQUIRED:
                # A row with a recipe comes from the harness, which has checked its names. In such a row,
                # `owt` is a user's own data set and not an abbreviation.
                record[column] = name_in(column, cell, [cell] if cells.get("recipe") else own_names)
            elif parser is str:
                record[column] = cell
            else:
                record[column] = parser(cell) if _is_given(cells, column) else DEFAULTS.get(column, math.nan)
        except ValueError as error:
            raise ValueError(f"{column} {cell!r} {error}") from error
        if meaning := YES_OR_NO_COLUMNS.get(normalise(column)):
            answer, target, value = meaning
            if YES_OR_NO.get(cell.casefold().removesuffix(".0")) == answer:
                implied[target] = value
    # If any column says that the run did not finish, or that it teleported, that column wins.
    if (state := record.pop("state", "done")) != "done" and isinstance(state, str):
        implied["status"] = state
    return (
        record | {column: default for column, default in DEFAULTS.items() if column not in record} | implied
    )


def _settle_status(record: dict[str, Any], cells: dict[str, str]) -> None:
    if record["status"] != "done":
        return
    # A typed `nan` means a diverged run and an empty cell means no result. Later both are NaN.
    given = [record[loss] for loss in LOSSES if _is_given(cells, loss)]
    if not all(map(math.isfinite, given)):
        record["status"] = "diverged"
    elif protocol.stopped_early(_settings(cells)):
        record["status"] = "interrupted"
    elif not given:
        record["status"] = "diverged" if cells.get("status", "").casefold() == "done" else "unreported"


def _settings(cells: dict[str, str]) -> dict[str, Any]:
    stated = (column for column in cells if protocol.setting_in(column) and _is_given(cells, column))
    return {column: setting_value(cells[column]) for column in stated}


def _settle_protocol(file: CsvFile, rows: Rows, records: Rows) -> list[str]:
    """Takes a row out of the paper's protocol if its own columns contradict that, and says so."""
    found = {}
    for line, record in records.items():
        if record["protocol"] != "paper":
            continue
        given = _settings(rows[line])
        if record["status"] in UNFINISHED:  # How far it has come says nothing about its protocol.
            given = {
                name: value
                for name, value in given.items()
                if protocol.setting_in(name) not in ("step", "tokens")
            }
        departures = protocol.departures(record["dataset"], record["size"], given)
        if _is_given(rows[line], "deviations"):
            departures.append(record["deviations"])
        if departures:
            found[line] = ", ".join(departures)
            record |= {"protocol": "modified", "deviations": found[line]}
    if not found:
        return []
    which = f"{'row' if len(found) == 1 else 'rows'} {join_distinct(map(str, found))}"
    reasons = join_distinct(found.values(), "; ")
    return [f"{file.path}, {which}: not judged by the paper's numbers, because of {reasons}."]


def _drop_superseded(file: CsvFile, records: Rows) -> Iterator[str]:
    """A tracker lists every attempt at a run, so an unfinished row gives way to another row of the same run."""
    kept: dict[Sequence[object], int] = {}
    for line in sorted(records, key=lambda line: records[line]["status"] in UNFINISHED):
        run = Run.from_row(records[line])
        earlier = kept.setdefault((run.key, *run.recipe), line)
        if earlier == line:
            continue
        if run.status not in UNFINISHED:
            raise file.error(
                line,
                f"the same run as row {earlier}. Remove one, or tell them apart in a seed or variant column.",
            )
        del records[line]
        yield f"{file.path}, row {line}: left out, as it did not finish and row {earlier} is the same run."


def _numbers_if_all_are(cells: "pd.Series[str]") -> "pd.Series[Any]":
    """Converts an unknown column to numbers, but only if writing them gives the same text, unlike `007`."""
    try:
        numbers = {cell: int(cell) if cell.isdecimal() else float(cell) for cell in cells if cell}
    except ValueError:
        return cells
    return cells.map(numbers) if all(str(number) == cell for cell, number in numbers.items()) else cells
