"""The lines of a figure: what they hold, and how they are drawn so that none hides another."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.transforms import offset_copy
from numpy.typing import NDArray

from paper_tables.report.style import Style, Styles
from paper_tables.study import Arm, Study

UNFINISHED: Style = {"marker": ">", "markersize": 4, "markerfacecolor": "white", "linewidth": 0.5}
MARKERS_PER_PANEL, MOST_MARKERS_PER_LINE = 24, 4
COINCIDE = 0.015  # Two points coincide if they are closer than this share of the panel's height.
ASIDE = 2.5  # In points.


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

    def changed(self, change: Callable[[pd.DataFrame], pd.DataFrame]) -> "Line":
        return replace(self, seeds=change(self.seeds))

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
    count = min(MOST_MARKERS_PER_LINE, max(1, MARKERS_PER_PANEL // len(lines)))
    for index, line in enumerate(lines):
        style, x, y = styles.of(line.arm), line.x, line.y
        _draw_band(panel, line, style)
        if line.unfinished:
            panel.plot(x, y, **style | UNFINISHED | {"markevery": [-1], "fillstyle": "full"})
        else:
            panel.plot(x, y, **style | {"marker": ""})
        shares = (np.arange(count) + (index + 0.5) / len(lines)) / count
        marked = x[0] + shares * (x[-1] - x[0])
        panel.plot(marked, np.interp(marked, x, y), **style | {"linestyle": "", "zorder": 3})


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
        aside = offset_copy(panel.transData, panel.figure, x=ASIDE * shifts[line], units="points")
        panel.plot(x, y, **style | {"marker": ""})
        panel.plot(x, y, **style | {"linestyle": "", "zorder": 3, "transform": aside, "clip_on": False})


def _draw_band(panel: Axes, line: Line, style: Style) -> None:
    seeds = line.seeds.to_numpy()
    if seeds.shape[1] > 1:
        panel.fill_between(
            line.x, seeds.min(axis=1), seeds.max(axis=1), color=style["color"], alpha=0.12, lw=0
        )
