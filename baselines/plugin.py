"""All that a plugin file needs to define a rule, an optimiser or a metric. See `docs/rules.md`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import isfunction
from itertools import chain, count, pairwise
from typing import Any

import torch
from torch import Tensor

from baselines.kernels import Linear, blend, mix, weighted_sum
from baselines.model import GPT, Block
from baselines.optimisers import train_as
from baselines.oracles import MLP, Attention
from baselines.registry import optimiser, register
from baselines.rule_info import Start
from baselines.rules import (
    Oracle,
    Rule,
    Scalar,
    Sigmoid,
    Softplus,
    Splitting,
    Streams,
    Template,
    Unbounded,
    layer_norm,
)
from baselines.settings import Settings

__all__ = [
    "MLP",
    "Attention",
    "Layer",
    "Linear",
    "Oracle",
    "Rule",
    "Scalar",
    "Settings",
    "Sigmoid",
    "Softplus",
    "Splitting",
    "Start",
    "Streams",
    "Template",
    "Unbounded",
    "blend",
    "layer_norm",
    "metric",
    "mix",
    "optimiser",
    "register",
    "train_as",
    "weighted_sum",
]


@dataclass(frozen=True)
class Layer:
    """One block's part in a forward pass. The streams are by name, x first, and any that the rule added by number."""

    index: int
    block: Block
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]

    def attention_weights(self) -> Tensor:
        """The softmax weights of the block's first attention call: (batch, heads, query, key)."""
        softmax, calls = self.block.attention.softmax, []
        # Under lookahead, attention is not called at x, so the block runs again to show where it is.
        with softmax.register_forward_pre_hook(lambda _, qkv: calls.append(qkv[:2])):
            self.block(*(stream.clone() for stream in self.inputs.values()))
        if not calls:
            raise ValueError(f"the rule does not call attention in layer {self.index}, so return None there")
        return softmax.weights(*calls[0])


# A metric returns None for a layer or a rule that it does not apply to.
Metric = Callable[[Layer], Tensor | float | None]
_NAME_ATTRIBUTE = "logged_as"


def metric(name: str) -> Callable[[Metric], Metric]:
    """Marks a plugin's function of a `Layer`, whose value is logged under this name."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]{0,47}", name):
        raise ValueError(
            f"metric takes a name of at most 48 lower-case letters, digits, - and _, not {name!r}"
        )

    def mark(function: Metric) -> Metric:
        setattr(function, _NAME_ATTRIBUTE, name)
        return function

    return mark


def add_metrics(metrics: dict[str, Metric], namespace: Mapping[str, Any]) -> list[str]:
    """Adds the functions in a module's namespace that were marked with `metric`, and returns their names."""
    added = []
    for function in namespace.values():
        if isfunction(function) and (name := getattr(function, _NAME_ATTRIBUTE, None)):
            if metrics.setdefault(name, function) is not function:
                raise ValueError(f"the metric {name!r} is taken; give {function.__name__} another name")
            added.append(name)
    return added


@torch.no_grad()
def measure(model: GPT, metrics: Mapping[str, Metric], tokens: Tensor) -> dict[str, list[float | None]]:
    """Each metric's value in each layer, from a forward pass of its own, which training never sees."""
    values: dict[str, list[float | None]] = {name: [] for name in metrics}
    with model.uncompiled(), model.evaluating():
        # The streams are copied, because a rule may update them in place.
        states = (
            dict(zip(chain(["x"], model.starts, map(str, count())), map(torch.clone, streams), strict=False))
            for streams in model.streams(tokens)
        )
        for index, (block, (inputs, outputs)) in enumerate(zip(model.stack(), pairwise(states), strict=True)):
            layer = Layer(index, block, inputs, outputs)
            for name, function in metrics.items():
                value = function(layer)
                values[name].append(None if value is None else float(value))
    return {name: found for name, found in values.items() if any(value is not None for value in found)}
