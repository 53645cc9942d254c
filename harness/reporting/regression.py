"""The record that the fixture `loss_regression` keeps of each step's losses, and what has moved since."""

import json
import math
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.reporting.provenance import provenance
from harness.runs.integrity import checked_log
from harness.runs.output import Output
from harness.storage import FORMAT, check_format, parsing
from paper_tables.differences import causes
from paper_tables.judging import DEFAULT_TOLERANCE

_LOSSES = ("train_loss", "val_loss")


def loss_record(output: Output) -> dict[str, Any]:
    """By each run's title, since a changed setting changes the id, and must be named as the cause."""
    planned_runs, record = output.planned_runs(), {}
    runs = list(map(output.run, planned_runs))
    for planned, run, origin in zip(planned_runs, runs, provenance(runs), strict=True):
        if output.final_loss(planned) == math.inf and not planned.is_trial:
            raise InputError(f"{planned.title} diverged, so it has no losses to guard")
        lines = checked_log(run).lines()
        losses = {key: {str(line["step"]): line.get(key) for line in lines if key in line} for key in _LOSSES}
        made_with = {key: value for key, value in origin.items() if value and key != "attempts"}
        record[planned.title] = {"made_with": {"rule": planned.spec.rule, **made_with}, **losses}
    return {"format": FORMAT, "runs": record}


def moved_losses(recorded: Path, record: dict[str, Any], tolerance: float | None) -> list[str]:
    """A line for each run that is not as the file has it."""
    tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
    if not 0 <= tolerance < math.inf:
        raise InputError(f"the tolerance must be a finite number of nats, 0 or more, and not {tolerance}")
    try:
        with parsing(recorded):
            stored, now = json.loads(recorded.read_bytes()), record["runs"]
            check_format(stored["format"], recorded)
            # An axis that is spelled or ordered differently changes the title, but not the settings.
            new = {
                run["made_with"]["settings"]: title
                for title, run in now.items()
                if title not in stored["runs"]
            }
            before = {
                title if title in now else new.get(run["made_with"]["settings"], title): run
                for title, run in stored["runs"].items()
            }
            problems = [f"{title} is recorded, but was not trained." for title in before if title not in now]
            problems += [f"{title} was trained, but is not recorded." for title in now if title not in before]
            moves = ((title, _move(before[title], now[title], tolerance)) for title in now if title in before)
            return [f"{title}: {move}" for title, move in moves if move] + problems
    except InputError as error:
        return [f"{error}."]


def _move(before: dict[str, Any], now: dict[str, Any], tolerance: float) -> str:
    steps = ((int(step), key) for run in (before, now) for key in _LOSSES for step in run[key])
    for step, key in sorted(set(steps)):
        old, new = (run[key].get(str(step), "absent") for run in (before, now))
        if old != new and not (type(old) is type(new) is float and abs(old - new) <= tolerance):
            found = causes(before["made_with"], now["made_with"])
            changed = ", ".join(found.values()) or "nothing that is recorded"
            return f"the {key} first differs at step {step}, where it went from {old} to {new}. Changed: {changed}."
    return ""
