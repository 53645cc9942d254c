"""Draws a report's figures. Those that span settings are here, and the rest are in setting_figures.py."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.transforms import blended_transform_factory

from paper_tables.checks import Check
from paper_tables.names import BEST
from paper_tables.paper import Band
from paper_tables.report.page import RenderedFigure
from paper_tables.report.setting_figures import SettingFigures
from paper_tables.report.style import GUIDE, RC, WIDTH, Canvas, Styles
from paper_tables.speedup import Speedup
from paper_tables.study import Setting, Study, arm_label, grouped

# Starting from matplotlib's defaults stops a user's matplotlibrc from changing the figures.
in_our_style = matplotlib.style.context(["default", RC])
ROW = 0.125  # Inches for each row of a figure of estimates.
LETTER = 0.045  # Inches for each letter of a row's label.


class Point(NamedTuple):
    label: str
    rule: str
    value: float
    interval: tuple[float, float] | None


Row = Point | str  # A string is a heading.


class Figures:
    def __init__(self, study: Study, baseline: str) -> None:
        self.study, self.baseline, self.styles = study, baseline, Styles(study.arms)

    @in_our_style
    def of_setting(self, setting: Setting) -> list[RenderedFigure]:
        return list(SettingFigures(self.study, setting, self.styles, self.baseline).all())

    @in_our_style
    def against_paper(self, checks: Sequence[Check], bands: dict[str, Band]) -> list[RenderedFigure]:
        """Draws only comparable runs, so that a miniature never appears beside the paper's numbers."""
        figures = []
        for kind, quantity in {"gap": "gap to the baseline", "level": "best validation loss"}.items():
            of_kind = [check for check in checks if (check.kind, check.metric) == (kind, BEST)]
            judged = [check for check in of_kind if check.difference is not None]
            if not judged:
                continue
            rows: list[Row] = []
            for setting, each in grouped(judged, lambda check: check.setting).items():
                rows += [setting, *(_check_row(check) for check in each)]
            canvas = self._interval_plot(rows, centre=0, x_label=f"Ours − paper's {quantity}")
            for width in (bands[kind].match, bands[kind].close):
                canvas.panels[0].axvspan(-width, width, color="#000000", alpha=0.06, lw=0, zorder=0)
            caption = (
                f"Our {quantity} minus the paper's. A point in the darker band is a match, and one in the "
                "lighter band is close. Bars are 95% t intervals over seeds."
            )
            figures.append(canvas.render(f"paper-{kind}s", caption))
        return figures

    @in_our_style
    def speedups(self, found: Sequence[Speedup]) -> list[RenderedFigure]:
        figures = []
        for clock, unit in {"step": "steps", "seconds": "time"}.items():
            rows: list[Row] = []
            timed = [speedup for speedup in found if clock in speedup.ratios]
            for setting, each in grouped(timed, lambda speedup: speedup.setting).items():
                rows += [setting.title, *(_speedup_row(speedup, clock) for speedup in each)]
            if rows:
                canvas = self._interval_plot(rows, centre=1, x_label=f"Speed-up in {unit}")
                caption = (
                    f"Speed-up from teleportation in {unit}, with 95% intervals. Right of the line is faster."
                )
                figures.append(canvas.render(f"speedup-{unit}", caption))
        return figures

    def _interval_plot(self, rows: list[Row], centre: float, x_label: str) -> Canvas:
        """A point with its interval on each row, under a heading for each setting."""
        longest = max(len(row.label) for row in rows if isinstance(row, Point))
        label_width = min(0.2 + LETTER * longest, WIDTH / 2 + 0.3)
        canvas = Canvas(title="", legend={}, height=ROW * (len(rows) + 0.5), left=label_width)
        (panel,) = canvas.panels
        at_row = blended_transform_factory(canvas.figure.transFigure, panel.transData)
        for y, row in enumerate(rows):
            if isinstance(row, str):
                heading: dict[str, Any] = {"fontweight": "bold", "bbox": {"color": "white", "pad": 0.5}}
                panel.text(0.015, y, row, transform=at_row, va="center", fontsize=5.5, **heading)
                continue
            panel.text(0.035, y, row.label, transform=at_row, va="center", fontsize=6)
            if row.interval:
                panel.plot(row.interval, (y, y), color=self.styles.colour(row.rule))
            panel.plot(row.value, y, **self.styles.point(row.rule))
        panel.axvline(centre, **GUIDE)
        panel.set(ylim=(len(rows) - 0.25, -0.75), yticks=[], xlabel=x_label)
        panel.spines["left"].set_visible(False)
        return canvas


def _check_row(check: Check) -> Point:
    value, margin = check.difference or 0.0, check.margin
    interval = None if margin is None else (value - margin, value + margin)
    return Point(check.arm, check.rule or "", value, interval)


def _speedup_row(speedup: Speedup, clock: str) -> Point:
    run, ratio = speedup.on.first, speedup.ratios[clock]
    # Every row has teleportation on, so the label leaves that out.
    label = arm_label(run.rule, None, run.control, speedup.on.version)
    return Point(label, run.rule, ratio.mean, ratio.interval)
