"""A figure with a row for each estimate: its arm's name, a point and an interval, under a heading for each setting."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.transforms import blended_transform_factory

from paper_tables.report.canvas import (
    EDGE,
    GUIDE,
    RIGHT,
    SMALL_FONT,
    TEXT_LINE,
    WIDTH,
    Canvas,
    text_height,
    text_width,
    unbroken,
    use_log_scale,
    wrapped,
)
from paper_tables.report.style import Style, Styles
from paper_tables.report.wording import DAGGER, FLAGGED
from paper_tables.study import OTHER_PROTOCOL, Arm, Setting, grouped

PUBLISHED: Style = {
    "color": "#777777",
    "marker": "|",
    "markersize": 9,
    "markeredgewidth": 1.5,
    "linestyle": "",
}
WIDEST_NAME, PAD, ROW = 1.35, 0.08, 0.14
TALLEST = 3.2  # Rows move closer together until they fit into this height, or their names would touch.


class Point(NamedTuple):
    setting: Setting
    arm: Arm
    value: float
    interval: tuple[float, float] | None
    flags: str
    label: str = ""  # Takes the place of the arm's title.
    text: str = ""  # Written at the end of the row.
    published: float | None = None  # The paper's value.

    @property
    def name(self) -> str:
        return self.label or self.arm.title

    @property
    def extent(self) -> list[float]:
        return [x for x in (self.value, self.published, *(self.interval or ())) if x is not None]


def interval_plot(
    points: Sequence[Point],
    x_label: str,
    styles: Styles,
    titles: bool,
    *,
    centre: float = 0,
    log_scale: bool = False,
    row_height: float = ROW,
) -> Canvas:
    by_setting = grouped(points, lambda point: point.setting)
    beside_paper = any(point.published is not None for point in points)
    # Without titles, a heading stays if it tells settings apart or warns a reader who sees the paper's numbers.
    headed = titles or len(by_setting) > 1 or (beside_paper and not points[0].setting.at_paper_scale)
    rows: list[tuple[str, Point | None]] = []
    for setting, each in by_setting.items():
        if headed:
            title = setting.title.replace(OTHER_PROTOCOL, unbroken(OTHER_PROTOCOL))
            rows.append((wrapped(title, 0.85 * WIDTH, SMALL_FONT), None))  # Bold letters are wider.
        for point in sorted(each, key=lambda point: point.setting.arms.index(point.arm)):
            name = point.name + unbroken(DAGGER) * bool(point.flags)
            rows.append((wrapped(name, WIDEST_NAME, SMALL_FONT), point))
    heights = [max(min(row_height, TALLEST / len(rows)), text_height(name) + 0.015) for name, _ in rows]
    # A number's ± goes under it if the rows are tall enough. Otherwise only the bar shows it.
    lines = 2 if min(row_height, TALLEST / len(rows)) >= 2 * TEXT_LINE else 1
    numbers = {point: "\n± ".join(point.text.split(" ± ")[:lines]) for point in points}
    left = EDGE + PAD + max(text_width(name, SMALL_FONT) for name, point in rows if point)
    right = max(RIGHT, EDGE + PAD + max(text_width(number, SMALL_FONT) for number in numbers.values()))
    canvas = Canvas(
        "",
        x_label,
        [],
        [("The paper's gap", PUBLISHED)] if beside_paper else [],
        height=sum(heights),
        margins=(left, right),
        note=FLAGGED if any(point.flags for point in points) else "",
    )
    (panel,) = canvas.panels
    if log_scale:
        use_log_scale(panel.xaxis)
    at_row = blended_transform_factory(canvas.figure.transFigure, panel.transData)
    text: dict[str, Any] = {"transform": at_row, "va": "center", "fontsize": SMALL_FONT}
    for index, (name, row) in enumerate(rows):
        y = sum(heights[:index]) + heights[index] / 2
        if row is None:
            panel.text(EDGE / WIDTH, y, name, fontweight="bold", bbox={"color": "white", "pad": 1}, **text)
            continue
        style = styles.of(row.arm)
        panel.text(EDGE / WIDTH, y, name, **text)
        panel.text(1 - EDGE / WIDTH, y, numbers[row], ha="right", **text)
        panel.axhline(y, color="#eeeeee", linewidth=0.5, zorder=0)
        if row.published is not None:
            panel.plot(row.published, y, **PUBLISHED)
        if row.interval:
            panel.plot(row.interval, (y, y), color=style["color"])
        panel.plot(row.value, y, markersize=4, **style)
    panel.axvline(centre, ymax=1 - headed * heights[0] / sum(heights), **GUIDE)
    panel.margins(x=0.08)
    panel.set(ylim=(sum(heights), 0), yticks=[])
    panel.spines["left"].set_visible(False)
    if not log_scale:
        panel.locator_params(axis="x", nbins=4, steps=[1, 2, 4, 5, 10])
    return canvas
