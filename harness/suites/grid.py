"""Expands a suite and a selection into runs, in the order in which they should be trained."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from harness.errors import InputError, invalid
from harness.rules import RuleRegistry
from harness.spec import AXES, ExecSettings, RunSpec
from harness.suites.file import Clause, Suite, label
from harness.suites.names import LABEL_AXES, selected_axes
from harness.suites.planned import PlannedRun
from harness.suites.selection import DataPaths, Selection

MAIN_PAIR = ("gd-lie-trotter", "nesterov-lie-trotter")
# Sweeps use a seed of their own, so that the runs which are reported were not the ones selected on.
TUNING_SEED = 1000
_NO_CONTROL = Clause({}, {}, "none")

# A run's final validation loss: infinite if it diverged, None while it is unfinished.
LossOf = Callable[[PlannedRun], float | None]


@dataclass(frozen=True)
class Expansion:
    planned_runs: list[PlannedRun]
    # Runs whose settings wait for a sweep, each with a provisional value that is good for estimates only.
    awaited: list[PlannedRun] = field(default_factory=list)
    # Runs that cannot be trained, as their whole sweep diverged.
    abandoned: list[PlannedRun] = field(default_factory=list)


def _product(axes: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _described(values: Mapping[str, Any]) -> str:
    return ", ".join(label(v) if key == "variant" else f"{key}={label(v)}" for key, v in values.items())


class Grid:
    def __init__(self, suite: Suite, selection: Selection | None = None) -> None:
        self.suite, self.selection = suite, selection or Selection()
        self.data = DataPaths.parse({**suite.data, **self.selection.data})
        self.registry = RuleRegistry([*suite.plugins, *self.selection.plugins])
        self.axes = selected_axes(suite, self.selection, self.registry, self.data)
        self.wanted_controls = self.axes.pop("control", None)
        self._vetted: set[str] = set()
        for key in (key for key in [*self.selection.settings, *self.axes] if key.startswith("rule.")):
            if not any(
                key[5:] in self.registry.rules[rule].settings.model_fields for rule in self.axes["rule"]
            ):
                raise InputError(f"none of the selected rules has the setting {key}")

    def expand(self, loss_of: LossOf = lambda _: None) -> Expansion:
        planned_runs, awaited, abandoned = [], [], []
        for point, control in self._arms():
            sweeps = [
                sweep for sweep in self.suite.sweeps if sweep.matches(point | {"control": control.name})
            ]
            if not sweeps:
                planned_runs.append(self._planned_run(point, control))
                continue
            candidates = list(_product(sweeps[-1].values))
            trials = [
                replace(self._planned_run(point | {"seed": TUNING_SEED}, control, tuned), tuning=True)
                for tuned in candidates
            ]
            planned_runs += trials
            losses = [loss for loss in map(loss_of, trials) if loss is not None]
            if len(losses) < len(trials):
                awaited.append(self._planned_run(point, control, candidates[0]))
            elif math.isfinite(min(losses)):
                planned_runs.append(self._planned_run(point, control, candidates[losses.index(min(losses))]))
            else:
                abandoned.append(self._planned_run(point, control))
        if not planned_runs:
            raise InputError(f"the suite {self.suite.name} has no run with these axes: loosen --only")
        ordered = sorted({planned.place: planned for planned in planned_runs}.values(), key=_priority)
        return Expansion(ordered, awaited, abandoned)

    def _arms(self) -> Iterator[tuple[dict[str, Any], Clause]]:
        for point in _product(self.axes):
            for control in (_NO_CONTROL, *self.suite.controls):
                wanted = self.wanted_controls is None or control.name in self.wanted_controls
                excluded = any(
                    rule.matches(point | {"control": control.name}) for rule in self.suite.excluded
                )
                if wanted and control.matches(point) and not excluded:
                    yield point, control

    def _planned_run(
        self, point: dict[str, Any], control: Clause, tuned: Mapping[str, Any] | None = None
    ) -> PlannedRun:
        swept = {key: value for key, value in point.items() if key not in LABEL_AXES}
        settings: dict[str, Any] = {}
        for layer in self.suite.layers:
            if layer.matches(point | {"control": control.name}):
                settings |= layer.values
        spec, execution = self._resolve(
            point, {**settings, **swept, **self.selection.settings, **control.values, **(tuned or {})}
        )
        # Only some runs have these settings, so they make arms beside the baseline, not variants of it.
        own = {key for key in swept if key.startswith(("rule.", "teleportation."))}
        arm = _described({key: swept[key] for key in swept if key in own and key in spec.settings()})
        if spec.rule_code:
            self._vet_once(spec)
        return PlannedRun(
            spec,
            self.registry.footprint(spec),
            execution,
            variant=_described({k: v for k, v in point.items() if k not in AXES and k not in own}),
            control=", ".join(filter(None, ["" if control is _NO_CONTROL else control.name, arm])),
            tuned=_described(tuned or {}),
        )

    def _vet_once(self, spec: RunSpec) -> None:
        variety = repr((spec.rule, spec.rule_settings, spec.train.precision))
        if variety not in self._vetted:
            self.registry.vet(spec)
            self._vetted.add(variety)

    def _resolve(self, point: Mapping[str, Any], settings: Mapping[str, Any]) -> tuple[RunSpec, ExecSettings]:
        sections: dict[str, dict[str, Any]] = {}
        for key, value in settings.items():
            section, name = key.split(".", 1)
            # TOML has no null, and an inherited limit must be removable.
            sections.setdefault(section, {})[name] = (
                None if (key, value) == ("data.documents", "all") else value
            )
        info, where = self.registry.rules[point["rule"]], f"the settings of {self.suite.name}"
        own = {
            key: value for key, value in sections.pop("rule", {}).items() if key in info.settings.model_fields
        }
        prefix = "rule."
        try:
            rule = {"rule_settings": info.settings(**own).model_dump(mode="json"), "rule_code": info.code}
            prefix = "exec."
            execution = ExecSettings(**sections.pop("exec", {}))
            prefix = ""
            return RunSpec.model_validate({axis: point[axis] for axis in AXES} | sections | rule), execution
        except ValidationError as error:
            raise invalid(error, where, prefix=prefix) from None


def _priority(planned: PlannedRun) -> tuple[Any, ...]:
    """A budget that runs out should already have answered the main question, on the cheapest setting."""
    spec = planned.spec
    cost = spec.tokens * spec.model.layers * spec.model.width**2
    side_question = (spec.teleport == "on", bool(planned.control), spec.rule not in MAIN_PAIR)
    if (
        planned.tuned
    ):  # a study's arms stay side by side: their times are compared, and a machine's speed drifts
        return (not planned.tuning, (False,) * 3, spec.seed, cost, planned.variant)
    return (True, side_question, spec.seed, cost, "")
