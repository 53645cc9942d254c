"""Expands a suite and a selection into runs, in the order in which they should be trained."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import InputError, validated
from harness.rules import RuleRegistry
from harness.spec import AXES, ExecSettings, RunSpec
from harness.suites.file import Clause, Suite, label
from harness.suites.names import LABEL_AXES, selected_axes
from harness.suites.planned import PlannedRun
from harness.suites.selection import DataPaths, Selection

MAIN_PAIR = ("gd-lie-trotter", "nesterov-lie-trotter")
# Sweeps use a seed of their own, so that no reported run was used to choose the best value.
TUNING_SEED = 1000
_NO_CONTROL = Clause({}, {}, "none")

# One value of each axis.
Point = dict[str, Any]
# Gives a run's final validation loss, which is infinite if it diverged and None while it is unfinished.
LossOf = Callable[[PlannedRun], float | None]


@dataclass(frozen=True)
class Expansion:
    planned_runs: list[PlannedRun]
    # These runs wait for a sweep. Each has a provisional value, which serves only for estimates.
    awaited: list[PlannedRun] = field(default_factory=list)
    # These runs cannot be trained, because every run of their sweep diverged.
    abandoned: list[PlannedRun] = field(default_factory=list)


def _combinations(axes: Mapping[str, list[Any]]) -> Iterator[Point]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _as_label(values: Mapping[str, Any]) -> str:
    return ", ".join(label(v) if key == "variant" else f"{key}={label(v)}" for key, v in values.items())


def _arm_labels(point: Point, control: Clause, spec: RunSpec) -> tuple[str, str]:
    """A run's `variant` and `control` labels.

    An extra axis normally makes variants. Only some runs have `rule.*` and `teleportation.*` settings, so an
    axis of those makes controls instead, which are compared with the plain baseline.
    """
    variant, control_axes = {}, {}
    for axis, value in point.items():
        if axis.startswith(("rule.", "teleportation.")):
            if axis in spec.settings():
                control_axes[axis] = value
        elif axis not in AXES:
            variant[axis] = value
    control_name = "" if control is _NO_CONTROL else control.name
    return _as_label(variant), ", ".join(filter(None, [control_name, _as_label(control_axes)]))


class Grid:
    def __init__(self, suite: Suite, selection: Selection | None = None) -> None:
        self.suite, self.selection = suite, selection or Selection()
        self.data = DataPaths.parse({**suite.data, **self.selection.data})
        self.registry = RuleRegistry([*suite.plugins, *self.selection.plugins])
        self.axes = selected_axes(suite, self.selection, self.registry, self.data)
        self.wanted_controls = self.axes.pop("control", None)
        self._vetted: set[str] = set()
        self._stored_ids: set[str] = set()
        self._stored_codes: dict[str, list[str]] = {}  # By rule.

    def keep_stored_ids(self, specs: Iterable[RunSpec], plugin_copies: Iterable[Path]) -> None:
        """Lets stored runs keep ids that were made from a former digest of their plugin."""
        if not self.registry.former_digests:
            return
        self.registry.learn_former_digests(plugin_copies)
        for spec in specs:
            if spec.rule_code and self.registry.has_rule_of(spec):
                self._stored_ids.add(spec.id)
                codes = self._stored_codes.setdefault(spec.rule, [])
                if spec.rule_code not in codes:
                    codes.append(spec.rule_code)

    def _with_stored_id(self, spec: RunSpec) -> RunSpec:
        """A new run takes the stored runs' digest too, so that it counts as another seed of theirs."""
        codes = self._stored_codes.get(spec.rule, [spec.rule_code])
        candidates = [spec.model_copy(update={"rule_code": code}) for code in codes]
        return next(
            (candidate for candidate in candidates if candidate.id in self._stored_ids), candidates[0]
        )

    def expand(self, loss_of: LossOf = lambda _: None) -> Expansion:
        planned_runs, awaited, abandoned = [], [], []
        for point, control in self._arms():
            sweeps = [sweep for sweep in self.suite.sweeps if sweep.matches(point, control.name)]
            if not sweeps:
                planned_runs.append(self._planned_run(point, control))
                continue
            candidates = list(_combinations(sweeps[-1].values))
            trials = [
                replace(self._planned_run(point | {"seed": TUNING_SEED}, control, tuned), tuning=True)
                for tuned in candidates
            ]
            planned_runs += trials
            losses = [loss for loss in map(loss_of, trials) if loss is not None]
            if len(losses) < len(trials):
                awaited.append(self._planned_run(point, control, candidates[0]))
            elif math.isfinite(min(losses)):
                best = candidates[losses.index(min(losses))]
                planned_runs.append(self._planned_run(point, control, best))
            else:
                abandoned.append(self._planned_run(point, control))
        if not planned_runs:
            raise InputError(f"the suite {self.suite.name} has no run with these axes: loosen --only")
        # All seeds of an arm share one sweep, so its runs were added once for each seed.
        distinct = {planned.place: planned for planned in planned_runs}.values()
        return Expansion(sorted(distinct, key=_priority), awaited, abandoned)

    def _arms(self) -> Iterator[tuple[Point, Clause]]:
        for point in _combinations(self.axes):
            for control in (_NO_CONTROL, *self.suite.controls):
                wanted = self.wanted_controls is None or control.name in self.wanted_controls
                excluded = any(clause.matches(point, control.name) for clause in self.suite.excluded)
                if wanted and control.matches(point) and not excluded:
                    yield point, control

    def _planned_run(
        self, point: Point, control: Clause, tuned: Mapping[str, Any] | None = None
    ) -> PlannedRun:
        # Each source of settings overrides those before it.
        settings: dict[str, Any] = {}
        for layer in self.suite.layers:
            if layer.matches(point, control.name):
                settings |= layer.values
        settings |= {axis: value for axis, value in point.items() if axis not in LABEL_AXES}
        settings |= {**self.selection.settings, **control.values, **(tuned or {})}

        spec, execution = self._validate(point, settings)
        if spec.rule_code:
            self._vet_once(spec)
            spec = self._with_stored_id(spec)
        variant, control_label = _arm_labels(point, control, spec)
        footprint = self.registry.footprint(spec)
        return PlannedRun(spec, footprint, execution, variant, control_label, tuned=_as_label(tuned or {}))

    def _vet_once(self, spec: RunSpec) -> None:
        key = repr((spec.rule, spec.rule_settings, spec.train.precision))
        if key not in self._vetted:
            self.registry.vet(spec)
            self._vetted.add(key)

    def _validate(self, point: Point, settings: Mapping[str, Any]) -> tuple[RunSpec, ExecSettings]:
        sections: dict[str, dict[str, Any]] = {}
        for key, value in settings.items():
            section, name = key.split(".", 1)
            # TOML has no null, so "all" is how a suite removes an inherited limit.
            removes_limit = key == "data.documents" and value == "all"
            sections.setdefault(section, {})[name] = None if removes_limit else value

        info, where = self.registry.rules[point["rule"]], f"the settings of {self.suite.name}"
        # A suite may set `rule.beta` for all runs, and a rule without that setting ignores it.
        given = {k: v for k, v in sections.pop("rule", {}).items() if k in info.settings.model_fields}
        rule_settings = validated(info.settings, given, where, prefix="rule.")
        execution = validated(ExecSettings, sections.pop("exec", {}), where, prefix="exec.")
        axes = {axis: point[axis] for axis in AXES}
        rule = {"rule_settings": rule_settings.model_dump(mode="json"), "rule_code": info.code}
        return validated(RunSpec, axes | sections | rule, where), execution


class _Priority(NamedTuple):
    """Runs are sorted by these fields in turn, and False comes before True."""

    is_reported: bool  # A sweep's own runs go first, because other runs wait for them.
    teleports: bool
    is_control: bool
    is_other_rule: bool
    seed: int
    cost: int
    variant: str


def _priority(planned: PlannedRun) -> _Priority:
    """The main comparison goes first, cheapest setting first, so that it is done if the budget runs out."""
    spec = planned.spec
    # Tuned arms are compared by wall time, and a machine's speed drifts, so those of one variant stay adjacent.
    untuned = not planned.tuned
    return _Priority(
        is_reported=not planned.tuning,
        teleports=untuned and spec.teleport == "on",
        is_control=untuned and bool(planned.control),
        is_other_rule=untuned and spec.rule not in MAIN_PAIR,
        seed=spec.seed,
        cost=spec.tokens * spec.model.layers * spec.model.width**2,
        variant=planned.variant if planned.tuned else "",
    )
