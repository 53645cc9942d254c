"""A check, which is one verdict with its evidence, and the exit code that a list of checks gives."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import pandas as pd

from paper_tables.names import LOSSES, METRIC_TITLES, setting_label
from paper_tables.results import UNFINISHED, parse_runs
from paper_tables.study import arm_label

Kind = Literal["level", "gap", "claim", "regression", "pairing", "curve"]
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
DIVERGED = "diverged: the loss is not finite"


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
    swept: str | None = None  # The values that a run of a sweep tried.
    seed: int | None = None
    metric: str | None = None
    expected: float | None = None
    measured: float | None = None
    tolerance: float | None = None
    margin: float | None = None  # Half the width of the 95% interval over seeds, for a level or a gap.
    seeds: int | None = None
    mark: str | None = None  # How `expected` is known: stated, cited or corrected.
    comparable: bool | None = None  # Whether a claim was tested under the paper's protocol, and so can fail.
    note: str | None = None
    name: str | None = None  # The name of a user's claim, which has no number.
    flags: str | None = None  # Why a gap or a claim may be unfair. They change no verdict.
    seeds_needed: int | None = None  # How many seeds in all would probably decide an inconclusive claim.
    step: int | None = None  # The step at which a curve was compared.
    changed: str | None = None  # What differs between a run and its earlier result, separated by commas.
    parts: tuple["Check", ...] = ()  # The comparisons that a claim is made of.
    # The summary chooses its wording by these three. JSON and verdicts.csv leave them out.
    some_pairs_only: bool = False  # The runs cover only some of the pairs of rules that the claim compares.
    other_split: bool = False  # The reference model's loss was measured on other validation data.
    recorded: bool = False  # `expected` is a loss that was recorded for this release.

    @property
    def setting(self) -> str:
        return setting_label(self.dataset, self.size, self.variant)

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
    def gap(self) -> float | None:
        """A claim's difference as tables show it: the first arm's number minus the second's.

        `measured` is positive if the claim is true, so for a loss it has the opposite sign.
        """
        is_a_loss = self.kind == "claim" and self.metric in (*LOSSES, "val_loss")
        return -self.measured if is_a_loss and self.measured is not None else self.measured

    @property
    def judged(self) -> bool:
        """Whether a result was compared with a reference. A pairing check does not count, as it compares no loss."""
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
        """The fields that are set. NaN and infinity are left out, because strict JSON has neither."""
        values = {name: _json_value(getattr(self, name)) for name in (*CHECK_COLUMNS, "parts")}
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


_NOT_COLUMNS = ("parts", "some_pairs_only", "other_split", "recorded")
CHECK_COLUMNS = [field.name for field in fields(Check) if field.name not in _NOT_COLUMNS]


def claim_verdict(checks: Iterable[Check]) -> Verdict:
    """A claim holds if all its comparisons hold, and is reversed if any of them is."""
    verdicts = {check.verdict for check in checks}
    if "reversed" in verdicts:
        return "reversed"
    return "holds" if verdicts == {"holds"} else "inconclusive"


def decisive(checks: Sequence[Check]) -> Sequence[Check]:
    """The checks that decide a claim: those made under the paper's protocol, or all if there are none."""
    return [check for check in checks if check.comparable] or checks


def exit_code(checks: Sequence[Check], runs: pd.DataFrame, strict: bool = False) -> int:
    """Returns 1 if a check fails, 3 if runs are unfinished or nothing was judged, and 0 otherwise."""
    if any(check.fails(strict) for check in checks):
        return 1
    unfinished = any(run.status in UNFINISHED for run in parse_runs(runs))
    return 3 if unfinished or not any(check.judged for check in checks) else 0


def _json_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return [part.as_dict() for part in value]
    if hasattr(value, "item"):  # A NumPy scalar.
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
