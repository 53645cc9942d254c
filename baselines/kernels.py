"""Faster forms of the plain formulas, for eager float32 on a CPU or for compiled bf16.

Everywhere else the plain formula runs, and on a GPU the compiler fuses it.
"""

import math
import os
import platform
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from baselines.settings import PLACE


def cpu_name() -> str:
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return str(capabilities.get("cpu_name") or platform.machine())


IS_AMD = "AMD" in cpu_name()
# torch's default, MKL, leaves much of an AMD processor idle, but it beats oneDNN on Intel's.
_forced = os.environ.get("YURIIBENCH_ONEDNN")
ONEDNN = _forced == "1" if _forced else torch.backends.mkldnn.is_available() and IS_AMD


def is_eager_cpu_float32(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not is_in_torch_dispatch_mode()  # torch's FLOP counter knows only the plain formulas.
    )


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for a matrix b, outside autograd."""
    if ONEDNN and is_eager_cpu_float32(a):
        if not a.is_contiguous():
            a = a[None].contiguous()[0]  # torch would transpose a 2-D tensor on one thread only.
        result: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
        return result
    return a @ b


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, outside autograd."""
    if ONEDNN:
        total += matmul(a, b)
    else:
        total.addmm_(a, b)


class Kernel(torch.autograd.Function):
    """An autograd function whose `apply` has a return type, under the name `run`."""

    @classmethod
    def run(cls, *arguments: object) -> Tensor:
        return cast(Tensor, cls.apply(*arguments))  # type: ignore[no-untyped-call]


class _Linear(Kernel):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        xs, grads = x.flatten(0, -2), grad.flatten(0, -2).contiguous()
        # oneDNN copies a transposed left factor, so the narrower one goes there.
        narrow_input = xs.shape[1] < grads.shape[1]
        grad_weight = matmul(xs.T, grads).T if narrow_input else matmul(grads.T, xs)
        return matmul(grads, weight).view_as(x), grad_weight


class Linear(nn.Linear):
    """`nn.Linear` without a bias."""

    def __init__(self, inputs: int, outputs: int, is_output: bool = False) -> None:
        super().__init__(inputs, outputs, bias=False)
        # A rule's layer starts as the model's own do, and the rule may change that.
        if place := PLACE.get(None):
            nn.init.normal_(self.weight, std=place.model_settings.initial_std(is_output))

    def forward(self, x: Tensor) -> Tensor:
        if ONEDNN and is_eager_cpu_float32(x):
            return _Linear.run(x, self.weight)
        return F.linear(x, self.weight)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    # This takes one pass and no temporary, where autograd would multiply and then sum.
    return torch.dot(a.reshape(-1), b.reshape(-1))


class _AddScaled(Kernel):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(a, v)
        return torch.add(x, v, alpha=a.item())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        a, v = ctx.saved_tensors
        return grad, _dot(grad, v), grad * a


class _Blend(Kernel):
    @staticmethod
    def forward(ctx: Any, a: Tensor, u: Tensor, b: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(a, u, b, v)
        return (u * a).add_(v, alpha=b.item())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        a, u, b, v = ctx.saved_tensors
        return _dot(grad, u), grad * a, _dot(grad, v), grad * b


def add_scaled(x: Tensor, a: Tensor, v: Tensor) -> Tensor:
    """x + a·v for a scalar a."""
    return _AddScaled.run(x, a, v) if is_eager_cpu_float32(x) else x + a * v


def blend(a: Tensor, u: Tensor, b: Tensor, v: Tensor) -> Tensor:
    """a·u + b·v where a and b are usually scalars."""
    is_plain = a.ndim == b.ndim == 0 and u.shape == v.shape
    return _Blend.run(a, u, b, v) if is_plain and is_eager_cpu_float32(u) else a * u + b * v


def weighted_sum(weights: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """Σᵢ weights[i]·tensors[i], where a weight is one number or one for each token. No stacked copy is kept."""
    first, *others = weights.unsqueeze(-1).unbind()
    total = first * tensors[0]
    for weight, tensor in zip(others, tensors[1:], strict=True):
        total = torch.addcmul(total, weight, tensor)
    return total


def mix(weights: Tensor, streams: Tensor) -> Tensor:
    """weights @ streams, for a few streams (batch, time, n, width). They stay in float32 under autocast."""
    if torch.compiler.is_compiling():  # Written out, it fuses with its neighbours.
        return (weights.unsqueeze(-1) * streams.unsqueeze(-3)).sum(-2)
    weights = weights.to(streams.dtype).expand(*streams.shape[:-2], -1, -1)
    if is_eager_cpu_float32(streams):
        return _Mix.run(weights, streams)
    with torch.autocast(streams.device.type, enabled=False):
        return weights @ streams


def _summed_rows(weights: Tensor, streams: Tensor) -> Tensor:
    (weight, stream), *others = zip(weights.split(1, -1), streams.split(1, -2), strict=True)
    total: Tensor = weight * stream
    for weight, stream in others:
        total.addcmul_(weight, stream)
    return total


class _Mix(Kernel):
    """A CPU's batched matmul is slow when it sums over only a few rows, so those sums are written out."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, streams: Tensor) -> Tensor:
        ctx.save_for_backward(weights, streams)
        return _summed_rows(weights, streams)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        weights, streams = ctx.saved_tensors
        return grad @ streams.mT, _summed_rows(weights.mT, grad)


BAND_ROWS = 64
# The bands keep their weights for the backward pass, in memory that grows with the square of the context.
LONGEST_BANDED = 256


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """softmax(q kᵀ / √head width) v, for tensors (batch, heads, time, head width)."""
    has_bands = causal and is_eager_cpu_float32(q) and BAND_ROWS < q.shape[-2] <= LONGEST_BANDED
    if has_bands and q.shape == k.shape == v.shape:
        return _BandedAttention.run(*(t.flatten(0, 1) for t in (q, k, v))).view(q.shape)
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


class _BandedAttention(Kernel):
    """Skips most masked scores: each band of queries is scored only against the keys up to its own end."""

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


def _is_compiled_for_bf16(x: Tensor) -> bool:
    device = x.device.type
    autocasts = torch.compiler.is_compiling() and torch.is_autocast_enabled(device)
    return autocasts and torch.get_autocast_dtype(device) == torch.bfloat16


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` without a bias. Compiled for bf16 it moves less memory, as `tools.cuda_codegen` counts.

    The gradient of a norm's weight is a sum over tokens, while the rest of its backward pass sums over the width.
    Inductor either reads the float32 streams a second time for it, or fuses the two sums into a "mix-order"
    kernel, which has silently corrupted other models' gradients. Here a matmul takes the sum over tokens instead.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if _is_compiled_for_bf16(x) and x.ndim == 3:
            return _Scale.run(F.layer_norm(x, self.normalized_shape, eps=self.eps), self.weight)
        return super().forward(x)


class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` with LayerNorm's ε. It computes in its weight's precision, and returns its input's."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-5)

    def forward(self, x: Tensor) -> Tensor:
        if is_eager_cpu_float32(x):
            return _RMSNorm.run(x, self.weight, self.eps)
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)


class _RMSNorm(Kernel):
    """torch has no fused RMSNorm for a CPU, and autograd would take twice as many passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() / len(weight) + eps).rsqrt_()
        y: Tensor = x * inverse
        ctx.save_for_backward(y, weight, inverse)
        return y * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        y, weight, inverse = ctx.saved_tensors
        terms = grad * y
        along_y = (terms @ weight).unsqueeze(-1)
        grad_x = (grad * weight).addcmul_(y, along_y, value=-1 / len(weight)).mul_(inverse)
        return grad_x, terms.sum(list(range(y.ndim - 1))), None


class _Scale(Kernel):
    """x · weight. The weight's gradient is a bf16 matmul, as every linear layer's is under autocast."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        terms = (grad * x).bfloat16()
        batch, time, _ = terms.shape
        sequence_sums = terms.new_ones(batch, 1, time) @ terms
        return grad * weight, sequence_sums.sum((0, 1), dtype=weight.dtype)


def normed_linear(x: Tensor, norm: nn.Module, linear: Linear) -> Tensor:
    """linear(norm(x))."""
    if isinstance(norm, LayerNorm) and _is_compiled_for_bf16(x):
        # With the norm's weight folded into the matrix, its gradient follows from the matrix's own.
        return F.linear(_Standardise.run(x, norm.eps), linear.weight * norm.weight)
    result: Tensor = linear(norm(x))
    return result


class _Standardise(Kernel):
    """(x − mean) / std in bf16. The next matmul keeps that output anyway, so the backward pass reads it, not x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        x = x.float()
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        inverse_std = (variance + eps).rsqrt()
        y = ((x - mean) * inverse_std).bfloat16()
        ctx.save_for_backward(y, inverse_std)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        y, inverse_std = ctx.saved_tensors
        y, grad = y.float(), grad.float()
        projected = grad - grad.mean(-1, keepdim=True) - y * (grad * y).mean(-1, keepdim=True)
        return inverse_std * projected, None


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
    """`summed_cross_entropy` in chunks of tokens, so it never holds all the logits. It takes `torch.compile`'s options.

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
