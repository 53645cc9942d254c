"""One optimiser step and one validation, on a CPU, a GPU, or many of either."""

from collections.abc import Mapping
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from baselines.model import GPT
from baselines.optimisers import Optimisers, OwnOptimiser, rate_factor
from baselines.teleport import Event, Teleporter
from harness.data.tokenizers import Tokens
from harness.spec import RunSpec
from harness.training.execution import Execution
from harness.training.ranks import Ranks, autocast
from harness.training.weights import load_weights, model_weights


def section(tensors: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    return {key.removeprefix(f"{name}/"): t for key, t in tensors.items() if key.startswith(f"{name}/")}


def in_section(name: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{name}/{key}": tensor for key, tensor in tensors.items()}


class Trainer:
    def __init__(
        self, model: GPT, spec: RunSpec, execution: Execution, ranks: Ranks, own: OwnOptimiser | None = None
    ) -> None:
        self.model, self.spec, self.execution, self.ranks = model, spec, execution, ranks
        muon_dtype = torch.float32 if spec.train.precision == "float32" else None
        self.optimisers = Optimisers(model, spec.optim, muon_dtype, own)
        self.teleporter = None
        if spec.teleport == "on":
            state_of = self.optimisers.state_of
            self.teleporter = Teleporter(model, state_of, spec.teleportation, spec.train.steps, spec.seed)
        if execution.compile:
            model.compile_parts(options=execution.inductor_options)
            self._compile_now()
        self.parallel = None
        if ranks.count > 1:
            # find_unused_parameters also stops DDP from regrouping its buckets after the first step,
            # which would change the order of its sums, and so the last bits, whenever a run resumes.
            self.parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def _compile_now(self) -> None:
        """Runs each shape of micro-batch once, so that no step's time includes compilation."""
        blank = np.zeros((self.spec.train.batch_size, self.spec.model.context + 1), np.uint16)
        for micro in {len(micro): micro for micro in self._micro_batches(self.stage(blank))}.values():
            self._loss(self.model, micro).backward()
        self.model.zero_grad()

    def stage(self, batch: Tokens) -> Tensor:
        """Stages this rank's share of a global batch."""
        return self.stage_share(batch[self.ranks.share(len(batch))])

    def stage_share(self, share: Tokens) -> Tensor:
        """Makes the tokens ready to be copied to the device without waiting."""
        staged = torch.from_numpy(share.astype(np.int64))
        return staged.pin_memory() if self.ranks.device.type == "cuda" else staged

    def _micro_batches(self, staged: Tensor) -> tuple[Tensor, ...]:
        return tuple(staged.to(self.ranks.device, non_blocking=True).split(self.execution.micro_batch_size))

    def backward(self, staged: Tensor, tokens: int) -> Tensor:
        """Gives every rank the gradient of the mean loss over the global batch, which has this many tokens.

        Returns this rank's part of that loss.
        """
        micro_batches, losses = self._micro_batches(staged), []
        for micro in micro_batches:
            is_last = micro is micro_batches[-1]
            with self.parallel.no_sync() if self.parallel and not is_last else nullcontext():
                loss = self._loss(self.parallel or self.model, micro) / tokens
                (loss * self.ranks.count).backward()  # DDP takes the mean over ranks, and we want the sum.
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def step(self, step: int, staged: Tensor) -> tuple[Tensor, Tensor, Event | None]:
        """Returns this rank's part of the mean loss, the gradient's norm before clipping, and any teleport."""
        loss = self.backward(staged, self.spec.tokens_per_step)
        with self.ranks.as_default_group():
            event = self.teleporter(step) if self.teleporter else None
            norm = self.optimisers.step(rate_factor(self.spec.schedule, step, self.spec.train.steps))
        return loss, norm, event

    @torch.no_grad()
    def validate(self, blocks: Tokens) -> float:
        """The mean loss over the blocks of all ranks, each of which passes its own."""
        share = self.stage_share(blocks).to(self.ranks.device, non_blocking=True)
        total = torch.zeros((), dtype=torch.float64, device=self.ranks.device)
        size = self.execution.micro_batch_size
        with self.model.evaluating():
            for first in range(0, len(share), size):
                total += self._loss(self.model, share[first : first + size])
        loss, tokens = self.ranks.sum(total, blocks[:, 1:].size)
        return loss / tokens

    def _loss(self, model: nn.Module, windows: Tensor) -> Tensor:
        with autocast(self.spec, self.ranks.device):
            loss: Tensor = model(windows[:, :-1], windows[:, 1:])
        return loss

    def state_dict(self) -> dict[str, Tensor]:
        """The state is the same on every rank, so a run can resume on any number of ranks."""
        state = in_section("model", model_weights(self.model))
        state |= in_section("optimiser", self.optimisers.state_dict())
        return state | in_section("teleport", self.teleporter.state_dict() if self.teleporter else {})

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        load_weights(self.model, section(state, "model"))
        self.optimisers.load_state_dict(section(state, "optimiser"))
        if self.teleporter:
            self.teleporter.load_state_dict(section(state, "teleport"))
