"""How every figure looks: one column wide, with a colour for each template and a line for each splitting."""

import io
import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from paper_tables.names import TEMPLATES, split_rule
from paper_tables.report.page import RenderedFigure
from paper_tables.study import Arm

# Colour-blind-safe colours, from the palettes of Okabe and Ito and of Paul Tol.
COLOURS = dict(zip(TEMPLATES, ("#000000", "#0072B2", "#D55E00"), strict=True))
MORE_COLOURS = ("#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933", "#332288", "#888888")
LINES = {"lie-trotter": "-", "euler": "--", "strang": "-.", "": ":"}
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
GUIDE: dict[str, Any] = {"color": "#888888", "linewidth": 0.6, "zorder": 0}
RC: dict[Any, Any] = {
    "font.size": 7,
    "axes.titlesize": 7,
    "legend.fontsize": 6,
    "lines.linewidth": 1.0,
    "lines.markersize": 3,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,  # A $ in a user's name is text.
}

# Lengths are in inches. Margins are fixed because automatic layout is slow: it draws a figure several times.
WIDTH, LEFT, RIGHT = 3.25, 0.64, 0.17
TITLE_LINE, PANEL, BETWEEN, AXIS_LABELS, LEGEND_ROW = 0.13, 1.3, 0.26, 0.42, 0.125
LETTERS_PER_LEGEND_ROW = 48
DPI = 200


class Styles:
    """Colours and markers, chosen once for a report so that an arm looks the same in all figures."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        others = sorted({split_rule(arm.first.rule)[0] for arm in arms} - set(COLOURS))
        self._colours = COLOURS | dict(zip(others, cycle(MORE_COLOURS)))
        tags = sorted({(arm.first.control, arm.version) for arm in arms} - {("", "")})
        self._markers = dict(zip(tags, cycle(MARKERS)))

    def colour(self, rule: str) -> str:
        return self._colours[split_rule(rule)[0]]

    def line(self, arm: Arm) -> dict[str, Any]:
        """A control keeps its rule's colour and line, and adds a marker."""
        run = arm.first
        marker = self._markers.get((run.control, arm.version), "")
        return {"color": self.colour(run.rule), "linestyle": LINES[split_rule(run.rule)[1]], "marker": marker}

    def point(self, rule: str) -> dict[str, Any]:
        """A point has no line style, so Euler rules get hollow points instead."""
        colour = self.colour(rule)
        fill = "white" if split_rule(rule)[1] == "euler" else colour
        return {"color": colour, "marker": "o", "markerfacecolor": fill, "markersize": 4, "linestyle": ""}


class Canvas:
    """A figure with a title, a column of panels and one legend below them."""

    def __init__(
        self,
        title: str,
        legend: dict[str, dict[str, Any]],
        panels: int = 1,
        height: float = PANEL,
        left: float = LEFT,
    ) -> None:
        columns = 2 if 2 * max(map(len, legend), default=0) <= LETTERS_PER_LEGEND_ROW else 1
        top = 0.12 + TITLE_LINE * len(title.splitlines())
        bottom = AXIS_LABELS + LEGEND_ROW * math.ceil(len(legend) / columns) + 0.05 * bool(legend)
        total = top + panels * height + (panels - 1) * BETWEEN + bottom
        self.figure = Figure(figsize=(WIDTH, total))
        margins = {
            "left": left / WIDTH,
            "right": 1 - RIGHT / WIDTH,
            "top": 1 - top / total,
            "bottom": bottom / total,
        }
        grid = self.figure.subplots(panels, squeeze=False, gridspec_kw=margins | {"hspace": BETWEEN / height})
        self.panels: list[Axes] = list(grid[:, 0])
        for panel in self.panels:
            panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            panel.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            # Labels sit at the figure's edge, so that they line up and long tick labels cannot push them off.
            panel.yaxis.set_label_coords((0.16 - left) / (WIDTH - left - RIGHT), 0.5)
        self.figure.text(0.5, 1 - 0.05 / total, title, ha="center", va="top")
        if legend:
            handles = [Line2D([], [], **style) for style in legend.values()]
            self.figure.legend(
                handles,
                list(legend),
                loc="lower center",
                ncols=columns,
                frameon=False,
                handlelength=2.8,
                borderpad=0,
            )

    def render(self, name: str, caption: str) -> RenderedFigure:
        # Without dates and versions in the files, the same results give the same bytes.
        png, pdf = io.BytesIO(), io.BytesIO()
        self.figure.savefig(png, format="png", dpi=DPI, metadata={"Software": None})
        self.figure.savefig(
            pdf, format="pdf", metadata=dict.fromkeys(("CreationDate", "Creator", "Producer"))
        )
        return RenderedFigure(name, caption, png.getvalue(), pdf.getvalue())
