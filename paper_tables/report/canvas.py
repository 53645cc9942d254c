"""The frame of every figure: one column wide, with a title, panels, axis labels and a legend that never overlap.

Lengths are in inches. The margins are computed here because matplotlib's automatic layout is slow: it draws a
figure several times.
"""

import io
import math
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, MaxNLocator, SymmetricalLogLocator

from paper_tables.report.page import RenderedFigure
from paper_tables.report.style import Style

FONT, SMALL_FONT = 7, 6.5
RC: dict[Any, Any] = {
    "font.size": FONT,
    "legend.fontsize": SMALL_FONT,
    "lines.linewidth": 1.0,
    "lines.markersize": 3,
    "lines.markeredgewidth": 0.7,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,  # A $ in a user's name is text.
}
# Starting from matplotlib's defaults stops a user's matplotlibrc from changing the figures.
in_our_style = matplotlib.style.context(["default", RC])
GUIDE: Style = {"color": "#888888", "linewidth": 0.6, "zorder": 0}

WIDTH, EDGE, RIGHT = 3.25, 0.04, 0.17
TEXT_LINE, PANEL, BETWEEN = 0.125, 1.2, 0.26
X_TICKS, Y_TICKS, LEGEND_HANDLE, LABEL_GAP = 0.25, 0.52, 0.42, 0.06
DPI = 200

# A final gap of 0.005 nats must be visible, which we take to mean 3% of the axis away from zero.
SMALL_GAP, VISIBLE_SHARE = 0.005, 0.03
LINEAR_GAPS = 0.01
LOG_SCALE = f"log scale beyond ±{LINEAR_GAPS}"


class Canvas:
    """A column of panels. They have a y label each, or share a single one."""

    def __init__(
        self,
        title: str,
        x_label: str,
        y_labels: Sequence[str],
        legend: Sequence[tuple[str, Style]] = (),
        *,
        panels: int = 1,
        height: float = PANEL,
        margins: tuple[float, float] | None = None,
        note: str = "",
    ) -> None:
        tall = panels * height + (panels - 1) * BETWEEN
        title, x_label, note = (wrapped(text, WIDTH - 2 * EDGE) for text in (title, x_label, note))
        y_labels = [wrapped(label, tall / len(y_labels) + 0.1) for label in y_labels]
        left, right = margins or (EDGE + max(map(text_height, y_labels)) + Y_TICKS, RIGHT)
        names = [wrapped(name, WIDTH - LEGEND_HANDLE - 4 * EDGE, SMALL_FONT) for name, _ in legend]
        columns = 2 if all(text_width(name, SMALL_FONT) + LEGEND_HANDLE < WIDTH / 2 for name in names) else 1
        legend_height = TEXT_LINE * math.ceil(sum(len(name.splitlines()) for name in names) / columns)
        note_height = text_height(note) + EDGE * bool(note)
        top = 0.1 + text_height(title)
        bottom = X_TICKS + text_height(x_label) + EDGE + legend_height + note_height + EDGE
        total = top + tall + bottom

        self.figure = Figure(figsize=(WIDTH, total))
        self.panels: list[Axes] = []
        for below in reversed(range(panels)):
            y = bottom + below * (height + BETWEEN)
            box = left / WIDTH, y / total, (WIDTH - left - right) / WIDTH, height / total
            self.panels.append(self.figure.add_axes(box))
        for panel in self.panels:
            panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
            panel.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 4, 5, 10]))
        for below, label in enumerate(reversed(y_labels)):
            y = bottom + (below + 0.5) * (tall + BETWEEN) / len(y_labels) - BETWEEN / 2
            self._write(EDGE, y, label, rotation=90, va="center", ha="left", ma="center")
        self._write(WIDTH / 2, total - EDGE, title, ha="center", va="top")
        # The label is centred under the panel, unless it would then run off the figure.
        centre = min((left + WIDTH - right) / 2, WIDTH - EDGE - text_width(x_label) / 2)
        self._write(centre, bottom - X_TICKS, x_label, ha="center", va="top")
        self._write(WIDTH / 2, EDGE, note, ha="center", va="bottom", fontsize=SMALL_FONT)
        if legend:
            self.figure.legend(
                [Line2D([], [], **style) for _, style in legend],
                names,
                loc="lower center",
                bbox_to_anchor=(0.5, (EDGE + note_height) / total),
                ncols=columns,
                frameon=False,
                handlelength=2.8,
                labelspacing=0.35,
                columnspacing=1,
                borderpad=0,
                borderaxespad=0,
            )

    def _write(self, x: float, y: float, text: str, **options: Any) -> None:
        self.figure.text(x / WIDTH, y / self.figure.get_figheight(), text, **options)

    def render(self, name: str, caption: str, dpi: int = DPI) -> RenderedFigure:
        for panel in self.panels:
            _hide_crowded_labels(panel)
        # Without dates and versions in the files, the same results give the same bytes.
        png, pdf = io.BytesIO(), io.BytesIO()
        self.figure.savefig(png, format="png", dpi=dpi, metadata={"Software": None})
        self.figure.savefig(
            pdf, format="pdf", metadata=dict.fromkeys(("CreationDate", "Creator", "Producer"))
        )
        return RenderedFigure(name, caption, png.getvalue(), pdf.getvalue())


def _hide_crowded_labels(panel: Axes) -> None:
    """Labels that touch would read as one number, as −0.01 and 0 do as −0.010. The one nearer to zero stays."""
    low, high = panel.get_xlim()
    kept: list[tuple[float, float]] = []
    for value, label in sorted(
        zip(panel.get_xticks(), panel.get_xticklabels(), strict=True), key=lambda tick: abs(tick[0])
    ):
        x = panel.transData.transform((value, 0))[0] / panel.figure.dpi
        reach = (text_width(label.get_text()) + LABEL_GAP) / 2
        if any(abs(x - other) < reach + other_reach for other, other_reach in kept):
            label.set_visible(False)
        elif low <= value <= high:
            kept.append((x, reach))


@cache
def text_width(text: str, size: float = FONT) -> float:
    font = FontProperties(size=size)
    lines = (text_to_path.get_text_width_height_descent(line, font, False) for line in text.splitlines())
    return max((points / 72 for points, _, _ in lines), default=0)


def text_height(text: str) -> float:
    return TEXT_LINE * len(text.splitlines())


def wrapped(text: str, width: float, size: float = FONT) -> str:
    """The text, broken into lines that are at most `width` wide."""
    text = " ".join(text.splitlines())
    lines, letters = text, len(text)
    while text_width(lines, size) > width:
        letters -= 1
        lines = textwrap.fill(text, letters, break_on_hyphens=False)
    return lines


def unbroken(text: str) -> str:
    return text.replace(" ", "\N{NO-BREAK SPACE}")


def needs_log_scale(final_gaps: Iterable[float], shown: Iterable[float]) -> bool:
    """Whether a linear axis that holds all of `shown` would leave a small final gap too close to zero to see."""
    values = [0, *shown]
    smallest = max(SMALL_GAP, min(map(abs, final_gaps), default=math.inf))
    return smallest < VISIBLE_SHARE * (max(values) - min(values))


def use_log_scale(axis: Axis) -> None:
    """Makes a gap axis linear near zero and logarithmic beyond, in both directions."""
    assert axis.axes is not None
    set_scale = axis.axes.set_xscale if axis is axis.axes.xaxis else axis.axes.set_yscale
    set_scale("symlog", linthresh=LINEAR_GAPS, linscale=0.5)
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}".replace("-", "−")))
    axis.set_minor_locator(SymmetricalLogLocator(linthresh=LINEAR_GAPS, base=10, subs=range(2, 10)))
