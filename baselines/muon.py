"""Muon, with the update of `torch.optim.Muon`, but batched, sharded over ranks, and float32 on a CPU."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from baselines.kernels import is_eager_cpu_float32

QUINTIC = (3.4445, -4.7750, 2.0315)
SMALLEST_NORM = 1e-7
# Each step on the same Gram matrix amplifies its rounding error. After three, the error is still of the same
# order as the plain iteration's.
STEPS_PER_GRAM = 3


def orthogonalise(matrices: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz: drives the singular values of each wide matrix in (count, rows, columns) towards 1."""
    a, b, c = QUINTIC
    x: Tensor = matrices.to(dtype)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=SMALLEST_NORM)
    if is_eager_cpu_float32(x) and x.shape[2] >= 2 * x.shape[1]:
        for done in range(0, steps, STEPS_PER_GRAM):
            x = _steps_as_one_factor(x @ x.mT, min(STEPS_PER_GRAM, steps - done)) @ x
        return x
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _steps_as_one_factor(gram: Tensor, steps: int) -> Tensor:
    """A step takes x to p·x, and so x·xᵀ to p·gram·p: further steps need only these small square matrices."""
    a, b, c = QUINTIC
    p = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    p.diagonal(dim1=1, dim2=2).add_(a)
    return p if steps == 1 else _steps_as_one_factor(p @ gram @ p, steps - 1) @ p


def _orthogonalise_together(matrices: list[Tensor], steps: int, dtype: torch.dtype) -> Tensor:
    """Each rank takes an equal share of the matrices, and all get every result."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if ranks == 1:
        return orthogonalise(torch.stack(matrices), steps, dtype)
    share = math.ceil(len(matrices) / ranks)
    padded = matrices + [torch.zeros_like(matrices[0])] * (share * ranks - len(matrices))
    first = dist.get_rank() * share
    mine = orthogonalise(torch.stack(padded[first : first + share]), steps, dtype)
    gathered = mine.new_empty((len(padded), *mine.shape[1:]))
    dist.all_gather(list(gathered.split(share)), mine)
    return gathered[: len(matrices)]


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


class Muon(torch.optim.Optimizer):
    """Under `torch.distributed`, every rank must step with the same gradients.

    `dtype` is the precision of the iteration: by default bf16 on a GPU, and the weights' own elsewhere.
    """

    def __init__(
        self,
        matrices: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float,
        momentum: float = 0.95,
        nesterov: bool = True,
        weight_decay: float = 0.0,
        steps: int = 5,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(matrices, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.nesterov, self.steps, self.dtype = nesterov, steps, dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[_wide(weight).shape].append(weight)
            for weights in by_shape.values():
                self._update(weights, group)

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        directions = [_wide(self._direction(weight, group["momentum"])) for weight in weights]
        dtype = self.dtype or (torch.bfloat16 if weights[0].is_cuda else weights[0].dtype)
        updates = _orthogonalise_together(directions, self.steps, dtype)
        for weight, update in zip(weights, updates, strict=True):
            rows, columns = weight.shape
            if group["weight_decay"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            _wide(weight).add_(update, alpha=-group["lr"] * math.sqrt(max(1, rows / columns)))

    def _direction(self, weight: Tensor, momentum: float) -> Tensor:
        assert weight.grad is not None
        state = self.state[weight]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        average: Tensor = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
        return weight.grad.lerp(average, momentum) if self.nesterov else average
