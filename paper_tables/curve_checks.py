"""Judges the curves of a CSV against the cited curve."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pandas as pd

from paper_tables.checks import DIVERGED, Check
from paper_tables.curves import TOLERANCE, Curve, cited_reference
from paper_tables.overview import Summary
from paper_tables.results import Results, Run, parse_runs
from paper_tables.study import OTHER_PROTOCOL, arm_axes
from paper_tables.table import BLANK, Table, format_number, join_distinct


def curve_checks(results: Results) -> list[Check]:
    """Gives one check for each run, at the step where it is farthest from its reference."""
    curves = results.curves.reindex(columns=["id", "step", "val_loss", "train_loss"])
    rows_of = dict(iter(curves.groupby("id")))
    return [_checked(run, rows_of.get(run.id, curves[:0])) for run in parse_runs(results.runs)]


def _checked(run: Run, points: pd.DataFrame) -> Check:
    check = partial(Check, kind="curve", metric="val_loss", seed=run.seed, **arm_axes(run))
    for loss in ("val_loss", "train_loss"):
        # A sweep is expected to try some learning rates that diverge.
        if (broken := points["step"][points[loss] == math.inf].tolist()) and not run.tuning:
            return check(verdict="mismatch", metric=loss, step=broken[0], measured=math.nan, note=DIVERGED)
    curve: Curve = dict(points[["step", "val_loss"]].dropna().itertuples(index=False))
    reference = cited_reference(run.dataset, run.size, run.rule)
    if reference is None or run.teleport == "on" or run.control or run.tuning:
        return check(verdict="no-reference", note="no curve is known for this rule, data set and size")
    if run.text("protocol") != "paper":
        return check(verdict="not-comparable", note=OTHER_PROTOCOL)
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


def with_curves(summary: Summary, checks: Sequence[Check]) -> Summary:
    """The summary, with what these checks of curves show."""
    header = ["Setting", "Rule", "Seed", "Step", "Ours", "Reference", "Difference", "Verdict"]
    caption = (
        "Each run is shown at the step where it is farthest from its reference. "
        "A difference is ours minus the reference, in nats per token."
    )
    table = Table("Validation curves", header, list(map(_row, checks)), caption)
    notes = [f"{_title(check)}: {check.note}." for check in checks if check.verdict == "not-comparable"]
    if sources := join_distinct(check.note or "" for check in checks if check.mark):
        notes.append(
            f"These runs were {sources}. That is one seed of a public reproduction, and not the paper's own "
            f"run. We assume that a faithful run stays within {TOLERANCE} nats of it."
        )
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(c.verdict for c in checks).items())
    if any(check.fails() and not check.mark for check in checks):
        lead = "A curve has a loss that is not finite."
    elif any(check.fails() for check in checks):
        lead = "A curve strays from its reference, so check that run's optimiser, learning rates and data."
    elif sources:
        lead = "Every curve that has a reference follows it."
    else:
        lead = "No curve could be compared with a reference."
    headline = f"{lead} Curves: {counts}. {summary.headline}"
    return replace(
        summary, headline=headline, tables=[*summary.tables, table], notes=[*summary.notes, *notes]
    )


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
        format_number(check.difference, signed=True, digits=3),
        check.verdict,
    ]
