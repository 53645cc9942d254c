"""Faster forms of the matmul and the velocity update. They serve eager float32 on a CPU, where they win.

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


def _prefers_onednn() -> bool:
    if forced := os.environ.get("YURIIBENCH_ONEDNN"):
        return forced == "1"
    # torch's default, MKL, leaves much of an AMD processor idle, but it beats oneDNN on Intel's.
    return torch.backends.mkldnn.is_available() and IS_AMD


ONEDNN = _prefers_onednn()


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
