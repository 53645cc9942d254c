"""LayerNorm, in a form that moves less memory when it is compiled for bf16.

The gradient of a norm's weight is a sum over tokens, while the rest of its backward pass sums over the width.
Inductor either reads the float32 streams a second time for it, or fuses the two sums into a "mix-order"
kernel, which has silently corrupted other models' gradients. Here a matmul takes the sum over tokens instead.
Everywhere else the plain formulas run. `python -m tools.cuda_codegen` counts the traffic.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from baselines.kernels import Kernel, Linear


def _is_compiled_for_bf16(x: Tensor) -> bool:
    device = x.device.type
    autocasts = torch.compiler.is_compiling() and torch.is_autocast_enabled(device)
    return autocasts and torch.get_autocast_dtype(device) == torch.bfloat16


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` without a bias."""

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
        return inverse_std * (
            grad - grad.mean(-1, keepdim=True) - y * (grad * y).mean(-1, keepdim=True)
        ), None
