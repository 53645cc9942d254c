"""Draws a report's figures. Those that span comparison groups are here, and the rest are in group_figures.py."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.transforms import blended_transform_factory

from paper_tables.judging.checks import Check, GapCheck, NumberCheck, compared
from paper_tables.judging.comparisons import Speedup, flags, paired_gaps
from paper_tables.judging.study import Arm, ComparisonGroup, Study
from paper_tables.names import BASELINE, BEST, LOSS_TITLES, rule_title
from paper_tables.paper import Band
from paper_tables.report.canvas import (
    DPI,
    EDGE,
    GUIDE,
    LOG_SCALE,
    RIGHT,
    SMALL_FONT,
    TEXT_LINE,
    WIDTH,
    Canvas,
    RenderedFigure,
    Style,
    Styles,
    in_our_style,
    needs_log_scale,
    text_height,
    text_width,
    unbroken,
    use_log_scale,
    wrapped,
)
from paper_tables.report.group_figures import DAGGER, FLAGGED, GroupFigures, flag_sentence
from paper_tables.report.tables import UNIT, interval_sentence
from paper_tables.table import format_number, grouped, join_distinct

MOST_FINAL_GAPS = 16  # With more rows than this, the first figure leaves teleportation to its own section.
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
    """A row of a figure: an arm's name, a point and an interval."""

    arm: Arm
    value: float
    interval: tuple[float, float] | None
    flags: str
    text: tuple[str, ...] = ()  # The number and its margin, which are written at the end of the row.
    published: float | None = None  # The paper's value.


class Figures:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.styles = Styles([arm for group in (*study.compared, *study.swept) for arm in group.arms])

    @in_our_style
    def of_group(self, group: ComparisonGroup) -> list[RenderedFigure]:
        return list(GroupFigures(self.study, group, self.styles).all())

    @in_our_style
    def of_sweeps(self) -> list[RenderedFigure]:
        drawers = (GroupFigures(self.study, group, self.styles) for group in self.study.swept)
        return [figure for draw in drawers for figure in draw.of_sweeps()]

    @in_our_style
    def final_gaps(self, checks: Sequence[Check]) -> RenderedFigure | None:
        """Each arm's gap to the baseline, with the paper's gap where the two may be compared."""
        groups = {gap: group for group in self.study.compared for gap in paired_gaps(group)}
        gaps, plain = list(groups), [gap for gap in groups if gap.arm.key.teleport == "off"]
        is_cut = 0 < len(plain) < len(gaps) and len(gaps) > MOST_FINAL_GAPS
        if not (gaps := plain if is_cut else gaps):
            return None
        # The paper's gaps are measured from its own baseline, so they do not apply to any other.
        papers = {
            (c.arm.key, c.arm.version, c.baseline.key, c.metric): c.expected
            for c in compared(GapCheck, checks)
        }
        points = []
        for gap in gaps:
            arm, mean, margin = gap.arm, gap.estimate.mean, gap.estimate.margin
            text = (
                format_number(mean, signed=True),
                *([] if margin is None else [format_number(margin, digits=4)]),
            )
            papers_gap = papers.get((arm.key, arm.version, gap.baseline.key, gap.metric))
            flagged = flags(arm, gap.baseline, titled=True)
            points.append(Point(arm, mean, gap.estimate.interval, flagged, text, papers_gap))
        loss = join_distinct((LOSS_TITLES[gap.metric].lower() for gap in gaps), " or ").capitalize()
        baselines = join_distinct((groups[gap].baseline_name(titled=True) for gap in gaps), " or ")
        quantity = f"{loss} minus that of {baselines}"
        shown = (x for point in points for x in (point.value, point.published or 0, *(point.interval or ())))
        log_scale = needs_log_scale((point.value for point in points), shown)
        unit = unbroken(f"(nats per token, {LOG_SCALE})") if log_scale else UNIT
        canvas = self._plot(points, f"{quantity} {unit}", log_scale=log_scale, row_height=0.3)
        caption = f"{quantity}, on the same seed. Left of the line is better."
        if is_cut:
            caption += " Arms with teleportation are in the tables below."
        if all(gap.estimate.seeds == 1 for gap in gaps):
            caption += " One seed gives no interval, so these gaps may be noise."
        return canvas.render("final-gaps", caption + _explanation(points), dpi=2 * DPI)

    @in_our_style
    def against_paper(self, checks: Sequence[Check], bands: dict[str, Band]) -> list[RenderedFigure]:
        """Draws only comparable runs, so that a miniature never appears beside the paper's numbers."""
        quantities = {"gap": f"gap to {rule_title(BASELINE)}", "level": "best validation loss"}
        best, figures = (check for check in compared(NumberCheck, checks) if check.metric == BEST), []
        for kind, same in grouped(best, lambda check: check.kind).items():
            points = []
            for check in same:
                value, margin = check.difference or 0, check.margin
                flagged = flags(check.arm, check.baseline, titled=True) if isinstance(check, GapCheck) else ""
                points.append(
                    Point(
                        check.arm,
                        value,
                        None if margin is None else (value - margin, value + margin),
                        flagged,
                    )
                )
            quantity = f"Our {quantities[kind]} minus the paper's"
            canvas = self._plot(points, f"{quantity} {UNIT}")
            for width in (bands[kind].match, bands[kind].close):
                canvas.panels[0].axvspan(-width, width, color="#000000", alpha=0.06, lw=0, zorder=0)
            caption = (
                f"{quantity}. A point in the darker band is a match, and one in the lighter band is close."
            )
            figures.append(canvas.render(f"paper-{kind}s", caption + _explanation(points)))
        return figures

    @in_our_style
    def speedups(self, found: Sequence[Speedup]) -> list[RenderedFigure]:
        figures = []
        for clock, unit in {"step": "steps", "seconds": "time"}.items():
            timed = (each for each in found if clock in each.logs)
            if points := [
                Point(each.on, *each.ratio(clock), flags(each.on, each.off, titled=True)) for each in timed
            ]:
                canvas = self._plot(points, f"Speed-up over the rule alone, in {unit}", centre=1)
                caption = f"Speed-up over the rule alone, in {unit}. Right of the line is faster."
                figures.append(canvas.render(f"speedup-{unit}", caption + _explanation(points)))
        return figures

    def _plot(
        self,
        points: Sequence[Point],
        x_label: str,
        centre: float = 0,
        log_scale: bool = False,
        row_height: float = ROW,
    ) -> Canvas:
        """A row for each point, under a heading for each group."""
        by_arm = {(point.arm.key, point.arm.version): point for point in points}
        by_group = {
            group: [
                by_arm[key]._replace(arm=arm)
                for arm in group.arms
                if (key := (arm.key, arm.version)) in by_arm
            ]
            for group in self.study.compared
        }
        groups = [group for group in by_group if by_group[group]]
        beside_paper = any(point.published is not None for point in points)
        # Without titles, a heading stays if it tells groups apart or warns a reader who sees the paper's numbers.
        must_warn = beside_paper and not groups[0].at_paper_scale
        headed = self.study.results.report.titles is not False or len(groups) > 1 or must_warn
        rows: list[tuple[str, Point | None]] = []
        for group in groups:
            if headed:
                rows.append((wrapped(group.title, 0.85 * WIDTH, SMALL_FONT), None))  # Bold letters are wider.
            for point in by_group[group]:
                name = point.arm.title + unbroken(DAGGER) * bool(point.flags)
                rows.append((wrapped(name, WIDEST_NAME, SMALL_FONT), point))

        heights = [max(min(row_height, TALLEST / len(rows)), text_height(name) + 0.015) for name, _ in rows]
        # A number's ± goes under it if the rows are tall enough. Otherwise only the bar shows it.
        lines = 2 if min(row_height, TALLEST / len(rows)) >= 2 * TEXT_LINE else 1
        numbers = {point: "\n± ".join(point.text[:lines]) for _, point in rows if point}
        left = EDGE + PAD + max(text_width(name, SMALL_FONT) for name, point in rows if point)
        right = max(RIGHT, EDGE + PAD + max(text_width(number, SMALL_FONT) for number in numbers.values()))
        legend = [("The paper's gap", PUBLISHED)] if beside_paper else []
        note = FLAGGED if any(point.flags for point in points) else ""
        canvas = Canvas("", x_label, [], legend, height=sum(heights), margins=(left, right), note=note)
        (panel,) = canvas.panels
        if log_scale:
            use_log_scale(panel.xaxis)
        at_row = blended_transform_factory(canvas.figure.transFigure, panel.transData)
        text: dict[str, Any] = {"transform": at_row, "va": "center", "fontsize": SMALL_FONT}
        for index, (name, row) in enumerate(rows):
            y = sum(heights[:index]) + heights[index] / 2
            if row is None:
                panel.text(
                    EDGE / WIDTH, y, name, fontweight="bold", bbox={"color": "white", "pad": 1}, **text
                )
                continue
            style = self.styles.of(row.arm)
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


def _explanation(points: Sequence[Point]) -> str:
    intervals = interval_sentence((point.interval for point in points), "A bar")
    return intervals + flag_sentence((point.arm.title, point.flags) for point in points)
