"""Runs grouped as they may be compared: seeds into arms, arms into settings."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, TypeVar

import pandas as pd

from paper_tables.curves import curves_by_run
from paper_tables.errors import TableError
from paper_tables.names import DATASETS, LOSSES, SIZES, place
from paper_tables.results import Results, Run, parse_runs

OTHER_PROTOCOL = "not the paper's protocol"
# What paired runs must share, by the column that has its digest.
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
    """Runs that differ in their seed alone."""

    runs: tuple[Run, ...]
    version: str = ""  # Set only where another arm has the same axes and other settings.

    @property
    def first(self) -> Run:
        """Any run stands for the arm's axes."""
        return self.runs[0]

    @cached_property
    def done(self) -> dict[int, Run]:
        """The finished runs by seed. Nothing else is ever a result."""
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
        return bool(self.done.keys() & other.done.keys()) and not any(self.differs(other, d) for d in PAIRED)


@dataclass(frozen=True, eq=False)
class Setting:
    """The arms of one data set, size and variant. No comparison of runs crosses a variant."""

    dataset: str
    size: str
    variant: str
    arms: tuple[Arm, ...]

    @property
    def label(self) -> str:
        return place(self.dataset, self.size, self.variant)

    @property
    def at_paper_scale(self) -> bool:
        return all(arm.at_paper_scale for arm in self.finished or self.arms)

    @property
    def title(self) -> str:
        """`OpenWebText small` alone would pass for the paper's model, so anything else says what it is."""
        return self.label if self.at_paper_scale else f"{self.label} ({OTHER_PROTOCOL})"

    @property
    def axes(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "size": self.size, "variant": self.variant}

    @property
    def finished(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.done]

    @cached_property
    def loss(self) -> str:
        """The loss to compare by: best validation loss, unless a foreign table gives more arms another."""
        return max(LOSSES, key=lambda loss: sum(bool(arm.values(loss)) for arm in self.arms))

    def find(self, rule: str, control: str = "") -> list[Arm]:
        """The finished teleport-off arms of a rule: one, unless the rule was run in several versions."""
        return self._by_axes.get((rule, "off", control), [])

    def partner(self, arm: Arm, rule: str, control: str = "") -> Arm | None:
        """The teleport-off arm of `rule` that `arm` is best compared with."""

        def fit(other: Arm) -> tuple[bool, bool, bool, int]:
            same_scale = other.at_paper_scale == arm.at_paper_scale
            return other is arm, arm.pairs_with(other), same_scale, len(arm.done.keys() & other.done.keys())

        return max(self.find(rule, control), key=fit, default=None)

    @cached_property
    def _by_axes(self) -> dict[tuple[str, str, str], list[Arm]]:
        return grouped(self.finished, lambda arm: (arm.first.rule, arm.first.teleport, arm.first.control))


class Study:
    """Results, arranged for comparison. Tuning runs belong to no arm."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.runs = parse_runs(results.runs)
        proper = [run for run in self.runs if not run.tuning]
        self.settings = [
            Setting(*axes, arms=tuple(_arms(runs)))
            for axes, runs in grouped(proper, lambda run: (run.dataset, run.size, run.variant)).items()
        ]
        self.arms = [arm for setting in self.settings for arm in setting.arms]
        self.finished = [run for run in proper if run.done]

    @cached_property
    def curves(self) -> dict[str, pd.DataFrame]:
        return curves_by_run(self.results.curves, {run.id for run in self.runs if run.done})

    def curve(self, arm: Arm, column: str) -> pd.DataFrame:
        """One of an arm's curves, with a row for each step and a column for each seed."""
        seeds = {seed: self.curves[run.id][column] for seed, run in arm.done.items() if run.id in self.curves}
        return pd.DataFrame({seed: curve for seed, curve in seeds.items() if curve.notna().any()}).dropna()

    def reference_loss(self, arm: Arm, model: str) -> float | None:
        """An outside model's loss on this arm's own validation tokens, where that was measured."""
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
                where = place(arm.first.dataset, arm.first.size, arm.first.variant)
                raise TableError(f"{where} has {arm.label} twice for one seed. Give each run its own seed.")
            yield arm if len(recipes) == 1 else replace(arm, version=recipe[:8] or protocol)
