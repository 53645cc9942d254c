"""One verdict, and what a list of them means for the exit code."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import pandas as pd

from paper_tables.names import METRIC_TITLES, place
from paper_tables.results import UNFINISHED, parse_runs
from paper_tables.study import arm_label

Kind = Literal["level", "gap", "claim", "regression", "pairing"]
Verdict = Literal[
    "match",
    "close",
    "mismatch",
    "missing",
    "no-reference",
    "not-comparable",
    "holds",
    "reversed",
    "inconclusive",
]
JUDGED = ("match", "close", "mismatch")


@dataclass(frozen=True, kw_only=True)
class Check:
    """A verdict with its evidence.

    For a number, `tolerance` is how far `measured` may lie from `expected` in a match. For a claim,
    `measured` is a difference that the claim expects to be positive, and `tolerance` is the
    half-width of its interval.
    """

    kind: Kind
    verdict: Verdict
    claim: int | None = None
    dataset: str | None = None
    size: str | None = None
    variant: str | None = None
    rule: str | None = None
    teleport: str | None = None
    control: str | None = None
    version: str | None = None
    swept: str | None = None  # What a tuning run tried.
    seed: int | None = None
    metric: str | None = None
    expected: float | None = None
    measured: float | None = None
    tolerance: float | None = None
    margin: float | None = None  # Half the 95% interval of a level or gap over several seeds.
    seeds: int | None = None
    mark: str | None = None  # How `expected` is known: stated, cited or corrected.
    comparable: bool | None = None  # Whether a claim was tested as the paper made it, and so can fail.
    note: str | None = None
    parts: tuple["Check", ...] = ()  # A claim's single comparisons.

    @property
    def setting(self) -> str:
        return place(self.dataset, self.size, self.variant)

    @property
    def arm(self) -> str:
        return arm_label(self.rule, self.teleport, self.control, self.version)

    @property
    def difference(self) -> float | None:
        """Measured minus expected, where the two may be compared."""
        if self.measured is None or self.expected is None or self.verdict not in JUDGED:
            return None
        return self.measured - self.expected

    @property
    def judged(self) -> bool:
        """Whether a result met a reference. Equal batches alone say nothing about a result."""
        if self.kind == "claim":
            return bool(self.comparable) and self.verdict != "inconclusive"
        return self.kind != "pairing" and self.verdict in JUDGED

    def fails(self, strict: bool = False) -> bool:
        return (
            self.verdict == "mismatch"
            or (self.verdict == "close" and strict)
            or (self.verdict == "reversed" and bool(self.comparable))
            or (self.verdict == "missing" and self.kind == "regression")
        )

    def as_dict(self) -> dict[str, Any]:
        """The fields that are set, as strict JSON takes them: it has no NaN or infinity."""
        values = {field.name: _plain(getattr(self, field.name)) for field in fields(self)}
        return {name: value for name, value in values.items() if value not in (None, "", [])}

    def describe(self) -> str:
        subject = (
            self.kind if self.claim is None else f"claim {self.claim}",
            self.setting,
            self.arm,
            self.swept,
            None if self.seed is None else f"seed {self.seed}",
            METRIC_TITLES.get(self.metric or "", self.metric),
        )
        numbers = {"measured": self.measured, "expected": self.expected}
        numbers["interval ±" if self.kind == "claim" else "tolerance"] = self.tolerance
        digits = 7 if self.kind == "regression" else 5
        evidence = ", ".join(
            f"{name} {value:.{digits}g}" for name, value in numbers.items() if value is not None
        )
        details = "; ".join(filter(None, (evidence, self.note)))
        return f"{', '.join(filter(None, subject))}: {self.verdict}" + (f" ({details})" if details else "")


def claim_verdict(checks: Iterable[Check]) -> Verdict:
    """A claim holds if all its parts do, and one reversed part reverses it."""
    verdicts = {check.verdict for check in checks}
    if "reversed" in verdicts:
        return "reversed"
    return "holds" if verdicts == {"holds"} else "inconclusive"


def decisive(checks: Sequence[Check]) -> Sequence[Check]:
    """Evidence under the paper's protocol outranks any other."""
    return [check for check in checks if check.comparable] or checks


def exit_code(checks: Sequence[Check], runs: pd.DataFrame, strict: bool = False) -> int:
    """1 if a check fails; else 3 if runs are unfinished or nothing was judged; else 0."""
    if any(check.fails(strict) for check in checks):
        return 1
    unfinished = any(run.status in UNFINISHED for run in parse_runs(runs))
    return 3 if unfinished or not any(check.judged for check in checks) else 0


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [part.as_dict() for part in value]
    if hasattr(value, "item"):  # A NumPy scalar.
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
