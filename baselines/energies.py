"""The two energies whose gradients the oracles stand for, of token states x: (…, time, width)."""

import math

import torch
from torch import Tensor

from baselines.settings import Activation


def log_interaction_energy(x: Tensor) -> Tensor:
    """log E, with E = Σᵢⱼ exp⟨xᵢ, xⱼ⟩. E itself overflows at any real width."""
    return (x @ x.mT).logsumexp((-2, -1))


def potential_energy(x: Tensor, activation: Activation = "gelu") -> Tensor:
    """F = Σᵢ Σₗ v(xᵢₗ), where v′ is the activation and v(0) = 0."""
    if activation == "swiglu":  # A gate is no function of one coordinate, so it has no such v.
        return x.new_full(x.shape[:-2], math.nan)
    if activation in ("relu", "relu2"):
        power = 2 if activation == "relu" else 3
        return x.relu().pow(power).sum((-2, -1)) / power
    density = torch.exp(-x.square() / 2) / math.sqrt(2 * math.pi)
    v: Tensor = ((x.square() - 1) * torch.special.ndtr(x) + x * density) / 2 + 1 / 4
    return v.sum((-2, -1))
