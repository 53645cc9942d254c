"""Groups runs for comparison.

An arm is the runs that differ only in their seed, such as three seeds of one rule. A setting is the arms that
share a data set, a size and a variant. Arms are compared only within a setting, unless the user compares across an
axis. Then the settings that differ only in that axis are merged.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, TypeVar

import pandas as pd

from paper_tables.arm_names import ArmName, axis_of, labels
from paper_tables.causes import undeclared
from paper_tables.errors import TableError
from paper_tables.names import (
    ACCURACIES,
    BASELINE,
    BEST,
    DATASETS,
    LOSSES,
    SIZES,
    Score,
    arm_label,
    rule_title,
    score_in,
    setting_label,
)
from paper_tables.presentation import Presentation
from paper_tables.results import UNFINISHED, Results, Run, parse_runs
from paper_tables.sweeps import Sweep, sweep_key
from paper_tables.table import join_distinct
from paper_tables.thinning import curves_by_run
from paper_tables.validations import best_against, with_shared_best

OTHER_PROTOCOL = "not the paper's protocol"
# Paired runs must have equal digests in these columns. The values say what each digest covers.
PAIRED = {"batch_digest": "batches", "validation_digest": "validation tokens"}
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@dataclass(frozen=True, eq=False)
class Arm:
    """Runs that differ only in their seed."""

    runs: tuple[Run, ...]
    version: str = ""  # Tells apart arms that have the same axes but different settings.
    sweep: Sweep | None = None  # The sweep that chose its tuned values, if its runs are among the results.
    across: str = ""  # Its value of the axis that is compared across, such as `optim.name=muon`.
    own_name: str = ""  # This and the colour come from the user's `ReportSettings`.
    colour: str = ""
    rerun: tuple[Run, ...] = ()  # The runs with its axes and other settings, on the seeds that it lacks.

    @property
    def first(self) -> Run:
        """All runs of an arm have the same axes, so callers read them from this one."""
        return self.runs[0]

    @cached_property
    def done(self) -> dict[int, Run]:
        """The finished runs, by seed. Only these count as results."""
        return {run.seed: run for run in self.runs if run.done}

    @property
    def unfinished(self) -> dict[int, Run]:
        return {run.seed: run for run in self.runs if run.status in UNFINISHED}

    @property
    def diverged(self) -> int:
        return sum(run.status == "diverged" for run in self.runs)

    @property
    def key(self) -> tuple[Any, ...]:
        """Its runs' key, without the seed."""
        return self.first.key[:-1]

    @property
    def label(self) -> str:
        return self._label_with(self.first.rule)

    @property
    def name(self) -> str:
        return self.own_name or self.label

    @property
    def title(self) -> str:
        """A name that is fit for a legend or a LaTeX table."""
        return self.own_name or self._label_with(rule_title(self.first.rule))

    def _label_with(self, rule: str) -> str:
        changes = ", ".join(filter(None, (self.first.control, self.across)))
        return arm_label(rule, self.first.teleport, changes, self.version)

    @property
    def at_paper_scale(self) -> bool:
        run = self.first
        return run.text("protocol") == "paper" and run.dataset in DATASETS and run.size in SIZES

    @property
    def axes(self) -> dict[str, Any]:
        """The fields by which a check names this arm."""
        return arm_axes(self.first) | {"version": self.version}

    def why_not_comparable(self, metric: str) -> str:
        """Why this arm's number cannot be compared with the paper's. It is empty if it can."""
        if not self.at_paper_scale:
            return OTHER_PROTOCOL
        if metric in ACCURACIES and not self.scored_on_all_of(ACCURACIES[metric].task):
            return "scored on part of the task"
        return ""

    def scored_on_all_of(self, task: str) -> bool:
        return all(self.values(f"{task}_complete").values())

    def values(self, column: str) -> dict[int, float]:
        return {seed: value for seed, run in self.done.items() if (value := run.number(column)) is not None}

    def mean(self, column: str) -> float | None:
        values = self.values(column)
        return fmean(values.values()) if values else None

    def minus(self, other: "Arm", column: str) -> dict[int, float]:
        """Paired differences, on the seeds that both arms finished."""
        differences = {}
        for run, partner in self.paired_runs(other):
            ours, theirs = run.number(column), partner.number(column)
            if column == BEST:
                ours, theirs = best_against(run, partner), best_against(partner, run)
            if ours is not None and theirs is not None:
                differences[run.seed] = ours - theirs
        return differences

    def paired_runs(self, other: "Arm") -> list[tuple[Run, Run]]:
        return [(run, other.done[seed]) for seed, run in self.done.items() if seed in other.done]

    def undeclared(self, other: "Arm") -> list[str]:
        """The settings in which the arms differ although the suite does not say so, which rules out a verdict.

        Seeds that were rerun count too, or else rerunning a bad seed would drop it from the comparison.
        """
        theirs = {run.seed: run for run in (*other.rerun, *other.runs)}
        pairs = ((run, theirs[run.seed]) for run in (*self.runs, *self.rerun) if run.seed in theirs)
        return sorted({key for pair in pairs for key in undeclared(*pair)})

    def differs(self, other: "Arm", column: str) -> bool:
        """Whether some pair of runs is known to differ in, say, its batches or its hardware."""
        pairs = ((run.text(column), partner.text(column)) for run, partner in self.paired_runs(other))
        return any(ours and theirs and ours != theirs for ours, theirs in pairs)

    def pairs_with(self, other: "Arm", metric: str | None = None) -> bool:
        # An axis such as the batch size changes the batches on purpose. The validation tokens must still agree.
        shared = list(PAIRED) if self.first.variant == other.first.variant else ["validation_digest"]
        if score := score_in(metric):
            shared.append(score.scored_on)
        alike = not self.undeclared(other) and not any(self.differs(other, column) for column in shared)
        return alike and bool(self.paired_runs(other))

    def closest(self, others: Iterable["Arm"]) -> "Arm | None":
        """The one of `others` that is the fairest to compare this arm with."""

        def fit(other: Arm) -> tuple[int, ...]:
            return (
                other is self,
                *(
                    getattr(other.first, axis) == getattr(self.first, axis)
                    for axis in ("control", "teleport")
                ),
                self.pairs_with(other),
                other.at_paper_scale == self.at_paper_scale,
                len(self.done.keys() & other.done.keys()),
            )

        return max(others, key=fit, default=None)


@dataclass(frozen=True, eq=False)
class Setting:
    """The arms of one data set, size and variant."""

    dataset: str
    size: str
    variant: str
    arms: tuple[Arm, ...]
    baseline: ArmName

    @property
    def label(self) -> str:
        return setting_label(self.dataset, self.size, self.variant)

    @property
    def at_paper_scale(self) -> bool:
        return all(arm.at_paper_scale for arm in self.finished or self.arms)

    @property
    def title(self) -> str:
        """The label, with a warning if needed so that nobody takes a miniature for the paper's model."""
        return self.label if self.at_paper_scale else f"{self.label} ({OTHER_PROTOCOL})"

    @property
    def axes(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "size": self.size, "variant": self.variant}

    @property
    def finished(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.done]

    @property
    def finished_runs(self) -> list[Run]:
        return [run for arm in self.arms for run in arm.done.values()]

    @cached_property
    def loss(self) -> str:
        """The loss that arms are compared by: the best validation loss, unless more arms report another one."""
        return max(LOSSES, key=lambda loss: sum(bool(arm.values(loss)) for arm in self.arms))

    def find(self, rule: str, control: str = "") -> list[Arm]:
        """A rule's finished arms without teleportation. There is one, unless it was run in several versions."""
        return self._by_axes.get((rule, "off", control), [])

    def partner(self, arm: Arm, rule: str, control: str = "") -> Arm | None:
        """The arm of `rule`, without teleportation, that is the fairest one to compare `arm` with."""
        return arm.closest(other for other in self.find(rule, control) if other.across == arm.across)

    def named(self, name: ArmName) -> list[Arm]:
        return [arm for arm in self.arms if name.matches(arm.first.cells)]

    def counterpart(self, arm: Arm, name: ArmName) -> Arm | None:
        """The arm of that name to compare `arm` with. If several rules have the name, it is the arm's own rule."""
        others = self.named(name)
        if len({other.first.rule for other in others}) > 1:
            others = [other for other in others if other.first.rule == arm.first.rule]
        return arm.closest(others)

    def baseline_of(self, arm: Arm) -> Arm | None:
        """The arm that this arm's gap is measured from. It may be the arm itself, and may be unfinished."""
        return self.counterpart(arm, self.baseline)

    @property
    def baseline_name(self) -> str:
        """The baseline's name, for captions and axes. It is empty if the setting has no baseline."""
        arms = self.named(self.baseline)
        if len(arms) > 1 and arms[0].across:
            return f"the same rule with {arms[0].across}"
        return join_distinct((arm.name for arm in arms), " or ")

    @cached_property
    def _by_axes(self) -> dict[tuple[str, str, str], list[Arm]]:
        return grouped(self.finished, lambda arm: (arm.first.rule, arm.first.teleport, arm.first.control))


class Study:
    """All results, grouped into settings and arms. The runs of a sweep belong to no arm."""

    def __init__(self, results: Results) -> None:
        self.results = results
        runs = parse_runs(results.runs)
        # No verdict on a loss or a claim may read the curve of an unfinished run.
        self.curves = curves_by_run(results.curves, {run.id for run in runs if run.done})
        self.runs = with_shared_best(runs, self.curves)
        reported = [run for run in self.runs if not run.tuning]
        self.sweeps = [
            Sweep.of(runs) for runs in grouped((run for run in self.runs if run.tuning), sweep_key).values()
        ]
        sweeps = {sweep_key(sweep.first): sweep for sweep in self.sweeps}
        # One run of each arm is enough to tell which names exist.
        self._axes = list({run.key[:-1]: run.cells for run in reported}.values())
        self._presentation = Presentation(results.report, self._axes)
        self.baseline = self.arm_name(results.report.baseline or BASELINE)
        self.settings = [
            Setting(*axes, arms=tuple(_arms(runs, sweeps)), baseline=self.baseline)
            for axes, runs in grouped(reported, lambda run: (run.dataset, run.size, run.variant)).items()
        ]
        self.arms = [arm for setting in self.settings for arm in setting.arms]
        self.finished = [run for run in reported if run.done]

    def arm_name(self, text: str) -> ArmName:
        return ArmName.parse(text, self._axes)

    @cached_property
    def compared(self) -> list[Setting]:
        """The settings as the user wants them shown: with their baseline, names, colours and order."""
        found: list[Setting] = []
        for settings in grouped(self.settings, lambda setting: (setting.dataset, setting.size)).values():
            if not self.baseline.variant and _has_only_variants_to_compare(settings):
                found += self._against_first_variant(settings)
            else:
                found += self.across(self.baseline.variant_axes, settings)
        return found

    def across(self, axes: Collection[str], settings: Iterable[Setting]) -> Iterator[Setting]:
        """Merges the settings that differ only in these axes, and gives their arms the user's names."""
        merged: dict[tuple[str, str, str], list[Arm]] = defaultdict(list)
        for setting in settings:
            is_merged = grouped(labels(setting.variant), lambda label: axis_of(label) in axes)
            across, rest = (", ".join(is_merged.get(key, ())) for key in (True, False))
            merged[setting.dataset, setting.size, rest] += [self._styled(arm, across) for arm in setting.arms]
        for key, arms in merged.items():
            arms.sort(key=lambda arm: self._presentation.place(arm.first.cells))
            yield Setting(*key, arms=tuple(arms), baseline=self.baseline)

    def _against_first_variant(self, settings: list[Setting]) -> Iterator[Setting]:
        axes = {axis_of(label) for setting in settings for label in labels(setting.variant)}
        for setting in self.across(axes, settings):
            first = next(arm for arm in (*setting.named(self.baseline), *setting.arms) if arm.across).first
            control, variant = frozenset(labels(first.control)), frozenset(labels(first.variant))
            yield replace(setting, baseline=ArmName(first.rule, control, first.teleport, variant))

    def _styled(self, arm: Arm, across: str) -> Arm:
        name = self._presentation.name(arm.first.cells, across, arm.version)
        return replace(
            arm, across=across, own_name=name, colour=self._presentation.colour(arm.first.cells, across)
        )

    @cached_property
    def scores(self) -> list[Score]:
        """The second corpora and the tasks on which some finished run was scored."""
        columns = {column for run in self.finished for column in run.cells}
        return sorted(filter(None, map(score_in, map(str, columns))))

    @cached_property
    def unfinished_curves(self) -> dict[str, pd.DataFrame]:
        return curves_by_run(self.results.curves, {run.id for run in self.runs if run.status in UNFINISHED})

    def unfinished_curve(self, arm: Arm, column: str) -> "dict[int, pd.Series[float]]":
        """The curve of each unfinished seed. They end at different steps, so they are not joined."""
        curves = self.unfinished_curves
        seeds = {
            seed: curves[run.id][column].dropna() for seed, run in arm.unfinished.items() if run.id in curves
        }
        return {seed: curve for seed, curve in seeds.items() if not curve.empty}

    def curve(self, arm: Arm, column: str) -> pd.DataFrame:
        """One of an arm's curves, with a row for each step and a column for each seed."""
        seeds = {seed: self.curves[run.id][column] for seed, run in arm.done.items() if run.id in self.curves}
        measured = {seed: curve for seed, curve in seeds.items() if curve.notna().any()}
        return pd.DataFrame(measured).dropna()

    def reference_loss(self, arm: Arm, model: str) -> float | None:
        """A reference model's loss on this arm's validation tokens, if that was measured."""
        digests = {run.text("data_digest") for run in arm.done.values()}
        for row in self.results.references.to_dict("records"):
            if (row["dataset"], row["model"], {row["data_digest"]}) == (arm.first.dataset, model, digests):
                return float(row["val_loss"])
        return None


def arm_axes(run: Run) -> dict[str, Any]:
    names = ("dataset", "size", "variant", "rule", "teleport", "control", "swept")
    return {name: getattr(run, name) for name in names}


def _has_only_variants_to_compare(settings: list[Setting]) -> bool:
    """Whether each variant has a single arm, as when one rule is trained with several optimisers."""
    if len(settings) < 2 or any(len(setting.arms) > 1 for setting in settings):
        return False
    digests = {run.text("validation_digest") for setting in settings for run in setting.finished_runs}
    return len(digests - {""}) <= 1


def _arms(runs: list[Run], sweeps: Mapping[tuple[str, ...], Sweep]) -> Iterable[Arm]:
    for same_axes in grouped(runs, lambda run: (run.rule, run.teleport, run.control)).values():
        recipes = grouped(same_axes, lambda run: run.recipe)
        for (recipe, protocol), seeds in sorted(recipes.items()):
            version = seeds[0].text("recipe")[:8] or recipe or protocol
            arm = Arm(tuple(seeds), sweep=sweeps.get(sweep_key(seeds[0])))
            if len(own := {run.seed for run in seeds}) < len(seeds):
                where = arm.first.setting
                raise TableError(f"{where} has {arm.label} twice for one seed. Give each run its own seed.")
            rerun = tuple(run for run in same_axes if run.seed not in own)
            yield arm if len(recipes) == 1 else replace(arm, version=version, rerun=rerun)
