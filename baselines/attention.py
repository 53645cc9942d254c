"""Softmax attention, which on a CPU skips most of the scores that the causal mask would discard."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from baselines.kernels import Kernel, is_eager_cpu_float32

BAND_ROWS = 64
# The bands keep their weights for the backward pass, in memory that grows with the square of the context.
LONGEST_BANDED = 256


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """softmax(q kᵀ / √head width) v, for tensors (batch, heads, time, head width)."""
    if causal and is_eager_cpu_float32(q) and BAND_ROWS < q.shape[2] <= LONGEST_BANDED:
        return _BandedAttention.run(*(t.flatten(0, 1) for t in (q, k, v))).view(q.shape)
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


class _BandedAttention(Kernel):
    """Splits the queries into bands of rows, and scores each band only against the keys up to its own end."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        time, ctx.scale = q.shape[1], q.shape[2] ** -0.5
        mask = q.new_full((time, time), -torch.inf).triu(1)
        bands = [slice(first, first + BAND_ROWS) for first in range(0, time, BAND_ROWS)]
        scores = (
            torch.baddbmm(mask[band, : band.stop], q[:, band], k[:, : band.stop].mT, alpha=ctx.scale)
            for band in bands
        )
        weights = [band_scores.softmax(2) for band_scores in scores]
        ctx.save_for_backward(q, k, v, *weights)
        return torch.cat([p @ v[:, : p.shape[2]] for p in weights], 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, *weights = ctx.saved_tensors
        grads_q, grads_k, grads_v = [], [], []
        bands = zip(weights, q.split(BAND_ROWS, 1), grad.split(BAND_ROWS, 1), strict=True)
        for p, queries, grads in bands:
            seen = slice(p.shape[2])
            grad_scores = torch._softmax_backward_data(ctx.scale * grads @ v[:, seen].mT, p, 2, p.dtype)
            grads_q.append(grad_scores @ k[:, seen])
            grads_k.append(grad_scores.mT @ queries)
            grads_v.append(p.mT @ grads)
        return torch.cat(grads_q, 1), _sum_of_prefixes(*grads_k), _sum_of_prefixes(*grads_v)


def _sum_of_prefixes(*parts: Tensor) -> Tensor:
    """The last band has seen every position, and the others only the first ones."""
    *shorter, total = parts
    for part in shorter:
        total[:, : part.shape[1]].add_(part)
    return total
