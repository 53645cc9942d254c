"""Applies --only, --set, --seeds, --data and --plugin, and refuses misspelt names and absurd sizes early."""

import math
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

from harness.data.corpus import DATASETS
from harness.data.sources import HubPath, Source, parse_source
from harness.errors import InputError, suggestion, unknown
from harness.rules import RuleRegistry
from harness.spec import AXES, SETTING_KEYS, RunSpec, flatten
from harness.suites.downstream import BENCHMARKS
from harness.suites.file import Lists, Suite
from harness.suites.planned import PlannedRun
from paper_tables.arms import Labels, RunKey
from paper_tables.table import label

Only = Mapping[str, list[str]]
Choices = Mapping[str, list[Any]]  # What --only can choose one run by, with the run's values for each.


def parse_pairs(option: str, form: str, arguments: Iterable[str]) -> list[tuple[str, str]]:
    """Reads the arguments of any option that takes KEY=VALUE."""
    pairs = []
    for argument in arguments:
        key, _, value = (part.strip() for part in argument.partition("="))
        if not key or not value:
            raise InputError(f"{option} takes {form}, not {argument!r}")
        pairs.append((key, value))
    return pairs


def parse_value(text: str) -> Any:
    """Reads a number or a boolean as TOML does. Any other word is a string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def parse_only(arguments: Iterable[str]) -> dict[str, list[str]]:
    only: dict[str, list[str]] = {}
    for axis, values in parse_pairs("--only", "AXIS=A,B", arguments):
        only.setdefault(axis, []).extend(value.strip() for value in values.split(",") if value.strip())
    return only


def parse_data(arguments: Iterable[str]) -> dict[str, Source]:
    return {name: parse_source(text) for name, text in parse_pairs("--data", "NAME=PATH", arguments)}


@dataclass(frozen=True)
class DataPaths:
    """The files and hub data sets that --data and a suite's [data] table give, sorted by what they replace."""

    corpora: Mapping[str, Source] = field(default_factory=dict)
    tasks: Mapping[str, Path] = field(default_factory=dict)
    gpt2: Path | None = None  # A folder with GPT-2's tokenizer, and perhaps the reference models.

    @classmethod
    def parse(cls, sources: Mapping[str, Source]) -> Self:
        paths = {name: source for name, source in sources.items() if isinstance(source, Path)}
        for name, path in paths.items():
            if not path.exists():
                raise InputError(f"the path given for {name}, {path}, does not exist")
        corpora = dict(sources)
        for name in (*BENCHMARKS, "gpt2"):
            if isinstance(corpora.pop(name, None), HubPath):
                raise InputError(
                    f"--data {name}=PATH takes a local copy: without it, {name} comes from the hub"
                )
        tasks = {task: paths[task] for task in BENCHMARKS if task in paths}
        gpt2 = paths.get("gpt2")
        if gpt2 and not gpt2.is_dir():
            raise InputError(f"the path given for gpt2, {gpt2}, must be a folder that holds GPT-2's files")
        return cls(corpora, tasks, gpt2)


@dataclass(frozen=True)
class Selection:
    only: Only = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    seeds: int | None = None
    data: Mapping[str, Source] = field(default_factory=dict)
    plugins: Sequence[Path] = ()

    @classmethod
    def parse(
        cls,
        only: Iterable[str] = (),
        settings: Iterable[str] = (),
        seeds: int | None = None,
        data: Iterable[str] = (),
        plugins: Sequence[Path] = (),
    ) -> Self:
        values = {key: parse_value(value) for key, value in parse_pairs("--set", "KEY=VALUE", settings)}
        return cls(parse_only(only), values, seeds, parse_data(data), plugins)

    @classmethod
    def of(
        cls,
        only: Mapping[str, Any] | None,
        settings: Mapping[str, Any] | None,
        seeds: int | None,
        data: Mapping[str, Any] | None,
        plugins: Iterable[Any],
    ) -> Self:
        """Takes Python's values, NumPy's and pandas' too, where `parse` takes the command line's words."""
        if seeds is not None and not (isinstance(seeds, Integral) and seeds >= 1):
            remedy = 'To choose seeds, pass only={"seed": [0, 1]}'
            raise InputError(f"seeds must be a count of 1 or more, not {seeds!r}. {remedy}")
        wanted = {axis: list(map(label, _several(values))) for axis, values in (only or {}).items()}
        values = {key: v.item() if hasattr(v, "item") else v for key, v in flatten(settings or {}).items()}
        sources = {name: parse_source(str(source)) for name, source in (data or {}).items()}
        return cls(wanted, values, seeds and int(seeds), sources, paths_in(plugins))


def _several(values: Any) -> Iterable[Any]:
    return values if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def paths_in(paths: Any) -> list[Path]:
    return [Path(path).expanduser() for path in _several(paths)]


def wanted_values(only: Only, known: Choices) -> dict[str, list[Any]]:
    """The values that --only names. A word that is none of the known ones is refused, as it is probably misspelt."""
    wanted: dict[str, list[Any]] = {}
    for axis, words in only.items():
        if axis not in known:
            raise unknown("axis", axis, known, "--only")
        for word in words:
            if axis == "seed" and not word.isdecimal():
                raise InputError(f"--only seed takes whole numbers, not {word!r}")
            if not (meant := _meant(word, known[axis])):
                raise unknown(axis, word, map(label, known[axis]), "--only")
            wanted.setdefault(axis, []).append(meant[0])
    return wanted


def _meant(word: str, values: Iterable[Any]) -> list[Any]:
    """A number may be spelled in any way, as in 3e-3 and 0.003."""
    typed = parse_value(word)
    return [value for value in values if label(value) == word or value == typed]


def matches(run: Choices, only: Only) -> bool:
    return all(any(_meant(word, run.get(axis, ())) for word in words) for axis, words in only.items())


def chosen(runs: Sequence[Choices], only: Only) -> list[bool]:
    """Whether each run has one of the wanted values for every axis or setting that --only names."""
    axes = dict.fromkeys(axis for run in runs for axis in run)
    known = {axis: [value for run in runs if axis in only for value in run.get(axis, ())] for axis in axes}
    wanted_values(only, known)
    found = [matches(run, only) for run in runs]
    if only and not any(found):
        raise InputError("no run has all the values of --only")
    return found


def choices(key: RunKey, values: Mapping[str, Any]) -> Choices:
    """`values` has the run's id, its columns and its settings."""
    swept = [str(values["tuned"]), *map(str, Labels.parse(str(values["tuned"])))]
    return {name: [value] for name, value in values.items()} | key.arm.words() | {"tuned": swept}


def choices_of(planned: PlannedRun) -> Choices:
    return choices(planned.row_key, planned.spec.settings() | planned.axes() | {"id": planned.id})


# The limits lie far above real use, and turn a slip of the finger into a message instead of a command that never
# answers. They apply when a run is planned and not when it is read, so a stored run always opens.
MAX_RUNS = 10_000
MAX_PARAMETERS = 100_000_000_000
MAX_SETTINGS = {
    "model.layers": 1_000,
    "model.loops": 1_000,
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
    if (warmup := spec.schedule.warmup_steps or 0) >= spec.train.steps:
        raise InputError(
            f"{where}: a run of {spec.train.steps:,} steps would end within its {warmup:,} of warm-up"
        )


def check_comparable(runs: Iterable[PlannedRun], keys: Sequence[str], subject: str) -> None:
    """Runs are compared on the same batches and validation tokens, so they must agree in the settings of those."""
    first, *others = runs
    for other in others:
        for key in keys:
            ours, theirs = (attrgetter(key)(run.spec) for run in (first, other))
            if key in first.swept_values.axes | other.swept_values.axes:
                raise InputError(
                    f"{subject} compares {other.title} with {first.title}, but tunes {key}, so they might not see "
                    "the same tokens. Make it an axis"
                )
            if ours != theirs:
                raise InputError(
                    f"{subject} compares {other.title} with {first.title}, but their {key} is {label(theirs)} and "
                    f"{label(ours)}, so they would not see the same tokens. Give both one value, or make it an axis"
                )


def check_parameters(count: int, where: str) -> None:
    if count > MAX_PARAMETERS:
        raise InputError(
            f"{where}: the model has {count:,} parameters, and the limit is {MAX_PARAMETERS:,}: "
            "lower model.width or model.layers"
        )


LABEL_AXES = (*AXES, "variant")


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
    known = dict(axes, dataset=[*DATASETS, *data.corpora], rule=list(registry.rules), teleport=["off", "on"])
    if suite.controls:
        known["control"] = ["none", *(control.name for control in suite.controls)]
    keys = [*SETTING_KEYS, *_rule_keys(registry, registry.rules)]
    for name, own in registry.optimisers.items():
        keys += [f"optim.{name}_{key}" for key in own.settings.model_fields]
    _check_axes(suite, axes, known, keys)
    _check_clauses(suite, known, keys)
    _check_sizes(suite, axes)
    _check_set_option(suite, selection, axes, keys)
    # --only may also ask for a data set, rule or seed that the suite lacks.
    seeds = [int(word) for word in selection.only.get("seed", ()) if word.isdecimal()]
    for axis, values in wanted_values(selection.only, known | {"seed": seeds}).items():
        axes[axis] = list(dict.fromkeys(values))
    check_run_count(math.prod(map(len, axes.values())), "--only")
    _check_corpora(suite, selection, axes, data)
    _check_rule_settings(selection, axes, registry)
    return axes


def _rule_keys(registry: RuleRegistry, rules: Iterable[str]) -> list[str]:
    return sorted({f"rule.{key}" for rule in rules for key in registry.rules[rule].settings.model_fields})


def _check_axes(suite: Suite, axes: Lists, known: Lists, keys: list[str]) -> None:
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


def _check_clauses(suite: Suite, known: Lists, keys: list[str]) -> None:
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


def _check_sizes(suite: Suite, axes: Lists) -> None:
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


def _check_set_option(suite: Suite, selection: Selection, axes: Lists, keys: list[str]) -> None:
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


def _check_rule_settings(selection: Selection, axes: Lists, registry: RuleRegistry) -> None:
    """A rule ignores the settings of other rules, so a setting that no selected rule has would do nothing."""
    usable = _rule_keys(registry, axes["rule"])
    for key in (*selection.settings, *axes):
        if key.startswith("rule.") and key not in usable:
            raise InputError(f"none of the selected rules has the setting {key}")


def _check_corpora(suite: Suite, selection: Selection, axes: Lists, data: DataPaths) -> None:
    """A corpus that --data names and no run trains on is probably a misspelling."""
    datasets = [*dict.fromkeys([*axes["dataset"], *suite.axes["dataset"], *DATASETS])]
    for name in data.corpora:
        if name in selection.data and name not in datasets:
            hint = f"To train on text of your own, add --only dataset={name}."
            raise unknown("data set", name, [*datasets, "gpt2", *BENCHMARKS], "--data", hint)
