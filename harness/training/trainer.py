"""One optimiser step and one validation, on a CPU, a GPU, or many of either."""

from collections.abc import Mapping
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from baselines.model import GPT
from baselines.optimisers import Optimisers, rate_factor
from baselines.teleport import Event, Teleporter
from harness.data.tokenizers import Tokens
from harness.spec import RunSpec
from harness.training.execution import Execution, autocast
from harness.training.ranks import Ranks
from harness.training.weights import load_weights, model_weights

# Whole and ragged micro-batches, in training and validation, for a first block and for the others.
GRAPHS_PER_BLOCK = 16


def section(tensors: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    return {key.removeprefix(f"{name}/"): t for key, t in tensors.items() if key.startswith(f"{name}/")}


def in_section(name: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{name}/{key}": tensor for key, tensor in tensors.items()}


class Trainer:
    def __init__(self, model: GPT, spec: RunSpec, execution: Execution, ranks: Ranks) -> None:
        self.model, self.spec, self.ranks = model, spec, ranks
        self.micro_batch_size = execution.micro_batch_size
        muon_dtype = torch.float32 if spec.train.precision == "float32" else None
        self.optimisers = Optimisers(model, spec.optim, muon_dtype)
        self.teleporter = None
        if spec.teleport == "on":
            state_of = self.optimisers.state_of
            self.teleporter = Teleporter(model, state_of, spec.teleportation, spec.train.steps, spec.seed)
        if execution.compile:
            torch._dynamo.config.recompile_limit = GRAPHS_PER_BLOCK
            model.compile_parts()
        self.parallel = None
        if ranks.count > 1:
            # Looking for unused weights also stops DDP from regrouping its buckets after the first step,
            # which would change the order of its sums, and so the last bits, whenever a run resumes.
            self.parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def stage(self, batch: Tokens) -> Tensor:
        """This rank's share of a global batch, ready to be copied to the device without waiting."""
        share = torch.from_numpy(batch[self.ranks.share(len(batch))].astype(np.int64))
        return share.pin_memory() if self.ranks.device.type == "cuda" else share

    def step(self, step: int, staged: Tensor) -> tuple[Tensor, Tensor, Event | None]:
        """Returns this rank's part of the mean loss, the gradient's norm before clipping, and any teleport."""
        micro_batches = staged.to(self.ranks.device, non_blocking=True).split(self.micro_batch_size)
        losses = []
        for micro in micro_batches:
            waits = (
                self.parallel.no_sync() if self.parallel and micro is not micro_batches[-1] else nullcontext()
            )
            with waits:
                loss = self._loss(self.parallel or self.model, micro) / self.spec.tokens_per_step
                (loss * self.ranks.count).backward()  # DDP takes the mean over ranks, and we want the sum
            losses.append(loss.detach())
        event = self.teleporter(step) if self.teleporter else None
        norm = self.optimisers.step(rate_factor(self.spec.schedule, step, self.spec.train.steps))
        return torch.stack(losses).sum(), norm, event

    @torch.no_grad()
    def validate(self, blocks: Tokens) -> float:
        share = self.stage(blocks).to(self.ranks.device, non_blocking=True)
        total = torch.zeros((), dtype=torch.float64, device=self.ranks.device)
        for first in range(0, len(share), self.micro_batch_size):
            total += self._loss(self.model, share[first : first + self.micro_batch_size])
        return self.ranks.sum(total)[0] / blocks[:, 1:].size

    def _loss(self, model: nn.Module, windows: Tensor) -> Tensor:
        with autocast(self.spec, self.ranks.device):
            loss: Tensor = model(windows[:, :-1], windows[:, 1:])
        return loss

    def state_dict(self) -> dict[str, Tensor]:
        """The same on every rank, so a run can resume on any number of them."""
        state = in_section("model", model_weights(self.model))
        state |= in_section("optimiser", self.optimisers.state_dict())
        return state | in_section("teleport", self.teleporter.state_dict() if self.teleporter else {})

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        load_weights(self.model, section(state, "model"))
        self.optimisers.load_state_dict(section(state, "optimiser"))
        if self.teleporter:
            self.teleporter.load_state_dict(section(state, "teleport"))
