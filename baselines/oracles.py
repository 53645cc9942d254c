"""The two oracles of a block, each after its own norm. Both map (batch, time, width) to the same.

They return float32 also under autocast, so that no rule has to think about precision.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from baselines.kernels import LayerNorm, Linear, RMSNorm, attend, normed_linear
from baselines.positions import Rotary
from baselines.settings import Group, ModelSettings, symmetry_of


def norm_of(settings: ModelSettings) -> nn.Module:
    return LayerNorm(settings.width) if settings.norm == "layer" else RMSNorm(settings.width)


class Softmax(nn.Module):
    """softmax(q kᵀ / √head width) v. It is a module so that a hook can see the q and k that a rule has chosen."""

    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.causal = causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, self.causal)

    def weights(self, q: Tensor, k: Tensor) -> Tensor:
        """The softmax weights (batch, heads, query, key), which the fused kernels of `forward` never store."""
        scores: Tensor = q @ k.mT * q.shape[-1] ** -0.5
        if self.causal:
            scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
        return scores.softmax(-1)


class Attention(nn.Module):
    """A: a preconditioned gradient of the interaction energy."""

    def __init__(self, settings: ModelSettings, causal: bool = True) -> None:
        super().__init__()
        width, head_width = settings.width, settings.width // settings.heads
        self.heads, self.has_qk_norm = settings.heads, settings.qk_norm
        self.symmetry: Group = symmetry_of(settings.positions)
        self.norm = norm_of(settings)
        self.qkv = Linear(width, 3 * width)
        self.out = Linear(width, width, is_output=True)
        self.q_norm = RMSNorm(head_width) if settings.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(head_width) if settings.qk_norm else nn.Identity()
        self.rotate = Rotary(settings.context, head_width) if self.symmetry == "rotary" else nn.Identity()
        self.softmax = Softmax(causal)

    def project(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Q, K and V, each (batch, heads, time, head width), from one input, or from one input for each."""
        if len(inputs) == 1:
            parts = normed_linear(inputs[0], self.norm, self.qkv).unflatten(-1, (3, -1)).unbind(2)
        else:
            matrices = self.qkv.weight.chunk(3)
            parts = tuple(F.linear(self.norm(x), matrix) for x, matrix in zip(inputs, matrices, strict=True))
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return q, k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The rest of the oracle: the QK-norm, the rotation, the softmax and the output matrix."""
        mixed = self.softmax(self.rotate(self.q_norm(q)), self.rotate(self.k_norm(k)), v)
        result: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result.to(self.out.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.attend(*self.project(x))

    @torch.no_grad()
    def scale_queries_and_keys(self, factor: float) -> None:
        """Unlike a teleport, this changes the scores. It is the control for one, at the start of training."""
        self.qkv.weight[: 2 * self.qkv.in_features] *= factor


class MLP(nn.Module):
    """M: a gradient of the potential energy."""

    def __init__(self, settings: ModelSettings, hidden: int | None = None) -> None:
        super().__init__()
        self.activation, hidden = settings.activation, hidden or settings.hidden_width
        self.norm = norm_of(settings)
        self.hidden = Linear(settings.width, 2 * hidden if self.activation == "swiglu" else hidden)
        self.out = Linear(hidden, settings.width, is_output=True)

    def forward(self, x: Tensor) -> Tensor:
        hidden = normed_linear(x, self.norm, self.hidden)
        if self.activation == "swiglu":
            gate, value = hidden.chunk(2, -1)
            hidden = F.silu(gate) * value
        else:
            hidden = F.gelu(hidden) if self.activation == "gelu" else F.relu(hidden)
        result: Tensor = self.out(hidden * hidden if self.activation == "relu2" else hidden)
        return result.to(self.out.weight.dtype)
