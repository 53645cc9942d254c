"""`match_parameters`: gives a control the width or the depth that brings it closest to another arm's size."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Literal

from baselines.settings import ModelSettings, Settings


class Match(Settings):
    of: str  # A rule, a control's name, or RULE:CONTROL.
    by: Literal["width", "layers"] = "width"

    @property
    def key(self) -> str:
        return f"model.{self.by}"

    def unit(self, model: ModelSettings) -> int:
        """Only multiples of this are valid. The heads share the width, and rotary positions turn pairs."""
        if self.by == "layers":
            return 1
        return model.heads * (2 if model.positions == "rotary" else 1)


def nearest_multiple(unit: int, parameters_at: Callable[[int], int], target: int) -> int:
    """The multiple of `unit` whose parameter count is nearest to `target`. The count grows with the value."""
    upper = unit
    while parameters_at(upper) < target:
        upper *= 2
    values = range(unit, upper + 1, unit)
    above = bisect_left(values, target, key=parameters_at)
    neighbours = values[max(0, above - 1) : above + 1]
    return min(neighbours, key=lambda value: abs(parameters_at(value) - target))
