"""The figures of one setting. Lines are means over seeds, and bands span the seeds."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from textwrap import fill

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from paper_tables.report.formats import file_stem
from paper_tables.report.page import Picture
from paper_tables.report.style import GUIDE, PANEL, Canvas, Styles
from paper_tables.speedup import twin
from paper_tables.study import OTHER_PROTOCOL, Arm, Setting, Study, grouped

Lines = dict[Arm, pd.DataFrame]  # For each arm, a row for each x and a column for each seed.
ZOOM = 0.3  # The share of training that the lower panel shows.
SETTLED = 0.1  # Before this share of training, gaps are so large that they would flatten the rest.
SMOOTHING = 0.03  # The share of a train curve's points that are averaged.
LETTERS_A_TITLE_LINE = 56
SYMBOLS = {"mu": "μ", "beta": "β", "gamma": "γ"}


@dataclass(frozen=True)
class SettingFigures:
    study: Study
    setting: Setting
    styles: Styles
    baseline: str

    def all(self) -> Iterator[Picture]:
        validation = _drawable({arm: self.study.curve(arm, "val_loss") for arm in self.setting.finished})
        main = {arm: validation[arm] for arm in self._main_arms if arm in validation}
        yield from self._losses("validation", main, "Validation loss, with the end enlarged below.")
        train = {arm: _smoothed(self.study.curve(arm, "train_loss")) for arm in self._main_arms}
        yield from self._losses(
            "train", _drawable(train), "Train loss, smoothed, with the end enlarged below."
        )
        rivals = {arm: self.setting.partner(arm, self.baseline) for arm in main}
        caption = f"Validation loss minus that of {self.baseline} on the same seed. Below zero is better."
        yield from self._gaps("gap", _differences(validation, rivals), "Gap to the baseline", caption)
        yield from self._compute(main)
        twins = {arm: twin(self.setting, arm) for arm in validation if arm.first.teleport == "on"}
        caption = "Validation loss with teleportation minus without, on the same seed. Below zero is a gain."
        yield from self._gaps("teleport", _differences(validation, twins), "Teleport on − off", caption)
        yield from self._scalars()
        yield from self._energies()

    @property
    def _main_arms(self) -> list[Arm]:
        """Teleported runs lie on top of their twins, so they get a figure of differences instead."""
        return [
            arm for arm in self.setting.finished if arm.first.teleport == "off" or not twin(self.setting, arm)
        ]

    def _losses(self, kind: str, lines: Lines, caption: str, x_label: str = "Step") -> Iterator[Picture]:
        if not lines:
            return
        canvas = self._canvas(lines, panels=2)
        # Against compute arms end far apart, and are compared where the cheapest one ends.
        start = (1 - ZOOM) * min(line.index[-1] for line in lines.values())
        ends = {arm: line[line.index >= start] for arm, line in lines.items()}
        for panel, shown in zip(canvas.panels, (lines, ends), strict=True):
            self._draw(panel, shown, "Train loss" if kind == "train" else "Validation loss")
        canvas.panels[-1].set_xlabel(x_label)
        yield self._picture(canvas, kind, caption)

    def _gaps(self, kind: str, lines: Lines, y_label: str, caption: str) -> Iterator[Picture]:
        if not lines:
            return
        canvas = self._canvas(lines, height=1.8)
        (panel,) = canvas.panels
        self._draw(
            panel, {arm: line[line.index >= SETTLED * line.index[-1]] for arm, line in lines.items()}, y_label
        )
        panel.axhline(0, **GUIDE)
        panel.set_xlabel("Step")
        yield self._picture(canvas, kind, f"{caption} The first {SETTLED:.0%} of training is left out.")

    def _compute(self, validation: Lines) -> Iterator[Picture]:
        costs = {arm: cost for arm in validation if (cost := arm.mean("flops_per_step"))}
        # At equal cost this would be the validation figure again.
        if not costs or max(costs.values()) <= 1.02 * min(costs.values()):
            return
        flops = {arm: validation[arm].index * cost for arm, cost in costs.items()}
        power = math.floor(math.log10(max(each[-1] for each in flops.values())))
        lines = {arm: validation[arm].set_axis(each / 10.0**power) for arm, each in flops.items()}
        caption = "Validation loss against training compute, with the end enlarged below."
        yield from self._losses("compute", lines, caption, f"Training FLOPs / 1e{power}")

    def _scalars(self) -> Iterator[Picture]:
        scalars = self.study.results.scalars
        if scalars.empty:
            return
        ours = scalars[scalars["id"].isin([run.id for arm in self._main_arms for run in arm.done.values()])]
        # `attention.mu` and `mlp.mu` are of one kind, and share a figure.
        for kind, names in grouped(sorted(set(ours["name"])), lambda name: name.rpartition(".")[2]).items():
            symbol = SYMBOLS.get(kind, kind)
            panels = {
                f"{name.rpartition('.')[0]} {symbol}": self._by_seed(
                    ours[ours["name"] == name], "layer", "value"
                )
                for name in names
            }
            yield self._along_depth(f"scalars-{kind}", panels, "Layer", f"Learned {symbol} by layer.")

    def _energies(self) -> Iterator[Picture]:
        energies = self.study.results.energies
        titles = {"log_interaction": "Interaction, log E", "potential": "Potential, F"}
        panels = (
            {}
            if energies.empty
            else {title: self._by_seed(energies, "depth", name) for name, title in titles.items()}
        )
        if any(panels.values()):
            yield self._along_depth(
                "energies", panels, "Depth", "The two energies of the token states after training."
            )

    def _by_seed(self, table: pd.DataFrame, x: str, y: str) -> Lines:
        wide = table.pivot_table(index=x, columns="id", values=y)
        ids = {arm: [run.id for run in arm.done.values() if run.id in wide] for arm in self._main_arms}
        return _drawable({arm: wide[each].dropna() for arm, each in ids.items()})

    def _along_depth(self, kind: str, panels: dict[str, Lines], x_label: str, caption: str) -> Picture:
        arms = [arm for arm in self._main_arms if any(arm in lines for lines in panels.values())]
        canvas = self._canvas(arms, panels=len(panels), height=0.9)
        for panel, (y_label, lines) in zip(canvas.panels, panels.items(), strict=True):
            self._draw(panel, lines, y_label.strip())
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        canvas.panels[-1].set_xlabel(x_label)
        return self._picture(canvas, kind, caption)

    def _canvas(self, arms: Iterable[Arm], panels: int = 1, height: float = PANEL) -> Canvas:
        legend = {arm.label: self.styles.line(arm) for arm in arms}
        unbroken = OTHER_PROTOCOL.replace(" ", "\N{NO-BREAK SPACE}")
        title = fill(self.setting.title.replace(OTHER_PROTOCOL, unbroken), LETTERS_A_TITLE_LINE)
        return Canvas(title, legend, panels, height)

    def _draw(self, panel: Axes, lines: Lines, y_label: str) -> None:
        for arm, line in lines.items():
            style, x, seeds = self.styles.line(arm), line.index.to_numpy(), line.to_numpy()
            if len(x) == 1:  # One point draws no line.
                style["marker"] = style["marker"] or "."
            panel.plot(x, seeds.mean(axis=1), markevery=max(1, len(x) // 6), **style)
            if seeds.shape[1] > 1:
                panel.fill_between(
                    x, seeds.min(axis=1), seeds.max(axis=1), color=style["color"], alpha=0.12, lw=0
                )
        panel.set_ylabel(y_label)

    def _picture(self, canvas: Canvas, kind: str, caption: str) -> Picture:
        if any(len(arm.done) > 1 for arm in self.setting.arms):
            caption += " Lines are means, and bands span the seeds."
        return canvas.picture(
            file_stem(kind, self.setting.dataset, self.setting.size, self.setting.variant), caption
        )


def _drawable(lines: Lines) -> Lines:
    return {arm: line for arm, line in lines.items() if not line.empty}


def _smoothed(line: pd.DataFrame) -> pd.DataFrame:
    return line.rolling(max(1, round(SMOOTHING * len(line))), center=True, min_periods=1).mean()


def _differences(lines: Lines, rivals: dict[Arm, Arm | None]) -> Lines:
    paired = {arm: rival for arm, rival in rivals.items() if rival in lines and rival is not arm}
    gaps = {
        arm: lines[arm] - lines[rival] for arm, rival in paired.items() if rival and arm.pairs_with(rival)
    }
    return _drawable({arm: gap.dropna(axis="columns", how="all").dropna() for arm, gap in gaps.items()})
