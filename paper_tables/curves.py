"""Compares a curve of validation losses with a reference, which shows a wrong setting early in a run.

This module loads no pandas, so that a run can be watched with it.
"""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

Curve = Mapping[int, float]  # The validation loss at each step that has one.

# These three are our assumptions. The cited curve is one seed of someone else's run, so its band is three times
# the 0.05 nats by which public reproductions miss the paper's losses. A wrong optimiser or half the learning rate
# is off by 0.25 to 0.34 nats early on. An earlier run with the same seed saw the same batches, and gets less room.
TOLERANCE = 0.15
SAME_SEED_TOLERANCE = 0.05
# The first steps are not compared. The loss falls so steeply there that a harmless detail can move it far.
SKIPPED_SHARE = 0.02


@dataclass(frozen=True)
class Deviation:
    """A curve's loss and its reference's at one step."""

    step: int
    measured: float
    expected: float
    reference: "Reference"

    @property
    def difference(self) -> float:
        """A loss that is not a number counts as infinitely high."""
        return math.inf if math.isnan(self.measured) else self.measured - self.expected

    @property
    def too_large(self) -> bool:
        return round(abs(self.difference), 9) > self.reference.tolerance

    def describe(self) -> str:
        if math.isinf(self.difference):
            return f"the validation loss is not finite at step {self.step:,}"
        side = "above" if self.difference > 0 else "below"
        return (
            f"the validation loss at step {self.step:,} is {abs(self.difference):.3f} nats {side} "
            f"{self.reference.name}, and we assume that up to {self.reference.tolerance:g} is normal"
        )


@dataclass(frozen=True, eq=False)
class Reference:
    name: str
    curve: Curve
    steps: int  # The length of its schedule. A run of another length has other learning rates at each step.
    tolerance: float = TOLERANCE
    mark: str | None = None

    @property
    def first_step(self) -> int:
        return math.ceil(SKIPPED_SHARE * self.steps)

    def largest_deviation(self, curve: Curve) -> Deviation | None:
        """Looks at every step that both curves have, because a run with a wrong setting catches up later."""
        # A loss that is not finite is wrong at any step.
        if broken := [step for step, loss in curve.items() if not math.isfinite(loss)]:
            return Deviation(min(broken), math.nan, self.curve.get(min(broken), math.nan), self)
        deviations = (
            Deviation(step, loss, self.curve[step], self)
            for step, loss in curve.items()
            if step >= self.first_step and math.isfinite(self.curve.get(step, math.nan))
        )
        return max(deviations, key=lambda deviation: abs(deviation.difference), default=None)


def cited_reference(dataset: str, size: str, rule: str) -> Reference | None:
    """A curve is a reference for its own rule only: a rule that ends ahead can be as far behind early on."""
    return _cited_references().get((dataset, size, rule))


@cache
def _cited_references() -> dict[tuple[str, str, str], Reference]:
    cited = tomllib.loads((Path(__file__).parent / "data" / "baseline_curve.toml").read_text("utf-8"))
    name = f"the curve cited from {cited['source']}"
    reference = Reference(name, dict(cited["val_loss"]), cited["steps"], mark=cited["mark"])
    return {(cited["dataset"], cited["size"], cited["rule"]): reference}
