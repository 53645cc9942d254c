"""Draws a report's figures. Those that span settings are here, and the rest are in setting_figures.py."""

from collections.abc import Sequence
from typing import Any

from paper_tables.checks import Check, compared
from paper_tables.gaps import Gap, paired_gaps
from paper_tables.names import BASELINE, BEST, LOSS_TITLES, rule_title
from paper_tables.pairing import flags
from paper_tables.paper import Band
from paper_tables.report.canvas import DPI, LOG_SCALE, Canvas, in_our_style, needs_log_scale, unbroken
from paper_tables.report.interval_plot import Point, interval_plot
from paper_tables.report.page import RenderedFigure
from paper_tables.report.setting_figures import SettingFigures
from paper_tables.report.style import Styles
from paper_tables.report.sweep_figures import sweep_figures
from paper_tables.report.tuning import swept_settings
from paper_tables.report.wording import (
    UNIT,
    baseline_title,
    flag_sentence,
    interval_sentence,
    without_teleport_in,
)
from paper_tables.speedup import Speedup
from paper_tables.study import Arm, Setting, Study
from paper_tables.table import join_distinct

MOST_FINAL_GAPS = 16  # With more rows than this, the first figure leaves teleportation to its own section.


class Figures:
    def __init__(self, study: Study) -> None:
        self.study, self.swept = study, swept_settings(study)
        self.styles = Styles([arm for setting in (*study.compared, *self.swept) for arm in setting.arms])
        self._arms = {_subject(arm): (setting, arm) for setting in study.compared for arm in setting.arms}

    @in_our_style
    def of_setting(self, setting: Setting) -> list[RenderedFigure]:
        return list(SettingFigures(self.study, setting, self.styles).all())

    @in_our_style
    def of_sweeps(self) -> list[RenderedFigure]:
        drawers = (SettingFigures(self.study, setting, self.styles) for setting in self.swept)
        return [figure for draw in drawers for figure in sweep_figures(draw)]

    @in_our_style
    def final_gaps(self, checks: Sequence[Check]) -> RenderedFigure | None:
        """Each arm's gap to the baseline, with the paper's gap where the two may be compared."""
        gaps = [(setting, gap) for setting in self.study.compared for gap in paired_gaps(setting)]
        plain = [(setting, gap) for setting, gap in gaps if gap.arm.first.teleport == "off"]
        is_cut = 0 < len(plain) < len(gaps) and len(gaps) > MOST_FINAL_GAPS
        gaps = plain if is_cut else gaps
        if not gaps:
            return None
        published = {(_subject(check), check.metric): check.expected for check in compared(checks, "gap")}
        points = [self._gap_point(setting, gap, published) for setting, gap in gaps]
        loss = join_distinct((LOSS_TITLES[gap.metric].lower() for _, gap in gaps), " or ").capitalize()
        baseline = join_distinct((baseline_title(setting) for setting, _ in gaps), " or ")
        quantity = f"{loss} minus that of {baseline}"
        log_scale = needs_log_scale(
            (point.value for point in points), (x for point in points for x in point.extent)
        )
        unit = UNIT.replace(")", f", {LOG_SCALE})") if log_scale else UNIT
        canvas = self._plot(points, f"{quantity} {unbroken(unit)}", log_scale=log_scale, row_height=0.3)
        caption = f"{quantity}, on the same seed. Left of the line is better."
        if is_cut:
            caption += " Arms with teleportation are in the tables below."
        if all(gap.estimate.seeds == 1 for _, gap in gaps):
            caption += " One seed gives no interval, so these gaps may be noise."
        return canvas.render("final-gaps", caption + _explanation(points), dpi=2 * DPI)

    def _gap_point(
        self, setting: Setting, gap: Gap, published: dict[tuple[tuple[str, ...], str | None], float | None]
    ) -> Point:
        arm, value = gap.arm, gap.estimate.mean
        # The paper's gaps are measured from its own baseline, so they do not apply to any other.
        applies = _subject(gap.baseline)[:-1] == (arm.first.setting, BASELINE, "off", "")
        return Point(
            setting,
            arm,
            value,
            _around(value, gap.estimate.margin),
            gap.flags,
            text=gap.text,
            published=published.get((_subject(arm), gap.metric)) if applies else None,
        )

    @in_our_style
    def against_paper(self, checks: Sequence[Check], bands: dict[str, Band]) -> list[RenderedFigure]:
        """Draws only comparable runs, so that a miniature never appears beside the paper's numbers."""
        quantities = {"gap": f"gap to {rule_title(BASELINE)}", "level": "best validation loss"}
        figures = []
        for kind, quantity in quantities.items():
            points = [
                Point(*self._arms[_subject(check)], value, _around(value, check.margin), check.flags or "")
                for check in checks
                if (check.kind, check.metric) == (kind, BEST) and (value := check.difference) is not None
            ]
            if not points:
                continue
            canvas = self._plot(points, f"Our {quantity} minus the paper's {unbroken(UNIT)}")
            for width in (bands[kind].match, bands[kind].close):
                canvas.panels[0].axvspan(-width, width, color="#000000", alpha=0.06, lw=0, zorder=0)
            caption = (
                f"Our {quantity} minus the paper's. A point in the darker band is a match, and one in the "
                "lighter band is close."
            )
            figures.append(canvas.render(f"paper-{kind}s", caption + _explanation(points)))
        return figures

    @in_our_style
    def speedups(self, found: Sequence[Speedup]) -> list[RenderedFigure]:
        figures, all_teleport = [], all(each.on.first.teleport == "on" for each in found)
        for clock, unit in {"step": "steps", "seconds": "time"}.items():
            points = []
            for each in found:
                if ratio := each.ratios.get(clock):
                    setting, arm = self._arms[_subject(each.on)]
                    label = without_teleport_in(arm.title) if all_teleport else arm.title
                    points.append(
                        Point(setting, arm, ratio.mean, ratio.interval, flags(each.on, each.off), label)
                    )
            if points:
                quantity = "Speed-up from teleportation" if all_teleport else "Speed-up over the rule alone"
                canvas = self._plot(points, f"{quantity}, in {unit}", centre=1)
                caption = f"{quantity} in {unit}. Right of the line is faster."
                figures.append(canvas.render(f"speedup-{unit}", caption + _explanation(points)))
        return figures

    def _plot(self, points: Sequence[Point], x_label: str, **options: Any) -> Canvas:
        return interval_plot(points, x_label, self.styles, self.study.results.report.titles, **options)


def _subject(of: Arm | Check) -> tuple[str, ...]:
    """What an arm shares with the checks that are about it."""
    if isinstance(of, Check):
        return of.setting, of.rule or "", of.teleport or "", of.control or "", of.version or ""
    return of.first.setting, of.first.rule, of.first.teleport, of.first.control, of.version


def _around(value: float, margin: float | None) -> tuple[float, float] | None:
    return None if margin is None else (value - margin, value + margin)


def _explanation(points: Sequence[Point]) -> str:
    intervals = interval_sentence((point.interval for point in points), "A bar")
    return intervals + flag_sentence((point.name, point.flags) for point in points)
