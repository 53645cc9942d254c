"""The figures of one setting. To add one, write a method that yields it and call that from `all`.

Lines are means over seeds, and bands run from the lowest seed to the highest.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from textwrap import fill

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from paper_tables.report.formats import file_stem
from paper_tables.report.page import RenderedFigure
from paper_tables.report.style import GUIDE, PANEL, Canvas, Styles
from paper_tables.speedup import without_teleport
from paper_tables.study import OTHER_PROTOCOL, Arm, Setting, Study, grouped

Lines = dict[Arm, pd.DataFrame]  # For each arm, a row for each x and a column for each seed.
ZOOM = 0.3  # The share of training that the lower panel shows.
SKIPPED = 0.1  # Gap figures skip this share of training, whose large gaps would flatten the rest.
SMOOTHING = 0.03  # The share of a train curve's points that are averaged.
LETTERS_PER_TITLE_LINE = 56
SYMBOLS = {"mu": "μ", "beta": "β", "gamma": "γ"}


@dataclass(frozen=True)
class SettingFigures:
    study: Study
    setting: Setting
    styles: Styles
    baseline: str

    def all(self) -> Iterator[RenderedFigure]:
        validation = _drawable({arm: self.study.curve(arm, "val_loss") for arm in self.setting.finished})
        main = {arm: validation[arm] for arm in self._main_arms if arm in validation}
        yield from self._losses("validation", main, "Validation loss, with the end enlarged below.")
        train = {arm: _smoothed(self.study.curve(arm, "train_loss")) for arm in self._main_arms}
        yield from self._losses(
            "train", _drawable(train), "Train loss, smoothed, with the end enlarged below."
        )
        baselines = {arm: self.setting.partner(arm, self.baseline) for arm in main}
        caption = f"Validation loss minus that of {self.baseline} on the same seed. Below zero is better."
        yield from self._gaps("gap", _differences(validation, baselines), "Gap to the baseline", caption)
        yield from self._compute(main)
        unteleported = {
            arm: without_teleport(self.setting, arm) for arm in validation if arm.first.teleport == "on"
        }
        caption = "Validation loss with teleportation minus without, on the same seed. Below zero is a gain."
        yield from self._gaps(
            "teleport", _differences(validation, unteleported), "Teleport on − off", caption
        )
        yield from self._scalars()
        yield from self._energies()

    @property
    def _main_arms(self) -> list[Arm]:
        """A teleported run's curve would hide the one without teleportation, so it is drawn as a difference."""
        return [
            arm
            for arm in self.setting.finished
            if arm.first.teleport == "off" or not without_teleport(self.setting, arm)
        ]

    def _losses(
        self, kind: str, lines: Lines, caption: str, x_label: str = "Step"
    ) -> Iterator[RenderedFigure]:
        if not lines:
            return
        canvas = self._canvas(lines, panels=2)
        # When x is compute, the lines end far apart. The zoom then starts before the cheapest one ends.
        start = (1 - ZOOM) * min(line.index[-1] for line in lines.values())
        ends = {arm: line[line.index >= start] for arm, line in lines.items()}
        for panel, drawn in zip(canvas.panels, (lines, ends), strict=True):
            self._draw(panel, drawn, "Train loss" if kind == "train" else "Validation loss")
        canvas.panels[-1].set_xlabel(x_label)
        yield self._render(canvas, kind, caption)

    def _gaps(self, kind: str, lines: Lines, y_label: str, caption: str) -> Iterator[RenderedFigure]:
        if not lines:
            return
        canvas = self._canvas(lines, height=1.8)
        (panel,) = canvas.panels
        later = {arm: line[line.index >= SKIPPED * line.index[-1]] for arm, line in lines.items()}
        self._draw(panel, later, y_label)
        panel.axhline(0, **GUIDE)
        panel.set_xlabel("Step")
        yield self._render(canvas, kind, f"{caption} The first {SKIPPED:.0%} of training is left out.")

    def _compute(self, validation: Lines) -> Iterator[RenderedFigure]:
        costs = {arm: cost for arm in validation if (cost := arm.mean("flops_per_step"))}
        # If all rules cost the same, this figure would only repeat the validation figure.
        if not costs or max(costs.values()) <= 1.02 * min(costs.values()):
            return
        flops = {arm: validation[arm].index * cost for arm, cost in costs.items()}
        power = math.floor(math.log10(max(each[-1] for each in flops.values())))
        lines = {arm: validation[arm].set_axis(each / 10.0**power) for arm, each in flops.items()}
        caption = "Validation loss against training compute, with the end enlarged below."
        yield from self._losses("compute", lines, caption, f"Training FLOPs / 1e{power}")

    def _scalars(self) -> Iterator[RenderedFigure]:
        scalars = self.study.results.scalars
        if scalars.empty:
            return
        ours = scalars[scalars["id"].isin([run.id for arm in self._main_arms for run in arm.done.values()])]
        # `attention.mu` and `mlp.mu` share a figure, with a panel for each.
        for kind, names in grouped(sorted(set(ours["name"])), lambda name: name.rpartition(".")[2]).items():
            symbol = SYMBOLS.get(kind, kind)
            panels = {}
            for name in names:
                sublayer = name.rpartition(".")[0]
                panels[f"{sublayer} {symbol}"] = self._by_seed(ours[ours["name"] == name], "layer", "value")
            yield self._along_depth(f"scalars-{kind}", panels, "Layer", f"Learned {symbol} by layer.")

    def _energies(self) -> Iterator[RenderedFigure]:
        energies = self.study.results.energies
        if energies.empty:
            return
        titles = {"log_interaction": "Interaction, log E", "potential": "Potential, F"}
        panels = {title: self._by_seed(energies, "depth", name) for name, title in titles.items()}
        if any(panels.values()):
            caption = (
                "The two energies of the token states, after training. The paper reads attention as a gradient "
                "step on E, and the MLP as one on F."
            )
            yield self._along_depth("energies", panels, "Depth", caption)

    def _by_seed(self, table: pd.DataFrame, x: str, y: str) -> Lines:
        wide = table.pivot_table(index=x, columns="id", values=y)
        ids = {arm: [run.id for run in arm.done.values() if run.id in wide] for arm in self._main_arms}
        return _drawable({arm: wide[each].dropna() for arm, each in ids.items()})

    def _along_depth(self, kind: str, panels: dict[str, Lines], x_label: str, caption: str) -> RenderedFigure:
        arms = [arm for arm in self._main_arms if any(arm in lines for lines in panels.values())]
        canvas = self._canvas(arms, panels=len(panels), height=0.9)
        for panel, (y_label, lines) in zip(canvas.panels, panels.items(), strict=True):
            self._draw(panel, lines, y_label.strip())
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        canvas.panels[-1].set_xlabel(x_label)
        return self._render(canvas, kind, caption)

    def _canvas(self, arms: Iterable[Arm], panels: int = 1, height: float = PANEL) -> Canvas:
        legend = {arm.label: self.styles.line(arm) for arm in arms}
        title = self.setting.label
        if not self.setting.at_paper_scale:
            title += " " + f"({OTHER_PROTOCOL})".replace(" ", "\N{NO-BREAK SPACE}")
        return Canvas(fill(title, LETTERS_PER_TITLE_LINE), legend, panels, height)

    def _draw(self, panel: Axes, lines: Lines, y_label: str) -> None:
        for arm, line in lines.items():
            style, x, seeds = self.styles.line(arm), line.index.to_numpy(), line.to_numpy()
            if len(x) == 1:  # A single point is invisible without a marker.
                style["marker"] = style["marker"] or "."
            panel.plot(x, seeds.mean(axis=1), markevery=max(1, len(x) // 6), **style)
            if seeds.shape[1] > 1:
                panel.fill_between(
                    x, seeds.min(axis=1), seeds.max(axis=1), color=style["color"], alpha=0.12, lw=0
                )
        panel.set_ylabel(y_label)

    def _render(self, canvas: Canvas, kind: str, caption: str) -> RenderedFigure:
        if any(len(arm.done) > 1 for arm in self.setting.arms):
            caption += " Lines are means, and bands run from the lowest seed to the highest."
        return canvas.render(
            file_stem(kind, self.setting.dataset, self.setting.size, self.setting.variant), caption
        )


def _drawable(lines: Lines) -> Lines:
    return {arm: line for arm, line in lines.items() if not line.empty}


def _smoothed(line: pd.DataFrame) -> pd.DataFrame:
    return line.rolling(max(1, round(SMOOTHING * len(line))), center=True, min_periods=1).mean()


def _differences(lines: Lines, others: dict[Arm, Arm | None]) -> Lines:
    """Each arm's line minus that of its other arm, on the seeds and steps that both have."""
    gaps = {}
    for arm, other in others.items():
        if other is not None and other is not arm and other in lines and arm.pairs_with(other):
            gaps[arm] = (lines[arm] - lines[other]).dropna(axis="columns", how="all").dropna()
    return _drawable(gaps)
