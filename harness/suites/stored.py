"""An output folder's runs as a grid, so that `plan` and `reproduce` can take that folder as their suite."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from harness.data.corpus import DATASETS
from harness.errors import InputError, unknown, validated
from harness.rules import RuleRegistry
from harness.spec import ExecSettings, RunSpec
from harness.suites.file import Suite
from harness.suites.grid import Expansion, Grid, LossOf
from harness.suites.names import check_run_count, parse_axis_value
from harness.suites.planned import LABELS, PlannedRun
from harness.suites.selection import DataPaths, Selection


class StoredGrid(Grid):
    """Exactly the listed runs, at their tuned values. It loads no plugin but those that --plugin names."""

    def __init__(self, suite: Suite, planned_runs: Iterable[PlannedRun], selection: Selection) -> None:
        self.suite, self.selection = suite, selection
        self.data = DataPaths.parse({**suite.data, **selection.data})
        self.registry = RuleRegistry(selection.plugins)
        runs = list(planned_runs)
        if selection.seeds:
            runs = _with_seeds(runs, selection.seeds)
        self._runs = [self._with_options(planned) for planned in _selected(runs, selection.only)]
        if not self._runs:
            raise InputError(f"{suite.name} has no run with these axes: loosen --only")

    def comparisons(self) -> dict[str, int]:
        """The commands that made the folder have counted them."""
        return {}

    def expand(self, loss_of: LossOf = lambda _: None) -> Expansion:
        for planned in self._runs:
            dataset = planned.spec.dataset
            if dataset not in (*DATASETS, *self.data.corpora) and loss_of(planned) is None:
                raise InputError(
                    f"{self.suite.name} has runs to train on {dataset}, which is not built in: "
                    f"say where its text is with --data {dataset}=PATH"
                )
        return Expansion(list(self._runs))

    def _with_options(self, planned: PlannedRun) -> PlannedRun:
        options = planned.execution.model_dump()
        for key, value in self.selection.settings.items():
            if not key.startswith("exec."):
                raise InputError(
                    f"the runs of {self.suite.name} keep their settings, so --set takes only exec.* options, "
                    f"not {key}: to change that, start from the suite file"
                )
            options[key.removeprefix("exec.")] = value
        keys = [f"exec.{key}" for key in ExecSettings.model_fields]
        return replace(planned, execution=validated(ExecSettings, options, "--set", keys, prefix="exec."))


def _with_seeds(runs: list[PlannedRun], seeds: int) -> list[PlannedRun]:
    """Gives each arm the seeds 0 to N-1. A listed run stays as it is, and a new one copies the arm's last."""

    def at_seed(planned: PlannedRun, seed: int) -> PlannedRun:
        return replace(planned, spec=RunSpec.model_validate(planned.spec.model_dump() | {"seed": seed}))

    sweeps = [planned for planned in runs if planned.tuning]
    arms = {at_seed(planned, 0).row_key: planned for planned in runs if not planned.tuning}
    check_run_count(len(sweeps) + seeds * len(arms), f"--seeds {seeds}")
    listed = {planned.row_key: planned for planned in runs}
    seeded = (at_seed(arm, seed) for seed in range(seeds) for arm in arms.values())
    return [*sweeps, *(listed.get(planned.row_key, planned) for planned in seeded)]


def _selected(runs: list[PlannedRun], only: Mapping[str, list[str]]) -> list[PlannedRun]:
    chosen = list(range(len(runs)))
    values_by_run = [_values(planned) for planned in runs] if only else []
    for axis, words in only.items():
        known = dict.fromkeys(value for values in values_by_run for value in values.get(axis, ()))
        if not known:
            raise unknown("axis", axis, dict.fromkeys(key for run in values_by_run for key in run), "--only")
        wanted = [parse_axis_value(list(known), word, axis) for word in words]
        chosen = [i for i in chosen if any(value in wanted for value in values_by_run[i].get(axis, ()))]
    return [runs[i] for i in chosen]


def _values(planned: PlannedRun) -> dict[str, list[Any]]:
    """What --only can choose a run by: its id, settings and labels, or one of the parts that a label joins."""
    values = {key: [value] for key, value in planned.spec.settings().items()}
    labels = {name: text.split(", ") for name, text in planned.labels().items() if name in LABELS}
    return values | labels | {"id": [planned.id]}
