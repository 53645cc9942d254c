"""How figures look: a frame that is one column wide, each arm's colour and marker, and how its lines are drawn.

Lengths are in inches. The margins are computed here because matplotlib's automatic layout is slow: it draws a
figure several times.
"""

import base64
import io
import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import is_color_like, to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation, blended_transform_factory
from numpy.typing import NDArray

from paper_tables.arms import NO_LABELS, Labels
from paper_tables.judging.study import Arm, Sweep
from paper_tables.names import OTHER_PROTOCOL, TEMPLATES, split_rule
from paper_tables.report.tables import UNIT
from paper_tables.table import TableError

Style = dict[str, Any]  # Keyword arguments of matplotlib's `plot`.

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
    "axes.formatter.limits": (-5, 8),  # A power of ten above a panel would touch the panel above.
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


# Colour-blind-safe colours, from the palettes of Okabe and Ito and of Paul Tol. Each has its own marker, so that a
# figure can also be read in grey.
PAPER_LOOKS = dict(zip(TEMPLATES, [("#000000", "o"), ("#0072b2", "s"), ("#d55e00", "^")], strict=True))
MORE_COLOURS = ("#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#999933", "#332288", "#888888")
MORE_MARKERS = ("D", "v", "P", "X", "p", "<", "h")  # One fewer than the colours, so that pairs repeat late.
LINES = {"euler": "--", "strang": "-."}

STILL_RUNNING: Style = {"linewidth": 0.5, "marker": ">", "markevery": [-1], "markersize": 4}
STILL_RUNNING |= {"markerfacecolor": "white", "fillstyle": "full"}
PUBLISHED: Style = {"color": "#777777", "marker": "|", "markersize": 9, "mew": 1.5, "linestyle": ""}
DAGGER, FLAGGED = " †", "† The comparison may be unfair."
WIDEST_NAME, PAD = 1.35, 0.08
TALLEST = 3.2  # Rows move closer together until they fit into this height, or their names would touch.
NO_MARKERS: Style = {"marker": ""}
ONLY_MARKERS: Style = {"linestyle": "", "zorder": 3}
MARKERS_PER_PANEL, MOST_MARKERS_PER_LINE = 24, 4
COINCIDE = 0.015  # Two points coincide if they are closer than this share of the panel's height.
ASIDE = 0.035  # In inches.
PLACES_ASIDE = 4  # A marker that moved further would look like a measurement at another layer.


@dataclass(frozen=True)
class RenderedFigure:
    name: str
    caption: str
    png: bytes
    pdf: bytes

    @property
    def data_url(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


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
            if max(map(abs, panel.get_ylim())) < 1e-4:  # A common power of ten would run into the title.
                panel.yaxis.set_major_formatter("{x:.2g}")
        # Without dates and versions in the files, the same results give the same bytes.
        png, pdf = io.BytesIO(), io.BytesIO()
        self.figure.savefig(png, format="png", dpi=dpi, metadata={"Software": None})
        undated = dict.fromkeys(("CreationDate", "Creator", "Producer"))
        self.figure.savefig(pdf, format="pdf", metadata=undated)
        return RenderedFigure(name, caption, png.getvalue(), pdf.getvalue())


def _hide_crowded_labels(panel: Axes) -> None:
    """Labels that touch would read as one number, as −0.01 and 0 do as −0.010. The one nearer to zero stays."""
    low, high = panel.get_xlim()
    kept: list[tuple[float, float]] = []
    ticks = zip(panel.get_xticks(), panel.get_xticklabels(), strict=True)
    for value, label in sorted(ticks, key=lambda tick: abs(tick[0])):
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
    for phrase in (UNIT, OTHER_PROTOCOL):
        text = text.replace(phrase, unbroken(phrase))
    lines, letters = text, len(text)
    while text_width(lines, size) > width:
        letters -= 1
        lines = textwrap.fill(text, letters, break_on_hyphens=False)
    return lines


def unbroken(text: str) -> str:
    return text.replace(" ", "\N{NO-BREAK SPACE}")


class Styles:
    """Colour and marker show the template, and the line shows the splitting. A control has a look of its own."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        for arm in arms:
            if arm.colour and not is_color_like(arm.colour):
                raise TableError(f"{arm.label}'s colour {arm.colour!r} is unknown. Write one like #0072b2.")
        # An arm with teleportation, and an arm's sweep, share the colour that the user gave the arm.
        self._chosen = {(arm.key.rule, _family(arm)): arm.colour for arm in reversed(arms) if arm.colour}
        taken = set(map(to_hex, self._chosen.values()))
        free = cycle([colour for colour in MORE_COLOURS if colour not in taken] or MORE_COLOURS)
        self._looks = {(template, NO_LABELS, NO_LABELS, ""): look for template, look in PAPER_LOOKS.items()}
        others = sorted(set(map(_family, arms)) - set(self._looks))
        self._looks |= dict(zip(others, zip(free, cycle(MORE_MARKERS)), strict=False))
        for family, (colour, marker) in self._looks.items():
            if colour in taken:
                self._looks[family] = next(free), marker

    def of(self, arm: Arm) -> Style:
        colour, marker = self._looks[_family(arm)]
        colour = arm.colour or self._chosen.get((arm.key.rule, _family(arm)), colour)
        splitting = split_rule(arm.key.rule)[1]
        # Only the figure of a sweep has an arm both with and without teleportation.
        is_dotted = isinstance(arm, Sweep) and arm.key.teleport == "on"
        return {
            "color": colour,
            "linestyle": ":" if is_dotted else LINES.get(splitting, "-"),
            "marker": marker,
            # A point has no line style, so the marker's filling shows the splitting too.
            "fillstyle": "left" if splitting == "strang" else "full",
            "markerfacecolor": "white" if splitting == "euler" else colour,
            "markerfacecoloralt": "white",
        }


def _family(arm: Arm) -> tuple[str, Labels, Labels, str]:
    """Arms of one family differ only in their splitting or in teleportation."""
    return split_rule(arm.key.rule)[0], arm.key.control, arm.across, arm.version


@dataclass(frozen=True, eq=False)
class Line:
    """An arm's finished seeds together, or one unfinished run."""

    arm: Arm
    seeds: pd.DataFrame  # A row for each x, and a column for each seed.
    unfinished: bool = False

    @property
    def x(self) -> NDArray[np.float64]:
        return self.seeds.index.to_numpy(dtype=float)

    @property
    def y(self) -> NDArray[np.float64]:
        return np.asarray(self.seeds.to_numpy(dtype=float).mean(axis=1))

    def after(self, x: float) -> "Line":
        return replace(self, seeds=self.seeds[self.x >= x])


def drawable(lines: Iterable[Line]) -> list[Line]:
    return [line for line in lines if not line.seeds.empty]


def draw_curves(panel: Axes, lines: Sequence[Line], styles: Styles) -> None:
    """Each line marks other measured points than the rest, so that it shows even where the lines coincide."""
    if all(len(line.x) == 1 and not line.unfinished for line in lines):
        draw_points(panel, lines, styles)
        return
    count = min(MOST_MARKERS_PER_LINE, max(1, MARKERS_PER_PANEL // len(lines)))
    last = max(line.x[-1] for line in lines)
    for index, line in enumerate(lines):
        style, x, y = styles.of(line.arm), line.x, line.y
        _draw_band(panel, line, style)
        panel.plot(x, y, **style | (STILL_RUNNING if line.unfinished else NO_MARKERS))
        shares = (np.arange(count) + (index + 0.5) / len(lines)) / count
        # An unfinished run has its markers as far apart as the others, so that they do not bury a short line.
        marked = x[0] + shares * ((last if line.unfinished else x[-1]) - x[0])
        measured = np.unique(abs(x[:, None] - marked[marked <= x[-1]]).argmin(0))
        panel.plot(x[measured], y[measured], **style | ONLY_MARKERS)


def draw_points(panel: Axes, lines: Sequence[Line], styles: Styles) -> None:
    """Marks every point. Where a line coincides with earlier ones, its markers move a little to the right."""
    near = COINCIDE * np.ptp(np.concatenate([line.y for line in lines]))
    shifts: dict[Line, int] = {}
    for line in lines:
        style, x, y = styles.of(line.arm), line.x, line.y
        _draw_band(panel, line, style)
        taken = {
            shift
            for other, shift in shifts.items()
            if np.allclose(np.interp(other.x, x, y), other.y, rtol=0, atol=near)
        }
        shifts[line] = min(set(range(len(lines))) - taken)
        aside = ScaledTranslation(ASIDE * (shifts[line] % PLACES_ASIDE), 0, panel.figure.dpi_scale_trans)
        panel.plot(x, y, **style | NO_MARKERS)
        panel.plot(x, y, transform=panel.transData + aside, clip_on=False, **style | ONLY_MARKERS)


def _draw_band(panel: Axes, line: Line, style: Style) -> None:
    if line.seeds.shape[1] > 1:
        lowest, highest = line.seeds.min(axis="columns"), line.seeds.max(axis="columns")
        # The band of a single point has no width, so it needs an outline.
        outline = 4 if len(line.x) == 1 else 0
        panel.fill_between(line.x, lowest, highest, color=style["color"], alpha=0.12, lw=outline)


class Point(NamedTuple):
    """A row of a figure: an arm's name, a point and an interval."""

    arm: Arm
    value: float
    interval: tuple[float, float] | None
    flags: str
    text: tuple[str, ...] = ()  # The number and its margin, which are written at the end of the row.
    published: float | None = None  # The paper's value.


def interval_plot(
    rows: Sequence[Point | str], x_label: str, styles: Styles, centre: float, row: float
) -> Canvas:
    """Each row is a point or a heading, and has the height `row` if there is room."""
    points, row = [each for each in rows if isinstance(each, Point)], min(row, TALLEST / len(rows))
    names = [
        wrapped(each, 0.85 * WIDTH, SMALL_FONT)  # Bold letters are wider.
        if isinstance(each, str)
        else wrapped(each.arm.title + unbroken(DAGGER) * bool(each.flags), WIDEST_NAME, SMALL_FONT)
        for each in rows
    ]
    heights = [max(row, text_height(name) + 0.015) for name in names]
    # A number's ± goes under it if the rows are tall enough. Otherwise only the bar shows it.
    numbers = {point: "\n± ".join(point.text[: 2 if row >= 2 * TEXT_LINE else 1]) for point in points}
    beside = (name for name, each in zip(names, rows, strict=True) if isinstance(each, Point))
    left = EDGE + PAD + max(text_width(name, SMALL_FONT) for name in beside)
    right = max(RIGHT, EDGE + PAD + max(text_width(number, SMALL_FONT) for number in numbers.values()))
    legend = [("The paper's gap", PUBLISHED)] if any(point.published is not None for point in points) else []
    note = FLAGGED if any(point.flags for point in points) else ""
    canvas = Canvas("", x_label, [], legend, height=sum(heights), margins=(left, right), note=note)
    (panel,) = canvas.panels
    at_row = blended_transform_factory(canvas.figure.transFigure, panel.transData)
    write = partial(panel.text, transform=at_row, va="center", fontsize=SMALL_FONT)
    for index, (name, each) in enumerate(zip(names, rows, strict=True)):
        y = sum(heights[:index]) + heights[index] / 2
        if isinstance(each, str):
            write(EDGE / WIDTH, y, name, fontweight="bold", bbox={"color": "white", "pad": 1})
            continue
        write(EDGE / WIDTH, y, name)
        write(1 - EDGE / WIDTH, y, numbers[each], ha="right")
        panel.axhline(y, color="#eeeeee", linewidth=0.5, zorder=0)
        if each.published is not None:
            panel.plot(each.published, y, **PUBLISHED)
        if each.interval:
            panel.plot(each.interval, (y, y), color=styles.of(each.arm)["color"])
        panel.plot(each.value, y, markersize=4, **styles.of(each.arm))
    panel.axvline(centre, ymax=1 - isinstance(rows[0], str) * heights[0] / sum(heights), **GUIDE)
    panel.margins(x=0.08)
    panel.set(ylim=(sum(heights), 0), yticks=[])
    panel.spines["left"].set_visible(False)
    panel.locator_params(axis="x", nbins=4, steps=[1, 2, 4, 5, 10])
    if centre:  # Zero always gets a tick, but 1 may not.
        low, high = panel.get_xlim()
        panel.set_xticks(sorted({centre, *(round(x, 12) for x in panel.get_xticks() if low <= x <= high)}))
    return canvas
