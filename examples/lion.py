"""Lion (Chen et al., arXiv 2302.06675) as a plugin: each weight moves by the sign of a running average.

yuriibench reproduce quick --plugin examples/lion.py --set optim.name=lion --set optim.lion_lr=1e-3
"""

from typing import Any

import torch

from baselines.plugin import Settings, optimiser


class LionSettings(Settings):
    """These become the settings `optim.lion_lr` and so on, and the keyword arguments of `__init__`."""

    lr: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.99


@optimiser("lion")
class Lion(torch.optim.Optimizer):
    Settings = LionSettings

    def __init__(self, groups: list[dict[str, Any]], lr: float, beta1: float, beta2: float) -> None:
        super().__init__(groups, {"lr": lr, "beta1": beta1, "beta2": beta2, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["exp_avg"] = torch.zeros_like(weight)
                direction = weight.grad.lerp(state["exp_avg"], group["beta1"]).sign_()
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                state["exp_avg"].lerp_(weight.grad, 1 - group["beta2"])
