"""The figures of one setting's sweeps: the loss against each swept value, such as the learning rate."""

import math
import re
from collections.abc import Iterator, Sequence

import pandas as pd
from matplotlib.axes import Axes

from paper_tables.report.canvas import unbroken
from paper_tables.report.lines import Line, draw_points, drawable, smoothed
from paper_tables.report.page import RenderedFigure
from paper_tables.report.setting_figures import SettingFigures
from paper_tables.report.wording import UNIT
from paper_tables.study import Arm, grouped
from paper_tables.sweeps import Sweep

MOST_TICKS = 6


def sweep_figures(draw: SettingFigures) -> Iterator[RenderedFigure]:
    """`draw` has a setting whose arms are sweeps."""
    arms = draw.setting.arms
    for name in dict.fromkeys(name for arm in arms for name in arm.first.tuned):
        yield from _loss_against(name, [arm for arm in arms if name in arm.first.tuned], draw)
    yield from draw.losses("sweep-validation", _running(draw, "val_loss"), "Validation loss while tuning")
    train = list(map(smoothed, _running(draw, "train_loss")))
    yield from draw.losses("sweep-train", train, "Smoothed train loss while tuning")


def _running(draw: SettingFigures, column: str) -> list[Line]:
    """The runs of a sweep share one seed, so their curves are found by id."""
    curves = draw.study.unfinished_curves
    return drawable(
        Line(arm, curves[run.id][[column]].dropna(), unfinished=True)
        for arm in draw.setting.arms
        for run in arm.runs
        if run.id in curves
    )


def _loss_against(name: str, arms: Sequence[Arm], draw: SettingFigures) -> Iterator[RenderedFigure]:
    places = _places([run.tuned[name] for arm in arms for run in arm.runs])
    lines = drawable(_lowest_losses(arm, name, places) for arm in arms)
    if not lines:
        return
    diverged = [
        (arm, places[value])
        for arm in arms
        for value, runs in grouped(arm.runs, lambda run: run.tuned[name]).items()
        if all(run.status == "diverged" for run in runs)
    ]
    x_label = f"Learning rate ({name})" if name.endswith("lr") else name
    note = "A ring marks the best value" + (" so far" if any(arm.unfinished for arm in arms) else "")
    note += ", and × a run that diverged." if diverged else "."
    canvas = draw.canvas(lines, x_label, [f"Final validation loss {unbroken(UNIT)}"], height=1.6, note=note)
    (panel,) = canvas.panels
    draw_points(panel, lines, draw.styles)
    for line in lines:
        best, colour = line.y.argmin(), draw.styles.of(line.arm)["color"]
        panel.plot(line.x[best], line.y[best], "o", color=colour, markersize=8, fillstyle="none", mew=0.5)
    for arm, x in diverged:
        # A diverged run has no loss, so its cross sits at the top, where each arm has a height of its own.
        y, colour = 1 - 0.04 * arms.index(arm), draw.styles.of(arm)["color"]
        panel.plot(
            x, y, "x", color=colour, markersize=4, transform=panel.get_xaxis_transform(), clip_on=False
        )
    _label_values(panel, places)
    caption = f"Final validation loss against {name}, on the seed used for tuning."
    if any(len(arm.first.tuned) > 1 for arm in arms):
        caption += " Each point is the lowest loss over the other swept settings."
    yield draw.render(canvas, re.sub("[._]", "-", f"sweep-{name}"), caption, lines)


def _lowest_losses(arm: Arm, name: str, places: dict[str, float]) -> Line:
    by_place = grouped((run for run in arm.runs if run.done), lambda run: places[run.tuned[name]])
    losses = {x: min(map(Sweep.loss, runs)) for x, runs in by_place.items()}
    return Line(arm, pd.Series(losses, dtype=float).sort_index().to_frame())


def _places(values: Sequence[str]) -> dict[str, float]:
    """Where each value lies on the axis. Positive numbers get a log scale, and words are evenly spaced."""
    try:
        numbers = {value: float(value) for value in values}
    except ValueError:
        return {value: place for place, value in enumerate(dict.fromkeys(values))}
    if min(numbers.values()) > 0:
        return {value: math.log(number) for value, number in numbers.items()}
    return numbers


def _label_values(panel: Axes, places: dict[str, float]) -> None:
    """Puts a tick at each value that was tried, and labels as many as have room."""
    first, last = min(places.values()), max(places.values())
    labelled: dict[str, float] = {}
    for value, x in sorted(places.items(), key=lambda item: item[1]):
        if x - max(labelled.values(), default=-math.inf) >= (last - first) / MOST_TICKS:
            labelled[value] = x
    margin = 0.07 * (last - first) or 1
    panel.set_xticks(list(labelled.values()), list(labelled))
    panel.set_xticks(list(places.values()), minor=True)
    panel.set_xlim(first - margin, last + margin)
    panel.margins(y=0.1)
