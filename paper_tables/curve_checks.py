"""Judges a table of curves, which has a row for each validation of each run, against the cited curve."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from paper_tables.checks import Check
from paper_tables.curves import TOLERANCE, Curve, cited_reference
from paper_tables.errors import TableError
from paper_tables.overview import Summary
from paper_tables.results import Run
from paper_tables.study import OTHER_PROTOCOL, arm_axes
from paper_tables.table import BLANK, Table, format_number, join_distinct

Rows = Mapping[int, Mapping[str, Any]]  # What `read_curves` gives: each row's cells, by line number.


def curve_checks(path: Path, rows: Rows) -> list[Check]:
    """Gives one check for each run, at the step where it is farthest from its reference."""
    curves: dict[tuple[object, ...], tuple[Run, dict[int, float]]] = {}
    for line, cells in rows.items():
        run, step, loss = Run.from_row(cells), cells["step"], cells["val_loss"]
        _, curve = curves.setdefault((run.key, run.id, run.recipe), (run, {}))
        if step in curve and curve[step] != loss:
            raise TableError(
                f"{path}, row {line}: {run.rule} has a second loss at step {step}. "
                "Remove one, or tell the runs apart in a seed or variant column."
            )
        curve[step] = loss
    return [_checked(*curves[key]) for key in sorted(curves)]


def _checked(run: Run, curve: Curve) -> Check:
    check = partial(Check, kind="curve", metric="val_loss", seed=run.seed, **arm_axes(run))
    reference = cited_reference(run.dataset, run.size, run.rule)
    if reference is None or run.teleport == "on" or run.control or run.tuning:
        return check(verdict="no-reference", note="no curve is known for this rule, data set and size")
    if run.text("protocol") != "paper":
        return check(verdict="not-comparable", note=OTHER_PROTOCOL)
    if max(curve) > reference.steps:
        return check(verdict="not-comparable", note=f"it goes on past the paper's {reference.steps:,} steps")
    if (deviation := reference.largest_deviation(curve)) is None:
        steps = sorted(step for step in reference.curve if step >= reference.first_step)
        note = f"it has no loss at the steps that are compared: {steps[0]}, {steps[1]}, {steps[2]} and so on"
        return check(verdict="not-comparable", note=note)
    return check(
        verdict="mismatch" if deviation.too_large else "match",
        step=deviation.step,
        measured=deviation.measured,
        expected=deviation.expected,
        tolerance=reference.tolerance,
        mark=reference.mark,
        note=f"compared with {reference.name}",
    )


def curve_summary(checks: Sequence[Check], warnings: Sequence[str] = ()) -> Summary:
    header = ["Setting", "Rule", "Seed", "Step", "Ours", "Reference", "Difference", "Verdict"]
    caption = (
        "Each run is shown at the step where it is farthest from its reference. "
        "A difference is ours minus the reference, in nats per token."
    )
    table = Table("Validation curves", header, list(map(_row, checks)), caption)
    notes = [f"{_title(check)}: {check.note}." for check in checks if check.verdict == "not-comparable"]
    if sources := join_distinct(check.note or "" for check in checks if check.judged):
        notes.append(
            f"These runs were {sources}. That is one seed of a public reproduction, and not the paper's own "
            f"run. We assume that a faithful run stays within {TOLERANCE} nats of it."
        )
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(c.verdict for c in checks).items())
    if any(check.fails() for check in checks):
        lead = "A curve strays from its reference, so check that run's optimiser, learning rates and data."
    elif sources:
        lead = "Every curve that has a reference follows it."
    else:
        lead = "No curve could be compared with a reference, so nothing is judged."
    return Summary(f"{lead} Curves: {counts}.", [table], [*warnings, *notes])


def _title(check: Check) -> str:
    return f"{check.setting}, {' '.join(filter(None, (check.arm, check.swept)))}, seed {check.seed}"


def _row(check: Check) -> list[str]:
    is_finite = check.measured is None or math.isfinite(check.measured)
    return [
        check.setting,
        " ".join(filter(None, (check.arm, check.swept))),
        str(check.seed),
        BLANK if check.step is None else f"{check.step:,}",
        format_number(check.measured) if is_finite else "not finite",
        format_number(check.expected),
        format_number(check.difference if is_finite else None, signed=True, digits=3),
        check.verdict,
    ]
