"""Faster forms of the plain formulas, for eager float32 on a CPU or for compiled bf16.

Everywhere else the plain formula runs, and on a GPU the compiler fuses it.
"""

import os
import platform
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F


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

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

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
    """a·u + b·v for scalars a and b."""
    return _Blend.run(a, u, b, v) if is_eager_cpu_float32(u) else a * u + b * v


BAND_ROWS = 64
# The bands keep their weights for the backward pass, in memory that grows with the square of the context.
LONGEST_BANDED = 256


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """softmax(q kᵀ / √head width) v, for tensors (batch, heads, time, head width)."""
    if causal and is_eager_cpu_float32(q) and BAND_ROWS < q.shape[2] <= LONGEST_BANDED:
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
