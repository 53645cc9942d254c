"""The figures of one setting. To add one, write a method that yields it and call that from `all`.

Lines are means over seeds, and bands run from the lowest seed to the highest.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd
from matplotlib.ticker import MaxNLocator

from paper_tables.pairing import flags
from paper_tables.report.canvas import (
    GUIDE,
    LOG_SCALE,
    PANEL,
    Canvas,
    needs_log_scale,
    unbroken,
    use_log_scale,
)
from paper_tables.report.formats import file_stem
from paper_tables.report.lines import (
    UNFINISHED,
    Line,
    curves_of,
    differences,
    draw_curves,
    draw_points,
    drawable,
    smoothed,
)
from paper_tables.report.page import RenderedFigure
from paper_tables.report.style import Styles
from paper_tables.report.wording import (
    DAGGER,
    FLAGGED,
    UNIT,
    baseline_title,
    flag_sentence,
    without_teleport_in,
)
from paper_tables.study import OTHER_PROTOCOL, Arm, Setting, Study, grouped

ZOOM = 0.3  # The share of training that the lower panel shows.
SKIPPED = 0.1  # Gap figures skip this share of training, whose large gaps would flatten the rest.
SYMBOLS = {"mu": "μ", "beta": "β", "gamma": "γ"}
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class SettingFigures:
    study: Study
    setting: Setting
    styles: Styles

    def all(self) -> Iterator[RenderedFigure]:
        validation = [line for arm in self._main_arms for line in self._validation[arm]]
        yield from self.losses("validation", validation, "Validation loss")
        baselines = {arm: self.setting.baseline_of(arm) for arm in self._main_arms}
        yield from self._gaps(
            "gap", baselines, f"Validation loss minus that of {baseline_title(self.setting)}"
        )
        train = [line for arm in self._main_arms for line in curves_of(self.study, arm, "train_loss")]
        yield from self.losses("train", list(map(smoothed, train)), "Smoothed train loss")
        yield from self._compute(validation)
        yield from self._gaps(
            "teleport", self._unteleported, "Validation loss with teleportation minus without"
        )
        yield from self._logged()
        yield from self._scalars()
        yield from self._energies()

    @cached_property
    def _validation(self) -> dict[Arm, list[Line]]:
        return {arm: curves_of(self.study, arm, "val_loss") for arm in self.setting.arms}

    @cached_property
    def _unteleported(self) -> dict[Arm, Arm]:
        """For each arm with teleportation, the same arm without. That one's runs may be unfinished."""
        twins = {}
        for on in self.setting.arms:
            candidates = (
                off
                for off in self.setting.arms
                if (off.first.rule, off.across, off.first.teleport) == (on.first.rule, on.across, "off")
                and off.first.control in ("", on.first.control)
                and any(differences(self._validation[on], self._validation[off]))
            )
            if on.first.teleport == "on" and (twin := on.closest(candidates)):
                twins[on] = twin
        return twins

    @property
    def _main_arms(self) -> list[Arm]:
        """A teleported run's curve lies on the one without teleportation, so it is drawn as a difference."""
        return [arm for arm in self.setting.arms if arm not in self._unteleported]

    def losses(
        self, kind: str, lines: Sequence[Line], quantity: str, x_label: str = "Step"
    ) -> Iterator[RenderedFigure]:
        if not lines:
            return
        canvas = self.canvas(lines, x_label, [f"{quantity} {unbroken(UNIT)}"], panels=2)
        for panel, drawn in zip(canvas.panels, (lines, _ends(lines)), strict=True):
            draw_curves(panel, drawn, self.styles)
        against = "" if x_label == "Step" else " against training compute"
        yield self.render(canvas, kind, f"{quantity}{against}, with the end enlarged below.", lines)

    def _gaps(self, kind: str, others: Mapping[Arm, Arm | None], quantity: str) -> Iterator[RenderedFigure]:
        pairs = [(arm, other) for arm, other in others.items() if other is not None and other is not arm]
        lines = [
            line.after(SKIPPED * line.x[-1])
            for arm, other in pairs
            for line in differences(self._validation[arm], self._validation[other])
        ]
        if not lines:
            return
        ends = _ends(lines)
        shown = [bound for line in ends for bound in (line.seeds.min().min(), line.seeds.max().max())]
        log_scale = needs_log_scale((line.y[-1] for line in ends), shown)
        flagged = {arm: found for arm, other in pairs if (found := flags(arm, other))}
        y_label = f"{quantity} {unbroken(UNIT)}"
        canvas = self.canvas(lines, "Step", [y_label], panels=2, flagged=flagged)
        if log_scale:
            use_log_scale(canvas.panels[-1].yaxis)
            canvas.panels[-1].set_title(LOG_SCALE, loc="right", fontsize="small", pad=0, y=0.98)
        for panel, drawn in zip(canvas.panels, (lines, ends), strict=True):
            draw_curves(panel, drawn, self.styles)
            panel.axhline(0, **GUIDE)
        caption = (
            f"{quantity}, on the same seed. Below zero is better. The first {SKIPPED:.0%} of training is left "
            "out, and the end is enlarged below."
        )
        caption += flag_sentence((arm.title, found) for arm, found in flagged.items())
        yield self.render(canvas, kind, caption, lines)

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
        yield from self.losses("compute", lines, "Validation loss", x_label)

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
                canvas = self.canvas(lines, "Step", [y_label + mean], height=1.6)
                draw_curves(canvas.panels[0], lines, self.styles)
                yield self.render(canvas, f"{kind}-by-step", f"A plugin's {title}{mean}.", lines)
            last = rows[rows["step"] == rows.groupby("id", observed=True)["step"].transform("max")]
            if by_layer:
                caption = f"A plugin's {title} by layer, at the last validation."
                panels = {y_label: self._by_seed(last, "layer", "value")}
                yield from self._along_depth(f"{kind}-by-layer", panels, "Layer", caption)

    def _scalars(self) -> Iterator[RenderedFigure]:
        ours = self._rows_of(self.study.results.scalars)
        # `attention.mu` and `mlp.mu` share a figure, with a panel for each.
        for kind, names in grouped(sorted(set(ours["name"])), lambda name: name.rpartition(".")[2]).items():
            symbol = SYMBOLS.get(kind, kind)
            panels = {}
            for name in names:
                y_label = f"{name.rpartition('.')[0]} {symbol}".strip()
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
        """The rows of one of the results' tables that belong to this setting."""
        if table.empty:
            return pd.DataFrame(columns=["name"])
        return table[table["id"].isin([run.id for arm in self._main_arms for run in arm.runs])]

    def _by_seed(self, table: pd.DataFrame, x: str, y: str, unfinished: bool = False) -> list[Line]:
        wide = table.pivot_table(index=x, columns="id", values=y, observed=True)
        lines = []
        for arm in self._main_arms:
            lines.append(Line(arm, wide[[run.id for run in arm.done.values() if run.id in wide]].dropna()))
            if unfinished:
                ids = [run.id for run in arm.unfinished.values() if run.id in wide]
                lines += [Line(arm, wide[[each]].dropna(), unfinished=True) for each in ids]
        return drawable(lines)

    def _along_depth(
        self, kind: str, panels: dict[str, list[Line]], x_label: str, caption: str
    ) -> Iterator[RenderedFigure]:
        panels = {y_label: lines for y_label, lines in panels.items() if lines}
        if not panels:
            return
        every = [line for lines in panels.values() for line in lines]
        canvas = self.canvas(every, x_label, list(panels), len(panels), 1.6 if len(panels) == 1 else 0.9)
        for panel, lines in zip(canvas.panels, panels.values(), strict=True):
            draw_points(panel, lines, self.styles)
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        yield self.render(canvas, kind, caption, every)

    def canvas(
        self,
        lines: Sequence[Line],
        x_label: str,
        y_labels: Sequence[str],
        panels: int = 1,
        height: float = PANEL,
        flagged: Iterable[Arm] = (),
        note: str = "",
    ) -> Canvas:
        drawn = {line.arm for line in lines}
        marked = drawn.intersection(flagged)
        legend = [
            (
                (without_teleport_in(arm.title) if arm in self._unteleported else arm.title)
                + DAGGER * (arm in marked),
                self.styles.of(arm),
            )
            for arm in self.setting.arms
            if arm in drawn
        ]
        if any(line.unfinished for line in lines):
            legend.append(("Unfinished run", UNFINISHED | {"color": "#555555", "markevery": None}))
        title = self.setting.title.replace(OTHER_PROTOCOL, unbroken(OTHER_PROTOCOL))
        title = title if self.study.results.report.titles else ""
        note = FLAGGED if marked else note
        return Canvas(title, x_label, y_labels, legend, panels=panels, height=height, note=note)

    def render(self, canvas: Canvas, kind: str, caption: str, lines: Sequence[Line]) -> RenderedFigure:
        if any(line.seeds.shape[1] > 1 for line in lines):
            caption += " Lines are means, and bands run from the lowest seed to the highest."
        if any(line.unfinished for line in lines):
            caption += " A thin line that ends in ▷ is one unfinished run, which enters no mean or verdict."
        name = file_stem(kind, self.setting.dataset, self.setting.size, self.setting.variant)
        return canvas.render(name, caption)


def _ends(lines: Sequence[Line]) -> list[Line]:
    """The last part of training. It starts early enough to hold two points of every finished line."""
    whole = [line for line in lines if not line.unfinished] or [max(lines, key=lambda line: line.x[-1])]
    start = min(min((1 - ZOOM) * line.x[-1], line.x[-2:][0]) for line in whole)
    return drawable(line.after(start) for line in lines)
