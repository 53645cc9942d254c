"""Which optimiser trains which weight, and at what learning rate on each step."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from baselines.muon import Muon
from baselines.settings import OptimSettings, ScheduleSettings


def rate_factor(schedule: ScheduleSettings, step: int, steps: int) -> float:
    """The learning rate on a step as a share of its peak. Steps count from 1."""
    warmup = schedule.warmup_steps(steps)
    if step <= warmup:
        return step / warmup
    if schedule.shape == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    else:
        height = min(1.0, (steps - step) / min(schedule.decay * steps, steps - warmup))
    return schedule.floor + (1 - schedule.floor) * height


def _role(name: str, weight: Tensor) -> str:
    if weight.ndim < 2:
        return "scalars" if weight.ndim == 0 else "norms"
    if name.startswith("blocks."):
        return "matrices" if weight.ndim == 2 else "norms"
    return "stream_tables" if name.startswith("stream_tables.") else "embeddings"


class Optimisers:
    """The optimisers of a model that keeps its blocks in `blocks`, stepped as one."""

    def __init__(
        self, model: nn.Module, settings: OptimSettings, muon_dtype: torch.dtype | None = None
    ) -> None:
        self.weights = dict(model.named_parameters())
        self.clip = settings.clip
        roles: dict[str, list[Tensor]] = {}
        for name, weight in self.weights.items():
            roles.setdefault(_role(name, weight), []).append(weight)
        self.parts = list(self._build(roles, settings, muon_dtype))
        for group in self._groups():
            group["peak"] = group["lr"]

    @staticmethod
    def _build(
        roles: dict[str, list[Tensor]], settings: OptimSettings, muon_dtype: torch.dtype | None
    ) -> Iterator[torch.optim.Optimizer]:
        if settings.name == "muon":
            yield Muon(
                roles.pop("matrices"),
                lr=settings.muon_lr,
                momentum=settings.muon_momentum,
                nesterov=settings.muon_nesterov,
                weight_decay=settings.matrix_decay,
                steps=settings.newton_schulz_steps,
                dtype=muon_dtype,
            )
        lr = settings.sgd_lr if settings.name == "sgd" else settings.adamw_lr
        groups = {
            role: {"params": weights, "lr": lr * (settings.scalar_lr_factor if role == "scalars" else 1)}
            for role, weights in roles.items()
        }
        if settings.name == "sgd":
            # SGD gets no weight decay. It would be added to the gradient, and AdamW's values would swamp that.
            yield torch.optim.SGD(groups.values(), momentum=settings.sgd_momentum)
            return
        decays = {
            "matrices": settings.matrix_decay,
            "embeddings": settings.embedding_decay,
            "stream_tables": settings.stream_table_decay,
        }
        yield torch.optim.AdamW(
            [group | {"weight_decay": decays.get(role, 0.0)} for role, group in groups.items()],
            betas=(settings.adamw_beta1, settings.adamw_beta2),
            fused=True,
        )

    def _groups(self) -> list[dict[str, float]]:
        return [group for part in self.parts for group in part.param_groups]

    def step(self, factor: float = 1.0) -> Tensor:
        """Clips, steps at `factor` times the peak learning rates, and zeroes the gradients.

        Returns the gradient's norm before clipping.
        """
        norm = nn.utils.clip_grad_norm_(self.weights.values(), self.clip, foreach=True)
        for group in self._groups():
            group["lr"] = factor * group["peak"]
        for part in self.parts:
            part.step()
            part.zero_grad()
        return norm

    def state_of(self, weight: Tensor) -> dict[str, Tensor]:
        """The optimiser's own state of one weight, not a copy. It is empty before the first step."""
        for part in self.parts:
            if any(weight is own for group in part.param_groups for own in group["params"]):
                return part.state[weight]  # type: ignore[no-any-return]
        raise KeyError("no optimiser trains this weight")

    def state_dict(self) -> dict[str, Tensor]:
        """A flat dict by weight name, which safetensors can store and which ignores the groups' order."""
        return {
            f"{name}:{key}": value
            for name, weight in self.weights.items()
            for key, value in self.state_of(weight).items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for full_key, value in state.items():
            name, key = full_key.split(":")
            weight = self.weights[name]
            self.state_of(weight)[key] = value.to(weight.device, copy=True)
