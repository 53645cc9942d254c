"""The two oracles of a block, each after its own LayerNorm. Both map (batch, time, width) to the same.

They return their input's dtype, also under autocast, so that no rule has to think about precision.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from baselines.kernels import LayerNorm, Linear, attend, normed_linear
from baselines.positions import Rotary
from baselines.settings import Activation, Group, ModelSettings, symmetry_of


class Attention(nn.Module):
    """A: a preconditioned gradient of the interaction energy."""

    def __init__(self, settings: ModelSettings, causal: bool = True) -> None:
        super().__init__()
        width = settings.width
        self.heads = settings.heads
        self.causal = causal
        self.symmetry: Group = symmetry_of(settings.positions)
        self.norm: nn.Module = LayerNorm(width)
        self.qkv = Linear(width, 3 * width)
        self.out = Linear(width, width)
        rotary = settings.positions == "rotary"
        self.rotate = Rotary(settings.context, width // self.heads) if rotary else nn.Identity()

    def _qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv = normed_linear(x, self.norm, self.qkv).unflatten(-1, (3, self.heads, -1))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))  # (batch, heads, time, head width)
        return self.rotate(q), self.rotate(k), v

    def forward(self, x: Tensor) -> Tensor:
        mixed = attend(*self._qkv(x), self.causal)
        result: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result.to(x.dtype)

    @torch.no_grad()
    def scale_queries_and_keys(self, factor: float) -> None:
        """Unlike a teleport, this changes the scores. It is the control for one, at the start of training."""
        self.qkv.weight[: 2 * self.qkv.in_features] *= factor

    def weights(self, x: Tensor) -> Tensor:
        """The softmax weights (batch, heads, query, key), which the fused kernels of `forward` never store."""
        q, k, _ = self._qkv(x)
        scores: Tensor = q @ k.mT * q.shape[-1] ** -0.5
        if self.causal:
            scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
        return scores.softmax(-1)


class MLP(nn.Module):
    """M: a gradient of the potential energy."""

    def __init__(self, width: int, expansion: int = 4, activation: Activation = "gelu") -> None:
        super().__init__()
        self.activation = activation
        self.norm: nn.Module = LayerNorm(width)
        self.hidden = Linear(width, expansion * width)
        self.out = Linear(expansion * width, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = normed_linear(x, self.norm, self.hidden)
        result: Tensor = self.out(F.gelu(hidden) if self.activation == "gelu" else F.relu(hidden))
        return result.to(x.dtype)
