"""The two energies whose gradients the oracles stand for, of token states x: (…, time, width)."""

import math

import torch
from torch import Tensor


def log_interaction_energy(x: Tensor) -> Tensor:
    """log E, with E = Σᵢⱼ exp⟨xᵢ, xⱼ⟩. E itself overflows at any real width."""
    return (x @ x.mT).logsumexp((-2, -1))


def potential_energy(x: Tensor) -> Tensor:
    """F = Σᵢ Σₗ v(xᵢₗ), where v′ is GELU and v(0) = 0."""
    density = torch.exp(-x.square() / 2) / math.sqrt(2 * math.pi)
    v: Tensor = ((x.square() - 1) * torch.special.ndtr(x) + x * density) / 2 + 1 / 4
    return v.sum((-2, -1))
