"""Checks and measures a rule that someone else wrote, on a tiny model."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from baselines.model import GPT
from baselines.registry import Scheme
from baselines.rule_info import Footprint
from baselines.settings import ModelSettings
from baselines.streams import Oracle, Splitting, Stateful

_VOCABULARY = 32
_CONTEXT = 6


class BrokenRule(Exception):
    pass


def footprint(
    core: type[Stateful], splitting: type[Splitting] | None, settings: Any, width: int
) -> Footprint:
    scheme = Scheme(core, splitting, settings)
    rule = scheme.build(width)
    calls: Counter[str] = Counter()

    def counting(name: str) -> Oracle:
        def oracle(x: Tensor) -> Tensor:
            calls[name] += 1
            return x

        return oracle

    rule(counting("attention"), counting("mlp"), *torch.ones(1 + len(scheme.starts), 1, 2, width))
    tables = sum(start == "table" for start in scheme.starts.values())
    return Footprint(tables, sum(p.numel() for p in rule.parameters()), calls["attention"], calls["mlp"])


def vet(scheme: Scheme, bf16: bool = False) -> None:
    """Raises if the rule cannot be trained, or if its loss would not mean what the others' does."""
    if wrong := {start for start in scheme.starts.values() if start not in ("table", "shared", "zero")}:
        raise BrokenRule(f"a stream starts from 'table', 'shared' or 'zero', not {wrong.pop()!r}")
    model = GPT(ModelSettings(layers=3, heads=2, width=16, context=_CONTEXT), _VOCABULARY, scheme)
    tokens = torch.arange(2 * _CONTEXT).view(2, _CONTEXT)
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
    if not all(
        t.isfinite().all() for t in [loss, *(p.grad for p in model.parameters() if p.grad is not None)]
    ):
        raise BrokenRule("the loss or a gradient is not finite at the start (look for a square root of zero)")
    for name, weight in model.blocks[0].named_parameters():
        if not name.startswith("rule.") and weight.grad is None:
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
