"""Teleportation: moves along the model's symmetries, which keep the loss and enlarge its gradient."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch import distributed as dist

from baselines.oracles import MLP, Attention
from baselines.seeding import generator
from baselines.selectors import SELECTORS, Choice, PairGroup, majority
from baselines.settings import TeleportSettings
from baselines.symmetry import Move, StateOf, act, gradient_grams, rescale, unit_grams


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
            self.pairs += [pair for pair in (qk, vo) if pair.name in settings.pairs]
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
            moves = [
                move @ choice.permutation() for move, choice in zip(moves, choices.values(), strict=True)
            ]
        if moves := _broadcast_rank(moves):
            self.move(dict(zip(choices, moves, strict=True)))
        return Event(before.item(), self._gradient_norm().item(), bool(moves))

    def choices(self, step: int) -> dict[Sharing, Choice]:
        """One choice for each set of pairs that share a move. They all draw from the step's own generator."""
        grams = self._grams()
        sharings = defaultdict(list)
        for pair in grams:
            sharings[pair.name if self.settings.shared in ("layers", "all", "auto") else pair].append(pair)
        random = generator(self.seed, "teleport", step)
        return {tuple(pairs): self._choice(pairs, grams, random) for pairs in sharings.values()}

    def _grams(self) -> dict[Pair, Tensor]:
        """Both of each pair's gradient Gram matrices, stacked. A plugin's rule may leave a layer unused."""
        used = [pair for pair in self.pairs if pair.layer.out.weight.grad is not None]
        if not used:
            raise ValueError("teleporting needs the step's gradient: call backward() first")
        by_layer = {
            layer: unit_grams(layer) if isinstance(layer, MLP) else gradient_grams(layer)
            for layer in dict.fromkeys(pair.layer for pair in used)
        }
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


def _broadcast_rank(moves: list[Tensor] | None) -> list[Tensor] | None:
    """Ranks on different processors could round a choice differently, and their weights would then diverge."""
    shared = [moves]
    if dist.is_initialized():
        dist.broadcast_object_list(shared, 0)
    return shared[0]
