"""Applies the command line's selection to a suite's axes, and refuses misspelt names and absurd sizes early."""

import math
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

from harness.data.corpus import DATASETS
from harness.errors import InputError, suggestion, unknown
from harness.rules import RuleRegistry
from harness.spec import AXES, SETTING_KEYS, RunSpec
from harness.suites.downstream import BENCHMARKS
from harness.suites.file import Suite, label
from harness.suites.selection import DataPaths, Selection, parse_value

# The limits lie far above real use, and turn a slip of the finger into a message instead of a command that never
# answers. They apply when a run is planned and not when it is read, so a stored run always opens.
MAX_RUNS = 10_000
MAX_PARAMETERS = 100_000_000_000
MAX_SETTINGS = {
    "model.layers": 1_000,
    "model.width": 65_536,
    "model.context": 1_048_576,
    "train.steps": 10_000_000,
    "train.batch_size": 1_000_000,
    "eval.tokens": 10_000_000_000,
    "optim.newton_schulz_steps": 100,
    "teleportation.events": 100_000,
    "teleportation.draws": 4_096,
}


def check_run_count(count: int, subject: str) -> None:
    if count > MAX_RUNS:
        raise InputError(
            f"{subject} asks for at least {count:,} runs, and the limit is {MAX_RUNS:,}: "
            "use fewer seeds or values, or split the suite"
        )


def check_settings(spec: RunSpec, where: str) -> None:
    for key, limit in MAX_SETTINGS.items():
        if (value := attrgetter(key)(spec)) > limit:
            raise InputError(f"{where}: {key} = {value:,} is above the limit of {limit:,}")


def check_parameters(count: int, where: str) -> None:
    if count > MAX_PARAMETERS:
        raise InputError(
            f"{where}: the model has {count:,} parameters, and the limit is {MAX_PARAMETERS:,}: "
            "lower model.width or model.layers"
        )


LABEL_AXES = (*AXES, "variant")

Axes = Mapping[str, list[Any]]


def selected_axes(
    suite: Suite, selection: Selection, registry: RuleRegistry, data: DataPaths
) -> dict[str, list[Any]]:
    """The suite's axes after --plugin, --seeds and --only."""
    axes = {axis: list(dict.fromkeys(values)) for axis, values in suite.axes.items()}
    required = [axis for axis in AXES if axis != "rule" or not registry.offered]
    if missing := [axis for axis in required if axis not in axes]:
        raise InputError(
            f"the suite {suite.name} needs {missing[0]} under [axes], or a suite that it extends"
        )
    if selection.plugins or suite.adds_plugin_rules:
        axes["rule"] = list(dict.fromkeys([*axes.get("rule", ()), *registry.offered]))
    if selection.seeds:
        check_run_count(selection.seeds, f"--seeds {selection.seeds}")
        axes["seed"] = list(range(selection.seeds))
    check_run_count(math.prod(map(len, axes.values())), f"the suite {suite.name}")
    known = _known_values(axes, suite, registry, data)
    keys = [*SETTING_KEYS, *_rule_keys(registry, registry.rules)]
    _check_axes(suite, axes, known, keys)
    _check_clauses(suite, known, keys)
    _check_sizes(suite, axes)
    _check_set_option(suite, selection, axes, keys)
    for axis, wanted in selection.only.items():
        if axis not in known:
            raise unknown("axis", axis, known, "--only")
        # --only may also ask for a data set, rule or seed that the suite lacks.
        values = [parse_axis_value(known[axis], word, axis) for word in dict.fromkeys(wanted)]
        axes[axis] = list(dict.fromkeys(values))
    check_run_count(math.prod(map(len, axes.values())), "--only")
    _check_corpora(suite, selection, axes, data)
    _check_rule_settings(selection, axes, registry)
    return axes


def _known_values(axes: Axes, suite: Suite, registry: RuleRegistry, data: DataPaths) -> dict[str, list[Any]]:
    return {
        **axes,
        "dataset": [*DATASETS, *data.corpora],
        "rule": list(registry.rules),
        "teleport": ["off", "on"],
        **({"control": ["none", *(control.name for control in suite.controls)]} if suite.controls else {}),
    }


def parse_axis_value(values: list[Any], word: str, axis: str) -> Any:
    if axis == "seed":
        if not word.isdecimal():
            raise InputError(f"--only seed takes whole numbers, not {word!r}")
        return int(word)
    for value in values:
        if word == label(value) or parse_value(word) == value:
            return value
    raise unknown(axis, word, map(label, values), "--only")


def _rule_keys(registry: RuleRegistry, rules: Iterable[str]) -> list[str]:
    return sorted({f"rule.{key}" for rule in rules for key in registry.rules[rule].settings.model_fields})


def _check_axes(suite: Suite, axes: Axes, known: Axes, keys: list[str]) -> None:
    where = f"the suite {suite.name}"
    possible = [*LABEL_AXES, *(key for key in keys if not key.startswith("exec."))]
    for axis, values in axes.items():
        if axis not in possible:
            raise unknown("axis", axis, possible, where)
        known_values = set(known[axis])
        for value in values:
            if value not in known_values:
                hint = f"For text of your own, pass --data {value}=PATH." if axis == "dataset" else ""
                raise unknown(axis, label(value), map(label, known[axis]), where, hint)


def _check_clauses(suite: Suite, known: Axes, keys: list[str]) -> None:
    where = f"the suite {suite.name}"
    for clause in (*suite.layers, *suite.excluded, *suite.controls, *suite.sweeps):
        for key in clause.values:
            if key not in keys:
                raise unknown("key", key, keys, where)
        for axis, values in clause.when.items():
            if axis not in known:
                raise unknown("axis", axis, known, f"a `when` of {where}")
            possible = suite.declared.get(axis, []) + known[axis]
            for value in values:
                # --seeds and --only can ask for any seed.
                if not (axis == "seed" and isinstance(value, int)) and value not in possible:
                    if label(value) in map(label, possible):
                        raise InputError(
                            f"a `when` of {where}: write {axis} = {value!r} as its axis does, with or without quotes"
                        )
                    raise unknown(axis, label(value), map(label, possible), f"a `when` of {where}")


def _check_sizes(suite: Suite, axes: Axes) -> None:
    """A size without a model of its own would silently train the default one, of 124M parameters."""
    if "model.width" in axes:
        return
    for size in axes["size"]:
        layers = [layer for layer in suite.layers if "size" not in layer.when or size in layer.when["size"]]
        if not any("model.width" in layer.values for layer in layers):
            defined = sorted({label(s) for layer in suite.layers for s in layer.when.get("size", ())})
            hint = f" {suggestion(label(size), defined)}" if defined else ""
            raise InputError(
                f"the suite {suite.name} sets no model.width for the size {label(size)!r}.{hint}"
            )


def _check_set_option(suite: Suite, selection: Selection, axes: Axes, keys: list[str]) -> None:
    tuned = {key for sweep in suite.sweeps for key in sweep.values}
    for key, value in selection.settings.items():
        if key in axes:
            raise InputError(
                f"{key} is an axis of the suite {suite.name}: choose with --only {key}={label(value)}"
            )
        if key not in keys:
            raise unknown("key", key, keys, "--set")
        if key in tuned:
            raise InputError(f"the suite {suite.name} tunes {key}, so --set cannot fix it: edit its [[tune]]")


def _check_rule_settings(selection: Selection, axes: Axes, registry: RuleRegistry) -> None:
    """A rule ignores the settings of other rules, so a setting that no selected rule has would do nothing."""
    usable = _rule_keys(registry, axes["rule"])
    for key in (*selection.settings, *axes):
        if key.startswith("rule.") and key not in usable:
            raise InputError(f"none of the selected rules has the setting {key}")


def _check_corpora(suite: Suite, selection: Selection, axes: Axes, data: DataPaths) -> None:
    """A corpus that --data names and no run trains on is probably a misspelling."""
    datasets = [*dict.fromkeys([*axes["dataset"], *suite.axes["dataset"], *DATASETS])]
    for name in data.corpora:
        if name in selection.data and name not in datasets:
            hint = f"To train on text of your own, add --only dataset={name}."
            raise unknown("data set", name, [*datasets, "gpt2", *BENCHMARKS], "--data", hint)
