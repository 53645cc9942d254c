"""Rules and optimisers by name. Every template pairs with every splitting, as `TEMPLATE-SPLITTING`."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from baselines.optimisers import choices_for, train_as
from baselines.rivals import RIVALS
from baselines.rule_info import Start
from baselines.rules import (
    BUILT_IN_PARTS,
    REPLACEABLE,
    Part,
    Rule,
    Scalar,
    Splitting,
    Stateful,
    Template,
)
from baselines.settings import BUILT_IN_OPTIMISERS, PLACE, ModelSettings, Place, Settings

Marked = TypeVar("Marked", bound=type)
Parts = tuple[type[Stateful], type[Splitting] | None]  # A whole rule, or a template with its splitting.
_NAME_ATTRIBUTE = "registered_as"
# A 16 × 16 matrix is the largest tensor that counts as a few coefficients.
MOST_COEFFICIENTS = 256


def _marker(decorator: str, name: str, *bases: type) -> Callable[[Marked], Marked]:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise ValueError(f"{decorator} takes a name of lower-case letters, digits, - and _, not {name!r}")

    def mark(part: Marked) -> Marked:
        if not isinstance(part, type) or not issubclass(part, bases):
            raise TypeError(f"{part.__name__} must be a subclass of {' or '.join(b.__name__ for b in bases)}")
        setattr(part, _NAME_ATTRIBUTE, name)
        return part

    return mark


def register(name: str) -> Callable[[Marked], Marked]:
    """Gives a plugin's `Template`, `Splitting` or `Rule` the name that suites know it by."""
    return _marker("register", name, Template, Splitting, Rule)


def optimiser(name: str) -> Callable[[Marked], Marked]:
    """Makes a plugin's `torch.optim.Optimizer` a value of `optim.name`."""
    return _marker("optimiser", name, Optimizer)


@dataclass(frozen=True)
class Scheme:
    """A rule with its settings: all that a model needs to build its blocks."""

    core: type[Stateful]
    splitting: type[Splitting] | None
    settings: Settings

    @property
    def starts(self) -> Mapping[str, Start]:
        return self.core.starts(self.settings)

    def _new(self, model: ModelSettings, layer: int) -> Part:
        token = PLACE.set(Place(model, layer, model.layers))
        try:
            with torch.device("cpu"):  # There its initial values follow the seed.
                new: Callable[[], Any] = self.core.for_block(model.width, self.settings)
                return self.splitting(new) if self.splitting else new()
        finally:
            PLACE.reset(token)

    def build(self, model: ModelSettings, layer: int = 0) -> Part:
        """The rule of one block. Its coefficients train as scalars do, whatever shape they are kept in."""
        rule = self._new(model, layer)
        scalars = {w for part in rule.modules() if isinstance(part, Scalar) for w in part.parameters(False)}
        small = {name: w for name, w in rule.named_parameters() if w.ndim and w.numel() <= MOST_COEFFICIENTS}
        # A norm's weight is small too in a narrow model, but it grows with the width, and coefficients do not.
        grown = {name for name, weight in small.items() if model.width in weight.shape}
        with suppress(Exception), torch.random.fork_rng(devices=[]):  # The rule may insist on its width.
            wider = self._new(model.model_copy(update={"width": 2 * model.width}), layer) if small else rule
            grown = {name for name in small if wider.get_parameter(name).shape != small[name].shape}
        for weight in scalars | {weight for name, weight in small.items() if name not in grown}:
            train_as(weight, choices_for(weight).get("group", "scalars"))
        return rule


class Registry:
    """The built-in parts, and those that were added. It is not global, so plugins never leak between runs."""

    def __init__(self) -> None:
        self.parts: dict[str, type] = {**BUILT_IN_PARTS, **RIVALS}
        self.optimisers: dict[str, type[Optimizer]] = {}

    def add(self, namespace: Mapping[str, object]) -> list[type]:
        """Adds the classes in a module's namespace that were marked with a name, and returns them."""
        added = []
        for part in namespace.values():
            if isinstance(part, type) and _NAME_ATTRIBUTE in vars(part) and part not in added:
                name = getattr(part, _NAME_ATTRIBUTE)
                if issubclass(part, Optimizer):
                    is_taken = name in (*BUILT_IN_OPTIMISERS, *self.optimisers)
                    self.optimisers[name] = part
                else:
                    is_replaceable = self.parts.get(name) in (*REPLACEABLE, *RIVALS.values())
                    is_taken = name in (*self.parts, *self.rules()) and not is_replaceable
                    self.parts[name] = part
                if is_taken:
                    raise ValueError(f"the name {name!r} is taken; register {part.__name__} under another")
                added.append(part)
        return added

    def rules(self) -> dict[str, Parts]:
        # A template that takes a rival's name gives rules of other names, so the rival stays.
        rules: dict[str, Parts] = {name: (RIVALS[name], None) for name in RIVALS}
        for name, part in self.parts.items():
            if issubclass(part, Rule):
                rules[name] = (part, None)
            elif issubclass(part, Template):
                for other, splitting in self.parts.items():
                    if issubclass(splitting, Splitting):
                        rules[f"{name}-{other}"] = (part, splitting)
        return rules

    def scheme(self, rule: str, **settings: object) -> Scheme:
        rules = self.rules()
        if rule not in rules:
            raise ValueError(f"unknown rule {rule!r}; the rules are {', '.join(rules)}")
        core, splitting = rules[rule]
        return Scheme(core, splitting, core.Settings.model_validate(settings))


def scheme(rule: str, **settings: object) -> Scheme:
    """A built-in rule, such as `scheme("nesterov-lie-trotter", beta=0.9)`."""
    return Registry().scheme(rule, **settings)
