"""A check, which is one verdict with its evidence, and the exit code that a list of checks gives."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import pandas as pd

from paper_tables.names import LOSSES, METRIC_TITLES, arm_label, setting_label
from paper_tables.results import UNFINISHED, Run, parse_runs
from paper_tables.table import join_distinct, plural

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
    `measured` is a difference that the claim expects to be positive, or larger than `expected` if
    that is given, and `tolerance` is the half-width of its interval.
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
    flags: str | None = None  # Why a gap or a claim may be unfair. Only `undeclared` rules out a verdict.
    seeds_needed: int | None = None  # How many seeds in all would probably decide an inconclusive claim.
    step: int | None = None  # The step at which a curve was compared.
    changed: str | None = None  # What differs between a run and its earlier result, separated by commas.
    parts: tuple["Check", ...] = ()  # The comparisons that a claim is made of.
    # The summary chooses its wording by these four. JSON and verdicts.csv leave them out.
    some_pairs_only: bool = False  # The runs cover only some of the pairs of rules that the claim compares.
    other_split: bool = False  # The reference model's loss was measured on other validation data.
    recorded: bool = False  # `expected` is a loss that was recorded for this release.
    # The keys of a comparison's arms, if more seeds can decide it.
    compares: tuple[tuple[Any, ...], ...] = ()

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

    def is_about(self, run: Run) -> bool:
        """Whether the run has every axis that this check names."""
        axes = ("dataset", "size", "variant", "rule", "teleport", "control", "swept", "seed")
        return all(getattr(self, axis) in (None, getattr(run, axis)) for axis in axes)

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
        claim = self.claim or (self.name and f'"{self.name}"')
        subject = (
            f"claim {claim}" if claim else self.kind,
            self.setting,
            self.arm,
            self.swept,
            None if self.seed is None else f"seed {self.seed}",
            METRIC_TITLES.get(self.metric or "", self.metric),
        )
        numbers = {"measured": self.measured, "expected": self.expected, "tolerance": self.tolerance}
        if self.kind == "claim":
            numbers = {
                "step" if self.metric == "best_step" else "gap": self.gap,
                "interval ±": self.tolerance,
            }
        digits = 7 if self.kind == "regression" else 5
        evidence = ", ".join(
            f"{name} {value:.{digits}g}" for name, value in numbers.items() if value is not None
        )
        details = "; ".join(filter(None, (evidence, self.note, self.flags)))
        return f"{', '.join(filter(None, subject))}: {self.verdict}" + (f" ({details})" if details else "")


_NOT_COLUMNS = ("parts", "some_pairs_only", "other_split", "recorded", "compares")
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


def compared(checks: Sequence[Check], kind: str) -> list[Check]:
    """The checks of one kind in which our number was compared with an expected one."""
    return [check for check in checks if check.kind == kind and check.difference is not None]


def exit_code(checks: Sequence[Check], runs: pd.DataFrame, strict: bool = False) -> int:
    """Returns 1 if a check fails, 0 if all is well, and 3 if it is too early to say.

    That is when runs are unfinished or have no earlier result, a user's claim is inconclusive, or nothing was judged.
    """
    return outcome(checks, parse_runs(runs), strict)[0]


def outcome(checks: Sequence[Check], runs: Sequence[Run], strict: bool = False) -> tuple[int, str]:
    """The exit code, and the reason if it is not 0."""
    if failed := [check for check in checks if check.fails(strict)]:
        return 1, join_distinct(map(_why_it_fails, failed), "; ")
    reasons = [
        f'your claim "{check.name}" is inconclusive'
        for check in checks
        if check.name and check.verdict == "inconclusive"
    ]
    if unfinished := sum(run.status in UNFINISHED for run in runs):
        reasons.append(f"{plural(unfinished, 'run')} {'is' if unfinished == 1 else 'are'} unfinished")
    if unchecked := sum(check.kind == "regression" and check.verdict == "no-reference" for check in checks):
        reasons.append(f"{plural(unchecked, 'run')} had no earlier result to be checked against")
    if not (reasons or any(check.judged for check in checks)):
        reasons.append("nothing was judged, as no run has a reference and no claim was decided")
    return (3, join_distinct(reasons, "; ")) if reasons else (0, "")


def _why_it_fails(check: Check) -> str:
    if check.kind == "claim":
        claim = f'your claim "{check.name}"' if check.name else f"the paper's claim {check.claim}"
        return f"{claim} is reversed"
    if check.kind == "pairing":
        return "compared runs saw different batches or validation tokens"
    if check.difference is None:
        return "a run diverged" if check.verdict == "mismatch" else "a run that had a result now has none"
    if check.kind == "regression":
        return "a loss differs from its earlier value"
    what = "an absolute number" if check.kind == "level" else f"a {check.kind}"
    if check.verdict == "close":
        return f"{what} is only close to its reference, which --strict does not accept"
    return f"{what} does not match its reference"


def _json_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return [part.as_dict() for part in value]
    if hasattr(value, "item"):  # A NumPy scalar.
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
