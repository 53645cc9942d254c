"""The figures of one comparison group. To add one, write a method that yields it and call that from `all`.

Lines are means over seeds, and bands run from the lowest seed to the highest.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from paper_tables.judging.comparisons import flags
from paper_tables.judging.study import Arm, ComparisonGroup, Study, Sweep
from paper_tables.names import naturally
from paper_tables.report.canvas import (
    DAGGER,
    FLAGGED,
    GUIDE,
    PANEL,
    STILL_RUNNING,
    Canvas,
    Line,
    RenderedFigure,
    Styles,
    draw_curves,
    draw_points,
    drawable,
    unbroken,
)
from paper_tables.report.formats import file_stem
from paper_tables.report.tables import UNIT
from paper_tables.table import grouped, join_distinct

ZOOM = 0.3  # The share of training that the lower panel shows.
SKIPPED = 0.1  # Gap figures skip this share of training, whose large gaps would flatten the rest.
SYMBOLS = {"mu": "μ", "beta": "β", "gamma": "γ"}
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
SMOOTHING = 0.03  # The share of a train curve's points that are averaged.

MOST_TICKS = 6


@dataclass(frozen=True)
class GroupFigures:
    study: Study
    group: ComparisonGroup
    styles: Styles

    def all(self) -> Iterator[RenderedFigure]:
        validation = [line for arm in self._main_arms for line in self._validation[arm]]
        yield from self._losses("validation", validation, "Validation loss")
        baselines = {arm: self.group.baseline_of(arm) for arm in self._main_arms}
        baseline = self.group.baseline_name(titled=True)
        yield from self._gaps("gap", baselines, f"Validation loss minus that of {baseline}")
        train = [line for arm in self._main_arms for line in self._curves(arm, "train_loss")]
        yield from self._losses("train", list(map(_smoothed, train)), "Smoothed train loss")
        yield from self._compute(validation)
        yield from self._gaps("teleport", self._twins, "Validation loss with teleportation minus without")
        yield from self._logged()
        yield from self._scalars()
        yield from self._energies()

    def of_sweeps(self) -> Iterator[RenderedFigure]:
        """The figures of a group whose arms are sweeps."""
        arms = self.group.arms
        for name in dict.fromkeys(name for arm in arms for name in arm.first.swept_values):
            yield from self._loss_against(name, [arm for arm in arms if name in arm.first.swept_values])
        running = [line for arm in arms for line in self._validation[arm] if line.unfinished]
        yield from self._losses("sweep-validation", running, "Validation loss while tuning")

    def _curves(self, arm: Arm, column: str) -> list[Line]:
        """Unfinished runs end at different steps, so each has a line of its own and none enters a mean."""
        lines = [Line(arm, self.study.curve(arm, column))]
        for run in arm.unfinished:
            if (curve := self.study.unfinished_curves.get(run.id)) is not None:
                lines.append(Line(arm, curve[column].dropna().to_frame(run.key.seed), unfinished=True))
        return drawable(lines)

    @cached_property
    def _validation(self) -> dict[Arm, list[Line]]:
        return {arm: self._curves(arm, "val_loss") for arm in self.group.arms}

    @cached_property
    def _twins(self) -> dict[Arm, Arm]:
        """For each arm with teleportation, the same arm without. That one's runs may be unfinished."""
        teleported = (arm for arm in self.group.arms if arm.key.teleport == "on")
        twins = {on: self.group.without_teleport(on, partial(self._minus, on)) for on in teleported}
        return {on: off for on, off in twins.items() if off}

    def _minus(self, arm: Arm, other: Arm) -> list[Line]:
        """One arm's validation losses minus another's, on the seeds and steps that both have."""
        lines = []
        for ours, theirs in product(self._validation[arm], self._validation[other]):
            # A run's digests are known only when it has finished.
            if (unfinished := ours.unfinished or theirs.unfinished) or arm.pairs_with(other):
                gaps = (ours.seeds - theirs.seeds).dropna(axis="columns", how="all").dropna()
                lines.append(Line(arm, gaps, unfinished))
        return drawable(lines)

    @property
    def _main_arms(self) -> list[Arm]:
        """A teleported run's curve lies on the one without teleportation, so it is drawn as a difference."""
        return [arm for arm in self.group.arms if arm not in self._twins]

    def _losses(
        self, kind: str, lines: Sequence[Line], quantity: str, x_label: str = "Step"
    ) -> Iterator[RenderedFigure]:
        if not lines:
            return
        canvas, zoom = self._zoomed(lines, x_label, f"{quantity} {UNIT}")
        against = "" if x_label == "Step" else " against training compute"
        yield self._render(canvas, kind, f"{quantity}{against}.{zoom}", lines)

    def _gaps(self, kind: str, others: Mapping[Arm, Arm | None], quantity: str) -> Iterator[RenderedFigure]:
        pairs = [(arm, other) for arm, other in others.items() if other is not None and other is not arm]
        lines = [line.after(SKIPPED * line.x[-1]) for arm, other in pairs for line in self._minus(arm, other)]
        if not lines:
            return

        flagged = {arm: found for arm, other in pairs if (found := flags(arm, other, titled=True))}
        canvas, zoom = self._zoomed(lines, "Step", f"{quantity} {UNIT}", flagged)
        for panel in canvas.panels:
            panel.axhline(0, **GUIDE)
        caption = (
            f"{quantity}, on the same seed. Below zero is better. The first {SKIPPED:.0%} of training is left "
            f"out.{zoom}"
        )
        caption += flag_sentence((arm.title, found) for arm, found in flagged.items())
        yield self._render(canvas, kind, caption, lines)

    def _zoomed(
        self, lines: Sequence[Line], x_label: str, y_label: str, flagged: Iterable[Arm] = ()
    ) -> tuple[Canvas, str]:
        """Draws the lines, and their ends below unless those are all of them. It also gives the caption's sentence."""
        ends = _ends(lines)
        is_all = [len(line.x) for line in ends] == [len(line.x) for line in lines]
        views = [lines] if is_all else [lines, ends]
        height = PANEL if len(views) > 1 else 1.6
        canvas = self._canvas(lines, x_label, [y_label], len(views), height, flagged)
        for panel, drawn in zip(canvas.panels, views, strict=True):
            draw_curves(panel, drawn, self.styles)
        return canvas, " The end is enlarged below." * (len(views) > 1)

    def _compute(self, validation: Sequence[Line]) -> Iterator[RenderedFigure]:
        costs = {line: cost for line in validation if (cost := line.arm.first.number("flops_per_step"))}
        # If all rules cost the same, this figure would only repeat the validation figure.
        if not costs or max(costs.values()) <= 1.02 * min(costs.values()):
            return
        power = math.floor(math.log10(max(max(1, line.x[-1]) * cost for line, cost in costs.items())))
        lines = [
            replace(line, seeds=line.seeds.set_axis(line.x * cost / 10.0**power))
            for line, cost in costs.items()
        ]
        x_label = f"Training compute (10{str(power).translate(SUPERSCRIPTS)} FLOPs)"
        yield from self._losses("compute", lines, "Validation loss", x_label)

    def _logged(self) -> Iterator[RenderedFigure]:
        """The numbers that a plugin logged at each validation: over training, and by layer at its end."""
        for name, rows in self._rows_of(self.study.results.logged).groupby("name", observed=True):
            title = str(name).replace("_", " ")
            y_label = title[:1].upper() + title[1:]
            # `file_stem` adds a digest to the second form, so `a-b` and `a_b` never share a file.
            kind = f"logged-{name}".replace("_", "-") if str(name).isidentifier() else f"logged-({name})"
            by_layer = rows["layer"].notna().any()
            if lines := self._by_seed(rows, "step", "value", unfinished=True):
                mean = f", {unbroken('mean over layers')}" if by_layer else ""
                canvas = self._canvas(lines, "Step", [y_label + mean], height=1.6)
                draw_curves(canvas.panels[0], lines, self.styles)
                yield self._render(canvas, f"{kind}-by-step", f"A plugin's {title}{mean}.", lines)
            last = rows[rows["step"] == rows.groupby("id", observed=True)["step"].transform("max")]
            if by_layer:
                caption = f"A plugin's {title} by layer, at the last validation."
                panels = {y_label: self._by_seed(last, "layer", "value")}
                yield from self._along_depth(f"{kind}-by-layer", panels, "Layer", caption)

    def _scalars(self) -> Iterator[RenderedFigure]:
        ours = self._rows_of(self.study.results.scalars)
        # `attention.mu` and `mlp.mu` share a figure, with a panel for each. So do `alpha.0` and `alpha.1`.
        for kind, names in grouped(sorted(set(ours["name"]), key=naturally), _last_word).items():
            symbol = SYMBOLS.get(kind, kind)
            panels = {}
            for name in names:
                y_label = " ".join(symbol if part == kind else part for part in name.split("."))
                panels[y_label] = self._by_seed(ours[ours["name"] == name], "layer", "value")
            yield from self._along_depth(f"scalars-{kind}", panels, "Layer", f"Learned {symbol} by layer.")

    def _energies(self) -> Iterator[RenderedFigure]:
        energies = self._rows_of(self.study.results.energies)
        if energies.empty:
            return
        titles = {"log_interaction": "Interaction, log E", "potential": "Potential, F"}
        panels = {title: self._by_seed(energies, "depth", name) for name, title in titles.items()}
        caption = (
            "The two energies of the token states, after training. The paper reads attention as a gradient "
            "step on E, and the MLP as one on F."
        )
        yield from self._along_depth("energies", panels, "Depth", caption)

    def _rows_of(self, table: pd.DataFrame) -> pd.DataFrame:
        """The rows of one of the results' tables that belong to this group."""
        if table.empty:
            return pd.DataFrame(columns=["name"])
        return table[table["id"].isin([run.id for arm in self._main_arms for run in arm.runs])]

    def _by_seed(self, table: pd.DataFrame, x: str, y: str, unfinished: bool = False) -> list[Line]:
        wide = table.pivot_table(index=x, columns="id", values=y, observed=True)
        lines = []
        for arm in self._main_arms:
            lines.append(Line(arm, wide[[run.id for run in arm.done.values() if run.id in wide]].dropna()))
            if unfinished:
                ids = [run.id for run in arm.unfinished if run.id in wide]
                lines += [Line(arm, wide[[each]].dropna(), unfinished=True) for each in ids]
        return drawable(lines)

    def _along_depth(
        self, kind: str, panels: dict[str, list[Line]], x_label: str, caption: str
    ) -> Iterator[RenderedFigure]:
        panels = {y_label: lines for y_label, lines in panels.items() if lines}
        if not panels:
            return
        every = [line for lines in panels.values() for line in lines]
        canvas = self._canvas(every, x_label, list(panels), len(panels), 1.6 if len(panels) == 1 else 0.9)
        for panel, lines in zip(canvas.panels, panels.values(), strict=True):
            draw_points(panel, lines, self.styles)
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        yield self._render(canvas, kind, caption, every)

    def _canvas(
        self,
        lines: Sequence[Line],
        x_label: str,
        y_labels: Sequence[str],
        panels: int = 1,
        height: float = PANEL,
        flagged: Iterable[Arm] = (),
        note: str = "",
    ) -> Canvas:
        drawn = sorted({line.arm for line in lines}, key=self.group.arms.index)
        marked = set(drawn).intersection(flagged)
        legend = [(arm.title + DAGGER * (arm in marked), self.styles.of(arm)) for arm in drawn]
        if any(line.unfinished for line in lines):
            legend.append(("Unfinished run", STILL_RUNNING | {"color": "#555555", "markevery": None}))
        title = "" if self.study.results.report.titles is False else self.group.title
        note = FLAGGED if marked else note
        return Canvas(title, x_label, y_labels, legend, panels=panels, height=height, note=note)

    def _render(self, canvas: Canvas, kind: str, caption: str, lines: Sequence[Line]) -> RenderedFigure:
        if any(line.seeds.shape[1] > 1 for line in lines):
            caption += " Lines are means, and bands run from the lowest seed to the highest."
        if any(line.unfinished for line in lines):
            caption += " A thin line that ends in ▷ is one unfinished run, which enters no mean or verdict."
        return canvas.render(file_stem(kind, *self.group.key), caption)

    def _loss_against(self, name: str, arms: Sequence[Arm]) -> Iterator[RenderedFigure]:
        places = _places([run.swept_values[name] for arm in arms for run in arm.runs])
        lines = drawable(_lowest_losses(arm, name, places) for arm in arms)
        if not lines:
            return
        diverged = [
            (arm, places[value])
            for arm in arms
            for value, runs in grouped(arm.runs, lambda run: run.swept_values[name]).items()
            if all(run.status == "diverged" for run in runs)
        ]
        x_label = f"Learning rate ({name})" if name.endswith("lr") else name
        note = "A ring marks the best value" + (" so far" if any(arm.unfinished for arm in arms) else "")
        note += ", and × a run that diverged." if diverged else "."
        canvas = self._canvas(lines, x_label, [f"Final validation loss {UNIT}"], height=1.6, note=note)
        (panel,) = canvas.panels
        draw_points(panel, lines, self.styles)
        for line in lines:
            best, colour = line.y.argmin(), self.styles.of(line.arm)["color"]
            panel.plot(line.x[best], line.y[best], "o", color=colour, markersize=8, fillstyle="none", mew=0.5)
        for arm, x in diverged:
            # A diverged run has no loss, so its cross sits at the top, where each arm has a height of its own.
            y, colour = 1 - 0.04 * arms.index(arm), self.styles.of(arm)["color"]
            panel.plot(x, y, "x", color=colour, ms=4, transform=panel.get_xaxis_transform(), clip_on=False)
        _label_values(panel, places, {line.x[line.y.argmin()] for line in lines})
        caption = f"Final validation loss against {name}, on the seed used for tuning."
        if any(len(arm.first.swept_values) > 1 for arm in arms):
            caption += " Each point is the lowest loss over the other swept settings."
        yield self._render(canvas, re.sub("[._]", "-", f"sweep-{name}"), caption, lines)


def flag_sentence(flagged: Iterable[tuple[str, str]]) -> str:
    """Explains the daggers in a figure's caption, from each row's name and flags."""
    by_flags = grouped((row for row in flagged if row[1]), lambda row: row[1])
    parts = (f"{join_distinct(name for name, _ in rows)}: {flags}" for flags, rows in by_flags.items())
    return f"{DAGGER}\N{NO-BREAK SPACE}{join_distinct(parts, '; ')}." if by_flags else ""


def _last_word(name: str) -> str:
    return re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2]


def _smoothed(line: Line) -> Line:
    window = max(1, round(SMOOTHING * len(line.seeds)))
    return replace(line, seeds=line.seeds.rolling(window, center=True, min_periods=1).mean())


def _ends(lines: Sequence[Line]) -> list[Line]:
    """The last part of training. It starts early enough to hold two points of every finished line."""
    whole = [line for line in lines if not line.unfinished] or [max(lines, key=lambda line: line.x[-1])]
    start = min(min((1 - ZOOM) * line.x[-1], line.x[-2:][0]) for line in whole)
    return drawable(line.after(start) for line in lines)


def _lowest_losses(arm: Arm, name: str, places: dict[str, float]) -> Line:
    by_place = grouped((run for run in arm.runs if run.done), lambda run: places[run.swept_values[name]])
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


def _label_values(panel: Axes, places: dict[str, float], best: set[float]) -> None:
    """Puts a tick at each value that was tried, and labels as many as have room, the best ones first."""
    first, last = min(places.values()), max(places.values())
    labelled: dict[str, float] = {}
    for value, x in sorted(places.items(), key=lambda item: (item[1] not in best, item[1])):
        if all(abs(x - other) >= (last - first) / MOST_TICKS for other in labelled.values()):
            labelled[value] = x
    margin = 0.07 * (last - first) or 1
    in_order = sorted(labelled, key=places.__getitem__)
    panel.set_xticks([places[value] for value in in_order], in_order)
    panel.set_xticks(list(places.values()), minor=True)
    panel.set_xlim(first - margin, last + margin)
    panel.margins(y=0.1)
