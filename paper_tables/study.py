"""Groups runs for comparison.

An arm is the runs that differ only in their seed, such as three seeds of one rule. A setting is the arms that
share a data set, a size and a variant. Arms are compared only within a setting.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from paper_tables.names import ACCURACIES, DATASETS, LOSSES, SIZES, setting_label
from paper_tables.results import Results, Run, TableError, parse_runs

OTHER_PROTOCOL = "not the paper's protocol"
# Paired runs must have equal digests in these columns. The values say what each digest covers.
PAIRED = {"batch_digest": "batches", "validation_digest": "validation tokens"}
CURVE_COLUMNS = ["train_loss", "val_loss", "seconds"]
# 240 runs of 30,000 steps are 7 million rows, and a figure can show only a few hundred points of each run.
TRAIN_POINTS = 300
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

    @property
    def first(self) -> Run:
        """All runs of an arm have the same axes, so callers read them from this one."""
        return self.runs[0]

    @cached_property
    def done(self) -> dict[int, Run]:
        """The finished runs, by seed. Only these count as results."""
        return {run.seed: run for run in self.runs if run.done}

    @property
    def diverged(self) -> int:
        return sum(run.status == "diverged" for run in self.runs)

    @property
    def label(self) -> str:
        return arm_label(self.first.rule, self.first.teleport, self.first.control, self.version)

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
        theirs = other.values(column)
        return {seed: ours - theirs[seed] for seed, ours in self.values(column).items() if seed in theirs}

    def differs(self, other: "Arm", column: str) -> bool:
        """Whether some pair of runs is known to differ in, say, its batches or its hardware."""
        seeds = self.done.keys() & other.done.keys()
        pairs = ((self.done[seed].text(column), other.done[seed].text(column)) for seed in seeds)
        return any(ours and theirs and ours != theirs for ours, theirs in pairs)

    def pairs_with(self, other: "Arm") -> bool:
        share_a_seed = bool(self.done.keys() & other.done.keys())
        return share_a_seed and not any(self.differs(other, digest) for digest in PAIRED)


@dataclass(frozen=True, eq=False)
class Setting:
    """The arms of one data set, size and variant."""

    dataset: str
    size: str
    variant: str
    arms: tuple[Arm, ...]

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

        def fit(other: Arm) -> tuple[bool, bool, bool, int]:
            same_scale = other.at_paper_scale == arm.at_paper_scale
            return other is arm, arm.pairs_with(other), same_scale, len(arm.done.keys() & other.done.keys())

        return max(self.find(rule, control), key=fit, default=None)

    @cached_property
    def _by_axes(self) -> dict[tuple[str, str, str], list[Arm]]:
        return grouped(self.finished, lambda arm: (arm.first.rule, arm.first.teleport, arm.first.control))


class Study:
    """All results, grouped into settings and arms. The runs of a sweep belong to no arm."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.runs = parse_runs(results.runs)
        reported = [run for run in self.runs if not run.tuning]
        self.settings = [
            Setting(*axes, arms=tuple(_arms(runs)))
            for axes, runs in grouped(reported, lambda run: (run.dataset, run.size, run.variant)).items()
        ]
        self.arms = [arm for setting in self.settings for arm in setting.arms]
        self.finished = [run for run in reported if run.done]

    @cached_property
    def curves(self) -> dict[str, pd.DataFrame]:
        return curves_by_run(self.results.curves, {run.id for run in self.runs if run.done})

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


def arm_label(rule: str | None, teleport: str | None, control: str | None, version: str | None) -> str:
    parts = (rule, teleport == "on" and "+teleport", control and f"({control})", version and f"#{version}")
    return " ".join(part for part in parts if part)


def arm_axes(run: Run) -> dict[str, Any]:
    names = ("dataset", "size", "variant", "rule", "teleport", "control", "swept")
    return {name: getattr(run, name) for name in names}


def _arms(runs: list[Run]) -> Iterable[Arm]:
    for same_axes in grouped(runs, lambda run: (run.rule, run.teleport, run.control)).values():
        recipes = grouped(same_axes, lambda run: (run.text("recipe"), run.text("protocol")))
        for (recipe, protocol), seeds in sorted(recipes.items()):
            arm = Arm(tuple(seeds))
            if len({run.seed for run in seeds}) < len(seeds):
                where = arm.first.setting
                raise TableError(f"{where} has {arm.label} twice for one seed. Give each run its own seed.")
            yield arm if len(recipes) == 1 else replace(arm, version=recipe[:8] or protocol)


def curves_by_run(curves: pd.DataFrame, ids: set[str]) -> dict[str, pd.DataFrame]:
    """The downsampled curve of each of these runs that has one, indexed by step."""
    if curves.empty:
        return {}
    numbers = curves.reindex(columns=["step", *CURVE_COLUMNS]).astype(float)
    rows_of = curves.groupby("id", observed=True).indices
    return {
        str(run): _downsample(numbers.take(np.asarray(rows))) for run, rows in rows_of.items() if run in ids
    }


def _downsample(curve: pd.DataFrame) -> pd.DataFrame:
    """Keeps every validation and evenly spaced steps. The train loss becomes the mean since the previous row."""
    curve = curve.drop_duplicates("step", keep="last").sort_values("step")
    steps = curve["step"].to_numpy(dtype=int)
    stride = max(1, math.ceil(steps[-1] / TRAIN_POINTS))
    kept = (steps % stride == 0) | curve["val_loss"].notna().to_numpy() | (steps == steps[-1])
    train = curve["train_loss"].groupby(np.searchsorted(steps[kept], steps)).mean()
    downsampled: pd.DataFrame = curve.loc[kept, CURVE_COLUMNS].assign(train_loss=train.to_numpy())
    return downsampled.set_index(steps[kept])
