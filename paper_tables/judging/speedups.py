"""Gives a gain as a saving: how many times the cost another arm needs to reach the same loss.

For teleportation that is read off one run's curve over its steps. For the compute multiplier it is read off the
baseline's curve of best loss against compute, which has a point for each size and length.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter, methodcaller
from statistics import NormalDist, fmean
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from paper_tables.arms import NO_LABELS, ArmKey, Labels
from paper_tables.judging.checks import MultiplierBound, MultiplierCheck
from paper_tables.judging.comparisons import CONFIDENCE, MIN_TIMED_SECONDS, Estimate
from paper_tables.judging.study import Arm, ComparisonGroup, Study, shared_steps
from paper_tables.names import LENGTH_KEYS, SIZE_KEYS, TRAIN
from paper_tables.results import Run
from paper_tables.table import grouped

CLOCKS = ("step", "seconds")
# Sizes are no smooth family, as depth and width grow in steps. We assume that midway between two points, the log of
# the baseline's compute is off by at most this share of their distance. docs/scaling.md has how well that holds.
ROUGHNESS = 0.06
# A gain holds only if its multiplier has surely changed by less than this factor.
HOLDS_WITHIN = 1.25


def _cost_to_reach(target: float, losses: ArrayLike, costs: ArrayLike) -> float:
    """Where the loss first reaches the target, on the straight line between two points."""
    losses, costs = np.asarray(losses), np.asarray(costs)
    after = int(np.argmax(losses <= target))
    if after == 0:
        return float(costs[0])
    share = (losses[after - 1] - target) / (losses[after - 1] - losses[after])
    return float(costs[after - 1] + share * (costs[after] - costs[after - 1]))


def _why_untimed(arms: Sequence[Arm], shortest: float, seeds: int) -> str:
    if shortest < MIN_TIMED_SECONDS:
        return f"runs of under {MIN_TIMED_SECONDS} seconds are too short to time"
    if len({run.text("hardware") for arm in arms for run in arm.done.values()} - {""}) > 1:
        return "the runs used different hardware"
    # Without an interval, a change in the machine's speed cannot be told from a speed-up.
    return "one seed cannot tell a speed-up from timing noise" if seeds == 1 else ""


@dataclass(frozen=True)
class Speedup:
    """How much sooner an arm with teleportation reaches the final loss of the same arm without it."""

    on: Arm
    off: Arm
    seeds: int
    reached: int | None  # On how many seeds `on` reached the final loss of `off`, if they may be compared.
    logs: dict[str, Estimate]  # Of the speed-up's log, by clock. One is absent if some seed cannot be timed.
    untimed: str = ""  # Why there is no speed-up in seconds, although there is one in steps.


def speedups(study: Study) -> Iterator[Speedup]:
    for group in study.groups:
        teleported = grouped((key for key in group.versions if key.teleport == "on"), lambda key: key.rule)
        for on in group.arms:
            # A control that never teleports shows how much of a speed-up can be had without teleporting.
            is_timed = on.key.teleport == "on" or on.key._replace(teleport="on") not in group.versions
            off = is_timed and on.key.rule in teleported and group.without_teleport(on, lambda arm: arm.done)
            if off and (found := _speedup(study, on, off)).seeds:
                yield found


def _speedup(study: Study, on: Arm, off: Arm) -> Speedup:
    curves = ([study.curves.get(run.id) for run in pair] for pair in on.paired_runs(off))
    pairs = [pair for ours, theirs in curves if (pair := _on_shared_steps(ours, theirs))]
    if on.undeclared(off):
        return Speedup(on, off, len(pairs), None, {})
    by_clock = {clock: [_log_ratio(*pair, clock) for pair in pairs] for clock in CLOCKS}
    # A diverged seed cannot be timed, and leaving it out would bias the mean.
    is_fair = pairs and not (on.diverged or off.diverged)
    logs = {
        clock: Estimate(each) for clock, each in by_clock.items() if is_fair and all(map(math.isfinite, each))
    }
    times = (curve["seconds"].max() for pair in pairs for curve in pair)
    if untimed := _why_untimed((on, off), min(times), len(pairs)) if "seconds" in logs else "":
        del logs["seconds"]
    return Speedup(on, off, len(pairs) + on.diverged, sum(_reaches(*pair) for pair in pairs), logs, untimed)


def _on_shared_steps(
    on: pd.DataFrame | None, off: pd.DataFrame | None
) -> tuple[pd.DataFrame, pd.DataFrame] | None:
    if on is None or off is None:
        return None
    ours, theirs = (list(curve["val_loss"].dropna().index) for curve in (on, off))
    if not (ours and theirs):
        return None
    return on.loc[shared_steps(ours, theirs)], off.loc[shared_steps(theirs, ours)]


def _reaches(on: pd.DataFrame, off: pd.DataFrame) -> bool:
    return bool(on["val_loss"].min() <= off["val_loss"].iloc[-1])


def _log_ratio(on: pd.DataFrame, off: pd.DataFrame, clock: str) -> float:
    """The log of the speed-up on one seed. The target is the final loss of the run without teleportation.

    Both runs are timed to when they first reach the target, so that late overfitting is not taken for a gain.
    If the teleported run never reaches it, its own final loss is the target: dropping the seed would keep only wins.
    """
    target = float((off if _reaches(on, off) else on)["val_loss"].iloc[-1])
    on_time, off_time = (
        _cost_to_reach(target, run["val_loss"], run.index if clock == "step" else run[clock])
        for run in (on, off)
    )
    return math.log(off_time / on_time) if on_time > 0 and off_time > 0 else math.nan


# The compute multiplier.


def _unscaled(variant: Labels, also: Labels = NO_LABELS) -> Labels:
    return Labels(each for each in variant if each.axis not in (*SIZE_KEYS, *LENGTH_KEYS, *also.axes))


def series_of(arm: Arm) -> tuple[ArmKey, str]:
    """What an arm shares with itself at other sizes and lengths."""
    return arm.key._replace(size="", variant=_unscaled(arm.key.variant)), arm.first.text("validation_digest")


def multiplier_checks(study: Study, seed_noise: float) -> Iterator[MultiplierCheck]:
    """`seed_noise` is the standard deviation of a loss that is assumed where there is only one seed."""
    # The seeds that are left of an arm that diverged would flatter it.
    usable = [
        (arm, group) for group in study.compared for arm in group.finished if arm.flops and not arm.diverged
    ]
    by_series = grouped((arm for arm, _ in usable), series_of)
    for arm, group in usable:
        curve = [other for other in _baseline_series(arm, group, by_series) if other.values(group.loss)]
        is_judged = group.loss != TRAIN and arm.values(group.loss) and arm not in curve
        if is_judged and not any(arm.undeclared(other) for other in curve if other.key[:3] == arm.key[:3]):
            yield from _multiplier(arm, curve, group.loss, seed_noise)


def _baseline_series(
    arm: Arm, group: ComparisonGroup, by_series: dict[tuple[ArmKey, str], list[Arm]]
) -> list[Arm]:
    """The baseline at every size and length. It need not have been trained at this arm's."""
    if group.baseline is None:
        return []
    name, (own, digest) = group.baseline._replace(variant=_unscaled(group.baseline.variant)), series_of(arm)
    alike = (
        key
        for key, theirs in by_series
        if (key.dataset, theirs) == (own.dataset, digest)
        and _unscaled(key.variant, name.variant) == _unscaled(own.variant, name.variant)
    )
    return [other for key in name.counterparts(own, alike)[:1] for other in by_series[key, digest]]


def frontier(arms: Sequence[Arm], loss: str, cost: Callable[[Arm], float | None]) -> list[Arm]:
    """The arms that have a lower loss than any cheaper one, the cheapest first."""
    found: list[Arm] = []
    for arm in sorted(arms, key=lambda arm: (cost(arm), arm.mean(loss))):
        if not found or (arm.mean(loss) or 0) < (found[-1].mean(loss) or 0):
            found.append(arm)
    return found


def _multiplier(arm: Arm, curve: Sequence[Arm], loss: str, seed_noise: float) -> Iterator[MultiplierCheck]:
    best = frontier(curve, loss, lambda each: each.flops)
    if len(best) < 2:
        return
    flops, seeds = arm.flops or 0, len(arm.done)
    shared: dict[str, Any] = {"verdict": "no-reference", "group": arm.key.group(), "metric": loss, "arm": arm}
    shared |= {"curve": tuple(curve), "flops": flops}
    if (in_flops := _log_multiplier(arm, best, loss, attrgetter("flops"), seed_noise)) is None:
        is_below = (arm.mean(loss) or 0) < (best[-1].mean(loss) or 0)
        shared |= (
            {"low": (best[-1].flops or 0) / flops} if is_below else {"high": (best[0].flops or 0) / flops}
        )
        yield MultiplierBound(**shared, seeds=seeds, margin=None)
        return
    fastest = frontier(
        [each for each in curve if each.mean("seconds")], loss, methodcaller("mean", "seconds")
    )
    if in_time := _log_multiplier(arm, fastest, loss, methodcaller("number", "seconds"), seed_noise):
        used = [arm, *_bracket(arm, fastest, loss)]
        if not _why_untimed(used, min(each.mean("seconds") or 0 for each in used), in_time.seeds):
            shared |= _ratio_fields(in_time, "time_")
    yield MultiplierCheck(**shared, **_ratio_fields(in_flops), seeds=in_flops.seeds, margin=None)


def _ratio_fields(logs: Estimate, prefix: str = "") -> dict[str, Any]:
    mean, interval = logs.as_ratio
    return dict(
        zip((f"{prefix}measured", f"{prefix}low", f"{prefix}high"), (mean, *(interval or ())), strict=True)
    )


def _bracket(arm: Arm, curve: Sequence[Arm], loss: str) -> Sequence[Arm]:
    """The two points of the curve between which the arm's loss lies. There are none if it lies beyond the curve."""
    ours = arm.mean(loss) or 0
    return next(
        (two for two in pairwise(curve) if (two[0].mean(loss) or 0) >= ours >= (two[1].mean(loss) or 0)), ()
    )


def _log_multiplier(
    arm: Arm, curve: Sequence[Arm], loss: str, cost: Callable[[Run], float | None], seed_noise: float
) -> Estimate | None:
    from scipy.interpolate import PchipInterpolator  # It is slow to import, and most results have no ladder.

    def point(runs: Iterable[Run]) -> NDArray[np.float64]:
        """The logs of the mean loss and the mean cost. A power law is a straight line in these."""
        known = [(run.number(loss), cost(run)) for run in runs if run.number(loss)]
        return np.asarray(np.log(np.array(known, dtype=float).mean(axis=0)))

    bracket = _bracket(arm, curve, loss)
    if not bracket or not all(cost(run) for each in (arm, *curve) for run in each.done.values()):
        return None
    losses, costs = np.transpose([point(each.done.values()) for each in curve])
    ours, before, after = (point(each.done.values()) for each in (arm, *bracket))
    fall, rise = after - before
    share, slope = (ours[0] - before[0]) / fall, rise / fall
    needed = float(PchipInterpolator(-losses, costs)(-ours[0]))
    # The curve's bend is known only roughly, so all of it counts as error.
    bend = abs(needed - _cost_to_reach(ours[0], losses, costs))
    error = math.hypot(bend, ROUGHNESS * rise * 2 * math.sqrt(max(0, share * (1 - share))))
    # A seed's own curve need not fall, or reach its loss. So its runs only shift the straight line between the means.
    shifts = []
    for seed in set.intersection(*(set(each.values(loss)) for each in (arm, *bracket))):
        own, first, second = (point([each.done[seed]]) for each in (arm, *bracket))
        apart = (1 - share) * first + share * second - own
        shifts.append(apart[1] - slope * apart[0])
    samples = [needed - ours[1] + shift - fmean(shifts) for shift in shifts] or [needed - ours[1]]
    noise = abs(slope) * math.sqrt(2) * seed_noise / math.exp(ours[0])
    return Estimate(samples, noise, sampling=error / NormalDist().inv_cdf((1 + CONFIDENCE) / 2))


@dataclass(frozen=True)
class Trend:
    """How an arm's multiplier changes from the least compute at which it is known to the most."""

    first: MultiplierCheck
    last: MultiplierCheck

    @property
    def verdict(self) -> Literal["grows", "holds", "shrinks", "unknown"]:
        change = math.log((self.last.measured or 1) / (self.first.measured or 1))
        margin = math.hypot(
            *(math.log((end.high or 1) / (end.measured or 1)) for end in (self.first, self.last))
        )
        if abs(change) > margin:
            return "grows" if change > 0 else "shrinks"
        return (
            "holds"
            if self.first is not self.last and abs(change) + margin < math.log(HOLDS_WITHIN)
            else "unknown"
        )


def length_of(check: MultiplierCheck) -> Labels:
    return Labels(each for each in check.arm.key.variant if each.axis in LENGTH_KEYS)


def trends(checks: Iterable[MultiplierCheck]) -> Iterator[Trend]:
    """One for each arm. Sizes are compared at one length, which is that with the widest span of compute."""
    measured = sorted((check for check in checks if check.measured), key=lambda check: check.flops)
    for series in grouped(measured, lambda check: series_of(check.arm)).values():
        lengths = grouped(series, length_of)
        widest = max(lengths.values(), key=lambda same: same[-1].flops / same[0].flops)
        first, *_, last = 2 * (widest if len(widest) > 1 else series)
        yield Trend(first, last)
