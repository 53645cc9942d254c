"""The paper's six update rules: three optimiser templates times two splittings of E + F."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Self

from torch import Tensor, nn

from baselines.kernels import add_scaled, blend
from baselines.rule_info import LookaheadSettings, MomentumSettings, Start
from baselines.streams import (
    Oracle,
    Sigmoid,
    Softplus,
    Splitting,
    Stateful,
    Streams,
    Template,
    layer_norm,
)


class Momentum(Stateful):
    """The parts of any scheme with a velocity: the stream v, the scalars β and γ, and the norm N."""

    Settings = MomentumSettings

    def __init__(self, width: int, settings: MomentumSettings, norm: nn.Module | None = None) -> None:
        super().__init__(width, settings)
        self.beta = Sigmoid(settings.beta)
        self.gamma = Softplus(settings.gamma)
        self.norm = norm or (nn.Identity() if settings.norm == "none" else layer_norm(width))

    @classmethod
    def starts(cls, settings: MomentumSettings) -> Mapping[str, Start]:
        return {"v": settings.v0}

    @classmethod
    def for_block(cls, width: int, settings: MomentumSettings) -> Callable[[], Self]:
        return partial(cls, width, settings, layer_norm(width) if settings.norm == "block" else None)


class GradientDescent(Template):
    """x ← x + O(x)"""

    def forward(self, oracle: Oracle, x: Tensor) -> Streams:
        return (x + oracle(x),)


class Polyak(Momentum, Template):
    """v ← N(βv + γ·O(x));  x ← x + v"""

    def forward(self, oracle: Oracle, x: Tensor, v: Tensor) -> Streams:
        v = self.norm(blend(self.beta(), v, self.gamma(), oracle(x)))
        return x + v, v


class Nesterov(Momentum, Template):
    """v ← N(βv + γ·O(x + μv));  x ← x + v"""

    Settings = LookaheadSettings

    def __init__(self, width: int, settings: LookaheadSettings, norm: nn.Module | None = None) -> None:
        super().__init__(width, settings, norm)
        self.mu = Sigmoid(settings.mu)

    def forward(self, oracle: Oracle, x: Tensor, v: Tensor) -> Streams:
        lookahead = add_scaled(x, self.mu(), v)
        v = self.norm(blend(self.beta(), v, self.gamma(), oracle(lookahead)))
        return x + v, v


class Euler(Splitting):
    """One step with O = A + M, both at the same point."""

    def __init__(self, new_step: Callable[[], Template]) -> None:
        super().__init__(new_step)
        self.step = new_step()

    def forward(self, attention: Oracle, mlp: Oracle, *streams: Tensor) -> Streams:
        return tuple(self.step(lambda x: attention(x) + mlp(x), *streams))


class LieTrotter(Splitting):
    """A step with O = A, then a step with O = M."""

    def __init__(self, new_step: Callable[[], Template]) -> None:
        super().__init__(new_step)
        self.attention = new_step()
        self.mlp = new_step()

    def forward(self, attention: Oracle, mlp: Oracle, *streams: Tensor) -> Streams:
        return tuple(self.mlp(mlp, *self.attention(attention, *streams)))
