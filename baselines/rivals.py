"""Other people's residual streams, which reviewers ask an update rule to beat. They use only a plugin's interface.

`docs/rules.md` cites each one, and says where ours differs.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from baselines.kernels import blend, mix, weighted_sum
from baselines.optimisers import train_as
from baselines.oracles import MLP, Attention
from baselines.rule_info import HyperSettings, SkipSettings, Start, ValueSettings
from baselines.rules import Oracle, Rule, Streams, Unbounded, layer_norm
from baselines.settings import Settings


def plain_block(attention: Oracle, mlp: Oracle, x: Tensor) -> Tensor:
    x = x + attention(x)
    return x + mlp(x)


class EmbeddingSkip(Rule):
    """x ← λ₁x + λ₂x₀ before each block."""

    Settings = SkipSettings

    def __init__(self, width: int, settings: SkipSettings) -> None:
        super().__init__(width, settings)
        self.lambda1, self.lambda2 = Unbounded(1), Unbounded(0)

    @classmethod
    def starts(cls, settings: SkipSettings) -> Mapping[str, Start]:
        return {"x0": "table" if settings.x0 == "table" else "copy"}

    def forward(self, attention: Oracle, mlp: Oracle, x: Tensor, x0: Tensor) -> Streams:
        return plain_block(attention, mlp, blend(self.lambda1(), x, self.lambda2(), x0)), x0


class ValueResidual(Rule):
    """V ← λ₁V + λ₂V₁ in each layer after the first, from λ = (½, ½)."""

    Settings = ValueSettings

    def __init__(self, width: int, settings: ValueSettings) -> None:
        super().__init__(width, settings)
        if self.layer > 0:
            self.lambda1, self.lambda2 = (Unbounded(0.5, learned=settings.learned) for _ in range(2))

    def forward(self, attention: Attention, mlp: MLP, x: Tensor, v1: Tensor | None = None) -> Streams:
        q, k, v = attention.project(x)
        if v1 is None:
            v1 = v
        else:
            v = blend(self.lambda1(), v, self.lambda2(), v1)
        x = x + attention.attend(q, k, v)
        return x + mlp(x), v1


class HyperConnection(nn.Module):
    """H ← AᵣᵀH + BᵀF(AₘᵀH) for one sublayer F, with H of shape (batch, time, n, width)."""

    def __init__(self, width: int, settings: HyperSettings, index: int) -> None:
        super().__init__()
        self.n, self.is_dynamic = n, _ = settings.streams, settings.dynamic
        # The columns are Aₘ, Aᵣ and Bᵀ. The sublayers take turns in the stream that they read at first.
        columns = torch.eye(n)[:, [index % n]], torch.eye(n), torch.ones(n, 1)
        self.static = train_as(nn.Parameter(torch.cat(columns, 1)), "scalars")
        if self.is_dynamic:
            self.norm, self.scale_a, self.scale_b = layer_norm(width), Unbounded(0.01), Unbounded(0.01)
            # Muon would take it from zero to its full size in a few steps, so AdamW trains it.
            self.dynamic = train_as(nn.Parameter(torch.zeros(width, n + 2)), "norms")

    def forward(self, oracle: Oracle, h: Tensor) -> Tensor:
        coefficients: Tensor = self.static
        if self.is_dynamic:
            scales = torch.cat([self.scale_a().expand(self.n + 1), self.scale_b().expand(1)])
            coefficients = coefficients + scales * (self.norm(h) @ self.dynamic).tanh()
        read, keep, write = coefficients.split([1, self.n, 1], -1)
        update = oracle(mix(read.mT, h).squeeze(-2))
        return torch.addcmul(mix(keep.mT, h), write, update.unsqueeze(-2))


class HyperConnections(Rule):
    """n copies of x, which each sublayer reads, mixes and writes by learned weights."""

    Settings = HyperSettings

    def __init__(self, width: int, settings: HyperSettings) -> None:
        super().__init__(width, settings)
        self.attention, self.mlp = (HyperConnection(width, settings, 2 * self.layer + i) for i in range(2))

    @classmethod
    def starts(cls, settings: HyperSettings) -> Mapping[str, Start]:
        return {f"h{i}": "copy" for i in range(1, settings.streams)}

    def forward(self, attention: Oracle, mlp: Oracle, *streams: Tensor) -> Streams:
        return tuple(self.mlp(mlp, self.attention(attention, torch.stack(streams, -2))).unbind(-2))

    def read_out(self, *streams: Tensor) -> Tensor:
        """The final norm makes the mean the same as the sum, except that its ε then acts as in the plain block."""
        return torch.stack(streams).mean(0)


class DenseFormer(Rule):
    """x ← Σⱼ αⱼXⱼ after each block, over the embedding X₀ and all blocks' outputs so far."""

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__(width, settings)
        self.alpha = train_as(nn.Parameter(torch.tensor([0.0] * (self.layer + 1) + [1.0])), "scalars")

    def forward(self, attention: Oracle, mlp: Oracle, x: Tensor, *earlier: Tensor) -> Streams:
        outputs = (*(earlier or [x]), plain_block(attention, mlp, x))
        return weighted_sum(self.alpha, outputs), *outputs


class AttentionResiduals(Rule):
    """x ← Σᵢ softmaxᵢ(w · RMSNorm(vᵢ)) vᵢ after each sublayer, over the embedding and all outputs so far."""

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__(width, settings)
        self.after_attention, self.after_mlp = (nn.Parameter(torch.zeros(width)) for _ in range(2))

    def forward(self, attention: Oracle, mlp: Oracle, x: Tensor, *earlier: Tensor) -> Streams:
        earlier = earlier or _with_key(x)
        for oracle, w in ((attention, self.after_attention), (mlp, self.after_mlp)):
            earlier += _with_key(oracle(x))
            values, keys = earlier[0::2], earlier[1::2]
            # Only norms read x, so its scale is free. At w = 0 this one gives the baseline's sum, and not a mean
            # so small that the norms' ε would matter.
            x = weighted_sum(len(keys) * torch.stack([key @ w for key in keys]).softmax(0, w.dtype), values)
        return x, *earlier


def _with_key(v: Tensor) -> Streams:
    """Each output is carried with its RMSNorm, which every later sublayer needs."""
    return v, F.rms_norm(v, v.shape[-1:], eps=1e-6)


RIVALS: Mapping[str, type[Rule]] = {
    "embedding-skip": EmbeddingSkip,
    "value-residual": ValueResidual,
    "hyper-connections": HyperConnections,
    "denseformer": DenseFormer,
    "attention-residuals": AttentionResiduals,
}
