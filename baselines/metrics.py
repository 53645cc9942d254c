"""Numbers that a plugin logs for each layer at every validation, such as the entropy of attention."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import isfunction
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from baselines.model import GPT, Block


@dataclass(frozen=True)
class Layer:
    """One block's part in a forward pass. The streams are by name, x first, and are (batch, time, width)."""

    index: int
    block: Block
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]

    def attention_weights(self) -> Tensor:
        """The softmax weights of the block's first attention call: (batch, heads, query, key)."""
        attention, points = self.block.attention, []
        # Under lookahead, attention is not called at x, so the block runs again to show where it is.
        with attention.register_forward_pre_hook(lambda _, arguments: points.append(arguments[0].clone())):
            self.block(*(stream.clone() for stream in self.inputs.values()))
        if not points:
            raise ValueError(f"the rule does not call attention in layer {self.index}, so return None there")
        return attention.weights(points[0])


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
    with torch.compiler.set_stance("force_eager"):
        # The streams are copied, because a rule may update them in place.
        states = (
            {name: stream.clone() for name, stream in zip(["x", *model.starts], streams, strict=True)}
            for streams in model.streams(tokens)
        )
        for index, (block, (inputs, outputs)) in enumerate(zip(model.blocks, pairwise(states), strict=True)):
            assert isinstance(block, Block)
            layer = Layer(index, block, inputs, outputs)
            for name, function in metrics.items():
                value = function(layer)
                values[name].append(None if value is None else float(value))
    return {name: found for name, found in values.items() if any(value is not None for value in found)}
