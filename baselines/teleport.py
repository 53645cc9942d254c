"""Teleportation: moves along the model's symmetries, which keep the loss and enlarge its gradient.

A selector chooses each head's move for one pair of matrices, from the gradient alone. `Teleporter` makes the moves.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch import distributed as dist

from baselines.model import generator
from baselines.oracles import MLP, Attention
from baselines.settings import Group, Selector, TeleportSettings
from baselines.symmetry import Move, StateOf, act, gradient_grams, rescale, rotary_blocks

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


@dataclass(frozen=True)
class Event:
    """The norm of the whole model's gradient around one teleport, and whether a move was accepted."""

    grad_norm_before: float
    grad_norm_after: float
    # Q and K can hold so little of the gradient that a move leaves its float32 norm as it was.
    moved: bool = True


@dataclass(frozen=True, eq=False)
class Pair:
    """Two matrices of one layer that move against each other."""

    name: str  # qk, vo or mlp
    layer: Attention | MLP
    group: PairGroup
    total_move: Tensor  # The product of its moves so far: (heads, head width, head width).


# The pairs that one move serves.
Sharing = tuple[Pair, ...]


class Teleporter:
    """Teleports every `Attention`, and if asked every `MLP`. Call it on each step, between `backward` and clipping."""

    def __init__(
        self, model: nn.Module, state_of: StateOf, settings: TeleportSettings, steps: int, seed: int = 0
    ) -> None:
        self.model, self.state_of, self.settings, self.seed = model, state_of, settings, seed
        self.due = settings.steps(steps)
        layers = [part for part in model.modules() if isinstance(part, Attention)]
        if not layers:
            raise ValueError("the model has no `baselines` Attention layer to teleport")
        self.total_moves: dict[str, Tensor] = {}  # A checkpoint must keep these, under these names.
        self.pairs: list[Pair] = []
        for index, layer in enumerate(layers):
            identity = torch.eye(layer.out.in_features // layer.heads, dtype=torch.float64)
            totals = self.total_moves[str(index)] = identity.repeat(2, layer.heads, 1, 1)
            qk = Pair("qk", layer, settings.group_within(layer.symmetry), totals[0])
            vo = Pair("vo", layer, "general", totals[1])
            moved = settings.moved_pairs(qk_norm=layer.has_qk_norm)
            self.pairs += [pair for pair in (qk, vo) if pair.name in moved]
        for index, mlp in enumerate(part for part in model.modules() if isinstance(part, MLP)):
            if "mlp" in settings.moved_pairs(mlp.activation):
                ones = torch.ones(mlp.out.in_features, 1, 1, dtype=torch.float64)
                self.total_moves[f"mlp-{index}"] = ones
                self.pairs.append(Pair("mlp", mlp, "positive", ones))

    def __call__(self, step: int) -> Event | None:
        if step not in self.due:
            return None
        before = self._gradient_norm()
        if not before.isfinite():
            return None  # The run has diverged, so no move can be scored.
        choices = self.choices(step)
        if self.settings.selector == "majority":
            moves = majority(list(choices.values()))
        else:
            moves = [SELECTORS[self.settings.selector](choice) for choice in choices.values()]
        if moves and self.settings.permute:
            moves = [move @ each.permutation() for move, each in zip(moves, choices.values(), strict=True)]
        if moves := _from_rank_0(moves):
            self.move(dict(zip(choices, moves, strict=True)))
        return Event(before.item(), self._gradient_norm().item(), bool(moves))

    def choices(self, step: int) -> dict[Sharing, Choice]:
        """One choice for each set of pairs that share a move. They all draw from the step's own generator."""
        grams = self._grams()
        sharings = defaultdict(list)
        for pair in grams:
            sharings[pair.name if self.settings.shares_layers else pair].append(pair)
        random = generator(self.seed, "teleport", step)
        return {tuple(pairs): self._choice(pairs, grams, random) for pairs in sharings.values()}

    def _grams(self) -> dict[Pair, Tensor]:
        """Both of each pair's gradient Gram matrices, stacked. A plugin's rule may leave a layer unused."""
        used = [pair for pair in self.pairs if pair.layer.out.weight.grad is not None]
        if not used:
            raise ValueError("teleporting needs the step's gradient: call backward() first")
        by_layer = {layer: gradient_grams(layer) for layer in dict.fromkeys(pair.layer for pair in used)}
        return {
            pair: torch.stack(by_layer[pair.layer][2:] if pair.name == "vo" else by_layer[pair.layer][:2])
            for pair in used
        }

    def _choice(self, pairs: list[Pair], grams: Mapping[Pair, Tensor], random: torch.Generator) -> Choice:
        """A score is linear in the Gram matrices, so heads that share a move count as one, with their sum."""
        settings, group = self.settings, pairs[0].group
        left, right = torch.stack([grams[pair] for pair in pairs]).sum(0)
        interval = (settings.low, settings.high) if settings.scales == "uniform" else None
        largest = max(settings.high, 1 / settings.low) if interval else settings.radius
        radius = torch.stack([self._room(pair) for pair in pairs]).amin(0).clamp(1, largest)
        shares_heads = settings.shared in ("heads", "all") or (settings.shared, group) == ("auto", "general")
        if shares_heads and group != "positive":
            left, right, radius = left.sum(0, True), right.sum(0, True), radius.amin(0, True)
        return Choice(left, right, radius, group, settings.draws, random, interval)

    def _room(self, pair: Pair) -> Tensor:
        """The norm is unbounded on an orbit, so a head may only use what is left of the total radius."""
        if self.settings.total_radius is None:
            return pair.total_move.new_full((len(pair.total_move), 1), math.inf)
        used: Tensor = torch.linalg.svdvals(pair.total_move).log().abs().amax(-1, keepdim=True).exp()
        return self.settings.total_radius / used

    def move(self, moves: Mapping[Sharing, Tensor]) -> None:
        by_layer: dict[Attention | MLP, dict[str, Tensor]] = defaultdict(dict)
        for pairs, move in moves.items():
            for pair in pairs:
                by_layer[pair.layer][pair.name] = move.expand_as(pair.total_move)
                pair.total_move.copy_(pair.total_move @ move)
        state_of = self.state_of if self.settings.state == "move" else None
        for layer, matrices in by_layer.items():
            if isinstance(layer, MLP):
                rescale(layer, matrices["mlp"].flatten(), state_of)
            else:
                some = next(iter(matrices.values()))
                identity = torch.eye(some.shape[-1], dtype=some.dtype).expand_as(some)
                act(layer, Move(matrices.get("qk", identity), matrices.get("vo", identity)), state_of)
            if self.settings.state == "reset":
                for linear in (part for part in layer.children() if isinstance(part, nn.Linear)):
                    self.state_of(linear.weight).clear()

    def _gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm([p.grad for p in self.model.parameters() if p.grad is not None])

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.total_moves)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, total_move in self.total_moves.items():
            total_move.copy_(state[name])


def _from_rank_0(moves: list[Tensor] | None) -> list[Tensor] | None:
    """Ranks on different processors could round a choice differently, and their weights would then diverge."""
    shared = [moves]
    if dist.is_initialized():
        dist.broadcast_object_list(shared, 0)
    return shared[0]
