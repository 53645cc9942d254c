"""Confidence intervals for paired differences."""

import math
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

CONFIDENCE = 0.95
POWER = 0.8  # How likely the number of seeds that we advise is to decide a comparison.
MOST_SEEDS = 1000
# The chance that a false claim holds at any look after the first. The first has 2.5%, so all together have 3.5%.
LATER_LOOKS = 0.01
# In floating point, 1.116 − 1.106 is slightly above 0.01. This slack keeps it within a tolerance of 0.01.
ROUNDING = 1e-12


@dataclass(frozen=True)
class Estimate:
    mean: float
    seeds: int
    margin: float | None  # Half the interval's width, or None if the noise is unknown.

    @property
    def excludes_zero(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin + ROUNDING


def estimate(
    samples: Collection[float],
    *,
    noise: float | None = None,
    sampling: float = 0.0,
    comparisons: int = 1,
    look: int = 1,
) -> Estimate:
    """The mean over seeds, with a two-sided interval that is Bonferroni-corrected for `comparisons`.

    Several seeds give a t interval. A single seed has no spread, and neither do seeds that tie in a rounded
    table, so these use `noise`, the known standard deviation of one sample.
    `sampling` is a standard error that all seeds share, such as that of a finite test set.
    `look` counts the times that the comparison was judged, each time with more seeds.
    """
    count, mean = len(samples), fmean(samples)
    quantile = _quantile(comparisons, look)
    normal = NormalDist().inv_cdf(quantile)
    if _have_a_spread(samples):
        # scipy is slow to import, and a single seed does not need it.
        from scipy.special import stdtrit

        variance = sum((sample - mean) ** 2 for sample in samples) / (count - 1)
        margin = float(stdtrit(count - 1, quantile)) * math.sqrt(variance / count)
    elif noise is not None:
        margin = normal * noise / math.sqrt(count)
    else:
        return Estimate(mean, count, None)
    return Estimate(mean, count, math.hypot(margin, normal * sampling))


def seeds_to_decide(
    samples: Collection[float],
    *,
    noise: float | None = None,
    sampling: float = 0.0,
    comparisons: int = 1,
    look: int = 1,
) -> int | None:
    """With how many seeds in all the interval of `estimate` would probably exclude zero at that `look`.

    This takes the measured mean and spread for the true ones. It is None if the spread is unknown, or if
    `MOST_SEEDS` would not be enough.
    """
    spread = stdev(samples) if _have_a_spread(samples) else noise
    if spread is None:
        return None
    from scipy.special import stdtrit

    mean, quantile = abs(fmean(samples)), _quantile(comparisons, look)
    shared = NormalDist().inv_cdf(quantile) * sampling

    def is_enough(seeds: int) -> bool:
        error = spread / math.sqrt(seeds)
        margin = math.hypot(stdtrit(seeds - 1, quantile) * error, shared)
        return bool(mean > margin + stdtrit(seeds - 1, POWER) * error + ROUNDING)

    candidates = range(len(samples) + 1, MOST_SEEDS + 1)
    index = bisect_left(candidates, True, key=is_enough)
    return candidates[index] if index < len(candidates) else None


def _have_a_spread(samples: Collection[float]) -> bool:
    return max(samples) - min(samples) > ROUNDING


def _quantile(comparisons: int, look: int) -> float:
    # The shares 1/2, 1/6, 1/12 and so on add up to 1, however often the user looks.
    tail = (1 - CONFIDENCE) / 2 if look <= 1 else LATER_LOOKS / (look * (look - 1))
    return 1 - tail / comparisons


def binomial_error(accuracy: float, items: float) -> float:
    return math.sqrt(accuracy * (1 - accuracy) / items)
