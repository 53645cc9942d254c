"""Finds the name, the colour and the place that a user's `ReportSettings` give to an arm.

An arm is given here by its axes, and by `across`, its value of the axis that is compared across.
"""

from collections.abc import Mapping, Sequence

from paper_tables.arm_names import ArmName, Axes, labels
from paper_tables.names import arm_label
from paper_tables.results import ReportSettings


class Presentation:
    def __init__(self, report: ReportSettings, arms: Sequence[Axes]) -> None:
        self.report, self.arms = report, arms
        texts = (*report.names, *report.colours, *report.order)
        self.parsed = {text: ArmName.parse(text, arms) for text in texts}

    def name(self, arm: Axes, across: str, version: str) -> str:
        """An arm without a name of its own takes those of its rule and its axis value, as in `Ours (wider)`.

        The name is empty if the user named none of these.
        """
        names = self.report.names
        if own := self._own(names, arm, across):
            return arm_label(own, None, None, version)
        changes = [*labels(arm["control"]), *labels(across)]
        if not names.keys() & {arm["rule"], *changes}:
            return ""
        renamed = ", ".join(names.get(label, label) for label in changes)
        return arm_label(names.get(arm["rule"], arm["rule"]), arm["teleport"], renamed, version)

    def colour(self, arm: Axes, across: str) -> str:
        """Across an axis, an arm without a colour of its own takes that of its rule or its axis value."""
        colours = self.report.colours
        shared = (colour for text, colour in colours.items() if across and self.parsed[text].matches(arm))
        return self._own(colours, arm, across) or next(shared, "")

    def place(self, arm: Axes) -> int:
        """An arm that the user's order leaves out follows its rule, or else comes last."""
        order = list(self.report.order)
        places = [place for place, text in enumerate(order) if self.parsed[text].matches(arm)]
        if not places and arm["rule"] in order:
            return order.index(arm["rule"])
        return min(places, default=len(order))

    def _own(self, by_name: Mapping[str, str], arm: Axes, across: str) -> str:
        """The value under a name that fits this arm, and no other arm that stands beside it."""
        for text, value in by_name.items():
            name = self.parsed[text]
            fitting = {
                (each["rule"], each["teleport"], each["control"]) for each in self.arms if name.matches(each)
            }
            if name.matches(arm) and name.variant == set(labels(across)) and len(fitting) == 1:
                return value
        return ""
