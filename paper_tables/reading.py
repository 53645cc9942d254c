"""Read anyone's CSV of results. What is ambiguous is refused, never guessed."""

import math
import re
import unicodedata
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd

from paper_tables.errors import TableError
from paper_tables.names import BENCHMARKS, LOSSES, SPELLINGS, TASKS, TEMPLATES, nearest, spellings, squash
from paper_tables.results import DEFAULTS, REQUIRED, STATUSES, Run
from paper_tables.sheet import read_sheet

NOT_GIVEN = {"", "?", "-", "--", "–", "—", "na", "n/a", "#n/a", "none", "null"}
YES_OR_NO = dict.fromkeys(("on", "true", "yes", "y", "1"), True)
YES_OR_NO |= dict.fromkeys(("off", "false", "no", "n", "0"), False)


def read_results(path: Path) -> pd.DataFrame:
    """A `runs` table from a CSV with the columns dataset, size, rule and at least one loss."""
    rows = read_sheet(path, _column_name, REQUIRED)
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
        if (earlier := first_line.setdefault((run.key, run.text("recipe")), line)) != line:
            raise TableError(
                f"{path}, row {line}: the same run as row {earlier}. "
                "Remove one, or tell them apart in a seed or variant column."
            )
    runs = pd.DataFrame(records)
    return runs.assign(**{name: _numbers_if_all_are(runs[name]) for name in columns if name not in PARSERS})


def _record(cells: dict[str, str]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for column, cell in cells.items():
        try:
            if column in REQUIRED:
                # Only the harness writes recipes. It has checked its names, and `owt` may be a user's own.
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
        # Only here can a typed `nan` still be told from an empty cell.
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
    if squash(cell) in known:
        return known[squash(cell)]
    if column == "rule" and (template := squash(cell)) in TEMPLATES:
        raise ValueError(f"names no splitting. Write {template}-lie-trotter or {template}-euler.")
    if meant := nearest(cell, known, similarity=0.85 if column == "rule" else 0.8):
        raise ValueError(f"is unknown. Did you mean {meant}? If it is your own, give it a name less alike.")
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
)
COUNTS = (
    *("seed", "steps", "best_step", "warmup_steps", "attempts", "layers", "heads", "width", "context"),
    *("batch_size", "parameters", "tokens", *(f"{benchmark}_items" for benchmark in BENCHMARKS)),
)
SCORES = ("acc", "acc_norm", "acc_stderr", "acc_norm_stderr")
PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(TEXTS, str),
    **dict.fromkeys(COUNTS, _count),
    **dict.fromkeys(LOSSES, _loss),
    **dict.fromkeys(("oracle_calls", "flops_per_step", "seconds", "gpu_hours"), _number),
    **dict.fromkeys(("tuning", *(f"{task}_complete" for task in TASKS)), _flag),
    **{f"{benchmark}_{score}": _accuracy for benchmark in BENCHMARKS for score in SCORES},
    "teleport": lambda cell: "on" if _flag(cell) else "off",
    "status": partial(_one_of, STATUSES),
    "protocol": partial(_one_of, ("paper", "modified")),
}
COLUMNS = spellings(
    PARSERS,
    modelsize="size",
    updaterule="rule",
    teleportation="teleport",
    **{squash(loss).removesuffix("loss"): loss for loss in LOSSES},
)


@cache
def _column_name(cell: str) -> str:
    without_unit = re.sub(r"[(\[].*[)\]]", "", cell)
    spelling = squash(without_unit).replace("validation", "val").replace("training", "train")
    return COLUMNS.get(spelling, cell)


def _check_loss_columns(path: Path, columns: list[str]) -> None:
    absent = spellings(loss for loss in LOSSES if loss not in columns)
    for column in columns:
        if column not in PARSERS and (meant := nearest(column, absent, similarity=0.92)):
            raise TableError(f"{path}: the column {column!r} is unknown. Did you mean {meant}?")
    if len(absent) == len(LOSSES):
        raise TableError(
            f"{path}: none of the columns ({', '.join(columns)}) says which loss it holds. "
            f"Name one {', '.join(LOSSES[:-1])} or {LOSSES[-1]}."
        )


def _numbers_if_all_are(cells: "pd.Series[str]") -> "pd.Series[Any]":
    """A column that we do not know becomes numbers only if they would be written back letter for letter."""
    try:
        numbers = {cell: int(cell) if cell.isdecimal() else float(cell) for cell in cells if cell}
    except ValueError:
        return cells
    return cells.map(numbers) if all(str(number) == cell for cell, number in numbers.items()) else cells
