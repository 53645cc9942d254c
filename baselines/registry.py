"""Rules by name. Every template pairs with every splitting, as `TEMPLATE-SPLITTING`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from baselines.rule_info import Start
from baselines.rules import BUILT_IN_PARTS, REPLACEABLE, Rule, Splitting, Stateful, Template
from baselines.settings import Settings

Part = TypeVar("Part", bound=type[nn.Module])
_NAME_ATTRIBUTE = "registered_as"


def register(name: str) -> Callable[[Part], Part]:
    """Gives a plugin's `Template`, `Splitting` or `Rule` the name that suites know it by."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise ValueError(f"register takes a name of lower-case letters, digits, - and _, not {name!r}")

    def mark(part: Part) -> Part:
        if not issubclass(part, Template | Splitting | Rule):
            raise TypeError(f"{part.__name__} must be a subclass of Template, Splitting or Rule")
        setattr(part, _NAME_ATTRIBUTE, name)
        return part

    return mark


@dataclass(frozen=True)
class Scheme:
    """A rule with its settings: all that a model needs to build its blocks."""

    core: type[Stateful]
    splitting: type[Splitting] | None
    settings: Settings

    @property
    def starts(self) -> Mapping[str, Start]:
        return self.core.starts(self.settings)

    def build(self, width: int, layer: int = 0, layers: int = 1) -> nn.Module:
        new: Callable[[], Any] = self.core.for_block(width, self.settings)
        rule = self.splitting(new) if self.splitting else new()
        # The rule, and each of its steps, is told where in the model it is.
        for part in rule.modules():
            for name, value in (("layer", layer), ("layers", layers)):
                # A plugin may use the name for a module of its own.
                if isinstance(part, Stateful | Splitting) and not hasattr(part, name):
                    setattr(part, name, value)
        return rule


class Registry:
    """The built-in parts, and those that were added. It is not global, so plugins never leak between runs."""

    def __init__(self) -> None:
        self.parts = dict(BUILT_IN_PARTS)

    def add(self, namespace: Mapping[str, object]) -> list[type[nn.Module]]:
        """Adds the classes in a module's namespace that were marked with `register`, and returns them."""
        added = []
        for part in namespace.values():
            if isinstance(part, type) and _NAME_ATTRIBUTE in vars(part) and part not in added:
                name = getattr(part, _NAME_ATTRIBUTE)
                is_taken = name in self.parts or name in self.rules()
                if is_taken and self.parts.get(name) not in REPLACEABLE:
                    raise ValueError(f"the name {name!r} is taken; register {part.__name__} under another")
                self.parts[name] = part
                added.append(part)
        return added

    def rules(self) -> dict[str, tuple[type[Stateful], type[Splitting] | None]]:
        rules: dict[str, tuple[type[Stateful], type[Splitting] | None]] = {}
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
