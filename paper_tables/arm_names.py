"""How a user names an arm: in `--baseline`, in a claim, and in the report's names, colours and order.

A name is RULE, CONTROL or RULE:CONTROL. The value of an axis, such as `optim.name=adamw`, may take the place of
CONTROL. Without a rule, such a value names one arm of each rule.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from paper_tables.errors import TableError
from paper_tables.names import BASELINE
from paper_tables.table import join_distinct

Axes = Mapping[str, Any]  # A run's rule, teleport, control and variant.


@dataclass(frozen=True)
class ArmName:
    """What a name asks of a run. None allows any value, and `variant` has only the axes that were named."""

    rule: str | None
    control: frozenset[str] | None
    teleport: str | None
    variant: frozenset[str]

    @classmethod
    def parse(cls, text: str, runs: Sequence[Axes]) -> "ArmName":
        """Only the runs can tell whether a word is a rule, a control or a variant."""
        rules = {BASELINE, *(run["rule"] for run in runs)}
        rule, _, rest = (text, "", "") if text in rules else text.partition(":")
        if rule not in rules:
            rule, rest = "", text
        controls = {label for run in runs for label in labels(run["control"])}
        variants = {label for run in runs for label in labels(run["variant"])}
        control, variant, teleport = set(), set(), None
        for label in labels(rest):
            if label in ("teleport=on", "teleport=off"):
                teleport = label.removeprefix("teleport=")
            elif label not in controls and label.removeprefix("variant=") in variants:
                variant.add(label.removeprefix("variant="))
            else:
                control.add(label)
        if not (rule or control):
            return cls(None, None, teleport, frozenset(variant))
        name = cls(rule or None, frozenset(control), teleport or "off", frozenset(variant))
        # Some controls exist only with teleportation, and their name alone is enough.
        return name if teleport or any(map(name.matches, runs)) else replace(name, teleport="on")

    def matches(self, run: Axes) -> bool:
        return (
            self.rule in (None, run["rule"])
            and self.teleport in (None, run["teleport"])
            and self.control in (None, frozenset(labels(run["control"])))
            and self.variant.issubset(labels(run["variant"]))
        )

    @property
    def variant_axes(self) -> set[str]:
        return set(map(axis_of, self.variant))


def labels(text: str) -> list[str]:
    """Splits a variant or a control, such as `sgd, optim.adamw_betas=[0.9, 0.95]`, into a label for each axis."""
    return re.split(r", (?![^\[]*\])", text) if text else []


def axis_of(label: str) -> str:
    return label.partition("=")[0] if "=" in label else "variant"


def require_arm(text: str, runs: Sequence[Axes]) -> None:
    """Raises a `TableError` unless the text names an arm of these runs."""
    name = ArmName.parse(text, runs)
    rules = list(dict.fromkeys(run["rule"] for run in runs if name.matches(run)))
    if not (text and rules):
        choices = join_distinct(choice for run in runs for choice in _names_of(run))
        raise TableError(f"No run has the rule, control or axis value {text!r}. Choose among: {choices}.")
    if len(rules) > 1 and any("=" not in label for label in name.control or ()):
        choices = join_distinct(f"{rule}:{text}" for rule in rules)
        raise TableError(f"Several rules have the control {text!r}. Choose among: {choices}.")


def count_comparisons(better: str, than: str, runs: Sequence[Axes]) -> int:
    """How many arms of the name `better` have one of the name `than` in their data set, size and variant."""
    first, second = ArmName.parse(better, runs), ArmName.parse(than, runs)
    across = first.variant_axes | second.variant_axes

    def group(run: Axes) -> tuple[str, ...]:
        return (
            run["dataset"],
            run["size"],
            *(each for each in labels(run["variant"]) if axis_of(each) not in across),
        )

    groups = {group(run) for run in runs if second.matches(run)}
    arms = (run for run in runs if first.matches(run) and not second.matches(run) and group(run) in groups)
    return len({(*group(run), run["rule"], run["teleport"], run["control"], run["variant"]) for run in arms})


def _names_of(run: Axes) -> list[str]:
    return [":".join(filter(None, (run["rule"], run["control"]))), *labels(run["variant"])]
