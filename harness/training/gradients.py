"""Checks the loss and gradients of the real training path against plain eager float32.

bf16 never gives float32's numbers, so the tolerance is measured: it is a multiple of the error that plain eager
bf16 makes on the same weights, batch and device.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from baselines.model import GPT, generator
from harness.data.tokenizers import Tokens
from harness.rules import RuleRegistry
from harness.spec import ExecSettings, RunSpec
from harness.training import execution
from harness.training.ranks import Ranks, has_fast_bf16
from harness.training.trainer import Trainer
from harness.training.weights import build_model

# The real path rounds at other places than eager bf16 does, so its error may be this many times as large.
MARGIN = 5
# Rounding a result to bf16 moves it by up to this share, so no smaller error is demanded of a gradient.
BF16_ROUNDING = 2**-8
# float32 has 16 more bits than bf16. A float32 run must be exact to half of them.
FLOAT32_SHARE = 2**-8
# If eager bf16 itself is this far from float32, the device is at fault, and no tolerance can be taken from it.
WORST_BF16_ERROR = 0.1
LARGEST_REFERENCE_BATCH = 4


@dataclass(frozen=True)
class Deviation:
    """How far the loss, or one parameter's gradient, is from float32's. A gradient's sizes are L2 norms."""

    name: str
    size: float
    error: float
    tolerance: float

    @property
    def share_of_tolerance(self) -> float:
        if not math.isfinite(self.error):
            return math.inf
        return self.error / max(self.tolerance, math.ulp(0))

    def __str__(self) -> str:
        return (
            f"{self.name}, of size {self.size:.3g}, differs from float32 by {self.error:.2g}, "
            f"where {self.tolerance:.2g} is allowed"
        )


@dataclass(frozen=True)
class Agreement:
    sequences: int
    micro_batch_size: int
    bf16_error: float  # of eager bf16's whole gradient, relative to float32's
    error: float  # the same for the real path
    deviations: list[Deviation]  # the worst first


def _gradients(model: GPT) -> dict[str, Tensor]:
    """Takes them off the model. A parameter that the loss does not depend on has a gradient of zero."""
    found = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in model.named_parameters()}
    model.zero_grad()
    return found


class _Float32Matmuls(TorchDispatchMode):
    """Gives a bf16 matmul's result at float32's speed. Both add up in float32, and round once at the end."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            return operation(args[0].float(), args[1].float()).to(args[0].dtype)
        return operation(*args, **(kwargs or {}))


def _eager_pass(model: GPT, batch: Tokens, at_once: int, bf16: bool) -> tuple[Tensor, dict[str, Tensor]]:
    """Each token's loss, and the gradients of their mean, with torch's own cross-entropy and no collective."""
    device, losses = model.head.device, []
    for windows in torch.from_numpy(batch.astype(np.int64)).to(device).split(at_once):
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            logits = model.logits(windows[:, :-1])
        loss = F.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten(), reduction="none")
        (loss.sum() / batch[:, 1:].size).backward()
        losses.append(loss.detach())
    return torch.cat(losses).double(), _gradients(model)


def _distances(gradients: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    return {name: (gradients[name] - exact[name]).norm().item() for name in exact}


def _bf16_errors(errors: dict[str, float], exact: dict[str, Tensor]) -> dict[str, float]:
    """The error to expect of each gradient. One scalar's may be tiny by chance, so all get the largest of theirs."""
    scalars = [name for name, gradient in exact.items() if gradient.numel() == 1]
    errors = errors | dict.fromkeys(scalars, max((errors[name] for name in scalars), default=0.0))
    return {name: max(error, BF16_ROUNDING * exact[name].norm().item()) for name, error in errors.items()}


@torch.no_grad()
def _perturb(model: GPT) -> None:
    """Weights that start at 0, at 1 or equal would hide a kernel that drops or swaps them."""
    for name, weight in model.named_parameters():
        if weight.ndim < 2 or not weight.any():
            weight.add_(torch.randn(weight.shape, generator=generator(0, "doctor", name)), alpha=0.1)


def _batch(spec: RunSpec, micro_batch_size: int, ranks: int) -> Tokens:
    """Two micro-batches for each rank, of the shapes that training will have.

    The tokens are random, so they cover the vocabulary and no rank's gradient resembles another's.
    """
    share = math.ceil(spec.train.batch_size / ranks)
    per_rank = micro_batch_size + (share % micro_batch_size or micro_batch_size)
    shape = (min(spec.train.batch_size, ranks * per_rank), spec.model.context + 1)
    return np.random.default_rng(0).integers(spec.vocabulary, size=shape, dtype=np.uint16)


def compare_with_float32(
    spec: RunSpec, asked: ExecSettings, registry: RuleRegistry, ranks: Ranks, cpus: int
) -> Agreement:
    """Every rank computes the whole reference by itself, so that a wrong reduction cannot affect both sides."""
    model = build_model(spec, registry)
    _perturb(model)
    model.to(ranks.device)
    options = ranks.broadcast(execution.choose(asked, None, model, spec, ranks, cpus))
    options.apply()
    batch = _batch(spec, options.micro_batch_size, ranks.count)

    at_once = max(1, min(LARGEST_REFERENCE_BATCH, options.micro_batch_size // 4))
    exact_losses, exact = _eager_pass(model, batch, at_once, bf16=False)
    # A float32 run takes its tolerance from bf16 too, which must not crawl where that is slow.
    with nullcontext() if has_fast_bf16(ranks.device) else _Float32Matmuls():  # type: ignore[no-untyped-call]
        bf16_losses, bf16_gradients = _eager_pass(model, batch, at_once, bf16=True)
    measured = _distances(bf16_gradients, exact)
    del bf16_gradients
    sizes = {name: gradient.norm().item() for name, gradient in exact.items()}
    bf16_error = math.hypot(*measured.values()) / math.hypot(*sizes.values())
    if not bf16_error < WORST_BF16_ERROR:
        raise ArithmeticError(f"even eager bf16 gives gradients that are {bf16_error:.0%} off float32's")

    with options.private_compiler_cache():
        trainer = Trainer(model, spec, options, ranks, registry.optimiser(spec))
        [loss] = ranks.sum(trainer.backward(trainer.stage(batch), batch[:, 1:].size))
    errors = _distances(_gradients(model), exact)

    margin = MARGIN * (1 if spec.train.precision == "bf16" else FLOAT32_SHARE)
    exact_loss, token_error = exact_losses.mean().item(), (bf16_losses - exact_losses).abs().mean().item()
    # The errors of single tokens mostly cancel in their mean, so the loss needs no margin in bf16.
    loss_tolerance = max(margin / MARGIN * token_error, 2**-20 * exact_loss)
    deviations = [Deviation("the loss", exact_loss, abs(loss - exact_loss), loss_tolerance)]
    deviations += [
        Deviation(f"the gradient of {name}", sizes[name], errors[name], margin * expected)
        for name, expected in _bf16_errors(measured, exact).items()
    ]
    deviations.sort(key=lambda deviation: -deviation.share_of_tolerance)
    error = math.hypot(*errors.values()) / math.hypot(*sizes.values())
    return Agreement(len(batch), options.micro_batch_size, bf16_error, error, deviations)
