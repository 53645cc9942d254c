"""The loss-regression gate: today's runs against earlier ones."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from paper_tables.checks import Check
from paper_tables.errors import TableError
from paper_tables.intervals import ROUNDING
from paper_tables.names import LOSSES, place
from paper_tables.results import Run, parse_runs
from paper_tables.study import PAIRED, arm_axes

# A hundredth of the band for a match with the paper. On one machine with the same options a run repeats
# bit for bit, so this only leaves room for a table that was rounded to four decimals.
DEFAULT_TOLERANCE = 1e-4


def compare(runs: pd.DataFrame, earlier: pd.DataFrame, tolerance: float = DEFAULT_TOLERANCE) -> list[Check]:
    """Join on the axes, not on ids: a changed default changes every id, and is just what should be caught."""
    if not (math.isfinite(tolerance) and tolerance >= 0):
        raise TableError(f"The tolerance {tolerance} is not a distance. Give 0 or more, in nats a token.")
    now, before = _by_axes(runs, "current"), _by_axes(earlier, "earlier")
    return [
        check for key in sorted(now | before) for check in _compared(now.get(key), before.get(key), tolerance)
    ]


def _by_axes(table: pd.DataFrame, which: str) -> dict[tuple[Any, ...], Run]:
    runs: dict[tuple[Any, ...], Run] = {}
    for run in parse_runs(table):
        if runs.setdefault(run.key, run) is not run:
            raise TableError(
                f"The {which} results have {place(run.dataset, run.size, run.variant)}, {run.rule}, "
                f"seed {run.seed} twice, so they cannot be joined on the axes. Keep one of the two."
            )
    return runs


def _compared(now: Run | None, before: Run | None, tolerance: float) -> Iterator[Check]:
    run = now or before
    assert run is not None
    check = partial(Check, kind="regression", seed=run.seed, **arm_axes(run))
    recorded = before if before and before.done else None
    if now and now.status == "diverged" and (recorded or not now.tuning):
        yield check(verdict="mismatch", note="diverged: the loss is not finite")
    elif recorded is None:
        yield check(verdict="no-reference", note="no earlier result")
    elif now is None or not now.done:
        yield check(verdict="missing", note=f"its status is {now.status}" if now else "there is no such run")
    else:
        changed = [name for name in ("steps", *PAIRED, "hardware") if _changed(now, recorded, name)]
        note = f"changed: {', '.join(changed)}" if changed else None
        losses = [loss for loss in LOSSES if loss in now.cells and loss in recorded.cells]
        if not losses:
            yield check(verdict="missing", note="the two tables have no loss in common")
        for loss in losses:
            measured, expected = float(now.cells[loss]), float(recorded.cells[loss])
            within = abs(measured - expected) <= tolerance + (ROUNDING if tolerance else 0)
            yield check(
                verdict="match" if within else "mismatch",
                metric=loss,
                measured=measured,
                expected=expected,
                tolerance=tolerance,
                note=note,
            )


def _changed(now: Run, before: Run, column: str) -> bool:
    return column in now.cells and column in before.cells and now.cells[column] != before.cells[column]
