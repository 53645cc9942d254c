"""Gives each arm a colour, a line style and a marker, which it keeps in all of a report's figures."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

from matplotlib.colors import is_color_like, to_hex

from paper_tables.errors import TableError
from paper_tables.names import TEMPLATES, split_rule
from paper_tables.study import Arm

# Colour-blind-safe colours, from the palettes of Okabe and Ito and of Paul Tol. Each has its own marker, so that a
# figure can also be read in grey.
PAPER_LOOKS = dict(zip(TEMPLATES, [("#000000", "o"), ("#0072b2", "s"), ("#d55e00", "^")], strict=True))
MORE_COLOURS = ("#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#999933", "#332288", "#888888")
MORE_MARKERS = ("D", "v", "P", "X", "p", "<", "h")  # One fewer than the colours, so that pairs repeat late.
LINES = {"euler": "--", "strang": "-."}

Style = dict[str, Any]  # Keyword arguments of matplotlib's `plot`.


class Styles:
    """Colour and marker show the template, and the line shows the splitting. A control has a look of its own."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        for arm in arms:
            if arm.colour and not is_color_like(arm.colour):
                raise TableError(f"{arm.label}'s colour {arm.colour!r} is unknown. Write one like #0072b2.")
        # An arm with teleportation, and an arm's sweep, share the colour that the user gave the arm.
        self._chosen = {(arm.first.rule, _family(arm)): arm.colour for arm in reversed(arms) if arm.colour}
        taken = set(map(to_hex, self._chosen.values()))
        free = cycle([colour for colour in MORE_COLOURS if colour not in taken] or MORE_COLOURS)
        self._looks = {(template, "", "", ""): look for template, look in PAPER_LOOKS.items()}
        others = sorted(set(map(_family, arms)) - set(self._looks))
        self._looks |= dict(zip(others, zip(free, cycle(MORE_MARKERS)), strict=False))
        for family, (colour, marker) in self._looks.items():
            if colour in taken:
                self._looks[family] = next(free), marker

    def of(self, arm: Arm) -> Style:
        colour, marker = self._looks[_family(arm)]
        colour = arm.colour or self._chosen.get((arm.first.rule, _family(arm)), colour)
        splitting = split_rule(arm.first.rule)[1]
        return {
            "color": colour,
            "linestyle": LINES.get(splitting, "-"),
            "marker": marker,
            # A point has no line style, so the marker's filling shows the splitting too.
            "fillstyle": "left" if splitting == "strang" else "full",
            "markerfacecolor": "white" if splitting == "euler" else colour,
            "markerfacecoloralt": "white",
        }


def _family(arm: Arm) -> tuple[str, str, str, str]:
    """Arms of one family differ only in their splitting or in teleportation."""
    return split_rule(arm.first.rule)[0], arm.first.control, arm.across, arm.version
