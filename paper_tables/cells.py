"""What the columns of a table of results are called, and how their cells become values."""

import math
import re
import shlex
import unicodedata
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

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
from paper_tables.results import REQUIRED, STATUSES

NOT_GIVEN = {"", "?", "-", "--", "–", "—", "na", "n/a", "#n/a", "none", "null"}
YES_OR_NO = dict.fromkeys(("on", "true", "yes", "y", "1"), True)
YES_OR_NO |= dict.fromkeys(("off", "false", "no", "n", "0"), False)
# The states of a run in W&B, MLflow and SLURM, as our statuses.
STATES = {
    **{status: status for status in STATUSES},
    **dict.fromkeys(("finished", "completed", "complete"), "done"),
    **dict.fromkeys(("crashed", "killed", "cancelled", "timeout"), "failed"),
    **dict.fromkeys(("preempted", "preempting", "stopped", "paused"), "interrupted"),
    "scheduled": "queued",
}


def name_in(column: str, cell: str, own_names: Collection[str]) -> str:
    """A data set, size or rule. The user's `own_names` are never taken for typos or abbreviations."""
    known = SPELLINGS[column]
    if not cell:
        raise ValueError("is empty. Fill it in on every row; merged cells are saved as empty ones.")
    for own in own_names:
        if normalise(own) == normalise(cell):
            return own.casefold() if own.casefold() in known.values() else own
    if normalise(cell) in known:
        return known[normalise(cell)]
    if column == "rule" and (template := normalise(cell)) in TEMPLATES:
        raise ValueError(f"names no splitting. Write {template}-lie-trotter or {template}-euler.")
    if meant := likely_typo_of(cell, known, similarity=0.85 if column == "rule" else 0.8):
        raise ValueError(
            f"is unknown. Did you mean {meant}? If it is your own, say so with --own {shlex.quote(cell)}."
        )
    return unicodedata.normalize("NFC", cell)


def number(cell: str) -> float:
    text = unicodedata.normalize("NFKC", cell).removeprefix("'").replace("−", "-").replace("∞", "inf")
    try:
        if "_" in text and not re.fullmatch(r"\d{1,3}(_\d{3})+", text):
            raise ValueError(text)  # Python would read 2_99 as 299.
        return float(text if "." in text else text.replace(",", "."))
    except ValueError:
        raise ValueError("is not a number. Write one plain number, like 2.990, or leave it empty.") from None


def _loss(cell: str) -> float:
    loss = number(cell)
    if math.isfinite(loss) and loss < 0:
        raise ValueError("is negative. Give the loss in nats a token, not a difference or a log-likelihood.")
    return loss


def _accuracy(cell: str) -> float:
    fraction = number(cell[:-1]) / 100 if cell.endswith("%") else number(cell)
    if fraction < 0 or fraction > 1:
        raise ValueError("is not a fraction. Write 0.318 or 31.8%.")
    return fraction


def _count(cell: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}([,.'’\s]\d{3})+", cell):
        return int(re.sub(r"\D", "", cell))
    if cell.isdecimal():
        return int(cell)
    if not (value := number(cell)).is_integer():
        raise ValueError("is not a whole number. Give each run its own row.")
    return int(value)


def _flag(cell: str) -> bool:
    if (word := cell.casefold().removesuffix(".0")) not in YES_OR_NO:
        raise ValueError("is neither on nor off. Write on, off, true or false.")
    return YES_OR_NO[word]


def _one_of(choices: Collection[str], cell: str) -> str:
    if cell.casefold() not in choices:
        raise ValueError(f"is unknown. Write one of: {', '.join(choices)}.")
    return cell.casefold()


def _status(cell: str) -> str:
    return STATES[_one_of(STATES, cell)]


def setting_value(cell: str) -> float | str:
    """A setting under another program's name, which may be a number or a word."""
    try:
        return _count(cell)
    except ValueError:
        try:
            return number(cell)
        except ValueError:
            return cell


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
    **dict.fromkeys(("oracle_calls", "flops_per_step", "seconds", "gpu_hours"), number),
    **dict.fromkeys(("tuning", *(f"{task}_complete" for task in TASKS)), _flag),
    **{benchmark.column(score): _accuracy for benchmark in BENCHMARKS for score in SCORES},
    "teleport": lambda cell: "on" if _flag(cell) else "off",
    "status": _status,
    "state": _status,
    "protocol": partial(_one_of, ("paper", "modified")),
}
# In a table of results these are not read, because they do not say whether they hold the best loss or the last.
CURVE_PARSERS: dict[str, Callable[[str], Any]] = {"step": _count, "val_loss": _loss, "train_loss": _loss}
COLUMNS = spellings(
    [*PARSERS, *CURVE_PARSERS],
    modelsize="size",
    updaterule="rule",
    teleportation="teleport",
    runstate="state",
    **{normalise(loss).removesuffix("loss"): loss for loss in LOSSES},
)


# The columns of a second corpus or a task, whose names the user chose.
SCORE_PARSERS: dict[str, Callable[[str], Any]] = {
    r"loss_on_.+": _loss,
    r"digest_on_.+|.+_\d+shot_digest": str,
    r".+_\d+shot_acc(_norm)?(_stderr)?": _accuracy,
    r".+_\d+shot_items": _count,
}


@cache
def parser_of(column: str) -> Callable[[str], Any] | None:
    by_pattern = (parser for pattern, parser in SCORE_PARSERS.items() if re.fullmatch(pattern, column))
    return PARSERS.get(column) or next(by_pattern, None)


@cache
def column_name(title: str) -> str:
    """Our name for a column. W&B's API and MLflow put a prefix before each name, and people add units."""
    title = re.sub(r"^(config|summary|params|metrics)[./]", "", title)
    if title.startswith("_"):  # One of W&B's own columns.
        return title
    without_unit = re.sub(r"[(\[].*[)\]]", "", title)
    spelling = normalise(without_unit).replace("validation", "val").replace("training", "train")
    return COLUMNS.get(spelling) or COLUMNS.get(normalise(title), title)
