"""Triple momentum: Nesterov's step, with a learned step size ν for x. `triple_momentum.toml` tests it."""

from torch import Tensor

from baselines.plugin import Oracle, Settings, Sigmoid, Softplus, Streams, Template, layer_norm, register


class TripleSettings(Settings):
    nu: float = 1.0  # The initial ν. Change it with --set rule.nu=…, or sweep it in a suite.


@register("triple")  # This adds the rules triple-euler and triple-lie-trotter.
class TripleMomentum(Template):
    """v ← N(βv + γ·O(x + μv));  x ← x + νv"""

    Settings = TripleSettings
    streams = {"v": "table"}

    def __init__(self, width: int, settings: TripleSettings) -> None:
        super().__init__(width, settings)
        self.mu, self.beta = Sigmoid(0.5), Sigmoid(0.5)
        self.gamma, self.nu = Softplus(), Softplus(settings.nu)
        self.norm = layer_norm(width)

    def forward(self, oracle: Oracle, x: Tensor, v: Tensor) -> Streams:
        v = self.norm(self.beta() * v + self.gamma() * oracle(x + self.mu() * v))
        return x + self.nu() * v, v
