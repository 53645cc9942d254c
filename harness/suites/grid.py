"""Expands a suite and a selection into runs, in the order in which they should be trained."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from baselines.rule_info import non_positional_parameters
from baselines.settings import ModelSettings
from harness.errors import InputError, unknown, validated
from harness.rules import RuleRegistry
from harness.spec import AXES, ExecSettings, RunSpec
from harness.suites.file import Clause, Match, Suite, label, nearest_multiple
from harness.suites.names import LABEL_AXES, check_parameters, check_run_count, check_settings, selected_axes
from harness.suites.planned import PlannedRun
from harness.suites.selection import DataPaths, Selection
from paper_tables.arm_names import count_comparisons, require_arm
from paper_tables.errors import TableError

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


class Grid:
    def __init__(self, suite: Suite, selection: Selection | None = None) -> None:
        self.suite, self.selection = suite, selection or Selection()
        self.data = DataPaths.parse({**suite.data, **self.selection.data})
        self.registry = RuleRegistry([*suite.plugins, *self.selection.plugins])
        self.axes = selected_axes(suite, self.selection, self.registry, self.data)
        self.wanted_controls = self.axes.pop("control", None)
        self._vetted: set[str] = set()
        self._where = f"the settings of {suite.name}"
        self._check_run_count()
        self._check_arm_names()

    def _check_run_count(self) -> None:
        """Counts the runs without building them, and stops as soon as they are too many."""
        count = 0
        for point, control in self._selected_arms():
            count += 1
            if (sweep := self.suite.sweep_of(point, control.name)) and point["seed"] == self.axes["seed"][0]:
                count += math.prod(map(len, sweep.values.values()))
            check_run_count(count, f"the suite {self.suite.name}")

    def _check_arm_names(self) -> None:
        """Refuses a misspelt arm in [[claim]] or [report]. They may name arms that --only leaves out."""
        names = [(f"[[claim]] {c.name!r}", arm) for c in self.suite.claims for arm in (c.better, c.than)]
        names += [("[report]", arm) for arm in self.suite.report.arms]
        if not names:
            return
        rules = [rule for rule in self.suite.declared.get("rule", ()) if rule in self.registry.rules]
        arms = self._all_arms(rules)
        for where, name in names:
            try:
                require_arm(name, arms)
            except TableError as error:
                raise InputError(f"the suite {self.suite.name}, {where}: {error}") from None

    def comparisons(self) -> dict[str, int]:
        """How many comparisons each claim makes in the whole suite, whatever --only leaves out."""
        arms = self._all_arms(self.suite.axes.get("rule", [])) if self.suite.claims else []
        return {claim.name: count_comparisons(claim.better, claim.than, arms) for claim in self.suite.claims}

    def _all_arms(self, rules: list[str]) -> list[Point]:
        """The suite's arms of these rules and of its plugins' rules, and any others that --only asks for."""
        if self.selection.plugins or self.suite.adds_plugin_rules:
            rules = [*rules, *self.registry.offered]
        known = [rule for rule in rules if rule in self.registry.rules]
        whole_suite = self._arms({**self.suite.axes, "rule": known, "seed": self.suite.axes["seed"][:1]})
        arms = []
        for point, control in itertools.chain(whole_suite, self._selected_arms()):
            variant, control_label = self._arm_labels(point, control)
            arms.append(point | {"variant": variant, "control": control_label})
        return arms

    def require_rules(self, planned_runs: Iterable[PlannedRun]) -> None:
        """Refuses runs whose plugin is not loaded, as happens when the suite is an output folder."""
        for planned in planned_runs:
            self.registry.require_rule_of(planned.spec)

    def expand(self, loss_of: LossOf = lambda _: None) -> Expansion:
        planned_runs, awaited, abandoned = [], [], []
        swept: dict[str, list[float]] = {}  # All seeds of an arm share one sweep.
        for point, control in self._selected_arms():
            if not (sweep := self.suite.sweep_of(point, control.name)):
                planned_runs.append(self._planned_run(point, control))
                continue
            candidates, at_tuning_seed = list(_combinations(sweep.values)), point | {"seed": TUNING_SEED}
            if (arm := repr((at_tuning_seed, control, sweep))) not in swept:
                trials = [self._planned_run(at_tuning_seed, control, tuned) for tuned in candidates]
                trials = [replace(trial, tuning=True) for trial in trials]
                planned_runs += trials
                swept[arm] = [loss for loss in map(loss_of, trials) if loss is not None]
            losses = swept[arm]
            if len(losses) < len(candidates):
                awaited.append(self._planned_run(point, control, candidates[0]))
            elif math.isfinite(min(losses)):
                best = candidates[losses.index(min(losses))]
                planned_runs.append(self._planned_run(point, control, best))
            else:
                abandoned.append(self._planned_run(point, control))
        if not planned_runs:
            raise InputError(f"the suite {self.suite.name} has no run with these axes: loosen --only")
        # A run that lacks the setting of a `rule.*` or `teleportation.*` axis was added once for each value.
        distinct = {planned.row_key: planned for planned in planned_runs}.values()
        return Expansion(sorted(distinct, key=_priority), awaited, abandoned)

    def _arms(self, axes: Mapping[str, list[Any]]) -> Iterator[tuple[Point, Clause]]:
        for point in _combinations(axes):
            for control in (_NO_CONTROL, *self.suite.controls):
                excluded = (clause.matches(point, control.name) for clause in self.suite.excluded)
                if control.matches(point) and not any(excluded):
                    yield point, control

    def _selected_arms(self) -> Iterator[tuple[Point, Clause]]:
        for point, control in self._arms(self.axes):
            if self.wanted_controls is None or control.name in self.wanted_controls:
                yield point, control

    def _settings(self, point: Point, control: Clause) -> dict[str, Any]:
        """Each source of settings overrides those before it."""
        settings: dict[str, Any] = {}
        for layer in self.suite.layers:
            if layer.matches(point, control.name):
                settings |= layer.values
        settings |= {axis: value for axis, value in point.items() if axis not in LABEL_AXES}
        return settings | {**self.selection.settings, **control.values}

    def _planned_run(
        self, point: Point, control: Clause, tuned: Mapping[str, Any] | None = None
    ) -> PlannedRun:
        settings = self._settings(point, control) | dict(tuned or {})
        if (match := control.match) and not self._is_overridden(point, control, match.key):
            if match.key in (tuned or {}):
                raise InputError(
                    f"{control.name} has match_parameters, so [[tune]] cannot sweep its {match.key}"
                )
            settings[match.key] = self._matched_value(point, settings, match)
        spec, execution = self._validate(point, settings)
        self._vet_once(spec)
        variant, control_label = self._arm_labels(point, control)
        footprint = self.registry.footprint(spec)
        planned = PlannedRun(spec, footprint, execution, variant, control_label, _as_label(tuned or {}))
        check_parameters(planned.parameters, self._where)
        return planned

    def _is_overridden(self, point: Point, control: Clause, key: str) -> bool:
        """An [[override]] that names a control can set its size by hand, although it has `match_parameters`."""
        return any(
            key in layer.values and "control" in layer.when and layer.matches(point, control.name)
            for layer in self.suite.layers
        )

    def _matched_value(self, point: Point, settings: Mapping[str, Any], match: Match) -> int:
        """The width or the number of layers that brings these settings closest to the size of `match.of`."""
        target = self._planned_run(*self._matched_arm(point, match)).parameters
        # The inherited width need not suit a control's own number of heads, and is about to be replaced.
        heads = settings.get("model.heads", ModelSettings().heads)
        placeholder = {"model.width": 2 * heads} if match.by == "width" and isinstance(heads, int) else {}
        spec, _ = self._validate(point, {**settings, **placeholder})
        self._vet_once(spec)

        def parameters_at(value: int) -> int:
            model = spec.model.model_copy(update={match.by: value})
            footprint = self.registry.footprint(spec.model_copy(update={"model": model}))
            return non_positional_parameters(model, spec.vocabulary, footprint)

        return nearest_multiple(match.unit(spec.model), parameters_at, target)

    def _matched_arm(self, point: Point, match: Match) -> tuple[Point, Clause]:
        """The arm that `match.of` names, with this point's other axes. --only need not have selected it."""
        arms = {rule: (point | {"rule": rule}, _NO_CONTROL) for rule in self.registry.rules}
        for control in self.suite.controls:
            rules = [
                rule
                for rule in control.when.get("rule", self.suite.declared.get("rule", self.axes["rule"]))
                if not control.match and control.matches(point | {"rule": rule})
            ]
            arms |= {f"{rule}:{control.name}": (point | {"rule": rule}, control) for rule in rules}
            if len(set(rules)) == 1:
                arms.setdefault(control.name, (point | {"rule": rules[0]}, control))
        if match.of not in arms:
            hint = "It takes a rule, or a control that has no match_parameters of its own."
            raise unknown("arm", match.of, arms, "match_parameters", hint)
        return arms[match.of]

    def _arm_labels(self, point: Point, control: Clause) -> tuple[str, str]:
        """A run's `variant` and `control` labels.

        An extra axis normally makes variants. Only some runs have `rule.*` and `teleportation.*` settings, so
        an axis of those makes controls instead, which are compared with the plain baseline.
        """
        rule_settings = self.registry.rules[point["rule"]].settings.model_fields
        variant, control_axes = {}, {}
        for axis, value in point.items():
            section, _, name = axis.partition(".")
            if name and section in ("rule", "teleportation"):
                applies = name in rule_settings if section == "rule" else point["teleport"] == "on"
                if applies:
                    control_axes[axis] = value
            elif axis not in AXES:
                variant[axis] = value
        control_name = "" if control is _NO_CONTROL else control.name
        return _as_label(variant), ", ".join(filter(None, [control_name, _as_label(control_axes)]))

    def _vet_once(self, spec: RunSpec) -> None:
        if not (spec.rule_code or self.registry.metrics):
            return
        key = repr((spec.rule, spec.rule_settings, spec.train.precision, spec.model.layers))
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

        info, where = self.registry.rules[point["rule"]], self._where
        # A suite may set `rule.beta` for all runs, and a rule without that setting ignores it.
        given = {k: v for k, v in sections.pop("rule", {}).items() if k in info.settings.model_fields}
        rule_settings = validated(info.settings, given, where, prefix="rule.")
        execution = validated(ExecSettings, sections.pop("exec", {}), where, prefix="exec.")
        axes = {axis: point[axis] for axis in AXES}
        rule = {"rule_settings": rule_settings.model_dump(mode="json"), "rule_code": info.code}
        spec = validated(RunSpec, axes | sections | rule, where)
        check_settings(spec, where)
        return spec, execution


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
