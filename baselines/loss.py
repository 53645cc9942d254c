"""The head and its cross-entropy, without ever holding all the logits on a CPU."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from baselines.kernels import Kernel, is_eager_cpu_float32, product

# A tile of logits stays in the cache between its product and its exponential.
TILE_ROWS = 512
TILE_TOKENS = 2048
LN_2 = math.log(2)


def summed_cross_entropy(states: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """Σ −log softmax(states · headᵀ)[target], for states (n, width) and a head (vocabulary, width)."""
    if is_eager_cpu_float32(states):
        return _TiledCrossEntropy.run(states, head, targets, torch.is_grad_enabled())
    logits = F.linear(states, head)
    return F.cross_entropy(logits.to(head.dtype), targets, reduction="sum")


class _TiledCrossEntropy(Kernel):
    """Makes the gradient in the same pass as the loss, while the exponentials are at hand."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, head: Tensor, targets: Tensor, differentiate: bool) -> Tensor:
        tiles = head.split(TILE_TOKENS)
        target_rows = head[targets]
        # The targets' share of the loss and the gradient is sparse; the tiles add the softmax's share.
        losses = -(states * target_rows).sum(1)
        grad_states = -target_rows
        grad_tiles = [tile.new_zeros(tile.shape[::-1]) for tile in tiles] if differentiate else []
        for x, loss, grad_x in zip(*(t.split(TILE_ROWS) for t in (states, losses, grad_states)), strict=True):
            in_bits = x / LN_2
            peaks, exps, log_sums = zip(*(_exponentials(in_bits, tile) for tile in tiles), strict=True)
            log_partition = torch.cat(log_sums, 1).logsumexp(1, keepdim=True)
            loss += log_partition[:, 0]
            for tile, grad_tile, peak, exp in zip(tiles, grad_tiles, peaks, exps, strict=False):
                # softmax = scale · exp. Scaling the narrow factors spares a pass over the tile.
                scale = (peak - log_partition).exp()
                grad_x.addcmul_(scale, product(exp, tile))
                grad_tile += product((scale * x).T, exp)
        if differentiate:
            grad_head = torch.cat([grad_tile.T for grad_tile in grad_tiles])
            ctx.save_for_backward(grad_states, grad_head.index_add_(0, targets, states, alpha=-1))
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        grad_states, grad_head = ctx.saved_tensors
        return grad * grad_states, grad * grad_head, None, None


def _exponentials(in_bits: Tensor, tile: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's largest logit, exp(logits − largest), and the logsumexp over this tile.

    It works in base 2, because torch's exp2 is several times as fast as its exp on AMD processors.
    """
    logits = product(in_bits, tile.T)
    top = logits.amax(1, keepdim=True)
    exp, peak = logits.sub_(top).exp2_(), LN_2 * top
    return peak, exp, exp.sum(1, keepdim=True).log_().add_(peak)
