"""All that a plugin file needs to define a rule or a metric, and the checks of what it defines. See `docs/rules.md`."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import isfunction
from itertools import pairwise
from typing import Any, get_args

import torch
from torch import Tensor

from baselines.model import GPT, Block
from baselines.registry import Scheme, register
from baselines.rule_info import Footprint, Start
from baselines.rules import (
    Oracle,
    Rule,
    Scalar,
    Sigmoid,
    Softplus,
    Splitting,
    Stateful,
    Streams,
    Template,
    layer_norm,
)
from baselines.settings import ModelSettings, Settings

__all__ = [
    "Layer",
    "Oracle",
    "Rule",
    "Scalar",
    "Settings",
    "Sigmoid",
    "Softplus",
    "Splitting",
    "Streams",
    "Template",
    "layer_norm",
    "metric",
    "register",
]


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


_VOCABULARY = 32
_CONTEXT = 6


class BrokenRule(Exception):
    pass


def footprint(
    core: type[Stateful], splitting: type[Splitting] | None, settings: Any, model: ModelSettings
) -> Footprint:
    scheme = Scheme(core, splitting, settings)
    calls: Counter[str] = Counter()

    def counting(name: str) -> Oracle:
        def oracle(x: Tensor) -> Tensor:
            calls[name] += 1
            return x

        return oracle

    def mean_calls(name: str) -> float:
        whole, rest = divmod(calls[name], model.layers)
        return calls[name] / model.layers if rest else whole

    # A rule may call an oracle in some layers only.
    for layer in range(model.layers):
        rule = scheme.build(model.width, layer, model.layers)
        rule(counting("attention"), counting("mlp"), *torch.ones(1 + len(scheme.starts), 1, 2, model.width))
    tables = sum(start == "table" for start in scheme.starts.values())
    parameters = sum(p.numel() for p in rule.parameters())
    return Footprint(tables, parameters, mean_calls("attention"), mean_calls("mlp"))


def _tiny_model(scheme: Scheme, layers: int) -> tuple[GPT, Tensor]:
    """The model has the run's own depth, because a rule may behave differently in each layer."""
    model = GPT(ModelSettings(layers=layers, heads=2, width=16, context=_CONTEXT), _VOCABULARY, scheme)
    return model, torch.arange(2 * _CONTEXT).view(2, _CONTEXT)


def vet_metric(scheme: Scheme, name: str, metric: Metric, layers: int) -> None:
    """Raises if the metric fails on this rule, gives more than one number, or would change the losses."""
    model, tokens = _tiny_model(scheme, layers)
    before = {key: weight.clone() for key, weight in model.state_dict().items()}
    measure(model, {name: metric}, tokens)
    for key, weight in model.state_dict().items():
        if not torch.equal(weight, before[key]):
            raise BrokenRule(f"it changes {key}, and a metric must leave the weights as they are")


def vet(scheme: Scheme, layers: int, bf16: bool = False) -> None:
    """Raises if the rule cannot be trained, or if its loss would not mean what the others' does."""
    if wrong := [start for start in scheme.starts.values() if start not in get_args(Start)]:
        raise BrokenRule(f"a stream starts from 'table', 'shared', 'zero' or 'one', not {wrong[0]!r}")
    model, tokens = _tiny_model(scheme, layers)
    _check_streams(model, 1 + len(scheme.starts))
    _check_gradients(model, tokens, bf16)
    with torch.no_grad():
        # A gate that starts at zero could hide a look at later tokens, and would open during training.
        for name, weight in model.named_parameters():
            if ".rule." in name:
                weight.add_(0.1)
        _check_dependence(model.double(), tokens)


def _check_streams(model: GPT, count: int) -> None:
    block, x = model.blocks[0], torch.ones(2, _CONTEXT, model.settings.width)
    streams = block(*(x.clone() for _ in range(count)))
    if len(streams) != count or any(getattr(stream, "shape", None) != x.shape for stream in streams):
        raise BrokenRule(f"forward must return a tuple of {count} tensor(s) shaped like x, starting with x")


def _check_gradients(model: GPT, tokens: Tensor, bf16: bool) -> None:
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = model(tokens, tokens + 1)
    loss.backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    if not all(tensor.isfinite().all() for tensor in (loss, *gradients)):
        raise BrokenRule("the loss or a gradient is not finite at the start (look for a square root of zero)")
    for name, _ in model.blocks[0].named_parameters():
        unused = (block.get_parameter(name).grad is None for block in model.blocks)
        if not name.startswith("rule.") and all(unused):
            raise BrokenRule(f"no gradient reaches {name}: the rule must use both oracles")


def _check_dependence(model: GPT, tokens: Tensor) -> None:
    logits = model.logits(tokens)

    def same(other: Tensor, reference: Tensor) -> bool:
        return torch.allclose(other, reference, rtol=0, atol=1e-11)

    if not same(model.logits(tokens), logits):
        raise BrokenRule(
            "two passes over the same tokens differ: a rule must keep no state and use no randomness"
        )
    for position in range(1, _CONTEXT):
        changed = tokens.clone()
        changed[:, position:] += _VOCABULARY // 2
        if not same(model.logits(changed)[:, :position], logits[:, :position]):
            raise BrokenRule("it is not causal: a later token changes the prediction at an earlier one")
    if not same(model.logits(tokens[:1]), logits[:1]):
        raise BrokenRule(
            "one sequence of a batch changes another, so the loss would depend on the micro-batch"
        )
