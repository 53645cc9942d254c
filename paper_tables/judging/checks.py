"""The kinds of check, each a verdict with its evidence, and the exit code that a list of checks gives."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

import pandas as pd

from paper_tables.arms import ArmKey, GroupKey, Labels, RunKey, awaiting_seeds
from paper_tables.judging.comparisons import Pair, flags, flags_by_kind
from paper_tables.judging.study import Arm
from paper_tables.names import LOSSES, METRIC_TITLES
from paper_tables.results import UNFINISHED, Run, parse_runs
from paper_tables.table import join_distinct, plural

NumberVerdict = Literal["match", "close", "mismatch", "missing", "no-reference", "not-comparable"]
Verdict = NumberVerdict | Literal["holds", "reversed", "inconclusive"]
JUDGED = ("match", "close", "mismatch")
DIVERGED = "diverged: the loss is not finite, or far too high"
# The fields of the JSON, in their order in verdicts.csv.
CHECK_COLUMNS = [
    *("kind", "verdict", "claim", *ArmKey._fields, "version", "swept", "seed", "metric"),
    *("expected", "measured", "tolerance", "margin", "seeds", "mark", "comparable", "note"),
    *("name", "flags", "seeds_needed", "step", "changed"),
    *("flops", "low", "high", "time_measured", "time_low", "time_high"),
]
AnyCheck = TypeVar("AnyCheck", bound="Check")


@dataclass(frozen=True, kw_only=True)
class Check:
    """A verdict with its evidence. Any attribute of a subclass that `CHECK_COLUMNS` names goes into the JSON."""

    kind: ClassVar[str]
    verdict: Verdict
    group: GroupKey | None = None
    metric: str | None = None
    measured: float | None = None
    expected: float | None = None
    tolerance: float | None = None  # How far `measured` may lie from `expected` in a match.
    remark: str = ""

    @property
    def note(self) -> str:
        return self.remark

    @property
    def where(self) -> str:
        return self.group.label if self.group else ""

    @property
    def difference(self) -> float | None:
        """Measured minus expected, where the two may be compared."""
        if self.measured is None or self.expected is None or self.verdict not in JUDGED:
            return None
        return self.measured - self.expected

    @property
    def gap(self) -> float | None:
        """The measured number with the sign that tables use."""
        return self.measured

    @property
    def judged(self) -> bool:
        """Whether a result was compared with a reference."""
        return self.verdict in JUDGED

    def fails(self, strict: bool = False) -> bool:
        return self.verdict == "mismatch" or (self.verdict == "close" and strict)

    def why_it_fails(self) -> str:
        what = "an absolute number" if self.kind == "level" else f"a {self.kind}"
        if self.verdict == "close":
            return f"{what} is only close to its reference, which --strict does not accept"
        return "a run diverged" if self.difference is None else f"{what} does not match its reference"

    def is_about(self, run: RunKey) -> bool:
        """A claim about both data sets has a group without one."""
        return self.group in (None, run.arm.group(), run.arm.group()._replace(dataset=""))

    def as_dict(self) -> dict[str, Any]:
        """The fields that are set. NaN and infinity are left out, because strict JSON has neither."""
        values = {name: getattr(self, name, None) for name in (*CHECK_COLUMNS, "parts")} | self._axes()
        values = {name: _json_value(value) for name, value in values.items()}
        return {name: value for name, value in values.items() if value not in (None, "", [])}

    def describe(self) -> str:
        metric = METRIC_TITLES.get(self.metric or "", self.metric)
        subject = self._title(), self.where, *self._subject(), metric
        digits, evidence = 7 if self.kind == "regression" else 5, self._evidence().items()
        numbers = (f"{name} {value:.{digits}g}" for name, value in evidence if value is not None)
        details = "; ".join(filter(None, (", ".join(numbers), self.note, getattr(self, "flags", ""))))
        return f"{', '.join(filter(None, subject))}: {self.verdict}" + (f" ({details})" if details else "")

    def _axes(self) -> dict[str, Any]:
        return self.group._asdict() if self.group else {}

    def _title(self) -> str:
        return self.kind

    def _subject(self) -> tuple[str, ...]:
        return ()

    def _evidence(self) -> dict[str, float | None]:
        return {"measured": self.measured, "expected": self.expected, "tolerance": self.tolerance}


@dataclass(frozen=True, kw_only=True)
class NumberCheck(Check):
    """One of an arm's numbers, as a mean over seeds, against the paper's."""

    arm: Arm = field(compare=False, repr=False)
    seeds: int
    margin: float | None  # Half the width of the 95% interval over seeds.
    mark: str | None = None  # How `expected` is known: stated, cited or corrected.

    def is_about(self, run: RunKey) -> bool:
        return run.arm == self.arm.key and run.trial is None

    def _axes(self) -> dict[str, Any]:
        return self.arm.key._asdict() | {"version": self.arm.version}

    def _subject(self) -> tuple[str, ...]:
        return (self.arm.label,)


class LevelCheck(NumberCheck):
    """The arm's own loss or accuracy."""

    kind = "level"


@dataclass(frozen=True, kw_only=True)
class GapCheck(NumberCheck):
    """The arm's loss minus that of the paper's baseline."""

    kind = "gap"
    baseline: Arm = field(compare=False, repr=False)

    @property
    def flags(self) -> str:
        return flags(self.arm, self.baseline)


@dataclass(frozen=True, kw_only=True)
class MultiplierCheck(NumberCheck):
    """The baseline needs `measured` times the arm's FLOPs for the arm's loss. It has an interval, and fails nothing."""

    kind = "multiplier"
    curve: tuple[Arm, ...] = field(compare=False, repr=False)  # The baseline at each size and length.
    # The arm's own multipliers at each size and length, also those that --only leaves out.
    series: tuple["MultiplierCheck", ...] = field(default=(), compare=False, repr=False)
    flops: float
    is_sure: bool = True  # False for a bound that seed noise could undo.
    low: float | None = None
    high: float | None = None
    # The same in training time, where that is more than noise.
    time_measured: float | None = None
    time_low: float | None = None
    time_high: float | None = None


class MultiplierBound(MultiplierCheck):
    """The arm's loss lies beyond those that the baseline reached, so only `low` or `high` is known."""

    kind = "multiplier-bound"


@dataclass(frozen=True, kw_only=True)
class RunCheck(Check):
    """A check of a single run. As it stands, it says that the run has no result."""

    kind = "level"
    run: RunKey

    @property
    def where(self) -> str:
        return self.run.arm.group().label

    def is_about(self, run: RunKey) -> bool:
        return run == self.run

    def _axes(self) -> dict[str, Any]:
        return self.run.arm._asdict() | {"swept": self.run.trial, "seed": self.run.seed}

    def _subject(self) -> tuple[str, ...]:
        return self.run.arm.label(), str(self.run.trial or ""), f"seed {self.run.seed}"


@dataclass(frozen=True, kw_only=True)
class CurveCheck(RunCheck):
    """A run's curve, at the step where it is farthest from its reference."""

    kind = "curve"
    step: int | None = None
    mark: str | None = None


@dataclass(frozen=True, kw_only=True)
class RegressionCheck(RunCheck):
    """One of a run's losses against its earlier value."""

    kind = "regression"
    causes: tuple[str, ...] = ()  # The kinds of difference between the two runs.
    recorded: bool = False  # Whether the earlier value is one that was recorded for this release.

    @property
    def changed(self) -> str:
        return ", ".join(self.causes)

    def fails(self, strict: bool = False) -> bool:
        return self.verdict in ("mismatch", "missing")

    def why_it_fails(self) -> str:
        if self.verdict == "missing":
            return "a run that had a result now has none"
        return "a run diverged" if self.difference is None else "a loss differs from its earlier value"


@dataclass(frozen=True, kw_only=True)
class PairingCheck(Check):
    """Whether a group's runs with one seed saw the same batches and validation tokens."""

    kind = "pairing"
    seed: int

    @property
    def judged(self) -> bool:
        """It compares no loss."""
        return False

    def why_it_fails(self) -> str:
        return "compared runs saw different batches or validation tokens"

    def is_about(self, run: RunKey) -> bool:
        return super().is_about(run) and run.seed == self.seed

    def _subject(self) -> tuple[str, ...]:
        return (f"seed {self.seed}",)


@dataclass(frozen=True, kw_only=True)
class ClaimCheck(Check):
    """One comparison of a claim, or the whole claim in one group, which has the numbers of its weakest part.

    `measured` is a difference that the claim expects to be positive, or larger than `expected` if that is given.
    `tolerance` is the half-width of its interval.
    """

    kind = "claim"
    statement: str = ""  # Such as "{0} beats {1}", with a place for each of the arms.
    arms: tuple[Arm, ...] = field(default=(), compare=False, repr=False)
    comparable: bool = True  # Whether it can fail. The paper's claims can only under its protocol.
    seeds: int | None = None
    can_decide: bool = False  # Whether more seeds could decide it.
    seeds_needed: int | None = None  # How many seeds in all would probably do that.
    other_split: bool = False  # Whether the reference model's loss was measured on other validation data.
    # Only a whole claim has the rest.
    claim: int | None = None  # The number of one of the paper's claims.
    name: str | None = None  # The name of a user's claim.
    parts: tuple["ClaimCheck", ...] = ()
    some_pairs_only: bool = False  # Whether the runs cover only some of the pairs of rules that it compares.

    @property
    def pairs(self) -> list[Pair]:
        """The arms that are compared with each other. A comparison with a reference model has no pair."""
        each = (zip(part.arms[::2], part.arms[1::2], strict=False) for part in self.parts or [self])
        return list(dict.fromkeys(pair for pairs in each for pair in pairs))

    @property
    def is_open(self) -> bool:
        return self.verdict == "inconclusive" and self.can_decide

    def worded(self, titled: bool = False) -> str:
        return self.statement.format(*(arm.name(titled) for arm in self.arms)) + self.remark

    def flag_list(self, titled: bool = False) -> list[str]:
        """The flags of one pair of arms in detail, or the kinds of flag that several pairs have."""
        found = [flags_by_kind(*pair, titled) for pair in self.pairs]
        kinds = dict.fromkeys(kind for each in found for kind in each)
        return list(found[0].values() if len(found) == 1 else kinds)

    @property
    def note(self) -> str:
        return self.worded()

    @property
    def flags(self) -> str:
        return ", ".join(self.flag_list())

    @property
    def gap(self) -> float | None:
        """Tables show the first arm's number minus the second's, which for a loss is the opposite of `measured`."""
        is_a_loss = self.metric in (*LOSSES, "val_loss")
        return -self.measured if is_a_loss and self.measured is not None else self.measured

    @property
    def judged(self) -> bool:
        return self.comparable and self.verdict != "inconclusive"

    def fails(self, strict: bool = False) -> bool:
        return self.comparable and self.verdict == "reversed"

    def why_it_fails(self) -> str:
        whose = "your" if self.name else "the paper's"
        return f"{whose} {self._title()} is {self.verdict}"

    def _title(self) -> str:
        return f'claim "{self.name}"' if self.name else f"claim {self.claim or ''}".strip()

    def _evidence(self) -> dict[str, float | None]:
        return {"step" if self.metric == "best_step" else "gap": self.gap, "interval ±": self.tolerance}


def of_type(kind: type[AnyCheck], checks: Iterable[Check]) -> list[AnyCheck]:
    return [check for check in checks if isinstance(check, kind)]


def compared(kind: type[AnyCheck], checks: Iterable[Check]) -> list[AnyCheck]:
    """The checks of one type in which our number was compared with an expected one."""
    return [check for check in of_type(kind, checks) if check.difference is not None]


def own_claims(checks: Iterable[Check]) -> list[ClaimCheck]:
    return [check for check in of_type(ClaimCheck, checks) if check.name]


def paper_claims(checks: Iterable[Check]) -> list[ClaimCheck]:
    return [check for check in of_type(ClaimCheck, checks) if check.claim]


def are_all(kind: type[Check], checks: Sequence[Check]) -> bool:
    return {type(check) for check in checks} == {kind}


def claim_verdict(checks: Iterable[Check]) -> Verdict:
    """A claim holds if all its comparisons hold, and is reversed if any of them is."""
    verdicts = {check.verdict for check in checks}
    if "reversed" in verdicts:
        return "reversed"
    return "holds" if verdicts == {"holds"} else "inconclusive"


def decisive(checks: Sequence[ClaimCheck]) -> Sequence[ClaimCheck]:
    """The checks that decide a claim: those made under the paper's protocol, or all if there are none."""
    return [check for check in checks if check.comparable] or checks


def exit_code(checks: Sequence[Check], runs: pd.DataFrame, strict: bool = False) -> int:
    """Returns 1 if a check fails, 0 if all is well, and 3 if it is too early to say.

    That is when runs are unfinished or have no earlier result, a user's claim is inconclusive, or nothing was judged.
    """
    return outcome(checks, parse_runs(runs), strict)[0]


def outcome(
    checks: Sequence[Check], runs: Sequence[Run], strict: bool = False, hidden: Sequence[RunKey] = ()
) -> tuple[int, str]:
    """The exit code, and the reason if it is not 0. The `hidden` runs exist too, but were not chosen."""
    if failed := [check for check in checks if check.fails(strict)]:
        return 1, join_distinct((check.why_it_fails() for check in failed), "; ")
    reasons = [check.why_it_fails() for check in own_claims(checks) if check.verdict == "inconclusive"]
    # A log is checked early to learn whether its run should go on, so a healthy start passes.
    if (unfinished := sum(run.status in UNFINISHED for run in runs)) and not are_all(CurveCheck, checks):
        reasons.append(f"{plural(unfinished, 'run')} {'is' if unfinished == 1 else 'are'} unfinished")
    with_seeds = {key.arm for key in hidden if key.trial is None}
    if awaited := awaiting_seeds([(run.key, run.status) for run in runs]) - with_seeds:
        reasons.append(f"there are only the trials of a sweep for {plural(len(awaited), 'arm')}")
    if unchecked := sum(check.verdict == "no-reference" for check in of_type(RegressionCheck, checks)):
        reasons.append(f"{plural(unchecked, 'run')} had no earlier result to be checked against")
    if not (reasons or any(check.judged for check in checks)):
        reasons.append("nothing was judged, as no run has a reference and no claim was decided")
    return (3, join_distinct(reasons, "; ")) if reasons else (0, "")


def _json_value(value: Any) -> Any:
    if isinstance(value, Labels):
        return str(value)
    if isinstance(value, tuple):
        return [part.as_dict() for part in value]
    if hasattr(value, "item"):  # A NumPy scalar.
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
