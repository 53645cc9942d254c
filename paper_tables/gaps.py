"""Each arm's paired difference from the baseline that the user chose."""

from dataclasses import dataclass

from paper_tables.intervals import Estimate, estimate
from paper_tables.pairing import flags
from paper_tables.study import Arm, Setting
from paper_tables.table import format_number


@dataclass(frozen=True)
class Gap:
    arm: Arm
    baseline: Arm
    metric: str
    estimate: Estimate  # Of the arm's number minus the baseline's, over the seeds that both finished.

    @property
    def flags(self) -> str:
        return flags(self.arm, self.baseline)

    @property
    def text(self) -> str:
        return format_number(self.estimate.mean, self.metric, self.estimate.margin, signed=True)


def gap_between(arm: Arm, baseline: Arm | None, metric: str) -> Gap | None:
    """There is no gap between runs that are not paired."""
    if baseline is None or baseline is arm or not arm.pairs_with(baseline, metric):
        return None
    by_seed = arm.minus(baseline, metric)
    return Gap(arm, baseline, metric, estimate(by_seed.values())) if by_seed else None


def paired_gaps(setting: Setting, column: str | None = None) -> list[Gap]:
    """The gaps in the setting's loss, or in another column such as a score on a second corpus."""
    gaps = (gap_between(arm, setting.baseline_of(arm), column or setting.loss) for arm in setting.finished)
    return [gap for gap in gaps if gap]
