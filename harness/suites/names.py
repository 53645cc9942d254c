"""Refuses every misspelt name in a suite and its selection, before any work."""

from collections.abc import Mapping
from typing import Any

from harness.data.corpus import DATASETS
from harness.errors import InputError, suggestion, unknown
from harness.rules import RuleRegistry
from harness.spec import AXES, SETTING_KEYS
from harness.suites.downstream import BENCHMARKS
from harness.suites.file import Suite, label
from harness.suites.selection import DataPaths, Selection, parse_value

LABEL_AXES = (*AXES, "variant")


def selected_axes(
    suite: Suite, selection: Selection, registry: RuleRegistry, data: DataPaths
) -> dict[str, list[Any]]:
    """The suite's axes after --plugin, --seeds and --only."""
    axes = {axis: list(dict.fromkeys(values)) for axis, values in suite.axes.items()}
    if missing := [axis for axis in AXES if axis not in axes and not (axis == "rule" and registry.offered)]:
        raise InputError(
            f"the suite {suite.name} needs {missing[0]} under [axes], or a suite that it extends"
        )
    if selection.plugins or suite.adds_plugin_rules:
        axes["rule"] = list(dict.fromkeys([*axes.get("rule", ()), *registry.offered]))
    if selection.seeds:
        axes["seed"] = list(range(selection.seeds))
    known = _known_values(axes, suite, registry, data)
    _check_suite(suite, axes, known, _setting_keys(registry))
    _check_settings(suite, selection, axes, _setting_keys(registry))
    for axis, wanted in selection.only.items():
        if axis not in known:
            raise unknown("axis", axis, known, "--only")
        # A data set, rule or seed that the suite lacks may be asked for too.
        values = [_one_of(known[axis], word, axis) for word in dict.fromkeys(wanted)]
        axes[axis] = list(dict.fromkeys(values))
    _check_corpora(suite, selection, axes, data)
    return axes


def _known_values(
    axes: Mapping[str, list[Any]], suite: Suite, registry: RuleRegistry, data: DataPaths
) -> dict[str, list[Any]]:
    return {
        **axes,
        "dataset": [*DATASETS, *data.corpora],
        "rule": list(registry.rules),
        "teleport": ["off", "on"],
        **({"control": ["none", *(control.name for control in suite.controls)]} if suite.controls else {}),
    }


def _one_of(values: list[Any], word: str, axis: str) -> Any:
    if axis == "seed":
        if not word.isdecimal():
            raise InputError(f"--only seed takes whole numbers, not {word!r}")
        return int(word)
    for value in values:
        if word == label(value) or parse_value(word) == value:
            return value
    raise unknown(axis, word, map(label, values), "--only")


def _setting_keys(registry: RuleRegistry) -> list[str]:
    own = {f"rule.{key}" for info in registry.rules.values() for key in info.settings.model_fields}
    return [*SETTING_KEYS, *sorted(own)]


def _check_suite(
    suite: Suite, axes: Mapping[str, list[Any]], known: Mapping[str, list[Any]], keys: list[str]
) -> None:
    where = f"the suite {suite.name}"
    for axis, values in axes.items():
        if axis not in (*LABEL_AXES, *keys) or axis.startswith("exec."):
            raise unknown("axis", axis, [*LABEL_AXES, *(k for k in keys if not k.startswith("exec."))], where)
        for value in values:
            if value not in known[axis]:
                hint = f"For text of your own, pass --data {value}=PATH." if axis == "dataset" else ""
                raise unknown(axis, label(value), map(label, known[axis]), where, hint)
    clauses = (*suite.layers, *suite.excluded, *suite.controls, *suite.sweeps)
    for clause in clauses:
        for key in clause.values:
            if key not in keys:
                raise unknown("key", key, keys, where)
        for axis, values in clause.when.items():
            if axis not in known:
                raise unknown("axis", axis, known, f"a `when` of {where}")
            possible = suite.declared.get(axis, []) + known[axis]
            for value in values:
                if value not in possible and axis != "seed":
                    raise unknown(axis, label(value), map(label, possible), f"a `when` of {where}")
    # A new size with no model of its own would silently train the default one, of 124M parameters.
    for size in axes["size"]:
        sized = [layer for layer in suite.layers if size in layer.when.get("size", [size])]
        given = [*axes, *(key for layer in sized for key in layer.values)]
        if "model.width" not in given:
            defined = sorted({label(s) for layer in suite.layers for s in layer.when.get("size", ())})
            hint = f" {suggestion(label(size), defined)}" if defined else ""
            raise InputError(f"{where} sets no model.width for the size {label(size)!r}.{hint}")


def _check_settings(
    suite: Suite, selection: Selection, axes: Mapping[str, list[Any]], keys: list[str]
) -> None:
    swept = {*axes, *(key for sweep in suite.sweeps for key in sweep.values)}
    for key, value in selection.settings.items():
        if key in axes:
            raise InputError(
                f"{key} is an axis of the suite {suite.name}: choose with --only {key}={label(value)}"
            )
        if key not in keys:
            raise unknown("key", key, keys, "--set")
        if key in swept:
            raise InputError(f"the suite {suite.name} tunes {key}, so --set cannot fix it: edit its [[tune]]")


def _check_corpora(
    suite: Suite, selection: Selection, axes: Mapping[str, list[Any]], data: DataPaths
) -> None:
    """A corpus that --data names and no run trains on is probably a misspelling."""
    datasets = [*dict.fromkeys([*axes["dataset"], *suite.axes["dataset"], *DATASETS])]
    for name in data.corpora:
        if name in selection.data and name not in datasets:
            hint = f"To train on text of your own, add --only dataset={name}."
            raise unknown("data set", name, [*datasets, "gpt2", *BENCHMARKS], "--data", hint)
