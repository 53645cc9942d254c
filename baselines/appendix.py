"""Strang, Verlet and IMEX blocks. The paper's own equations are unknown: these follow the textbook schemes."""

from collections.abc import Callable

from torch import Tensor

from baselines.rules import Momentum
from baselines.streams import Oracle, Rule, Splitting, Streams, Template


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
