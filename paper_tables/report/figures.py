"""Draws a report's figures. Those that span comparison groups are here, and the rest are in group_figures.py."""

from collections.abc import Sequence

from paper_tables.judging.checks import Check, GapCheck, compared
from paper_tables.judging.comparisons import Speedup, flags, paired_gaps
from paper_tables.judging.study import ComparisonGroup, Study
from paper_tables.names import LOSS_TITLES
from paper_tables.report.canvas import Canvas, Point, RenderedFigure, Styles, in_our_style, interval_plot
from paper_tables.report.group_figures import GroupFigures, flag_sentence
from paper_tables.report.tables import UNIT, interval_sentence
from paper_tables.table import format_number, join_distinct

MOST_FINAL_GAPS = 16  # With more rows than this, the first figure leaves teleportation to its own section.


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
        plain = [gap for gap in groups if gap.arm.key.teleport == "off"]
        is_cut = 0 < len(plain) < len(groups) and len(groups) > MOST_FINAL_GAPS
        if not (gaps := plain if is_cut else list(groups)):
            return None
        # The paper's gaps are measured from its own baseline, so they do not apply to any other.
        papers = {(c.arm.id, c.baseline.key, c.metric): c.expected for c in compared(GapCheck, checks)}
        points = []
        for gap in gaps:
            arm, mean, margin = gap.arm, gap.estimate.mean, gap.estimate.margin
            text = format_number(mean, signed=True), *([] if margin is None else [f"{margin:.4f}"])
            papers_gap = papers.get((arm.id, gap.baseline.key, gap.metric))
            flagged = flags(arm, gap.baseline, titled=True)
            points.append(Point(arm, mean, gap.estimate.interval, flagged, text, papers_gap))
        loss = join_distinct((LOSS_TITLES[gap.metric].lower() for gap in gaps), " or ").capitalize()
        baselines = join_distinct((groups[gap].baseline_name(titled=True) for gap in gaps), " or ")
        canvas = self._plot(points, f"{loss} minus that of {baselines} {UNIT}", centre=0, row=0.3)
        caption = f"{loss} minus that of {baselines}, on the same seed. Left of the line is better."
        if is_cut:
            caption += " Arms with teleportation are in the tables below."
        if all(gap.estimate.seeds == 1 for gap in gaps):
            caption += " One seed gives no interval, so these gaps may be noise."
        return canvas.render("final-gaps", caption + _explanation(points), dpi=400)

    @in_our_style
    def speedups(self, found: Sequence[Speedup]) -> list[RenderedFigure]:
        figures = []
        for clock, unit in {"step": "steps", "seconds": "time"}.items():
            timed = (each for each in found if clock in each.logs)
            points = [Point(one.on, *one.ratio(clock), flags(one.on, one.off, titled=True)) for one in timed]
            if points:
                canvas = self._plot(points, f"Speed-up over the rule alone, in {unit}", centre=1, row=0.14)
                caption = f"Speed-up over the rule alone, in {unit}. Right of the line is faster."
                figures.append(canvas.render(f"speedup-{unit}", caption + _explanation(points)))
        return figures

    def _plot(self, points: Sequence[Point], x_label: str, centre: float, row: float) -> Canvas:
        """Puts the points in the user's order, under a heading for each group."""
        by_arm = {point.arm.id: point for point in points}
        groups = [group for group in self.study.compared if any(arm.id in by_arm for arm in group.arms)]
        # Without titles, a heading stays if it tells groups apart or warns a reader who sees the paper's numbers.
        must_warn = any(point.published is not None for point in points) and not groups[0].at_paper_scale
        headed = self.study.results.report.titles is not False or len(groups) > 1 or must_warn
        rows: list[Point | str] = []
        for group in groups:
            rows += [group.title] if headed else []
            rows += [by_arm[arm.id]._replace(arm=arm) for arm in group.arms if arm.id in by_arm]
        return interval_plot(rows, x_label, self.styles, centre, row)


def _explanation(points: Sequence[Point]) -> str:
    intervals = interval_sentence((point.interval for point in points), "A bar")
    return intervals + flag_sentence((point.arm.title, point.flags) for point in points)
