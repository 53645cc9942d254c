"""Expands a suite and a selection into runs, in the order in which they should be trained."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from baselines.rule_info import Footprint, non_positional_parameters
from baselines.settings import BUILT_IN_OPTIMISERS, ModelSettings
from harness.errors import InputError, unknown, validated
from harness.rules import RuleRegistry
from harness.spec import AXES, DataSettings, ExecSettings, RunSpec
from harness.suites.file import NO_CONTROL, Clause, Match, Suite, overridden
from harness.suites.planned import PlannedRun
from harness.suites.selection import (
    DataPaths,
    Selection,
    check_comparable,
    check_parameters,
    check_run_count,
    check_settings,
    selected_axes,
)
from harness.suites.tuning import CoordinateSearch, Point, Tuning, combinations, grid_search
from harness.terminal import notice
from paper_tables.arms import ArmKey, Arms, Labels, ReportSettings
from paper_tables.names import LENGTH_KEYS, SIZE_KEYS
from paper_tables.table import TableError, grouped, label

MAIN_PAIR = ("gd-lie-trotter", "nesterov-lie-trotter")
# Sweeps use a seed of their own, so that no reported run was used to choose the best value.
TUNING_SEED = 1000
_SAME_VALIDATION = ("data.tokenizer", "model.context", "eval.tokens")
_SAME_BATCHES = (*_SAME_VALIDATION, "train.batch_size", *(f"data.{key}" for key in DataSettings.model_fields))

# Gives a run's final validation loss, which is infinite if it diverged and None while it is unfinished.
LossOf = Callable[[PlannedRun], float | None]


@dataclass(frozen=True)
class Expansion:
    planned_runs: list[PlannedRun]
    # These runs wait for a sweep. Each has a provisional value, which serves only for estimates.
    awaited: list[PlannedRun] = field(default_factory=list)
    # These runs cannot be trained, because every run of their sweep diverged.
    abandoned: list[PlannedRun] = field(default_factory=list)


class Grid:
    folder: Path | None = None  # The output folder that stands for the suite, if one does.

    def __init__(self, suite: Suite, selection: Selection | None = None) -> None:
        self.suite, self.selection = suite, selection or Selection()
        self.data = DataPaths.parse({**suite.data, **self.selection.data})
        self.registry = RuleRegistry([*suite.plugins, *self.selection.plugins])
        self._where = f"the settings of {suite.name}"
        self._select()

    def _select(self) -> None:
        """Applies the selection, and refuses too many runs or a misspelt arm before any run is built."""
        suite, report, count = self.suite, self.suite.report, 0
        self.axes = selected_axes(suite, self.selection, self.registry, self.data)
        self._wanted_controls = self.axes.pop("control", None)
        for point, control in self._selected_arms():
            count += 1
            if (sweep := suite.sweep_of(point, control.name)) and point["seed"] == self.axes["seed"][0]:
                count += (math.prod if sweep.search == "grid" else sum)(map(len, sweep.values.values()))
            check_run_count(count, f"the suite {suite.name}")
        names = [(f"[[claim]] {c.name!r}", arm) for c in suite.claims for arm in (c.better, c.than)]
        shown = *filter(None, [report.baseline]), *report.names, *report.colours, *report.order
        names += [("[report]", arm) for arm in shown]
        if names:  # They may name arms that --only leaves out, and rules that only an extended suite has.
            arms = self._all_arms(suite.declared.get("rule", []))
        for where, name in names:
            try:
                arms.require(name)
            except TableError as error:
                raise InputError(f"the suite {suite.name}, {where}: {error}") from None

    def comparisons(self) -> dict[str, int]:
        """How many comparisons each claim makes in the whole suite, whatever --only leaves out."""
        if self.folder or not self.suite.claims:  # The commands that made a folder have counted them.
            return {}
        arms = self._all_arms(self.suite.axes.get("rule", []))
        return {claim.name: arms.count_comparisons(claim) for claim in self.suite.claims}

    def _all_arms(self, rules: list[str]) -> Arms:
        """The suite's arms of these rules and of its plugins' rules, and any others that --only asks for."""
        if self.selection.plugins or self.suite.adds_plugin_rules:
            rules = [*rules, *self.registry.offered]
        known = [rule for rule in rules if rule in self.registry.rules]
        whole_suite = self._arms({**self.suite.axes, "rule": known, "seed": self.suite.axes["seed"][:1]})
        return Arms((self._key(*arm) for arm in (*whole_suite, *self._selected_arms())), ReportSettings())

    def expand(self, loss_of: LossOf = lambda _: None) -> Expansion:
        planned_runs, awaited, abandoned = [], [], list[PlannedRun]()
        tunings: dict[str, Tuning] = {}  # All seeds of an arm share one.
        listed = set()
        for point, control in self._selected_arms():
            if not (sweep := self.suite.sweep_of(point, control.name)):
                planned_runs.append(self._planned_run(point, control))
                continue
            arm = point | {"seed": TUNING_SEED}
            tuning = self._tuning(arm, control, sweep, loss_of, tunings)
            if repr((arm, control, sweep)) not in listed:
                listed.add(repr((arm, control, sweep)))
                planned_runs += [self._trial(arm, control, values) for values in tuning.trials]
                awaited += [self._trial(arm, control, values) for values in tuning.expected]
            search = f"coordinate: {', '.join(sorted(sweep.values))}" if sweep.search == "coordinate" else ""
            tuned = replace(self._planned_run(point, control, tuning.best), search=search)
            if tuning.best is None:
                abandoned.append(tuned)
            else:
                (planned_runs if tuning.has_ended else awaited).append(tuned)
        if not planned_runs:
            raise InputError(f"the suite {self.suite.name} has no run with these axes: loosen --only")
        self._require_comparable([run for run in (*planned_runs, *awaited) if not run.is_trial])
        _tell_of_idle_controls(planned_runs)
        # A run that lacks the setting of a `rule.*` or `teleportation.*` axis was added once for each value.
        distinct = {planned.row_key: planned for planned in planned_runs}.values()
        return Expansion(sorted(distinct, key=_priority), sorted(awaited, key=_priority), abandoned)

    def _require_comparable(self, runs: list[PlannedRun]) -> None:
        by_arm = {run.row_key.arm: run for run in runs}
        for same in grouped(by_arm, ArmKey.group).values():
            check_comparable(map(by_arm.__getitem__, same), _SAME_BATCHES, f"the suite {self.suite.name}")
        arms = Arms(by_arm, ReportSettings())
        for claim in self.suite.claims:
            for same in arms.claimed(claim).values():
                check_comparable(map(by_arm.__getitem__, same), _SAME_VALIDATION, f"the claim {claim.name!r}")

    def _trial(self, point: Point, control: Clause, values: Point) -> PlannedRun:
        return replace(self._planned_run(point, control, values), is_trial=True)

    def _tuning(
        self, point: Point, control: Clause, sweep: Clause, loss_of: LossOf, known: dict[str, Tuning]
    ) -> Tuning:
        def loss_at(values: Point) -> float | None:
            return loss_of(self._trial(point, control, values))

        def is_valid(values: Point) -> bool:
            with suppress(InputError):
                return bool(self._trial(point, control, values))
            return False

        if (key := repr((point, control, sweep))) in known:
            return known[key]
        if sweep.search == "grid":
            return known.setdefault(key, grid_search(sweep.values, loss_at))
        start, waits = None, False
        if smaller := self._next_smaller(point, control):
            before = self._tuning(smaller[0], control, smaller[1], loss_of, known)
            start = before.best if before.has_ended else None
            # If --only leaves the smaller arm out, its result is used only if the folder has it already.
            is_selected = all(smaller[0][axis] in self.axes[axis] for axis in self.axes if axis != "seed")
            waits = is_selected and not before.has_ended
        search = CoordinateSearch(sweep.values, None, is_valid)
        # A listed value that its setting does not allow is refused now, and not when the search gets there.
        for name, values in sweep.values.items():
            for value in values:
                self._trial(point, control, search.start | {name: value})
        tuning = search(loss_at)
        if not tuning.has_ended and waits:
            tuning = search.estimate([], search.start)
        elif start:
            warm = CoordinateSearch(sweep.values, start, is_valid)(loss_at)
            has_begun = any(
                loss_at(values) is not None for values in warm.trials if values not in tuning.trials
            )
            # It may have ended before the smaller arm was trained, and its seeds must not be replaced for that.
            tuning = tuning if tuning.has_ended and not has_begun else warm
        return known.setdefault(key, tuning)

    def _next_smaller(self, point: Point, control: Clause) -> tuple[Point, Clause] | None:
        """The same arm at the next smaller size, or else at the next shorter length, with its sweep."""
        own = self._planned_run(point, control).flops
        for axis in ("size", *SIZE_KEYS[:2], *LENGTH_KEYS):
            found = {}
            for other in (point | {axis: value} for value in self.suite.axes.get(axis, ())):
                if self._has_arm(other, control) and (sweep := self.suite.sweep_of(other, control.name)):
                    found[self._planned_run(other, control).flops] = other, sweep
            if smaller := [flops for flops in found if flops < own]:
                return found[max(smaller)]
        return None

    def _has_arm(self, point: Point, control: Clause) -> bool:
        excluded = (clause.matches(point, control.name) for clause in self.suite.excluded)
        return control.matches(point) and not any(excluded)

    def _arms(self, axes: Mapping[str, list[Any]]) -> Iterator[tuple[Point, Clause]]:
        arms = product(combinations(axes), (NO_CONTROL, *self.suite.controls))
        return (arm for arm in arms if self._has_arm(*arm))

    def _selected_arms(self) -> Iterator[tuple[Point, Clause]]:
        for point, control in self._arms(self.axes):
            if self._wanted_controls is None or control.name in self._wanted_controls:
                yield point, control

    def _planned_run(self, point: Point, control: Clause, swept: Point | None = None) -> PlannedRun:
        swept = swept or {}
        settings = overridden(self.suite.settings_of(point, control, self.selection.settings), swept)
        if (match := control.match_parameters) and not self._is_overridden(point, control, match.key):
            if match.key in swept:
                raise InputError(
                    f"{control.name} has match_parameters, so [[tune]] cannot sweep its {match.key}"
                )
            settings[match.key] = self._matched_value(point, settings, match)
        if control.match_compute:
            steps = self._matched_steps(point, settings, control.match_compute.of)
            settings = overridden(settings, {"train.steps": steps})
        elif "train.tokens_per_parameter" in settings:
            settings["train.steps"] = self._budgeted_steps(point, settings)
        spec, execution = self._validate(point, settings)
        check_settings(spec, self._where)
        # A plugin is tried on the run's own model, so one that is too large must be refused before that.
        check_parameters(non_positional_parameters(spec.model, spec.vocabulary, Footprint()), self._where)
        self.registry.vet(spec)
        arm, footprint = self._key(point, control), self.registry.footprint(spec)
        planned = PlannedRun(spec, footprint, execution, arm.variant, arm.control, Labels.of(swept))
        check_parameters(planned.parameters, self._where)
        return planned

    def _budgeted_steps(self, point: Point, settings: Mapping[str, Any]) -> int:
        """The baseline's size counts, with none of an arm's own settings, so that all arms see the same tokens."""
        axes = {axis: values for axis, values in self.suite.axes.items() if axis in SIZE_KEYS}
        shared = self.suite.for_all_arms(axes).settings_of(point, NO_CONTROL, self.selection.settings)
        baseline, spec = (self._validate(point, each)[0] for each in (shared, settings))
        parameters = non_positional_parameters(baseline.model, baseline.vocabulary, Footprint())
        return max(1, round((spec.train.tokens_per_parameter or 0) * parameters / spec.tokens_per_step))

    def _matched_steps(self, point: Point, settings: Mapping[str, Any], of: str) -> int:
        target = self._planned_run(*self._matched_arm(point, of, "match_compute")).flops
        spec, _ = self._validate(point, settings)
        return max(1, round(target / (spec.tokens_per_step * self.registry.flops_per_token(spec))))

    def _is_overridden(self, point: Point, control: Clause, key: str) -> bool:
        """An [[override]] that names a control can set its size by hand, although it has `match_parameters`."""
        return any(
            key in layer.values and "control" in layer.when and layer.matches(point, control.name)
            for layer in self.suite.layers
        )

    def _matched_value(self, point: Point, settings: Mapping[str, Any], match: Match) -> int:
        """The width or the number of layers that brings these settings closest to the size of `match.of`."""
        target = self._planned_run(*self._matched_arm(point, match.of, "match_parameters")).parameters
        # The inherited width need not suit a control's own number of heads, and is about to be replaced.
        heads = settings.get("model.heads", ModelSettings().heads)
        placeholder = {"model.width": 2 * heads} if match.by == "width" and isinstance(heads, int) else {}
        spec, _ = self._validate(point, {**settings, **placeholder})

        def parameters_at(value: int) -> int:
            model = spec.model.model_copy(update={match.by: value})
            footprint = self.registry.footprint(spec.model_copy(update={"model": model}))
            return non_positional_parameters(model, spec.vocabulary, footprint)

        return match.nearest(spec.model, parameters_at, target)

    def _matched_arm(self, point: Point, name: str, where: str) -> tuple[Point, Clause]:
        """The arm of this name, with this point's other axes. --only need not have selected it."""
        arms = {rule: (point | {"rule": rule}, NO_CONTROL) for rule in self.registry.rules}
        for control in self.suite.controls:
            is_matched = control.match_parameters or control.match_compute
            rules = [
                rule
                for rule in control.when.get("rule", self.suite.declared.get("rule", self.axes["rule"]))
                if not is_matched and control.matches(point | {"rule": rule})
            ]
            arms |= {f"{rule}:{control.name}": (point | {"rule": rule}, control) for rule in rules}
            if len(set(rules)) == 1:
                arms.setdefault(control.name, (point | {"rule": rules[0]}, control))
        if name not in arms:
            hint = "It takes a rule, or a control that has no match_parameters or match_compute of its own."
            raise unknown("arm", name, arms, where, hint)
        return arms[name]

    def _key(self, point: Point, control: Clause) -> ArmKey:
        """Sorts the extra axes into the variant and the control.

        An extra axis normally makes variants. Only some runs have `rule.*` and `teleportation.*` settings, so
        an axis of those makes controls instead, which are compared with the plain baseline.
        """
        rule_settings = self.registry.rules[point["rule"]].settings.model_fields
        variant, control_axes = {}, {} if control is NO_CONTROL else {"control": control.name}
        for axis, value in point.items():
            section, _, name = axis.partition(".")
            if name and section in ("rule", "teleportation"):
                applies = name in rule_settings if section == "rule" else point["teleport"] == "on"
                if applies:
                    control_axes[axis] = value
            elif axis not in AXES:
                variant[axis] = value
        dataset, size, rule, teleport = (label(point[axis]) for axis in AXES[:4])
        return ArmKey(dataset, size, Labels.of(variant), rule, teleport, Labels.of(control_axes))

    def _validate(self, point: Point, settings: Mapping[str, Any]) -> tuple[RunSpec, ExecSettings]:
        sections: dict[str, dict[str, Any]] = {}
        for key, value in settings.items():
            section, name = key.split(".", 1)
            sections.setdefault(section, {})[name] = value

        info, where = self.registry.rules[point["rule"]], self._where
        # A suite may set `rule.beta` for all runs, and a rule without that setting ignores it.
        given = {k: v for k, v in sections.pop("rule", {}).items() if k in info.settings.model_fields}
        rule_settings = validated(info.settings, given, where, prefix="rule.")
        execution = validated(ExecSettings, sections.pop("exec", {}), where, prefix="exec.")
        axes = {axis: point[axis] for axis in AXES}
        rule = {"rule_settings": rule_settings.model_dump(mode="json"), "rule_code": info.code}
        optimiser = self._own_optimiser(sections.get("optim", {}))
        return validated(RunSpec, axes | sections | rule | optimiser, where), execution

    def _own_optimiser(self, optim: dict[str, Any]) -> dict[str, Any]:
        """Takes the settings of plugins' optimisers, such as `lion_lr`, out of `optim`. The run keeps its own."""
        found, chosen = {}, optim.get("name", BUILT_IN_OPTIMISERS[0])
        if chosen not in (known := [*BUILT_IN_OPTIMISERS, *self.registry.optimisers]):
            raise unknown("optim.name", label(chosen), known, self._where, "A plugin can add another.")
        for name, (kind, plugin) in self.registry.optimisers.items():
            given = {key: optim.pop(f"{name}_{key}") for key in kind.model_fields if f"{name}_{key}" in optim}
            if name == chosen:
                settings = validated(kind, given, self._where, prefix=f"optim.{name}_")
                found = {"optim_settings": settings.model_dump(mode="json"), "optim_code": plugin.digest}
        return found


def _tell_of_idle_controls(planned_runs: Sequence[PlannedRun]) -> None:
    plain = {(run.id, run.variant) for run in planned_runs if not run.control}
    for run in planned_runs:
        if "" in run.control.axes and not run.is_trial and (run.id, run.variant) in plain:
            causes = "the rule lacks its settings, has those values already, or has them tuned"
            notice(
                f"the control {run.control} changes nothing for {run.spec.rule} at size {run.spec.size}: {causes}"
            )


def _priority(planned: PlannedRun) -> tuple[Any, ...]:
    """The main comparison goes first, cheapest model first, so that it is done if the budget runs out."""
    spec, is_tuned = planned.spec, bool(planned.swept_values)
    is_aside = spec.teleport == "on", bool(planned.control), spec.rule not in MAIN_PAIR
    return (
        not planned.is_trial,  # A sweep's own runs go first, because other runs wait for them.
        # Tuned arms are compared by wall time, and a machine's speed drifts, so those of one variant stay adjacent.
        (False,) * len(is_aside) if is_tuned else is_aside,
        spec.seed,
        spec.tokens * spec.model.layers * spec.model.width**2,
        str(planned.variant) if is_tuned else "",
    )
