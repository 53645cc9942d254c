"""Reads a CSV of results, however a person or a spreadsheet saved it. Anything ambiguous is an error."""

import codecs
import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd

from paper_tables.names import (
    BENCHMARKS,
    LOSSES,
    SPELLINGS,
    TASKS,
    TEMPLATES,
    likely_typo_of,
    normalise,
    spellings,
)
from paper_tables.results import DEFAULTS, REQUIRED, STATUSES, Run, TableError

SEPARATORS = (",", ";", "\t", "|", " ")
# A spreadsheet would run text that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
INVISIBLE = "\u200b\u200e\u200f\u202a\u202c\u2060\ufeff"  # Pasted text often carries these characters.
Row = tuple[int, list[str]]  # A line number and the cells on that line.
NOT_GIVEN = {"", "?", "-", "--", "–", "—", "na", "n/a", "#n/a", "none", "null"}
YES_OR_NO = dict.fromkeys(("on", "true", "yes", "y", "1"), True)
YES_OR_NO |= dict.fromkeys(("off", "false", "no", "n", "0"), False)


def read_results(path: Path) -> pd.DataFrame:
    """Reads a `runs` table from a CSV that has the columns dataset, size, rule and at least one loss."""
    rows = _read_rows(path)
    if not rows:
        raise TableError(f"{path} has a header but no rows. Add a row for each run.")
    columns = list(next(iter(rows.values())))
    _check_loss_columns(path, columns)
    records: list[dict[str, Any]] = []
    first_line: dict[object, int] = {}
    for line, cells in rows.items():
        try:
            records.append(_record(cells))
        except ValueError as error:
            raise TableError(f"{path}, row {line}: {error}") from error
        run = Run.from_row(records[-1])
        earlier = first_line.setdefault((run.key, run.text("recipe")), line)
        if earlier != line:
            raise TableError(
                f"{path}, row {line}: the same run as row {earlier}. "
                "Remove one, or tell them apart in a seed or variant column."
            )
    runs = pd.DataFrame(records)
    return runs.assign(**{name: _numbers_if_all_are(runs[name]) for name in columns if name not in PARSERS})


# From cells of text to typed values.


def _record(cells: dict[str, str]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for column, cell in cells.items():
        try:
            if column in REQUIRED:
                # A row with a recipe comes from the harness, which has checked its names. In such a row,
                # `owt` is a user's own data set and not an abbreviation.
                record[column] = _name(column, cell, trusted=bool(cells.get("recipe")))
            elif PARSERS.get(column, str) is str:
                record[column] = cell
            elif cell.casefold() in NOT_GIVEN:
                record[column] = DEFAULTS.get(column, math.nan)
            else:
                record[column] = PARSERS[column](cell)
        except ValueError as error:
            raise ValueError(f"{column} {cell!r} {error}") from error
    record |= {column: default for column, default in DEFAULTS.items() if column not in record}
    if record["status"] == "done":
        # A typed `nan` means a diverged run and an empty cell means no result. Later both are NaN.
        given = [record[loss] for loss in LOSSES if cells.get(loss, "").casefold() not in NOT_GIVEN]
        if not given and not cells.get("status"):
            record["status"] = "unreported"
        elif not (given and all(map(math.isfinite, given))):
            record["status"] = "diverged"
    return record


def _name(column: str, cell: str, trusted: bool) -> str:
    known = SPELLINGS[column]
    if not cell:
        raise ValueError("is empty. Fill it in on every row; merged cells are saved as empty ones.")
    if trusted:
        return cell.casefold() if cell.casefold() in known.values() else cell
    if normalise(cell) in known:
        return known[normalise(cell)]
    if column == "rule" and (template := normalise(cell)) in TEMPLATES:
        raise ValueError(f"names no splitting. Write {template}-lie-trotter or {template}-euler.")
    if meant := likely_typo_of(cell, known, similarity=0.85 if column == "rule" else 0.8):
        raise ValueError(
            f"is unknown. Did you mean {meant}? If it is your own, give it a more distinct name."
        )
    return unicodedata.normalize("NFC", cell)


def _number(cell: str) -> float:
    text = unicodedata.normalize("NFKC", cell).removeprefix("'").replace("−", "-").replace("∞", "inf")
    try:
        return float(text if "." in text else text.replace(",", "."))
    except ValueError:
        raise ValueError("is not a number. Write one plain number, like 2.990, or leave it empty.") from None


def _loss(cell: str) -> float:
    loss = _number(cell)
    if math.isfinite(loss) and loss < 0:
        raise ValueError("is negative. Give the loss in nats a token, not a difference or a log-likelihood.")
    return loss


def _accuracy(cell: str) -> float:
    fraction = _number(cell[:-1]) / 100 if cell.endswith("%") else _number(cell)
    if fraction < 0 or fraction > 1:
        raise ValueError("is not a fraction. Write 0.318 or 31.8%.")
    return fraction


def _count(cell: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}([,.'’\s]\d{3})+", cell):
        return int(re.sub(r"\D", "", cell))
    if cell.isdecimal():
        return int(cell)
    if not (number := _number(cell)).is_integer():
        raise ValueError("is not a whole number. Give each run its own row.")
    return int(number)


def _flag(cell: str) -> bool:
    if (word := cell.casefold().removesuffix(".0")) not in YES_OR_NO:
        raise ValueError("is neither on nor off. Write on, off, true or false.")
    return YES_OR_NO[word]


def _one_of(choices: tuple[str, ...], cell: str) -> str:
    if cell.casefold() not in choices:
        raise ValueError(f"is unknown. Write one of: {', '.join(choices)}.")
    return cell.casefold()


# Text columns are listed so that a digest like 12e345 is never taken for a number.
TEXTS = (
    *("id", *REQUIRED, "variant", "control", "tuned", "recipe", "batch_digest", "data_digest", "code"),
    *("deviations", "changed_assumptions", "hardware", "execution", "execution_changes", "versions"),
    *("validation_digest", "tokenizer", "positions", "optimiser"),
    *("settings", "plugin", "train_data", "validation_data", "metrics_warning"),
)
COUNTS = (
    *("seed", "steps", "best_step", "warmup_steps", "attempts", "layers", "heads", "width", "context"),
    *("batch_size", "parameters", "tokens", *(benchmark.column("items") for benchmark in BENCHMARKS)),
)
SCORES = ("acc", "acc_norm", "acc_stderr", "acc_norm_stderr")
PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(TEXTS, str),
    **dict.fromkeys(COUNTS, _count),
    **dict.fromkeys(LOSSES, _loss),
    **dict.fromkeys(("oracle_calls", "flops_per_step", "seconds", "gpu_hours"), _number),
    **dict.fromkeys(("tuning", *(f"{task}_complete" for task in TASKS)), _flag),
    **{benchmark.column(score): _accuracy for benchmark in BENCHMARKS for score in SCORES},
    "teleport": lambda cell: "on" if _flag(cell) else "off",
    "status": partial(_one_of, STATUSES),
    "protocol": partial(_one_of, ("paper", "modified")),
}
COLUMNS = spellings(
    PARSERS,
    modelsize="size",
    updaterule="rule",
    teleportation="teleport",
    **{normalise(loss).removesuffix("loss"): loss for loss in LOSSES},
)


@cache
def _column_name(cell: str) -> str:
    without_unit = re.sub(r"[(\[].*[)\]]", "", cell)
    spelling = normalise(without_unit).replace("validation", "val").replace("training", "train")
    return COLUMNS.get(spelling, cell)


def _check_loss_columns(path: Path, columns: list[str]) -> None:
    absent = spellings(loss for loss in LOSSES if loss not in columns)
    for column in columns:
        if column not in PARSERS and (meant := likely_typo_of(column, absent, similarity=0.92)):
            raise TableError(f"{path}: the column {column!r} is unknown. Did you mean {meant}?")
    if len(absent) == len(LOSSES):
        raise TableError(
            f"{path}: none of the columns ({', '.join(columns)}) says which loss it holds. "
            f"Name one {', '.join(LOSSES[:-1])} or {LOSSES[-1]}."
        )


def _numbers_if_all_are(cells: "pd.Series[str]") -> "pd.Series[Any]":
    """Converts an unknown column to numbers, but only if writing them gives the same text, unlike `007`."""
    try:
        numbers = {cell: int(cell) if cell.isdecimal() else float(cell) for cell in cells if cell}
    except ValueError:
        return cells
    return cells.map(numbers) if all(str(number) == cell for cell, number in numbers.items()) else cells


# From a file to cells of text.


def escape_formula(cell: str) -> str:
    """Stops a spreadsheet from running the cell as a formula. `read_results` removes the escape."""
    return f"'{cell}" if cell.lstrip("'").startswith(FORMULA_STARTS) else cell


def _read_rows(path: Path) -> dict[int, dict[str, str]]:
    """The rows under the header, by line number.

    The header is the first line that names all required columns, and the separator is whichever finds it.
    """
    text = _decode(path)
    fewest_missing = list(REQUIRED)
    for separator in SEPARATORS:
        rows = _split(path, text, separator)
        for line, cells in rows:
            header = [_column_name(cell) for cell in cells]
            missing = [name for name in REQUIRED if name not in header]
            if not missing:
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise TableError(f"{path}, row {line}: two columns mean {twice[0]}. Keep one.")
                body = [row for row in rows if [_column_name(cell) for cell in row[1]] != header]
                return dict(_data_rows(path, header, body))
            fewest_missing = min(fewest_missing, missing, key=len)
    noun = "column" if len(fewest_missing) == 1 else "columns"
    raise TableError(
        f"{path}: no header row has the {noun} {', '.join(fewest_missing)}. "
        f"Start the table with a row like: {','.join(REQUIRED)},best_val_loss"
    )


def _decode(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error.strerror}. Give the path of a CSV file.") from error
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise TableError(f"{path} is a workbook or an archive, not text. Save the sheet as CSV.")
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return raw.decode("utf-32", errors="replace")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    if b"\0" in raw[:2]:
        return raw.decode("utf-16-be" if raw[0] == 0 else "utf-16-le", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")  # Excel writes this on Windows.


def _split(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [_clean(cell) for cell in cells]
    except csv.Error as error:
        raise TableError(f"{path}, row {reader.line_num}: {error}. Save the table as CSV again.") from error


def _clean(cell: str) -> str:
    cell = cell.strip().strip(INVISIBLE).strip()
    return cell[1:] if cell.startswith("'") and escape_formula(cell[1:]) == cell else cell


def _data_rows(path: Path, header: list[str], rows: list[Row]) -> Iterator[tuple[int, dict[str, str]]]:
    width = max(index for index, name in enumerate(header) if name) + 1
    row_starts = {next(filter(None, cells)) for _, cells in rows if sum(map(bool, cells)) > 1}
    for line, cells in rows:
        filled = [cell for cell in cells if cell]
        if all(re.fullmatch(r"[-=:+ \x1a]+", cell) for cell in filled) or filled[0].startswith("#"):
            continue  # An empty row, a ruled line or a comment.
        if len(filled) == 1:
            # One cell is a footnote, unless it starts like a row of data or is a row with another separator.
            uses_other_separator = len(re.split(r"[;\t|]|,(?! )", filled[0])) >= width
            if filled[0] in row_starts or uses_other_separator:
                raise TableError(
                    f"{path}, row {line}: {filled[0]!r} fills only one cell. "
                    "Give every column, with the header's separator."
                )
            continue
        if any(cells[width:]):
            raise TableError(
                f"{path}, row {line}: more cells than the header has names. "
                "Name every column; if a number has a decimal comma, quote it or use a point."
            )
        padded = cells + [""] * width
        yield line, {name: cell for name, cell in zip(header, padded, strict=False) if name}
