"""Applies `--only` to runs that exist already, in output folders or in a table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from harness.errors import InputError, unknown
from harness.spec import AXES
from harness.suites.file import label
from harness.suites.planned import LABELS, PlannedRun
from harness.suites.selection import parse_value
from paper_tables.arm_names import labels
from paper_tables.causes import recorded_settings
from paper_tables.checks import Check
from paper_tables.results import DEFAULTS, Results, parse_runs

Only = Mapping[str, list[str]]
Values = Mapping[str, Any]  # What --only can choose one run by: its id, axes, labels and settings.


def values_of(planned: PlannedRun) -> Values:
    return planned.spec.settings() | planned.axes() | {"id": planned.id, "control": planned.control or "none"}


def values_in(table: pd.DataFrame) -> list[Values]:
    found: list[Values] = []
    for row in table.to_dict("records"):
        cells = DEFAULTS | {
            str(column): cell for column, cell in row.items() if pd.notna(cell) and cell != ""
        }
        settings = recorded_settings(cells) or {}
        found.append(settings | cells | {"control": cells["control"] or "none"})
    return found


def matches(values: Values, only: Only) -> bool:
    return all(any(_has(values, axis, word) for word in words) for axis, words in only.items())


def chosen(runs: Sequence[Values], only: Only) -> list[bool]:
    """Whether each run matches. A word that matches no run is refused, as it is probably misspelt."""
    for axis, words in only.items():
        if not (present := dict.fromkeys(label(run[axis]) for run in runs if axis in run)):
            raise unknown("axis", axis, ("id", *AXES, *LABELS), "--only")
        for word in words:
            if not any(_has(run, axis, word) for run in runs):
                raise unknown(axis, word, present, "these results")
    found = [matches(run, only) for run in runs]
    if only and not any(found):
        raise InputError("no run has all the values of --only")
    return found


def shown(
    results: Results, checks: list[Check], wanted: Sequence[bool], baseline: str | None
) -> tuple[Results, list[Check]]:
    """The wanted runs and the checks about them. Choosing after judging is what keeps every verdict the same.

    The user's claims are always shown, so that every command agrees on them.
    """
    if not all(wanted):
        # Without the claims, nobody can judge them again on this part of the table.
        part = results.runs[list(wanted)].drop(columns="claims", errors="ignore")
        note = f"{len(part)} of {len(wanted)} runs are shown, but the verdicts rest on all of them."
        results, runs = replace(results, runs=part, warnings=[*results.warnings, note]), parse_runs(part)
        checks = [check for check in checks if check.name or any(map(check.is_about, runs))]
    return results if baseline is None else results.with_baseline(baseline), checks


def _has(values: Values, axis: str, word: str) -> bool:
    """A number may be spelled in any way, as in 3e-3 and 0.003. A label that joins several has each of them."""
    if axis not in values:
        return False
    text = label(values[axis])
    return word in (text, *labels(text)) or values[axis] == parse_value(word)
