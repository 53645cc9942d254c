"""An Adam-like template. Compare it with the paper's six rules:

yuriibench reproduce quick --plugin adam_rule.py --only teleport=off --seeds 3
"""

from torch import Tensor

from baselines.plugin import Oracle, Settings, Sigmoid, Softplus, Streams, Template, layer_norm, register


class AdamSettings(Settings):
    eps: float = 1e-3  # Change it with --set rule.eps=…, or sweep it in a suite.


@register("adam")  # This adds the rules adam-euler and adam-lie-trotter.
class Adam(Template):
    Settings = AdamSettings
    streams = {"m": "table", "s": "zero"}

    def __init__(self, width: int, settings: AdamSettings) -> None:
        super().__init__(width, settings)
        self.eps = settings.eps
        self.beta1, self.beta2, self.gamma = Sigmoid(0.5), Sigmoid(0.9), Softplus(1.0)
        self.norm = layer_norm(width)

    def forward(self, oracle: Oracle, x: Tensor, m: Tensor, s: Tensor) -> Streams:
        g = oracle(x)
        m = self.beta1() * m + (1 - self.beta1()) * g
        s = self.beta2() * s + (1 - self.beta2()) * g**2
        return x + self.gamma() * self.norm(m / (s + self.eps).sqrt()), m, s
