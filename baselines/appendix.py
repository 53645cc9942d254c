"""The appendix's blocks. The paper's own equations are unknown, so these follow the textbook schemes."""

from collections.abc import Callable

from torch import Tensor, nn

from baselines.rule_info import HamiltonianSettings
from baselines.rules import Momentum
from baselines.streams import Oracle, Rule, Softplus, Splitting, Streams, Template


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
