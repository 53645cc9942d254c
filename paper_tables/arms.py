"""What identifies an arm and a run, how a user names an arm, and which arm it is compared with.

An arm is the runs that differ only in their seed. The harness plans and watches runs with these same keys, so this
module loads no pandas.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, Field, StringConstraints

from paper_tables.names import BASELINE, DATASETS, RULES, SIZES, naturally, rank
from paper_tables.table import TableError, grouped, join_distinct, label


class Label(NamedTuple):
    """One value of an axis, such as `optim.name=muon`. The name of a variant or of a control has no axis."""

    axis: str
    value: str

    def __str__(self) -> str:
        return f"{self.axis}={self.value}" if self.axis else self.value


class Labels(tuple[Label, ...]):
    """A run's variant, its control or its swept values."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads the form that users type and that files store, such as `sgd, optim.adamw_betas=[0.9, 0.95]`."""
        found = (re.fullmatch(r"(?s)(?:([^=]+)=)?(.*)", part) for part in re.split(r", (?![^\[]*\])", text))
        return cls(Label(match[1] or "", match[2]) for match in found if match and text)

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self:
        """A user's own word may hold a comma or an =, and must give the same labels as when it is read back."""
        axes = ("" if axis in ("variant", "control") else axis for axis in values)
        typed = map(Label, axes, map(label, values.values()))
        return cls(part for each in typed for part in cls.parse(str(each)))

    def __str__(self) -> str:
        return ", ".join(map(str, self))

    @property
    def axes(self) -> set[str]:
        return {each.axis for each in self}


NO_LABELS = Labels()


class GroupKey(NamedTuple):
    """What the arms that are compared with each other share."""

    dataset: str
    size: str
    variant: Labels

    @property
    def label(self) -> str:
        """For example, `OpenWebText small [untied-head]`."""
        variant = f"[{self.variant}]" if self.variant else ""
        return " ".join(filter(None, (DATASETS.get(self.dataset, self.dataset), self.size, variant)))


class ArmKey(NamedTuple):
    dataset: str
    size: str
    variant: Labels  # The extra axes that all rules share.
    rule: str
    teleport: str
    control: Labels  # A change to this rule alone.

    def group(self, across: Collection[str] = ()) -> GroupKey:
        """Arms that are compared across some axes are in one group, whatever their values of those."""
        shared = Labels(each for each in self.variant if each.axis not in across)
        return GroupKey(self.dataset, self.size, shared)

    def label(self, across: Labels = NO_LABELS, names: Mapping[str, str] | None = None) -> str:
        """For example, `gd-euler +teleport (wider)`. `names` has other words for its rule and its labels."""
        words = map(str, (self.rule, *self.control, *across))
        rule, *changes = ((names or {}).get(word, word) for word in words)
        return rule + " +teleport" * (self.teleport == "on") + (f" ({', '.join(changes)})" if changes else "")

    def order(self) -> tuple[Any, ...]:
        """Arms are listed by this, which has the paper's names in the paper's order."""
        group = rank(self.dataset, DATASETS), rank(self.size, SIZES), naturally(str(self.variant))
        return *group, rank(self.rule, RULES), self.teleport, naturally(str(self.control))

    def words(self) -> dict[str, list[str]]:
        """The words by which --only can choose the arm, for each axis. The first is the one that fits best."""
        words = {axis: [str(value)] if value else [] for axis, value in self._asdict().items()}
        words["variant"] += map(str, self.variant)
        words["control"] += map(str, self.control or ["none"])
        return words


class RunKey(NamedTuple):
    """Identifies a run's row in the results, whatever its settings are."""

    arm: ArmKey
    seed: int
    # The values that a run of a sweep tries. Other runs have None, so a new best value replaces the old run.
    trial: Labels | None = None

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Self:
        """Reads an entry of an output folder's list, or a row of a table."""
        dataset, size, variant, rule, teleport, control = (str(row[column]) for column in ArmKey._fields)
        arm = ArmKey(dataset, size, Labels.parse(variant), rule, teleport, Labels.parse(control))
        return cls(arm, int(row["seed"]), Labels.parse(str(row["tuned"])) if row["tuning"] else None)

    def order(self) -> tuple[Any, ...]:
        return *self.arm.order(), self.trial is not None, str(self.trial), self.seed


def awaiting_seeds(runs: Sequence[tuple[RunKey, str]]) -> set[ArmKey]:
    """The arms that are being tuned and have no seeds yet, given each run's key and status.

    A folder lists an arm's seeds, and a search's next trials, only once the trials before them have ended.
    """
    tuned = {key.arm for key, status in runs if key.trial is not None and status == "done"}
    return tuned - {key.arm for key, _ in runs if key.trial is None}


def only_options(only: Mapping[str, Iterable[str]]) -> list[str]:
    """The words of a command that chooses these values of each axis."""
    return [word for axis, values in only.items() for word in ("--only", f"{axis}={','.join(values)}")]


# What a user asks of the results. The annotations are checked when these are read from a file.


def _known_colour(colour: str) -> str:
    # Pillow has the CSS names too, and loads far quicker than matplotlib.
    from PIL.ImageColor import colormap

    colour = colour.lower()
    if colour not in colormap and not re.fullmatch(r"#([0-9a-f]{3}){1,2}", colour):
        raise ValueError(f'{colour!r} is no colour: write "#rrggbb", or a CSS name such as "teal"')
    return colour


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


@dataclass(frozen=True)
class UserClaim:
    """A user's claim that the arm `better` has a lower validation loss than `than`, by at least `by` nats."""

    name: Text
    better: Text
    than: Text
    by: Annotated[float, Field(ge=0, strict=True, allow_inf_nan=False)] = 0.0
    comparisons: int = 1  # How many it makes in its whole suite, which --only may have cut down.

    def __post_init__(self) -> None:
        if self.better == self.than:
            raise TableError(f"`better` and `than` must be two different arms, but both are {self.than!r}")


@dataclass(frozen=True)
class ReportSettings:
    """How a user wants the results shown. None, or nothing, leaves the choice to the report."""

    baseline: Text | None = None
    names: dict[str, Text] = field(default_factory=dict)
    colours: dict[str, Annotated[Text, AfterValidator(_known_colour)]] = field(default_factory=dict)
    order: list[Text] = field(default_factory=list)
    titles: bool | None = None

    def updated(self, newer: "ReportSettings") -> "ReportSettings":
        """What `newer` says wins. Names and colours are replaced arm by arm."""
        names, colours = self.names | newer.names, self.colours | newer.colours
        titles = self.titles if newer.titles is None else newer.titles
        baseline, order = newer.baseline or self.baseline, newer.order or self.order
        return ReportSettings(baseline, names, colours, order, titles)


class ArmName(NamedTuple):
    """What a user's name asks of an arm. None allows any value, and `variant` has only the axes that were named."""

    rule: str | None
    control: Labels | None
    teleport: str | None
    variant: Labels

    def matches(self, arm: ArmKey) -> bool:
        return (
            self.rule in (None, arm.rule)
            and self.teleport in (None, arm.teleport)
            and (self.control is None or set(self.control) == set(arm.control))
            and set(self.variant).issubset(arm.variant)
        )

    def counterparts(self, arm: ArmKey, group: Iterable[ArmKey]) -> list[ArmKey]:
        """The arms of this name that are most like `arm`. If several rules have the name, those of its own rule."""
        others = list(filter(self.matches, group))
        if len({other.rule for other in others}) > 1:
            others = [other for other in others if other.rule == arm.rule]
        alike = grouped(
            others, lambda it: (it == arm, it.control == arm.control, it.teleport == arm.teleport)
        )
        return alike[max(alike)] if alike else []


class Arms:
    """The arms of a suite or of some results, as the user names, orders and compares them."""

    def __init__(self, keys: Iterable[ArmKey], report: ReportSettings) -> None:
        self.keys, self.report = sorted(set(keys), key=ArmKey.order), report
        self._rules = {BASELINE, *(arm.rule for arm in self.keys)}
        self._controls = {each for arm in self.keys for each in arm.control}
        self._variants = {each for arm in self.keys for each in arm.variant}
        self._by_control = grouped(self.keys, lambda arm: frozenset(arm.control))
        self._places = {arm: place for place, arm in enumerate(self.keys)}
        self.name = cache(self._parse)

    def matching(self, name: ArmName) -> list[ArmKey]:
        """A suite may have a thousand controls and as many claims, so a control's arms are looked up."""
        candidates = self.keys if name.control is None else self._by_control.get(frozenset(name.control), [])
        return list(filter(name.matches, candidates))

    def _parse(self, text: str) -> ArmName:
        """A name is RULE, CONTROL or RULE:CONTROL, and only the arms can tell which.

        The value of an axis, such as `optim.name=adamw`, may take the place of CONTROL. Without a rule, such a
        value names one arm of each rule.
        """
        rule, _, rest = (text, "", "") if text in self._rules else text.partition(":")
        if rule not in self._rules:
            rule, rest = "", text
        control, variant, teleport = [], [], None
        for each in Labels.parse(rest):
            as_variant = Label("", each.value) if each.axis == "variant" else each
            if each in (("teleport", "on"), ("teleport", "off")):
                teleport = each.value
            elif each not in self._controls and as_variant in self._variants:
                variant.append(as_variant)
            else:
                control.append(each)
        if not (rule or control):
            return ArmName(None, None, teleport, Labels(variant))
        name = ArmName(rule or None, Labels(control), teleport or "off", Labels(variant))
        # Some controls exist only with teleportation, and their name alone is enough.
        return name if teleport or self.matching(name) else name._replace(teleport="on")

    def require(self, text: str) -> None:
        """Raises a `TableError` unless the text names one of the arms."""
        name = self.name(text)
        rules = dict.fromkeys(arm.rule for arm in self.matching(name))
        if not (text and rules):
            names = (
                (f"{arm.rule}:{arm.control}" if arm.control else arm.rule, *arm.variant) for arm in self.keys
            )
            choices = join_distinct(str(choice) for each in names for choice in each)
            raise TableError(f"No run has the rule, control or axis value {text!r}. Choose among: {choices}.")
        if len(rules) > 1 and name.control and "" in name.control.axes:
            choices = join_distinct(f"{rule}:{text}" for rule in rules)
            raise TableError(f"Several rules have the control {text!r}. Choose among: {choices}.")

    def groups(self, across: Collection[str], keys: Iterable[ArmKey]) -> dict[GroupKey, list[ArmKey]]:
        """Each group has its arms in the user's order."""
        groups = grouped(keys, lambda arm: arm.group(across))
        return {key: sorted(arms, key=self._place) for key, arms in groups.items()}

    def compared(self, validations: Mapping[ArmKey, str]) -> Iterator[tuple[GroupKey, list[ArmKey], ArmName]]:
        """The groups in which gaps are measured, each with its arms and its baseline.

        `validations` says which validation tokens each arm has, as far as that is known.
        """
        baseline = self.name(self.report.baseline or BASELINE)
        for keys in grouped(self.keys, lambda arm: (arm.dataset, arm.size)).values():
            # If each variant has a single arm, as when one rule has several optimisers, the variants are compared.
            only_variants = not baseline.variant and 1 < len(keys) == len({arm.variant for arm in keys})
            if only_variants and len({validations.get(arm, "") for arm in keys} - {""}) <= 1:
                axes = {axis for arm in keys for axis in arm.variant.axes}
                ((group, arms),) = self.groups(axes, keys).items()
                first = next(arm for arm in (*filter(baseline.matches, arms), *arms) if arm.variant)
                yield group, arms, ArmName(first.rule, first.control, first.teleport, first.variant)
            else:
                yield from ((*group, baseline) for group in self.groups(baseline.variant.axes, keys).items())

    def claimed(self, claim: UserClaim) -> dict[GroupKey, list[ArmKey]]:
        """The groups in which a claim is judged, with only the arms that it names."""
        better, than = self.name(claim.better), self.name(claim.than)
        named = sorted({*self.matching(better), *self.matching(than)}, key=self._places.__getitem__)
        return self.groups(better.variant.axes | than.variant.axes, named)

    def count_comparisons(self, claim: UserClaim) -> int:
        than = self.name(claim.than)
        groups = (arms for arms in self.claimed(claim).values() if any(map(than.matches, arms)))
        return sum(not than.matches(arm) for arms in groups for arm in arms)

    def own_name(self, arm: ArmKey, across: Labels) -> str:
        """An arm without a name of its own takes those of its rule and its labels, as in `Ours (wider)`.

        `across` is its value of the axes that are compared across. The name is empty if the user named none of these.
        """
        renamed = arm.label(across, self.report.names)
        return self._own(self.report.names, arm, across) or ("" if renamed == arm.label(across) else renamed)

    def colour(self, arm: ArmKey, across: Labels) -> str:
        """Across an axis, an arm without a colour of its own takes that of its rule or its axis value."""
        colours = self.report.colours
        shared = (colour for text, colour in colours.items() if across and self.name(text).matches(arm))
        return self._own(colours, arm, across) or next(shared, "")

    def _own(self, by_name: Mapping[str, str], arm: ArmKey, across: Labels) -> str:
        """The value under a name that fits this arm, and no other arm that stands beside it."""
        for text, value in by_name.items():
            name = self.name(text)
            if name.matches(arm) and set(name.variant) == set(across):
                fitting = {(each.rule, each.teleport, each.control) for each in self.matching(name)}
                if len(fitting) == 1:
                    return value
        return ""

    def _place(self, arm: ArmKey) -> int:
        """An arm that the user's order leaves out follows its rule, or else comes last."""
        order = list(self.report.order)
        places = (place for place, text in enumerate(order) if self.name(text).matches(arm))
        return next(places, rank(arm.rule, order)[0])
