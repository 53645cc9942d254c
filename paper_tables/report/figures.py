"""All figures of a report; here, those that span settings. Importing this module loads matplotlib."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.transforms import blended_transform_factory

from paper_tables.checks import Check
from paper_tables.names import BEST
from paper_tables.paper import Band
from paper_tables.report.page import Picture
from paper_tables.report.setting_figures import SettingFigures
from paper_tables.report.style import GUIDE, RC, WIDTH, Canvas, Styles
from paper_tables.speedup import Speedup
from paper_tables.study import Setting, Study, grouped

# On top of matplotlib's defaults, so that nobody's matplotlibrc changes the bytes.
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
    def of_setting(self, setting: Setting) -> list[Picture]:
        return list(SettingFigures(self.study, setting, self.styles, self.baseline).all())

    @in_our_style
    def against_paper(self, checks: Sequence[Check], bands: dict[str, Band]) -> list[Picture]:
        """Only what was judged is drawn, so a small run never appears beside the paper's numbers."""
        pictures = []
        for kind, quantity in {"gap": "gap to the baseline", "level": "best validation loss"}.items():
            judged = [c for c in checks if (c.kind, c.metric) == (kind, BEST) and c.difference is not None]
            if not judged:
                continue
            rows: list[Row] = []
            for setting, each in grouped(judged, lambda check: check.setting).items():
                rows += [setting, *(_check_row(check) for check in each)]
            canvas = self._forest(rows, centre=0, x_label=f"Ours − paper's {quantity}")
            for width in (bands[kind].match, bands[kind].close):
                canvas.panels[0].axvspan(-width, width, color="#000000", alpha=0.06, lw=0, zorder=0)
            caption = (
                f"Our {quantity} minus the paper's. The darker band is a match and the lighter is close."
            )
            pictures.append(
                canvas.picture(f"paper-{kind}s", f"{caption} Bars are 95% t intervals over seeds.")
            )
        return pictures

    @in_our_style
    def speedups(self, found: Sequence[Speedup]) -> list[Picture]:
        pictures = []
        for clock, unit in {"step": "steps", "seconds": "time"}.items():
            rows: list[Row] = []
            for setting, each in grouped(
                (s for s in found if clock in s.ratios), lambda s: s.setting
            ).items():
                rows += [setting.title, *(_speedup_row(speedup, clock) for speedup in each)]
            if rows:
                canvas = self._forest(rows, centre=1, x_label=f"Speed-up in {unit}")
                caption = (
                    f"Speed-up from teleportation in {unit}, with 95% intervals. Right of the line is faster."
                )
                pictures.append(canvas.picture(f"speedup-{unit}", caption))
        return pictures

    def _forest(self, rows: list[Row], centre: float, x_label: str) -> Canvas:
        """A row for each estimate, under a heading for each setting."""
        longest = max(len(row.label) for row in rows if isinstance(row, Point))
        canvas = Canvas(
            "", {}, height=ROW * (len(rows) + 0.5), left=min(0.2 + LETTER * longest, WIDTH / 2 + 0.3)
        )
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
    return Point(
        check.arm, check.rule or "", value, None if margin is None else (value - margin, value + margin)
    )


def _speedup_row(speedup: Speedup, clock: str) -> Point:
    ratio = speedup.ratios[clock]
    return Point(
        speedup.on.label.replace(" +teleport", ""), speedup.on.first.rule, ratio.mean, ratio.interval
    )
