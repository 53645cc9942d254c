"""The update rules: their interface, the paper's three optimiser templates and two splittings, and the appendix.

A block carries x and any further streams, each (batch, time, width). An oracle maps one such tensor to
another. A rule maps the two oracles and the streams to new streams. It may return more than it was given, which is
how later layers get to see earlier ones.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from baselines.kernels import LayerNorm, add_scaled, blend
from baselines.rule_info import HamiltonianSettings, LookaheadSettings, MomentumSettings, Start, is_learned
from baselines.settings import PLACE, ModelSettings, Settings

Oracle = Callable[[Tensor], Tensor]
Streams = tuple[Tensor, ...]


class Part(nn.Module):
    """The base of templates, splittings and whole rules."""

    layer: int  # The block's index, from 0.
    layers: int
    model_settings: ModelSettings

    def __init__(self) -> None:
        super().__init__()
        for name, value in place._asdict().items() if (place := PLACE.get(None)) else ():
            if not hasattr(self, name):  # A plugin may use the name for something of its own.
                setattr(self, name, value)


class Stateful(Part):
    """The base of templates and whole rules. Each declares its settings, and its streams other than x."""

    Settings: ClassVar[type[Settings]] = Settings
    streams: ClassVar[Mapping[str, Start]] = {}

    def __init__(self, width: int, settings: Any) -> None:
        super().__init__()

    @classmethod
    def starts(cls, settings: Any) -> Mapping[str, Start]:
        """Override this where the streams depend on the settings."""
        return cls.streams

    @classmethod
    def for_block(cls, width: int, settings: Any) -> Callable[[], Self]:
        """Makes the instances of one block. Override this to let them share a part."""
        return partial(cls, width, settings)


class Template(Stateful):
    """One optimiser step with one oracle: `forward(oracle, x, *streams)` returns the new streams."""


class Rule(Stateful):
    """A whole block: `forward(attention, mlp, x, *streams)` returns the new streams."""


class Splitting(Part):
    """A block made of a template's steps, called like a `Rule`. Each `new_step()` has its own scalars."""

    def __init__(self, new_step: Callable[[], Template]) -> None:
        super().__init__()


def read_out(rule: nn.Module, streams: Streams) -> Tensor:
    """What the final norm and the head get: x, unless the rule or its last step has a method `read_out`."""
    steps = [part for part in rule.modules() if isinstance(rule, Splitting) and isinstance(part, Template)]
    for part in (rule, *steps[-1:]):
        if method := getattr(type(part), "read_out", None):
            return cast(Tensor, method(part, *streams))
    return streams[0]


class Scalar(nn.Module):
    """A learned number. Calling it gives its value, which the report plots by layer."""

    raw: Tensor


class Sigmoid(Scalar):
    """A scalar between 0 and 1. One that starts at either end stays there."""

    def __init__(self, initial: float = 0.5) -> None:
        super().__init__()
        raw = torch.tensor(float(initial)).logit()
        self.raw = nn.Parameter(raw) if is_learned(initial) else nn.Buffer(raw, persistent=False)

    def forward(self) -> Tensor:
        return self.raw.sigmoid()


class Softplus(Scalar):
    """A positive scalar."""

    def __init__(self, initial: float = math.log(2)) -> None:
        super().__init__()
        self.raw = nn.Parameter(torch.tensor(initial + math.log(-math.expm1(-initial))))

    def forward(self) -> Tensor:
        return F.softplus(self.raw)


class Unbounded(Scalar):
    """A scalar of any sign."""

    def __init__(self, initial: float = 0.0, learned: bool = True) -> None:
        super().__init__()
        raw = torch.tensor(float(initial))
        self.raw = nn.Parameter(raw) if learned else nn.Buffer(raw, persistent=False)

    def forward(self) -> Tensor:
        return self.raw


def layer_norm(width: int) -> nn.LayerNorm:
    return LayerNorm(width)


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


# The appendix's blocks. The paper's own equations are unknown, so these follow the textbook schemes.
class Strang(Splitting):
    """A step with M/2, a step with A, and another with M/2."""

    def __init__(self, new_step: Callable[[], Template]) -> None:
        super().__init__(new_step)
        self.first_mlp = new_step()
        self.attention = new_step()
        self.second_mlp = new_step()

    def forward(self, attention: Oracle, mlp: Oracle, *streams: Tensor) -> Streams:
        def half_mlp(x: Tensor) -> Tensor:
            return mlp(x) / 2

        streams = self.first_mlp(half_mlp, *streams)
        streams = self.attention(attention, *streams)
        return tuple(self.second_mlp(half_mlp, *streams))


class Verlet(Momentum, Rule):
    """Velocity Verlet with friction β and force γ(A + M): half a kick, a drift, half a kick."""

    def forward(self, attention: Oracle, mlp: Oracle, x: Tensor, v: Tensor) -> Streams:
        v = self.beta() * v + self.gamma() / 2 * (attention(x) + mlp(x))
        x = x + v
        v = v + self.gamma() / 2 * (attention(x) + mlp(x))
        return x, self.norm(v)


class VerletStrang(Momentum, Rule):
    """Verlet with the force split symmetrically: M kicks by half at each end of the drift, and A in its middle."""

    def forward(self, attention: Oracle, mlp: Oracle, x: Tensor, v: Tensor) -> Streams:
        v = self.beta() * v + self.gamma() / 2 * mlp(x)
        x = x + v / 2
        v = v + self.gamma() * attention(x)
        x = x + v / 2
        v = v + self.gamma() / 2 * mlp(x)
        return x, self.norm(v)


class SymplecticEuler(Momentum, Rule):
    """Hamilton's equations with the force γ(A + M) and a learned inverse mass δ: a kick, then a drift."""

    Settings = HamiltonianSettings

    def __init__(self, width: int, settings: HamiltonianSettings, norm: nn.Module | None = None) -> None:
        super().__init__(width, settings, norm)
        self.delta = Softplus(1.0)

    def forward(self, attention: Oracle, mlp: Oracle, x: Tensor, v: Tensor) -> Streams:
        v = self.norm(self.beta() * v + self.gamma() * (attention(x) + mlp(x)))
        return x + self.delta() * v, v


class Imex(Momentum, Rule):
    """Explicit in M and implicit in A: v′ = βv + γM(x) + γA(x + v′), solved by fixed-point iteration."""

    iterations = 1

    def forward(self, attention: Oracle, mlp: Oracle, x: Tensor, v: Tensor) -> Streams:
        v = explicit = self.beta() * v + self.gamma() * mlp(x)
        for _ in range(self.iterations):
            v = explicit + self.gamma() * attention(x + v)
        v = self.norm(v)
        return x + v, v


class ImexTwice(Imex):
    iterations = 2


BUILT_IN_PARTS: Mapping[str, type[nn.Module]] = {
    "gd": GradientDescent,
    "polyak": Polyak,
    "nesterov": Nesterov,
    "euler": Euler,
    "lie-trotter": LieTrotter,
    "strang": Strang,
    "verlet": Verlet,
    "verlet-strang": VerletStrang,
    "symplectic-euler": SymplecticEuler,
    "imex-1": Imex,
    "imex-2": ImexTwice,
}
# A plugin may take the name of one of these, so that stored runs of such a plugin keep their rule.
REPLACEABLE = (VerletStrang, SymplecticEuler)
