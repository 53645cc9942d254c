"""Teleportation: moves along attention's symmetries, which keep the loss and enlarge its gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch import distributed as dist

from baselines.oracles import Attention
from baselines.seeding import generator
from baselines.selectors import SELECTORS, Choice
from baselines.settings import Group, TeleportSettings
from baselines.symmetry import Move, StateOf, act, gradient_grams


@dataclass(frozen=True)
class Event:
    """The norm of the whole model's gradient around one teleport."""

    grad_norm_before: float
    grad_norm_after: float


class Teleporter:
    """Teleports every `Attention` in a model. Call it on each step, between `backward` and clipping."""

    def __init__(
        self, model: nn.Module, state_of: StateOf, settings: TeleportSettings, steps: int, seed: int = 0
    ) -> None:
        self.model, self.state_of, self.settings, self.seed = model, state_of, settings, seed
        self.due = settings.steps(steps)
        self.layers = [part for part in model.modules() if isinstance(part, Attention)]
        if not self.layers:
            raise ValueError("the model has no `baselines` Attention layer to teleport")
        self.groups = [settings.group_within(layer.symmetry) for layer in self.layers]
        # The product of all moves so far, of A and of B, in each layer. A checkpoint must keep it.
        self.total_moves = [
            torch.eye(layer.out.in_features // layer.heads, dtype=torch.float64).repeat(2, layer.heads, 1, 1)
            for layer in self.layers
        ]

    def __call__(self, step: int) -> Event | None:
        if step not in self.due:
            return None
        before = self._gradient_norm()
        if not before.isfinite():
            return None  # The run has diverged, so no move can be scored.
        random = generator(self.seed, "teleport", step)
        for layer, group, total_move in zip(self.layers, self.groups, self.total_moves, strict=True):
            if layer.qkv.weight.grad is None and before > 0:
                continue  # A plugin's rule does not call attention in this layer.
            q, k, v, o = gradient_grams(layer)
            a = self._choose(q, k, total_move[0], group, random)
            b = self._choose(v, o, total_move[1], "general", random)
            moves = _from_first_rank(torch.stack((a, b)), layer.qkv.weight.device)
            total_move.copy_(total_move @ moves)
            act(layer, Move(moves[0], moves[1]), self.state_of)
            if self.settings.state == "reset":
                self.state_of(layer.qkv.weight).clear()
                self.state_of(layer.out.weight).clear()
        return Event(before.item(), self._gradient_norm().item())

    def _choose(
        self, left: Tensor, right: Tensor, total_move: Tensor, group: Group, random: torch.Generator
    ) -> Tensor:
        # The norm is unbounded on an orbit, so a head may only use what is left of the total radius.
        used = torch.linalg.svdvals(total_move).log().abs().amax(-1, keepdim=True).exp()
        radius = (self.settings.total_radius / used).clamp(1, self.settings.radius)
        choice = Choice(left, right, radius, group, self.settings.draws, random)
        return SELECTORS[self.settings.selector](choice)

    def _gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm([p.grad for p in self.model.parameters() if p.grad is not None])

    def state_dict(self) -> dict[str, Tensor]:
        return {str(layer): total_move for layer, total_move in enumerate(self.total_moves)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for layer, total_move in enumerate(self.total_moves):
            total_move.copy_(state[str(layer)])


def _from_first_rank(moves: Tensor, device: torch.device) -> Tensor:
    """Ranks on different processors could round a choice differently, and their weights would then diverge."""
    if not dist.is_initialized():
        return moves
    shared = moves.to(device).contiguous()
    dist.broadcast(shared, 0)
    return shared.cpu()
