"""Reads the content of `metrics.jsonl`. A log has megabytes, so only `all_lines` parses all of it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any


def all_lines(content: bytes) -> list[dict[str, Any]]:
    """Leaves out a last line that is still being written."""
    return list(json.loads(b"[" + content.rpartition(b"\n")[0].replace(b"\n", b",") + b"]"))


def first_line(path: Path) -> dict[str, Any]:
    """Is empty if the log has no whole first line."""
    with suppress(FileNotFoundError, ValueError, TypeError), path.open("rb") as file:
        return dict(json.loads(file.readline()))
    return {}


def validation_lines(content: bytes) -> list[dict[str, Any]]:
    lines, end = [], 0
    while (found := content.find(b'"val_loss"', end)) >= 0 and (end := content.find(b"\n", found)) >= 0:
        lines.append(content[content.rfind(b"\n", 0, found) + 1 : end])
    return list(json.loads(b"[" + b",".join(lines) + b"]"))


def has_every_step(content: bytes, last_step: int) -> bool:
    """Whether there is a line for each step up to this one. A crash or a bad copy can leave zeros in a file."""
    return content.partition(b"\0")[0].count(b"\n") > last_step


def summary(content: bytes) -> dict[str, Any]:
    """The fields of `result.json` that follow from the log of a finished run."""
    validations = validation_lines(content)[1:]  # The untrained model of step 0 never counts as the best.
    best, last = min(validations, key=lambda line: line["val_loss"]), validations[-1]
    return {
        "step": last["step"],
        "best_val_loss": best["val_loss"],
        "best_step": best["step"],
        "final_val_loss": last["val_loss"],
        "final_train_loss": last["train_loss"],
        **{key: last[key] for key in ("batch_digest", "seconds") if key in last},
    }
