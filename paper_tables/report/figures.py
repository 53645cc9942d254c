"""Draws a report's figures. Those that span comparison groups are here, and the rest are in group_figures.py."""

from collections.abc import Iterable, Sequence
from itertools import cycle

from matplotlib.path import Path
from matplotlib.ticker import LogLocator, NullFormatter

from paper_tables.judging.checks import Check, GapCheck, MultiplierCheck, compared
from paper_tables.judging.comparisons import flags, paired_gaps
from paper_tables.judging.speedups import Speedup, frontier, length_of, series_of
from paper_tables.judging.study import Arm, ComparisonGroup, Study
from paper_tables.names import LOSS_TITLES
from paper_tables.report.canvas import (
    GUIDE,
    NO_MARKERS,
    ONLY_MARKERS,
    Canvas,
    Point,
    RenderedFigure,
    Style,
    Styles,
    in_our_style,
    interval_plot,
)
from paper_tables.report.formats import file_stem
from paper_tables.report.group_figures import GroupFigures, flag_sentence
from paper_tables.report.tables import UNIT, interval_sentence
from paper_tables.table import format_number, grouped, join_distinct

MOST_FINAL_GAPS = 16  # With more rows than this, the first figure leaves teleportation to its own section.


LENGTH_LOOKS: list[Style] = [{"linestyle": line} for line in ("-", "--", ":", "-.")]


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
            timed = ((one.on, one.off, one.logs[clock]) for one in found if clock in one.logs)
            if points := [Point(on, *log.as_ratio, flags(on, off, titled=True)) for on, off, log in timed]:
                canvas = self._plot(points, f"Speed-up over the rule alone, in {unit}", centre=1, row=0.14)
                caption = f"Speed-up over the rule alone, in {unit}. Right of the line is faster."
                figures.append(canvas.render(f"speedup-{unit}", caption + _explanation(points)))
        return figures

    @in_our_style
    def scaling(self, checks: Sequence[MultiplierCheck]) -> list[RenderedFigure]:
        """Two figures for each curve of the baseline: loss against compute, and the multiplier against size."""
        figures = []
        for curve, same in (ladders := grouped(checks, lambda check: check.curve)).items():
            group = series_of(curve[0])[0].group(curve[0].across.axes)
            title = "" if self.study.results.report.titles is False else group.label
            for name, draw in (("loss", self._loss_by_compute), ("multiplier", self._multipliers)):
                canvas, caption = draw(sorted(same, key=lambda check: check.flops), title)
                apart = (*group, curve[0].label) if len(ladders) > 1 else ()
                figures.append(canvas.render(file_stem("scaling", name, *apart), caption, dpi=400))
        return figures

    def _ladder_canvas(
        self,
        title: str,
        x_label: str,
        y_label: str,
        arms: Iterable[Arm],
        more: Iterable[tuple[str, Style]] = (),
    ) -> Canvas:
        legend = [(same[0].title, self.styles.of(same[0])) for same in grouped(arms, series_of).values()]
        canvas = Canvas(title, x_label, [y_label], [*legend, *more], height=1.7)
        canvas.panels[0].set_xscale("log")
        axis = canvas.panels[0].xaxis
        axis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.set_major_formatter(lambda value, _: f"{value:.0e}".replace("e+0", "e").replace("+", ""))
        axis.set_minor_formatter(NullFormatter())
        return canvas

    def _loss_by_compute(self, checks: Sequence[MultiplierCheck], title: str) -> tuple[Canvas, str]:
        arms, loss = [*checks[0].curve, *(check.arm for check in checks)], checks[0].metric or ""
        canvas = self._ladder_canvas(title, "Training compute (FLOPs)", f"{LOSS_TITLES[loss]} {UNIT}", arms)
        for same in grouped(arms, series_of).values():
            best = frontier(same, loss)
            for drawn, look in ((best, NO_MARKERS), (same, ONLY_MARKERS)):
                points = [arm.flops or 0 for arm in drawn], [arm.mean(loss) or 0 for arm in drawn]
                canvas.panels[0].plot(*points, **self.styles.of(same[0]) | look)
        return canvas, (
            f"{LOSS_TITLES[loss]} against training compute. Each point is one size and length, as a mean over "
            "seeds. A line joins an arm's points that no cheaper one beats."
        )

    def _multipliers(self, checks: Sequence[MultiplierCheck], title: str) -> tuple[Canvas, str]:
        # All arms of a size stand at the baseline's parameters, so that extra ones do not look like a larger size.
        sizes = {arm.key[:3]: arm.mean("parameters") for arm in checks[0].curve}
        has_sizes = all(sizes.get(check.arm.key[:3]) for check in checks) and len(set(sizes.values())) > 1
        x_label = "Size (parameters of the baseline)" if has_sizes else "Training compute (FLOPs)"
        # Against size, an arm has a line for each length.
        lengths = list(dict.fromkeys(length_of(check.arm) for check in checks if check.measured))
        looks = dict(zip(lengths * (len(lengths) > 1), cycle(LENGTH_LOOKS), strict=False))
        more = ((str(length), look | {"color": "#555555"}) for length, look in looks.items())
        canvas = self._ladder_canvas(
            title, x_label, "Compute multiplier", (check.arm for check in checks), more
        )
        (panel,), series = canvas.panels, grouped(checks, lambda check: series_of(check.arm))
        for index, same in enumerate(series.values()):
            aside, style = 1.03 ** (index - (len(series) - 1) / 2), self.styles.of(same[0].arm)
            places = {one: aside * ((has_sizes and sizes[one.arm.key[:3]]) or one.flops) for one in same}
            measured = (check for check in same if check.measured)
            for length, line in grouped(measured, lambda check: length_of(check.arm)).items():
                look = style | looks.get(length, {})
                panel.plot([places[one] for one in line], [one.measured or 0 for one in line], **look)
            for check, x in places.items():
                if check.measured:
                    panel.plot((x, x), (check.low or 0, check.high or 0), color=style["color"], linewidth=0.7)
                else:
                    up, bound = 1 if check.low else -1, check.low or check.high or 0
                    arrow = Path([(0, 0), (0, up), (-0.25, 0.6 * up), (0.25, 0.6 * up), (0, up)])
                    panel.plot(x, bound, marker=arrow, markersize=18, color=style["color"])
        panel.axhline(1, **GUIDE)
        panel.set_yscale("log")
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        panel.yaxis.set_major_formatter("{x:g}×")
        panel.yaxis.set_minor_formatter(NullFormatter())
        caption = "How many times the FLOPs the baseline needs for an arm's loss. Above 1 is a gain."
        caption += " A bar is a 95% interval."
        if not all(check.measured for check in checks):
            caption += " An arrow is only a bound, as that loss lies beyond those that the baseline reached."
        return canvas, caption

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
