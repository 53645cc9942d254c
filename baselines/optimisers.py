"""Which optimiser trains which weight, and at what learning rate on each step."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor, nn

from baselines.muon import Muon
from baselines.settings import BUILT_IN_OPTIMISERS, OptimSettings, ScheduleSettings

ParameterGroup = Literal["matrices", "embeddings", "stream_tables", "norms", "scalars"]
Trained = TypeVar("Trained", bound=nn.Parameter | nn.Module)
_CHOICES = "training_choices"


def rate_factor(schedule: ScheduleSettings, step: int, steps: int) -> float:
    """The learning rate on a step as a share of its peak. Steps count from 1."""
    warmup = schedule.warmup_length(steps)
    if step <= warmup:
        return step / warmup
    if schedule.shape == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    else:
        height = min(1.0, (steps - step) / schedule.decay_length(steps))
    return schedule.floor + (1 - schedule.floor) * height


def train_as(
    trained: Trained,
    group: ParameterGroup | None = None,
    lr_factor: float | None = None,
    weight_decay: float | None = None,
) -> Trained:
    """Chooses how a parameter, or each one of a module, is trained, and returns it. The rest stays as it was."""
    if group not in (None, *get_args(ParameterGroup)):
        raise ValueError(f"the groups are {', '.join(get_args(ParameterGroup))}, not {group!r}")
    if not all(0 <= number < math.inf for number in (lr_factor or 0, weight_decay or 0)):
        raise ValueError("lr_factor and weight_decay must be numbers from 0 up")
    if not isinstance(trained, nn.Parameter | nn.Module):
        raise TypeError("train_as takes an nn.Parameter or a module")
    given = {"group": group, "lr_factor": lr_factor, "weight_decay": weight_decay}
    for weight in trained.parameters() if isinstance(trained, nn.Module) else [trained]:
        if group == "matrices" and weight.ndim != 2:
            raise ValueError(f"the group `matrices` cannot take a tensor of shape {tuple(weight.shape)}")
        setattr(weight, _CHOICES, choices_for(weight) | {k: v for k, v in given.items() if v is not None})
        # torch's own way to copy a parameter would drop its attributes. Python's keeps them.
        weight.__deepcopy__ = None  # type: ignore[assignment, method-assign]
    return trained


def choices_for(weight: Tensor) -> dict[str, Any]:
    return getattr(weight, _CHOICES, {})


def group_by_shape(name: str, weight: Tensor) -> ParameterGroup:
    """The group of a weight for which none was chosen."""
    if weight.ndim < 2:
        return "scalars" if weight.ndim == 0 else "norms"
    if name.startswith("blocks."):
        return "matrices" if weight.ndim == 2 else "norms"
    return "stream_tables" if name.startswith("stream_tables.") else "embeddings"


class OwnOptimiser(NamedTuple):
    """A plugin's optimiser, with the keyword arguments that its settings give. One of them is `lr`."""

    kind: type[torch.optim.Optimizer]
    arguments: Mapping[str, Any]


class Training(NamedTuple):
    """How one weight is trained. The learning rate is that at the schedule's peak."""

    group: ParameterGroup
    optimiser: str
    lr: float
    weight_decay: float


def training_of(
    name: str, weight: Tensor, settings: OptimSettings, own: OwnOptimiser | None = None
) -> Training:
    chosen = choices_for(weight)
    group = chosen.get("group") or group_by_shape(name, weight)
    taken = getattr(own and own.kind, "groups", ["matrices"] if settings.name == "muon" else [group])
    optimiser = settings.name if group in taken else "adamw"
    lr = own.arguments["lr"] if own and group in taken else getattr(settings, f"{optimiser}_lr")
    lr *= (settings.scalar_lr_factor if group == "scalars" else 1) * chosen.get("lr_factor", 1)
    decays = {
        "matrices": settings.matrix_decay,
        "embeddings": settings.embedding_decay,
        "stream_tables": settings.stream_table_decay,
    }
    if own and group in taken and "weight_decay" in own.arguments:
        decays = dict.fromkeys(decays, own.arguments["weight_decay"])
    # SGD adds its weight decay to the gradient, and values that are meant for AdamW would swamp that.
    decay = 0.0 if optimiser == "sgd" else decays.get(group, 0.0)
    return Training(group, optimiser, lr, chosen.get("weight_decay", decay))


class Optimisers:
    """The optimisers of a model that keeps its blocks in `blocks`, stepped as one."""

    def __init__(
        self,
        model: nn.Module,
        settings: OptimSettings,
        muon_dtype: torch.dtype | None = None,
        own: OwnOptimiser | None = None,
    ) -> None:
        if not own and settings.name not in BUILT_IN_OPTIMISERS:
            raise ValueError(f"the optimiser {settings.name!r} needs its plugin")
        self.weights, self.clip = dict(model.named_parameters()), settings.clip
        betas = settings.adamw_beta1, settings.adamw_beta2
        kinds: dict[str, Callable[..., torch.optim.Optimizer]] = {
            "muon": partial(
                Muon,
                lr=settings.muon_lr,
                momentum=settings.muon_momentum,
                nesterov=settings.muon_nesterov,
                steps=settings.newton_schulz_steps,
                dtype=muon_dtype,
            ),
            "adamw": partial(torch.optim.AdamW, betas=betas, fused=True),
            "sgd": partial(torch.optim.SGD, momentum=settings.sgd_momentum),
        }
        if own:
            kinds[settings.name] = partial(own.kind, **own.arguments)
        alike: dict[Training, list[Tensor]] = {}
        for name, weight in self.weights.items():
            alike.setdefault(training_of(name, weight, settings, own), []).append(weight)
        groups = defaultdict(list)
        for (_, optimiser, lr, decay), weights in alike.items():
            groups[optimiser].append({"params": weights, "lr": lr, "peak": lr, "weight_decay": decay})
        parts = {name: kind(groups[name]) for name, kind in kinds.items() if name in groups}
        self.parts, self._own = list(parts.values()), parts.get(settings.name) if own else None

    def step(self, factor: float = 1.0) -> Tensor:
        """Clips, steps at `factor` times the peak learning rates, and zeroes the gradients.

        Returns the gradient's norm before clipping.
        """
        norm = nn.utils.clip_grad_norm_(self.weights.values(), self.clip, foreach=True)
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = factor * group["peak"]
            part.step()
            part.zero_grad()
        return norm

    def own_numbers(self) -> dict[str, object]:
        """The numbers that a plugin's optimiser keeps as attributes, which no checkpoint has."""
        attributes = vars(self._own or self).items()
        return {key: value for key, value in attributes if isinstance(value, int | float)}

    def _part_of(self, weight: Tensor) -> torch.optim.Optimizer:
        for part in self.parts:
            if any(weight is own for group in part.param_groups for own in group["params"]):
                return part
        raise KeyError("no optimiser trains this weight")

    def state_of(self, weight: Tensor) -> dict[str, Tensor]:
        """The optimiser's own state of one weight, not a copy. It is empty before the first step."""
        return self._part_of(weight).state[weight]  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Tensor]:
        """A flat dict by weight name, which safetensors can store and which ignores the groups' order."""
        state = {
            f"{name}:{key}": value
            for name, weight in self.weights.items()
            if self._part_of(weight) is not self._own
            for key, value in self.state_of(weight).items()
        }
        if self._own:  # Its state may hold numbers and lists too, so it is stored as torch serialises it.
            torch.save(self._own.state_dict(), file := io.BytesIO())
            state["plugin"] = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for full_key, value in state.items():
            if self._own and full_key == "plugin":
                file = io.BytesIO(value.numpy().tobytes())
                self._own.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
            else:
                name, key = full_key.split(":")
                self.state_of(self.weights[name])[key] = value.to(self.weights[name].device, copy=True)
