"""Compares the losses of today's runs with earlier ones, to catch a regression."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from paper_tables.checks import DIVERGED, Check
from paper_tables.intervals import ROUNDING
from paper_tables.names import LOSSES
from paper_tables.results import Run, TableError, parse_runs
from paper_tables.study import PAIRED, arm_axes

# On one machine with the same options, a run repeats bit for bit. So the default only needs to allow for a
# table that was rounded to four decimals. It is a hundredth of the tolerance for a match with the paper.
DEFAULT_TOLERANCE = 1e-4


def compare(runs: pd.DataFrame, earlier: pd.DataFrame, tolerance: float = DEFAULT_TOLERANCE) -> list[Check]:
    """Gives a check for each loss that both tables have, and one for each run that has no counterpart.

    Runs are matched by their axes. Matching by id would miss a changed default, which changes every id.
    """
    if not (math.isfinite(tolerance) and tolerance >= 0):
        raise TableError(f"The tolerance must be a finite number of nats, 0 or more, and not {tolerance}.")
    now, before = _by_axes(runs, "current"), _by_axes(earlier, "earlier")
    return [
        check for key in sorted(now | before) for check in _compared(now.get(key), before.get(key), tolerance)
    ]


def _by_axes(table: pd.DataFrame, which: str) -> dict[tuple[Any, ...], Run]:
    runs: dict[tuple[Any, ...], Run] = {}
    for run in parse_runs(table):
        if run.key in runs:
            raise TableError(
                f"The {which} results have {run.setting}, {run.rule}, seed {run.seed} twice, "
                "so it is unclear which one to compare. Keep one of the two."
            )
        runs[run.key] = run
    return runs


def _compared(now: Run | None, before: Run | None, tolerance: float) -> Iterator[Check]:
    run = now or before
    assert run is not None
    check = partial(Check, kind="regression", seed=run.seed, **arm_axes(run))
    if before and not before.done:
        before = None
    # A run of a sweep may diverge, unless it had a result before.
    if now and now.status == "diverged" and (before or not now.tuning):
        yield check(verdict="mismatch", note=DIVERGED)
    elif before is None:
        yield check(verdict="no-reference", note="no earlier result")
    elif now is None or not now.done:
        yield check(verdict="missing", note=f"its status is {now.status}" if now else "there is no such run")
    else:
        shared = now.cells.keys() & before.cells.keys()
        causes = [name for name in ("steps", *PAIRED, "hardware") if name in shared]
        changed = [name for name in causes if now.cells[name] != before.cells[name]]
        losses = [loss for loss in LOSSES if loss in shared]
        if not losses:
            yield check(verdict="missing", note="the two tables have no loss in common")
        for loss in losses:
            measured, expected = float(now.cells[loss]), float(before.cells[loss])
            within = abs(measured - expected) <= tolerance + (ROUNDING if tolerance else 0)
            yield check(
                verdict="match" if within else "mismatch",
                metric=loss,
                measured=measured,
                expected=expected,
                tolerance=tolerance,
                note=f"changed: {', '.join(changed)}" if changed else None,
            )
