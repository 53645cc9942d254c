"""Confidence intervals for paired differences."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from statistics import NormalDist, fmean

CONFIDENCE = 0.95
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
    samples: Collection[float], *, noise: float | None = None, sampling: float = 0.0, comparisons: int = 1
) -> Estimate:
    """The mean over seeds, with a two-sided interval that is Bonferroni-corrected for `comparisons`.

    Several seeds give a t interval. A single seed has no spread, and neither do seeds that tie in a rounded
    table, so these use `noise`, the known standard deviation of one sample.
    `sampling` is a standard error that all seeds share, such as that of a finite test set.
    """
    count, mean = len(samples), fmean(samples)
    quantile = 1 - (1 - CONFIDENCE) / (2 * comparisons)
    normal = NormalDist().inv_cdf(quantile)
    if max(samples) - min(samples) > ROUNDING:
        # scipy is slow to import, and a single seed does not need it.
        from scipy.special import stdtrit

        variance = sum((sample - mean) ** 2 for sample in samples) / (count - 1)
        margin = float(stdtrit(count - 1, quantile)) * math.sqrt(variance / count)
    elif noise is not None:
        margin = normal * noise / math.sqrt(count)
    else:
        return Estimate(mean, count, None)
    return Estimate(mean, count, math.hypot(margin, normal * sampling))


def binomial_error(accuracy: float, items: float) -> float:
    return math.sqrt(accuracy * (1 - accuracy) / items)
