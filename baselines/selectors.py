"""Ways to choose each head's move for one pair of matrices, from the gradient alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from baselines.settings import Group, Selector
from baselines.symmetry import rotary_blocks

# The hidden units of a ReLU MLP allow only positive scales.
PairGroup = Group | Literal["positive"]


@dataclass(frozen=True)
class Choice:
    """What a selector may use. It returns matrices whose singular values lie within [1/radius, radius]."""

    left: Tensor  # C_Q or C_V: (heads, head width, head width)
    right: Tensor  # C_K or C_O
    radius: Tensor  # (heads, 1)
    group: PairGroup
    draws: int
    random: torch.Generator
    interval: tuple[float, float] | None = None  # Scales are uniform in this, or else log-uniform.

    @property
    def tied(self) -> int:
        """How many neighbouring coordinates must share one scale."""
        return 2 if self.group == "rotary" else 1

    def diagonals(self) -> tuple[Tensor, Tensor]:
        """The squared gradient norm that each free scale acts on, left and right: (heads, scales)."""
        left, right = (
            gram.diagonal(dim1=-2, dim2=-1).unflatten(-1, (-1, self.tied)).sum(-1)
            for gram in (self.left, self.right)
        )
        return left, right

    def uniform(self, *leading: int) -> Tensor:
        """Draws from [−1, 1), one for each free scale: (*leading, heads, scales)."""
        heads, width, _ = self.left.shape
        shape = (*leading, heads, width // self.tied)
        return 2 * torch.rand(shape, generator=self.random, dtype=torch.float64) - 1

    def scales(self, *leading: int) -> Tensor:
        """Random scales: (*leading, heads, scales)."""
        if self.interval is None:
            return self.radius ** self.uniform(*leading)
        low, high = self.interval
        return (low + (high - low) * (self.uniform(*leading) + 1) / 2).clamp(1 / self.radius, self.radius)

    def squared_norms(self, scales: Tensor) -> Tensor:
        """Each head's squared gradient norm after a move by these scales: (…, heads)."""
        left, right = self.diagonals()
        return (left / scales**2 + right * scales**2).sum(-1)

    def permutation(self) -> Tensor:
        """A random permutation for each head, or a random rotation of each rotary pair. It changes no norm."""
        if self.group == "rotary":
            return orthogonal(self)
        return torch.eye(self.left.shape[-1], dtype=torch.float64)[self.uniform().argsort(-1)]

    def matrix(self, scales: Tensor) -> Tensor:
        return scales.repeat_interleave(self.tied, -1).diag_embed()


def best_of_n(choice: Choice) -> Tensor:
    """For each head, the diagonal draw that gives the largest gradient norm."""
    scales = choice.scales(choice.draws)
    best = choice.squared_norms(scales).argmax(0)
    return choice.matrix(scales[best, torch.arange(len(best))])


def majority(choices: Sequence[Choice]) -> list[Tensor] | None:
    """The public code's, which chooses for the whole model at once and may choose not to move.

    Of n − 1 draws it takes the one with the largest gradient norm, but only if more than n/2 raise that norm.
    """
    n = choices[0].draws
    draws = [choice.scales(n - 1) for choice in choices]
    gains = torch.zeros(n - 1, dtype=torch.float64)
    for choice, scales in zip(choices, draws, strict=True):
        gains += (choice.squared_norms(scales) - choice.squared_norms(torch.ones(()))).sum(-1)
    if (gains > 0).sum() <= n / 2:
        return None
    return [choice.matrix(scales[gains.argmax()]) for choice, scales in zip(choices, draws, strict=True)]


def diagonal_optimum(choice: Choice) -> Tensor:
    """The norm is convex in each squared scale, so the best one lies at an end of its range."""
    left, right = choice.diagonals()
    return choice.matrix(choice.radius ** _direction(right - left))


def full_optimum(choice: Choice) -> Tensor:
    """With C_K − C_Q = U diag(w) Uᵀ, the best move is U diag(ρ^sign(w)) Uᵀ."""
    if choice.group == "rotary":
        return diagonal_optimum(choice)  # Rotating a pair changes no norm.
    w, u = torch.linalg.eigh(choice.right - choice.left)
    result: Tensor = u @ (choice.radius ** _direction(w)).diag_embed() @ u.mT
    return result


def _direction(w: Tensor) -> Tensor:
    # At a tie either end beats staying, so this is sign(w) without its zero.
    return torch.ones_like(w).copysign(w)


def unselected(choice: Choice) -> Tensor:
    """A control: one draw, whatever it does to the gradient."""
    return choice.matrix(choice.scales())


def orthogonal(choice: Choice) -> Tensor:
    """A control that keeps every norm: a uniformly random orthogonal element."""
    if choice.group == "positive":
        return torch.ones_like(choice.left)
    if choice.group == "rotary":
        angles = math.pi * choice.uniform()
        return rotary_blocks(angles.cos(), angles.sin())
    q, r = torch.linalg.qr(torch.randn(choice.left.shape, generator=choice.random, dtype=torch.float64))
    result: Tensor = q * r.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)
    return result


# These choose for each pair by itself.
SELECTORS: dict[Selector, Callable[[Choice], Tensor]] = {
    "best-of-n": best_of_n,
    "diagonal-optimum": diagonal_optimum,
    "full-optimum": full_optimum,
    "random": unselected,
    "orthogonal": orthogonal,
}
