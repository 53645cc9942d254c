"""The head and its cross-entropy. Compiled, or in float32 on a CPU, it never holds all the logits."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from baselines.kernels import IS_AMD, Kernel, add_matmul, is_eager_cpu_float32, matmul

# The logits of this many tokens take 0.8 GB in bf16. That is far from the 2³¹ elements at which Inductor changes
# to 64-bit indices, and enough that adding up the chunks' gradients of the head costs little.
CHUNK_ROWS = 8192
# A tile of logits stays in the CPU's cache between its matmul and its exponential.
TILE_ROWS = 512
TILE_TOKENS = 1024
# float32 reaches 2^±126, so a sum within 2^±64 has neither overflowed nor lost a term that matters.
SAFE_BITS = 64
# torch's exp2 is several times as fast as its exp on AMD processors, and slower on Intel's.
_EXP, _LOG_BASE = (Tensor.exp2_, math.log(2)) if IS_AMD else (Tensor.exp_, 1.0)


def summed_cross_entropy(states: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """Σ −log softmax(states · headᵀ)[target], for states (n, width) and a head (vocabulary, width)."""
    if is_eager_cpu_float32(states):
        return _TiledCrossEntropy.run(states, head, targets, torch.is_grad_enabled())
    logits = F.linear(states, head)
    return F.cross_entropy(logits.to(head.dtype), targets, reduction="sum")


def compiled_cross_entropy(**options: Any) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """`summed_cross_entropy`, a chunk of tokens at a time. The options are those of `torch.compile`.

    torch's own chunked `linear_cross_entropy` does not compile, and torch 2.11 lacks it.
    """
    chunk = torch.compile(chunk_loss_and_gradients, **options)

    def loss(states: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        return _ChunkedCrossEntropy.run(states, head, targets, torch.is_grad_enabled(), chunk)

    return loss


def chunk_loss_and_gradients(
    states: Tensor, head: Tensor, targets: Tensor, differentiate: bool
) -> tuple[Tensor, ...]:
    """The summed loss, then its gradients for the states and the head. The matmuls run in the head's dtype."""
    x = states.to(head.dtype)
    logits = (x @ head.T).to(states.dtype)
    # A mask, unlike a gather and a scatter, fuses with the softmax into one kernel.
    is_target = torch.arange(len(head), device=head.device) == targets[:, None]
    log_probabilities = logits.log_softmax(1)
    loss = -log_probabilities.where(is_target, 0).sum(1).sum()
    if not differentiate:
        return (loss,)
    grad_logits = (log_probabilities.exp() - is_target.to(logits.dtype)).to(head.dtype)
    return loss, grad_logits @ head, grad_logits.T @ x


class _LossWithGradients(Kernel):
    """Computes the gradients in the forward pass, while the logits are at hand, and only scales them later."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_states, grad_head = ctx.saved_tensors
        return grad * grad_states, grad * grad_head, *(None for _ in ctx.needs_input_grad[2:])


class _ChunkedCrossEntropy(_LossWithGradients):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        head: Tensor,
        targets: Tensor,
        differentiate: bool,
        chunk: Callable[..., Any],
    ) -> Tensor:
        device = states.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype
        matrix = head.detach().to(dtype)
        loss, grads_states, grad_head = states.new_zeros(()), [], torch.zeros_like(head)
        for x, y in zip(states.detach().split(CHUNK_ROWS), targets.split(CHUNK_ROWS), strict=True):
            chunk_loss, *gradients = chunk(x, matrix, y, differentiate)
            loss += chunk_loss
            if differentiate:
                grads_states.append(gradients[0])
                grad_head += gradients[1]
        if differentiate:
            ctx.save_for_backward(torch.cat(grads_states).to(states.dtype), grad_head)
        return loss


class _TiledCrossEntropy(_LossWithGradients):
    @staticmethod
    def forward(ctx: Any, states: Tensor, head: Tensor, targets: Tensor, differentiate: bool) -> Tensor:
        target_rows = head[targets]
        # The targets' share of the loss and the gradients is sparse. The tiles add the softmax's share.
        losses = -(states * target_rows).sum(1)
        grad_states = -target_rows
        grad_head = torch.zeros_like(head) if differentiate else None
        for x, loss, grad_x in zip(*(t.split(TILE_ROWS) for t in (states, losses, grad_states)), strict=True):
            loss += _add_softmax(x, head, grad_x, grad_head)
        if grad_head is not None:
            ctx.save_for_backward(grad_states, grad_head.index_add_(0, targets, states, alpha=-1))
        return losses.sum()


def _add_softmax(
    x: Tensor, head: Tensor, grad_x: Tensor, grad_head: Tensor | None, shift: Tensor | None = None
) -> Tensor:
    """Returns each row's logsumexp of the logits, and adds its gradients to `grad_x` and `grad_head`."""
    tiles, exponentials = head.split(TILE_TOKENS), []
    columns = (x / _LOG_BASE).T.contiguous()
    sums, weighted_tiles = x.new_zeros(len(x)), torch.zeros_like(columns)
    for tile in tiles:
        logits = matmul(tile, columns)  # (tile's tokens, rows)
        exp = _EXP(logits if shift is None else logits.sub_(shift))
        sums += exp.sum(0)
        if grad_head is not None:
            add_matmul(weighted_tiles, tile.T, exp)
            exponentials.append(exp)
    # Subtracting each row's largest logit costs two more passes, so it is done only where float32 needs it.
    if shift is None and not sums.log2().abs().max() < SAFE_BITS:
        largest = torch.stack([matmul(tile, columns).amax(0) for tile in tiles]).amax(0)
        return _add_softmax(x, head, grad_x, grad_head, largest)
    if grad_head is not None:
        # The softmax is exp / sums. Dividing the narrow factors spares a pass over the tiles.
        grad_x += (weighted_tiles / sums).T
        scaled = x / sums[:, None]
        for grad_tile, exp in zip(grad_head.split(TILE_TOKENS), exponentials, strict=True):
            add_matmul(grad_tile, exp, scaled)
    return sums.log() if shift is None else sums.log() + _LOG_BASE * shift
