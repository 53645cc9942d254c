"""Gives a gain as a saving: how many times the cost another arm needs to reach the same loss.

For teleportation that is read off one run's curve over its steps. For the compute multiplier it is read off the
baseline's curve of best loss against compute, which has a point for each size and length.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import NormalDist, fmean, stdev
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from paper_tables.arms import NO_LABELS, ArmKey, ArmName, Labels
from paper_tables.judging.checks import MultiplierBound, MultiplierCheck
from paper_tables.judging.comparisons import CONFIDENCE, MIN_TIMED_SECONDS, Estimate
from paper_tables.judging.study import Arm, Study, shared_steps
from paper_tables.names import BASELINE, LENGTH_KEYS, SIZE_KEYS, TRAIN
from paper_tables.table import grouped

Cost = Literal["flops", "seconds"]
CLOCKS = ("step", "seconds")
# Sizes are no smooth family, as depth and width grow in steps. We assume that midway between two points, the log of
# the baseline's compute is off by at most this share of their distance. docs/scaling.md has how well that holds.
ROUGHNESS = 0.06
# A gain holds only if its multiplier has surely changed by less than this factor.
HOLDS_WITHIN = 1.25
# The paper's seed noise is that of runs of this many FLOPs or more. For smaller ones we assume that it grows by this
# power, which gives as much noise as our miniatures have, or more.
PAPERS_FLOPS, NOISE_POWER = 1e18, 1 / 8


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
    runs = [run for arm in arms for run in arm.done.values()]
    if len({run.text("hardware") for run in runs} - {""}) > 1:
        return "the runs used different hardware"
    # Sizes may differ in their micro-batch, but not in how much of the machine they had.
    if len({tuple(re.findall(r"(?:ranks|threads)\W+\d+", run.text("execution"))) for run in runs} - {()}) > 1:
        return "the runs used different numbers of GPUs or threads"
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
    fair = by_clock if pairs and not (on.diverged or off.diverged) else {}
    logs = {clock: Estimate(each) for clock, each in fair.items() if all(map(math.isfinite, each))}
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


def length_of(arm: Arm) -> Labels:
    return Labels(each for each in arm.key.variant if each.axis in LENGTH_KEYS)


def series_of(arm: Arm) -> tuple[ArmKey, str]:
    """What an arm shares with itself at other sizes and lengths."""
    return arm.key._replace(size="", variant=_unscaled(arm.key.variant)), arm.first.text("validation_digest")


def multiplier_checks(study: Study, seed_noise: float) -> Iterator[MultiplierCheck]:
    """`seed_noise` is the standard deviation of a loss that is assumed where there is only one seed."""
    # The seeds that are left of an arm that diverged would flatter it.
    finished = ((arm, group) for group in study.compared for arm in group.finished)
    usable = [(arm, group) for arm, group in finished if arm.flops and not arm.diverged]
    by_series = grouped((arm for arm, _ in usable), series_of)
    named = study.names.name(study.names.report.baseline or BASELINE)
    checks: list[MultiplierCheck] = []
    for arm, group in usable:
        # A size that has one rule at several lengths takes its first length for its baseline. That will not do here.
        baseline = named if study.names.matching(named) else group.baseline
        curve = [other for other in _baseline_series(arm, baseline, by_series) if other.values(group.loss)]
        is_judged = group.loss != TRAIN and arm.values(group.loss) and arm not in curve
        if is_judged and not any(arm.undeclared(other) for other in curve if other.key[:3] == arm.key[:3]):
            checks += _multiplier(arm, curve, group.loss, seed_noise)
    series = grouped(checks, lambda check: series_of(check.arm))
    return (replace(check, series=tuple(series[series_of(check.arm)])) for check in checks)


def _baseline_series(
    arm: Arm, baseline: ArmName | None, by_series: dict[tuple[ArmKey, str], list[Arm]]
) -> list[Arm]:
    """The baseline at every size and length. It need not have been trained at this arm's."""
    if baseline is None:
        return []
    name, (own, digest) = baseline._replace(variant=_unscaled(baseline.variant)), series_of(arm)
    alike = (
        key
        for key, theirs in by_series
        if (key.dataset, theirs) == (own.dataset, digest)
        and _unscaled(key.variant, name.variant) == _unscaled(own.variant, name.variant)
    )
    return [other for key in name.counterparts(own, alike)[:1] for other in by_series[key, digest]]


def _loss(arm: Arm, loss: str) -> float:
    return arm.mean(loss) or 0


def _cost(arm: Arm, cost: Cost) -> float:
    return (arm.flops if cost == "flops" else arm.mean(cost)) or 0


def frontier(arms: Sequence[Arm], loss: str, cost: Cost = "flops") -> list[Arm]:
    """The arms that have a lower loss than any cheaper one, the cheapest first."""
    found: list[Arm] = []
    for arm in sorted(arms, key=lambda arm: (_cost(arm, cost), arm.mean(loss))):
        if not found or _loss(arm, loss) < _loss(found[-1], loss):
            found.append(arm)
    return found


def _multiplier(arm: Arm, curve: Sequence[Arm], loss: str, seed_noise: float) -> Iterator[MultiplierCheck]:
    best = frontier(curve, loss, "flops")
    if len(best) < 2:
        return
    flops, seeds = arm.flops or 0, len(arm.done)
    shared: dict[str, Any] = {"verdict": "no-reference", "group": arm.key.group(), "metric": loss, "arm": arm}
    shared |= {"curve": tuple(curve), "flops": flops}
    if (in_flops := _log_multiplier(arm, curve, loss, "flops", seed_noise)) is None:
        bound, end = ("low", best[-1]) if _loss(arm, loss) < _loss(best[-1], loss) else ("high", best[0])
        shared[bound] = _cost(end, "flops") / flops
        ours, theirs = arm.values(loss), end.values(loss)
        gaps = [ours[seed] - theirs[seed] for seed in ours.keys() & theirs.keys()]
        gap = Estimate(gaps or [_loss(arm, loss) - _loss(end, loss)], _noise([arm, end], loss, seed_noise))
        yield MultiplierBound(**shared, seeds=seeds, margin=None, is_sure=gap.excludes_zero)
        return
    timed = [each for each in curve if each.mean("seconds")]
    if arm.mean("seconds") and (in_time := _log_multiplier(arm, timed, loss, "seconds", seed_noise)):
        used = [arm, *_bracket(arm, frontier(timed, loss, "seconds"), loss)]
        if not _why_untimed(used, min(_cost(each, "seconds") for each in used), in_time.seeds):
            shared |= _ratio_fields(in_time, "time_")
    yield MultiplierCheck(**shared, **_ratio_fields(in_flops), seeds=in_flops.seeds, margin=None)


def _ratio_fields(logs: Estimate, prefix: str = "") -> dict[str, Any]:
    mean, interval = logs.as_ratio
    low, high = interval or (None, None)
    return {f"{prefix}measured": mean, f"{prefix}low": low, f"{prefix}high": high}


def _bracket(arm: Arm, curve: Sequence[Arm], loss: str) -> Sequence[Arm]:
    """The two points of the curve between which the arm's loss lies. There are none if it lies beyond the curve."""
    around = (
        two for two in pairwise(curve) if _loss(two[0], loss) >= _loss(arm, loss) >= _loss(two[1], loss)
    )
    return next(around, ())


def _point(arm: Arm, loss: str, cost: Cost, seed: int | None = None) -> NDArray[np.float64]:
    """The logs of the loss and the cost, of one seed or of the mean. A power law is a straight line in these."""
    if seed is None:
        return np.log([_loss(arm, loss), _cost(arm, cost)])
    return np.log([arm.values(loss)[seed], arm.done[seed].number(cost) or _cost(arm, cost)])


def _read_off(arm: Arm, best: Sequence[Arm], loss: str, cost: Cost) -> tuple[float, float]:
    """The log of the cost at which the curve has the arm's loss, and by how much interpolating may miss it."""
    from scipy.interpolate import PchipInterpolator  # It is slow to import, and most results have no ladder.

    losses, costs = np.transpose([_point(each, loss, cost) for each in best])
    ours, before, after = (_point(each, loss, cost) for each in (arm, *_bracket(arm, best, loss)))
    fall, rise = after - before
    share, needed = (ours[0] - before[0]) / fall, float(PchipInterpolator(-losses, costs)(-ours[0]))
    # The curve's bend is known only roughly, so all of it counts as error.
    bend = needed - _cost_to_reach(ours[0], losses, costs)
    return needed, math.hypot(bend, ROUGHNESS * rise * 2 * math.sqrt(max(0, share * (1 - share))))


def _unevenness(best: Sequence[Arm], loss: str, cost: Cost) -> float:
    """A change of length makes a step. This is the largest distance of a point at one from its neighbours' line."""
    distances = (
        abs(_read_off(arm, (before, after), loss, cost)[0] - math.log(_cost(arm, cost)))
        for before, arm, after in zip(best, best[1:], best[2:], strict=False)
        if len({*map(length_of, (before, arm, after))}) > 1
    )
    return max(distances, default=0)


def _noise(arms: Sequence[Arm], loss: str, seed_noise: float) -> float:
    """That of one seed's gap between the first arm and the others. Seeds that do not pair still show it."""
    spreads = [stdev(arm.values(loss).values()) for arm in arms if len(arm.values(loss)) > 1]
    assumed = seed_noise * max(1, PAPERS_FLOPS / _cost(arms[0], "flops")) ** NOISE_POWER
    return math.sqrt(2) * max(seed_noise, *spreads or [assumed])


def _log_multiplier(
    arm: Arm, curve: Sequence[Arm], loss: str, cost: Cost, seed_noise: float
) -> Estimate | None:
    best = frontier(curve, loss, cost)
    if not (bracket := _bracket(arm, best, loss)):
        return None
    needed, error = _read_off(arm, best, loss, cost)
    # A size that was not trained may reach the loss sooner than one that was trained for too long, or too briefly.
    lengths = [frontier(same, loss, cost) for same in grouped(curve, length_of).values()]
    for sizes in (sizes for sizes in lengths if _bracket(arm, sizes, loss)):
        between, roughly = _read_off(arm, sizes, loss, cost)
        error = max(error, needed - between + roughly)
    if max(map(len, lengths)) > 1:
        error = math.hypot(error, _unevenness(best, loss, cost))
    ours, before, after = (_point(each, loss, cost) for each in (arm, *bracket))
    fall, rise = after - before
    share, slope = (ours[0] - before[0]) / fall, rise / fall
    # A seed's own curve need not fall, or reach its loss. So its runs only shift the straight line between the means.
    shifts, by_seed = [], [each.values(loss) for each in (arm, *bracket)]
    for seed in set.intersection(*map(set, by_seed)):
        own, first, second = (_point(each, loss, cost, seed) for each in (arm, *bracket))
        apart = (1 - share) * first + share * second - own
        shifts.append(apart[1] - slope * apart[0])
    samples = [needed - ours[1] + shift - fmean(shifts) for shift in shifts] or [needed - ours[1]]
    noise = abs(slope) * _noise([arm, *bracket], loss, seed_noise) / math.exp(ours[0])
    return Estimate(samples, noise, sampling=error / NormalDist().inv_cdf((1 + CONFIDENCE) / 2))


@dataclass(frozen=True)
class Trend:
    """How an arm's multiplier changes from the least compute at which it is known to the most."""

    first: MultiplierCheck
    last: MultiplierCheck

    @property
    def verdict(self) -> Literal["none", "grows", "holds", "shrinks", "unknown"]:
        first, last = ends = self.first, self.last
        if first is last or not (first.is_sure and last.is_sure):
            return "unknown"
        if all((end.high or math.inf) < 1 + 1e-9 for end in ends):
            return "none"
        if first.measured and last.measured:
            change = math.log(last.measured / first.measured)
            margin = math.hypot(*(math.log((end.high or 1) / (end.measured or 1)) for end in ends))
            if abs(change) > margin:
                return "grows" if change > 0 else "shrinks"
            is_gain = all((end.low or 0) > 1 for end in ends)
            return "holds" if is_gain and abs(change) + margin < math.log(HOLDS_WITHIN) else "unknown"
        if (last.low or 0) > (first.high or math.inf):
            return "grows"
        return "shrinks" if (last.high or math.inf) < (first.low or 0) else "unknown"


def trend(series: Sequence[MultiplierCheck]) -> Trend:
    """Compares an arm's sizes at one length: that with the widest span of compute, and then with the most gain."""
    in_order = sorted(series, key=lambda check: check.flops)

    def span_and_gain(same: list[MultiplierCheck]) -> tuple[float, float]:
        return round(math.log(same[-1].flops / same[0].flops), 1), sum(each.measured or 0 for each in same)

    widest = max(grouped(in_order, lambda check: length_of(check.arm)).values(), key=span_and_gain)
    checks = widest if len(widest) > 1 else in_order
    measured = [check for check in checks if check.measured] or checks
    # A bound at either end counts only if it decides the matter.
    outer = Trend(checks[0], checks[-1])
    return outer if outer.verdict != "unknown" else Trend(measured[0], measured[-1])
