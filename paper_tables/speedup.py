"""How much sooner a run with teleportation reaches the final loss of the same run without it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from paper_tables.intervals import estimate
from paper_tables.study import Arm, Setting, Study
from paper_tables.validations import shared_steps

CLOCKS = ("step", "seconds")
# Two short runs of the same work can differ in time by tens of percent, because of whatever else the machine does.
MIN_TIMED_SECONDS = 60


@dataclass(frozen=True)
class Ratio:
    """A geometric mean over seeds, with its 95% t interval. Above 1, teleportation is faster."""

    mean: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Speedup:
    setting: Setting
    on: Arm
    off: Arm
    seeds: int
    reached: int | None  # On how many seeds `on` reached the final loss of `off`, if they may be compared.
    ratios: dict[str, Ratio]  # In steps and in seconds. A ratio is absent if some seed cannot be timed.
    untimed: str = ""  # Why there is no ratio in seconds, although there is one in steps.


def speedups(study: Study) -> Iterator[Speedup]:
    for setting in study.settings:
        for on in setting.arms:
            if off := _timed_against(setting, on):
                found = _speedup(study, setting, on, off)
                if found.seeds:
                    yield found


def _timed_against(setting: Setting, arm: Arm) -> Arm | None:
    """The arm with the same rule and no teleportation. One with the same control is preferred."""
    rule, control = arm.first.rule, arm.first.control
    if arm.first.teleport == "on":
        return setting.partner(arm, rule, control) or setting.partner(arm, rule)
    # A control that never teleports shows how much of a speed-up can be had without teleporting.
    teleported = {
        run.control for each in setting.arms if (run := each.first).teleport == "on" and run.rule == rule
    }
    return setting.partner(arm, rule) if control and teleported and control not in teleported else None


def _speedup(study: Study, setting: Setting, on: Arm, off: Arm) -> Speedup:
    on_curves, off_curves = _validations(study, on), _validations(study, off)
    pairs = [_on_shared_steps(on_curves[seed], off_curves[seed]) for seed in on_curves if seed in off_curves]
    if on.undeclared(off):
        return Speedup(setting, on, off, len(pairs), None, {})
    reached = sum(_reaches(*pair) for pair in pairs)
    ratios = {}
    # A diverged seed cannot be timed, and leaving it out would bias the mean.
    if pairs and not (on.diverged or off.diverged):
        for clock in CLOCKS:
            logs = [_log_ratio(*pair, clock) for pair in pairs]
            if all(map(math.isfinite, logs)):
                found = estimate(logs)
                ratios[clock] = _ratio(found.mean, found.margin)
    untimed = _why_untimed(on, off, pairs) if "seconds" in ratios else ""
    if untimed:
        del ratios["seconds"]
    return Speedup(setting, on, off, len(pairs) + on.diverged, reached, ratios, untimed)


def _why_untimed(on: Arm, off: Arm, pairs: list[tuple[pd.DataFrame, pd.DataFrame]]) -> str:
    if min(curve["seconds"].max() for pair in pairs for curve in pair) < MIN_TIMED_SECONDS:
        return f"runs of under {MIN_TIMED_SECONDS} seconds are too short to time"
    if on.differs(off, "hardware"):
        return "the runs used different hardware"
    # Without an interval, a change in the machine's speed cannot be told from a speed-up.
    return "one seed cannot tell a speed-up from timing noise" if len(pairs) == 1 else ""


def _validations(study: Study, arm: Arm) -> dict[int, pd.DataFrame]:
    curves = {seed: study.curves[run.id] for seed, run in arm.done.items() if run.id in study.curves}
    measured = {seed: curve.dropna(subset="val_loss") for seed, curve in curves.items()}
    return {seed: curve.reset_index(names="step") for seed, curve in measured.items() if not curve.empty}


def _on_shared_steps(on: pd.DataFrame, off: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    ours, theirs = list(on["step"]), list(off["step"])
    return on[on["step"].isin(shared_steps(ours, theirs))], off[off["step"].isin(shared_steps(theirs, ours))]


def _reaches(on: pd.DataFrame, off: pd.DataFrame) -> bool:
    return bool(on["val_loss"].min() <= off["val_loss"].iloc[-1])


def _log_ratio(on: pd.DataFrame, off: pd.DataFrame, clock: str) -> float:
    """The log of the speed-up on one seed. The target is the final loss of the run without teleportation.

    Both runs are timed to when they first reach the target, so that late overfitting is not taken for a gain.
    If the teleported run never reaches it, its own final loss is the target: dropping the seed would keep only wins.
    """
    target = float((off if _reaches(on, off) else on)["val_loss"].iloc[-1])
    on_time, off_time = _time_to(on, target, clock), _time_to(off, target, clock)
    return math.log(off_time / on_time) if on_time > 0 and off_time > 0 else math.nan


def _time_to(curve: pd.DataFrame, target: float, clock: str) -> float:
    """When the loss first reaches the target, interpolated between two validations."""
    losses, times = curve["val_loss"].to_numpy(), curve[clock].to_numpy()
    after = int(np.argmax(losses <= target))
    if after == 0:
        return float(times[0])
    share = (losses[after - 1] - target) / (losses[after - 1] - losses[after])
    return float(times[after - 1] + share * (times[after] - times[after - 1]))


def _ratio(log_mean: float, margin: float | None) -> Ratio:
    interval = None if margin is None else (math.exp(log_mean - margin), math.exp(log_mean + margin))
    return Ratio(math.exp(log_mean), interval)
