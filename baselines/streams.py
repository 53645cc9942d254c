"""The interface of an update rule, and the parts that rules are made of.

A block carries x and any further streams, each (batch, time, width). An oracle maps one such tensor to
another. A rule maps the two oracles and the streams to new streams.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from baselines.norms import LayerNorm
from baselines.rule_info import Start, is_learned
from baselines.settings import Settings

Oracle = Callable[[Tensor], Tensor]
Streams = tuple[Tensor, ...]


class Stateful(nn.Module):
    """The base of templates and whole rules. Each declares its settings, and its streams other than x."""

    Settings: ClassVar[type[Settings]] = Settings
    streams: ClassVar[Mapping[str, Start]] = {}
    # The block's index, from 0, and the number of blocks. Both are set after `__init__`.
    layer: int
    layers: int

    def __init__(self, width: int, settings: Any) -> None:
        super().__init__()

    @classmethod
    def starts(cls, settings: Any) -> Mapping[str, Start]:
        """Override this where the streams depend on the settings."""
        return cls.streams

    @classmethod
    def for_block(cls, width: int, settings: Any) -> Callable[[], Self]:
        """Makes the instances of one block. Override this to let them share a part."""
        return partial(cls, width, settings)


class Template(Stateful):
    """One optimiser step with one oracle: `forward(oracle, x, *streams)` returns the new streams."""


class Rule(Stateful):
    """A whole block: `forward(attention, mlp, x, *streams)` returns the new streams."""


class Splitting(nn.Module):
    """A block made of a template's steps, called like a `Rule`. Each `new_step()` has its own scalars."""

    layer: int
    layers: int

    def __init__(self, new_step: Callable[[], Template]) -> None:
        super().__init__()


def place(rule: nn.Module, layer: int, layers: int) -> None:
    """Tells a block's rule, and each of its steps, where in the model it is."""
    for part in rule.modules():
        if isinstance(part, Stateful | Splitting):
            for name, value in (("layer", layer), ("layers", layers)):
                if not hasattr(part, name):  # A plugin may use the name for a module of its own.
                    setattr(part, name, value)


class Scalar(nn.Module):
    """A learned number. Calling it gives its value, which the report plots by layer."""

    raw: Tensor


class Sigmoid(Scalar):
    """A scalar between 0 and 1. One that starts at either end stays there."""

    def __init__(self, initial: float = 0.5) -> None:
        super().__init__()
        raw = torch.tensor(float(initial)).logit()
        self.raw = nn.Parameter(raw) if is_learned(initial) else nn.Buffer(raw, persistent=False)

    def forward(self) -> Tensor:
        return self.raw.sigmoid()


class Softplus(Scalar):
    """A positive scalar."""

    def __init__(self, initial: float = math.log(2)) -> None:
        super().__init__()
        self.raw = nn.Parameter(torch.tensor(initial + math.log(-math.expm1(-initial))))

    def forward(self) -> Tensor:
        return F.softplus(self.raw)


def layer_norm(width: int) -> nn.LayerNorm:
    return LayerNorm(width)
