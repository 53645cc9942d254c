"""Q, K, V and the residual each read their own mix of all earlier outputs, after MUDDFormer (arXiv 2502.12170)."""

import torch
from torch import Tensor, nn

from baselines.plugin import (
    MLP,
    Attention,
    Linear,
    Rule,
    Settings,
    Streams,
    layer_norm,
    register,
    train_as,
    weighted_sum,
)


@register("mudd")
class Mudd(Rule):
    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__(width, settings)
        seen = self.layer + 1
        # All four mixes start at the latest output, and a small MLP moves them for each token.
        self.static = train_as(nn.Parameter(torch.eye(seen)[-1].repeat(4, 1)), "scalars")
        last = train_as(Linear(4 * seen, 4 * seen), "norms")
        nn.init.zeros_(last.weight)
        self.dynamic = nn.Sequential(layer_norm(width), Linear(width, 4 * seen), nn.GELU(), last)

    def forward(self, attention: Attention, mlp: MLP, x: Tensor, *earlier: Tensor) -> Streams:
        outputs = (*earlier, x)
        weights = self.static + self.dynamic(x).unflatten(-1, (4, -1))  # (batch, time, 4, outputs)
        for_q, for_k, for_v, x = (weighted_sum(each, outputs) for each in weights.permute(2, 3, 0, 1))
        x = x + attention.attend(*attention.project(for_q, for_k, for_v))
        return x + mlp(x), *outputs
