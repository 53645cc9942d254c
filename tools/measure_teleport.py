"""Times one event of the selector `majority` against a plain version, which runs a pass for each draw.

The tests use the same plain version, to show that both accept and choose alike. The times are CPU time.
"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from baselines.model import GPT
from baselines.registry import scheme
from baselines.settings import ModelSettings, TeleportSettings
from baselines.teleport import Teleporter

ROUNDS = 5
VOCABULARY = 2048
# The sizes are `laptop`'s medium model, and the width and depth of the public code's MNIST model.
CASES = [
    (ModelSettings(layers=4, heads=4, width=64, context=64), 16, 8),
    (ModelSettings(layers=6, heads=4, width=128, context=16), 32, 16),
]


def plain_majority(model: GPT, batch: tuple[Tensor, Tensor], settings: TeleportSettings, step: int) -> GPT:
    """Copies the model for each draw, and returns the copy that wins, or else the model. It has its gradients."""

    def gradient_norm(candidate: GPT) -> float:
        candidate.zero_grad()
        candidate(*batch).backward()
        return nn.utils.get_total_norm([p.grad for p in candidate.parameters() if p.grad is not None]).item()

    def teleporter_of(candidate: GPT) -> Teleporter:
        return Teleporter(candidate, lambda _: {}, settings, steps=step)

    before, teleporter = gradient_norm(model), teleporter_of(model)
    # Only the random draws are taken from the choices, in the order in which `majority` takes them.
    choices = teleporter.choices(step)
    scales = {pairs: choice.scales(settings.draws - 1) for pairs, choice in choices.items()}
    permutations = {pairs: choice.permutation() for pairs, choice in choices.items() if settings.permute}
    candidates, norms = [], []
    for draw in range(settings.draws - 1):
        candidates.append(copy.deepcopy(model))
        mover = teleporter_of(candidates[-1])
        copy_of = dict(zip(teleporter.pairs, mover.pairs, strict=True))
        moves = {}
        for pairs, choice in choices.items():
            move = choice.matrix(scales[pairs][draw])
            moves[tuple(copy_of[pair] for pair in pairs)] = (
                move @ permutations[pairs] if permutations else move
            )
        mover.move(moves)
        norms.append(gradient_norm(candidates[-1]))
    if sum(norm > before for norm in norms) > settings.draws / 2:
        return candidates[norms.index(max(norms))]
    return model


def _cpu_seconds(call: Callable[[], object]) -> float:
    began = time.process_time()
    call()
    return time.process_time() - began


def compare(shape: ModelSettings, batch_size: int, draws: int) -> str:
    """Only events that accept a move count, since those cost the closed form most."""
    model = GPT(shape, VOCABULARY, scheme("gd-lie-trotter"))
    tokens = torch.randint(VOCABULARY, (batch_size, shape.context + 1))
    batch = tokens[:, :-1], tokens[:, 1:]
    settings = TeleportSettings(selector="majority", draws=draws, events=1000, until=1)
    rounds: list[tuple[float, float]] = []
    for step in range(1, 1001):
        moved = copy.deepcopy(model)
        moved(*batch).backward()
        teleporter = Teleporter(moved, lambda _: {}, settings, steps=1000)
        ours = _cpu_seconds(partial(teleporter, step))
        if not all(map(torch.equal, moved.parameters(), model.parameters())):
            rounds.append((ours, _cpu_seconds(partial(plain_majority, model, batch, settings, step))))
        if len(rounds) == ROUNDS:
            break
    ours, plain = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratio = statistics.median(ours / plain for ours, plain in rounds)
    return f"closed form {ours * 1000:.0f} ms, plain {plain * 1000:.0f} ms, ratio {ratio:.3f}"


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for shape, batch_size, draws in CASES:
        size = (
            f"{shape.layers} layers of width {shape.width}, {batch_size * shape.context} tokens, n = {draws}"
        )
        print(f"{size}: {compare(shape, batch_size, draws)}", flush=True)


if __name__ == "__main__":
    main()
