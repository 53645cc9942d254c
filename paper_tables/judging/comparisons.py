"""Compares two arms on the same seeds: their gap with its interval, and what may make it unfair."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist, fmean

from paper_tables.judging.study import PAIRED, Arm, ComparisonGroup, validate_alike
from paper_tables.table import format_number

CONFIDENCE = 0.95
POWER = 0.8  # How likely the number of seeds that we advise is to decide a comparison.
MOST_SEEDS = 1000
# The chance that a false claim holds at any look after the first. The first has 2.5%, so all together have 3.5%.
LATER_LOOKS = 0.01
# In floating point, 1.116 − 1.106 is slightly above 0.01. This slack keeps it within a tolerance of 0.01.
ROUNDING = 1e-12

# A difference in these can change a loss slightly and a timing a lot. It is flagged, but fails no check.
CONFOUNDERS = ("code", "hardware")
SIZE_TOLERANCE = 0.05
# An arm is flagged if it takes this many times as long as the other, which matmul FLOPs alone do not show.
MUCH_SLOWER = 1.3

# Two short runs of the same work can differ in time by tens of percent, because of whatever else the machine does.
MIN_TIMED_SECONDS = 60

Pair = tuple[Arm, Arm]


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, with a two-sided interval.

    Several seeds give a t interval. A single seed has no spread, and neither do seeds that tie in a rounded
    table, so these use `noise`.
    """

    samples: Collection[float]
    noise: float | None = None  # The standard deviation of one sample, if it is known.
    sampling: float = 0.0  # A standard error that all seeds share, such as that of a finite test set.
    comparisons: int = 1  # The interval has a Bonferroni correction for this many.
    look: int = 1  # How many times the comparison has been judged, each time with more seeds.

    @cached_property
    def mean(self) -> float:
        return fmean(self.samples)

    @property
    def seeds(self) -> int:
        return len(self.samples)

    @cached_property
    def margin(self) -> float | None:
        """Half the interval's width, or None if the noise is unknown."""
        if self._variance:
            error = math.sqrt(self._variance / self.seeds)
            return self._with_sampling(_t(self.seeds, self._quantile) * error)
        if self.noise is None:
            return None
        return self._with_sampling(NormalDist().inv_cdf(self._quantile) * self.noise / math.sqrt(self.seeds))

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    @property
    def as_ratio(self) -> tuple[float, tuple[float, float] | None]:
        """For samples that are logarithms: their geometric mean, with its interval."""
        low, high = (math.exp(min(end, 100)) for end in self.interval or (0, 0))
        return math.exp(self.mean), self.interval and (low, high)

    @property
    def excludes_zero(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin + ROUNDING

    def seeds_to_decide(self) -> int | None:
        """With how many seeds in all the interval would probably exclude zero.

        This takes the measured mean and spread for the true ones. It is None if the spread is unknown, or if
        `MOST_SEEDS` would not be enough.
        """
        if (spread := math.sqrt(self._variance) or self.noise) is None:
            return None

        def is_enough(seeds: int) -> bool:
            error = spread / math.sqrt(seeds)
            margin = self._with_sampling(_t(seeds, self._quantile) * error)
            return abs(self.mean) > margin + _t(seeds, POWER) * error + ROUNDING

        candidates = range(self.seeds + 1, MOST_SEEDS + 1)
        index = bisect_left(candidates, True, key=is_enough)
        return candidates[index] if index < len(candidates) else None

    @property
    def _variance(self) -> float:
        if max(self.samples) - min(self.samples) <= ROUNDING:
            return 0.0
        return sum((sample - self.mean) ** 2 for sample in self.samples) / (self.seeds - 1)

    @property
    def _quantile(self) -> float:
        # The shares 1/2, 1/6, 1/12 and so on add up to 1, however often the user looks.
        tail = (1 - CONFIDENCE) / 2 if self.look <= 1 else LATER_LOOKS / (self.look * (self.look - 1))
        return 1 - tail / self.comparisons

    def _with_sampling(self, margin: float) -> float:
        return math.hypot(margin, NormalDist().inv_cdf(self._quantile) * self.sampling)


def _t(seeds: int, quantile: float) -> float:
    from scipy.special import stdtrit  # It is slow to import, and a single seed does not need it.

    return float(stdtrit(seeds - 1, quantile))


def binomial_error(accuracy: float, items: float) -> float:
    return math.sqrt(accuracy * (1 - accuracy) / items)


@dataclass(frozen=True, eq=False)
class Gap:
    arm: Arm
    baseline: Arm
    metric: str
    estimate: Estimate  # Of the arm's number minus the baseline's, over the seeds that both finished.

    @property
    def text(self) -> str:
        return format_number(self.estimate.mean, self.metric, self.estimate.margin, signed=True)


def gap_between(arm: Arm, baseline: Arm | None, metric: str) -> Gap | None:
    """There is no gap between runs that are not paired."""
    if baseline is None or baseline is arm or not arm.pairs_with(baseline, metric):
        return None
    by_seed = arm.minus(baseline, metric)
    return Gap(arm, baseline, metric, Estimate(by_seed.values())) if by_seed else None


def paired_gaps(group: ComparisonGroup, column: str | None = None) -> list[Gap]:
    """The gaps in the group's loss, or in another column such as a score on a second corpus."""
    gaps = (gap_between(arm, group.baseline_of(arm), column or group.loss) for arm in group.finished)
    return [gap for gap in gaps if gap]


def why_undeclared(pairs: Iterable[Pair]) -> str:
    """Why these pairs of arms get no verdict. It is empty if they differ only as the suite declares."""
    keys = ", ".join(dict.fromkeys(key for arm, other in pairs for key in arm.undeclared(other)))
    return keys and f"the arms differ in {keys}, which the suite does not declare"


def flags(arm: Arm, other: Arm | None, titled: bool = False) -> str:
    """The reasons to be careful with a comparison of two arms, for a table's Flags column."""
    return ", ".join(flags_by_kind(arm, other, titled).values())


def flags_by_kind(arm: Arm, other: Arm | None, titled: bool = False) -> dict[str, str]:
    """Maps a general phrase for each flag, which can stand for many comparisons, to the flag itself."""
    found, arms = {}, {"": arm}  # A flag about the other arm starts with its name.
    if other is not None and other is not arm and arm.done and other.done:
        found = _differences(arm, other)
        arms[f"{other.name(titled)}: "] = other
    if diverged := [f"{whose}{each.diverged} diverged" for whose, each in arms.items() if each.diverged]:
        found = {"some seeds diverged": ", ".join(diverged)} | found
    for kind in dict.fromkeys(kind for each in arms.values() for kind in each.tuning_flags):
        texts = {whose: each.tuning_flags[kind] for whose, each in arms.items() if kind in each.tuning_flags}
        if len(texts) > len(set(texts.values())):
            texts = {"both ": texts[""]}
        found[kind] = ", ".join(whose + text for whose, text in texts.items())
    return found


def _differences(arm: Arm, other: Arm) -> dict[str, str]:
    """The ways in which `arm` differs from `other` that could explain a gap between them."""
    names = PAIRED | {what: what for what in CONFOUNDERS} | {"steps": "number of steps"}
    if not arm.first.from_harness:  # These stand in for the digests.
        names |= {name: name.replace("_", " ") for name in ("tokenizer", "context", "batch_size")}
    plain = [f"other {name}" for column, name in names.items() if arm.differs(other, column)]
    plain += [f"undeclared {key}" for key in arm.undeclared(other)]
    if not all(validate_alike(*pair) for pair in arm.paired_runs(other)):
        plain.append("other validation steps")
    if not arm.paired_runs(other):
        plain.append("no seed in common")
    elif all(run.id == partner.id != "" for run, partner in arm.paired_runs(other)):
        plain.append("the very same runs")
    found = {flag: flag for flag in plain}
    flops = [each.flops if arm.flops else each.mean("flops_per_step") for each in (arm, other)]
    sizes = {"parameters": [arm.mean("parameters"), other.mean("parameters")], "FLOPs": flops}
    for column in () if arm.first.from_harness else ("tokens", "validation_tokens"):
        sizes[column.replace("_", " ")] = [arm.mean(column), other.mean(column)]
    for what, (ours, theirs) in sizes.items():
        # The larger is measured against the smaller, so that the order of the two arms does not matter.
        if ours and theirs and max(ours, theirs) / min(ours, theirs) - 1 > SIZE_TOLERANCE + ROUNDING:
            found[f"unequal {what}"] = f"{what} {ours / theirs - 1:+.1%}".replace("-", "−")
    if arm.flops and other.flops and "unequal FLOPs" not in found:  # As for a control with match_compute.
        found.pop("other number of steps", None)
    if ratio := _time_ratio(arm, other):
        found["unequal time"] = f"time {ratio:.1f}×"
    trials = _trials(arm), _trials(other)
    searches = {each.first.text("search") for each in (arm, other)}
    searched_alike = len(searches) == 1 and "" not in searches  # Both stopped where no neighbour was better.
    if None not in trials and trials[0] != trials[1] and not searched_alike:
        found["unequal tuning"] = f"unequal tuning ({trials[0]} against {trials[1]} runs)"
    elif bool(arm.first.swept_values) != bool(other.first.swept_values):
        found["unequal tuning"] = "unequal tuning (only one was tuned)"
    return found


def _time_ratio(arm: Arm, other: Arm) -> float | None:
    """The ratio of their training times, if one arm is much slower by more than the machine's noise explains."""
    pairs = [(run.number("seconds"), partner.number("seconds")) for run, partner in arm.paired_runs(other)]
    timed = [(ours, theirs) for ours, theirs in pairs if ours and theirs]
    ran_alike = not any(arm.differs(other, key) for key in ("hardware", "execution"))
    if not (timed and arm.first.text("hardware") and ran_alike):
        return None
    logs = Estimate([math.log(ours / theirs) for ours, theirs in timed])
    is_sure = logs.excludes_zero if logs.seeds > 1 else max(timed[0]) >= MIN_TIMED_SECONDS
    return math.exp(logs.mean) if is_sure and abs(logs.mean) > math.log(MUCH_SLOWER) else None


def _trials(arm: Arm) -> int | None:
    """How many runs its tuning took. That is unknown if the arm was tuned and its sweep is not among the results."""
    if arm.sweep:
        return len(arm.sweep.runs)
    return None if arm.first.swept_values else 0
