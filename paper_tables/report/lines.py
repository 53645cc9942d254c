"""The lines of a figure: what they hold, and how they are drawn so that none hides another."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation
from numpy.typing import NDArray

from paper_tables.report.style import Style, Styles
from paper_tables.study import Arm, Study

UNFINISHED: Style = {
    "linewidth": 0.5,
    "marker": ">",
    "markevery": [-1],
    "markersize": 4,
    "markerfacecolor": "white",
    "fillstyle": "full",
}
NO_MARKERS: Style = {"marker": ""}
ONLY_MARKERS: Style = {"linestyle": "", "zorder": 3}
MARKERS_PER_PANEL, MOST_MARKERS_PER_LINE = 24, 4
COINCIDE = 0.015  # Two points coincide if they are closer than this share of the panel's height.
ASIDE = 0.035  # In inches.
SMOOTHING = 0.03  # The share of a train curve's points that are averaged.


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


def curves_of(study: Study, arm: Arm, column: str) -> list[Line]:
    """Unfinished runs end at different steps, so each has a line of its own and none enters a mean."""
    unfinished = study.unfinished_curve(arm, column).items()
    lines = [Line(arm, curve.to_frame(seed), unfinished=True) for seed, curve in unfinished]
    return drawable([Line(arm, study.curve(arm, column)), *lines])


def differences(ours: Sequence[Line], theirs: Sequence[Line]) -> Iterator[Line]:
    """One arm's lines minus another's, on the seeds and steps that both have."""
    for line in ours:
        for other in theirs:
            unfinished = line.unfinished or other.unfinished
            gaps = (line.seeds - other.seeds).dropna(axis="columns", how="all").dropna()
            # A run's digests are known only when it has finished.
            if not gaps.empty and (unfinished or line.arm.pairs_with(other.arm)):
                yield Line(line.arm, gaps, unfinished)


def draw_curves(panel: Axes, lines: Sequence[Line], styles: Styles) -> None:
    """Each line has its markers at other steps than the rest, so they show even where the lines coincide."""
    if all(len(line.x) == 1 and not line.unfinished for line in lines):
        draw_points(panel, lines, styles)
        return
    count = min(MOST_MARKERS_PER_LINE, max(1, MARKERS_PER_PANEL // len(lines)))
    last = max(line.x[-1] for line in lines)
    for index, line in enumerate(lines):
        style, x, y = styles.of(line.arm), line.x, line.y
        _draw_band(panel, line, style)
        panel.plot(x, y, **style | (UNFINISHED if line.unfinished else NO_MARKERS))
        shares = (np.arange(count) + (index + 0.5) / len(lines)) / count
        # An unfinished run has its markers as far apart as the others, so that they do not bury a short line.
        marked = x[0] + shares * ((last if line.unfinished else x[-1]) - x[0])
        marked = marked[marked <= x[-1]]
        panel.plot(marked, np.interp(marked, x, y), **style | ONLY_MARKERS)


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
        aside = ScaledTranslation(ASIDE * shifts[line], 0, panel.figure.dpi_scale_trans)
        panel.plot(x, y, **style | NO_MARKERS)
        panel.plot(x, y, transform=panel.transData + aside, clip_on=False, **style | ONLY_MARKERS)


def smoothed(line: Line) -> Line:
    window = max(1, round(SMOOTHING * len(line.seeds)))
    return replace(line, seeds=line.seeds.rolling(window, center=True, min_periods=1).mean())


def _draw_band(panel: Axes, line: Line, style: Style) -> None:
    seeds = line.seeds.to_numpy()
    if seeds.shape[1] > 1:
        panel.fill_between(
            line.x, seeds.min(axis=1), seeds.max(axis=1), color=style["color"], alpha=0.12, lw=0
        )
