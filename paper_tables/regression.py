"""Compares the losses of today's runs with earlier ones, to catch a regression."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from paper_tables.causes import DATA, causes
from paper_tables.checks import DIVERGED, Check
from paper_tables.errors import TableError
from paper_tables.intervals import ROUNDING
from paper_tables.names import LOSSES
from paper_tables.results import Run, parse_runs
from paper_tables.study import arm_axes
from paper_tables.table import join_distinct, plural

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
    if before and now and now.tuning and before.status == now.status == "diverged":
        yield check(verdict="match", note="this run of a sweep diverged, as it did before")
        return
    if before and not before.done:
        before = None
    if before and now and (changed := causes(before.cells, now.cells)):
        check = partial(check, changed=", ".join(changed))
        explanation = f"changed: {', '.join(changed.values())}"
    else:
        explanation = ""
    # A run of a sweep may diverge, unless it had a result before.
    if now and now.status == "diverged" and (before or not now.tuning):
        yield check(verdict="mismatch", note="; ".join(filter(None, (DIVERGED, explanation))))
    elif before is None:
        yield check(verdict="no-reference", note="no earlier result")
    elif now is None or not now.done:
        yield check(verdict="missing", note=f"its status is {now.status}" if now else "there is no such run")
    else:
        losses = [loss for loss in LOSSES if loss in now.cells and loss in before.cells]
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
                note=explanation or None,
            )


def sentences(checks: Sequence[Check]) -> Iterator[str]:
    """The headline of a comparison with earlier results. It ignores checks of other kinds."""
    regressions = [check for check in checks if check.kind == "regression"]
    compared = [check for check in regressions if check.difference is not None]
    # These come first, as "All losses match" would mislead without them.
    yield from cautions(regressions)
    if compared:
        total, moved = len(compared), sum(check.fails() for check in compared)
        source = "the ones recorded for this release" if compared[0].recorded else "the earlier results"
        if total == 1:
            yield f"The loss {'differs from' if moved else 'matches'} {source}."
        elif moved:
            yield f"{moved} of {total} losses {'differs' if moved == 1 else 'differ'} from {source}."
        else:
            yield f"All {total} losses match {source}."
    if lost := sum(check.fails() and check.difference is None for check in regressions):
        yield f"{plural(lost, 'run')} gave no loss to compare."


def cautions(regressions: Sequence[Check]) -> Iterator[str]:
    """The reasons why a comparison that passes may prove less than it seems to."""
    if new := sum(check.verdict == "no-reference" for check in regressions):
        runs = plural(_count_runs(regressions), "run")
        yield f"{new} of {runs} had no earlier result, and {'was' if new == 1 else 'were'} NOT CHECKED."
    # Equal losses on other data are a coincidence, or show that the tolerance is too wide to notice.
    moved = {_run_of(check) for check in regressions if check.fails()}
    matches = [check for check in regressions if check.verdict == "match" and _run_of(check) not in moved]
    on_other_data = [check for check in matches if set(DATA) & set((check.changed or "").split(", "))]
    if on_other_data:
        runs, notes = plural(_count_runs(on_other_data), "run"), (check.note or "" for check in on_other_data)
        yield f"The losses of {runs} match although the data differs ({join_distinct(notes, '; ')})."


def _run_of(check: Check) -> tuple[object, ...]:
    return check.setting, check.arm, check.swept, check.seed


def _count_runs(checks: Sequence[Check]) -> int:
    return len(set(map(_run_of, checks)))
