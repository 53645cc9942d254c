"""Reads a suite file, with the suites that it extends. `docs/suites.md` describes the format."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from baselines.settings import ModelSettings, Settings
from harness.data.sources import Source, parse_source
from harness.errors import InputError, validated
from harness.spec import flatten
from harness.storage import locate, read_toml
from harness.suites.downstream import Downstream
from harness.terminal import notice
from paper_tables.arms import ReportSettings, UserClaim
from paper_tables.names import LENGTH_KEYS
from paper_tables.paper import PROTOCOL
from paper_tables.table import grouped

BUILT_IN = Path(__file__).parent
MAX_SUITE_BYTES = 1_000_000


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _lists(table: object) -> dict[str, list[Any]]:
    """Reads a table whose values are lists, where a single value stands for a list of one."""
    if not isinstance(table, Mapping):
        raise ValueError('it must be a table, such as { size = "small" }')
    lists = {key: _as_list(value) for key, value in flatten(table).items()}
    for key, values in lists.items():
        if not values or any(isinstance(value, list | dict) for value in values):
            raise ValueError(f"{key} needs one value, or a list of one or more")
    return lists


Lists = Annotated[Mapping[str, list[Any]], BeforeValidator(_lists)]
Names = Annotated[list[str], BeforeValidator(_as_list)]


class _Of(Settings):
    of: Annotated[str, Field(min_length=1)]  # A rule, a control's name, or RULE:CONTROL.


class Match(_Of):
    by: Literal["width", "layers"] = "width"

    @property
    def key(self) -> str:
        return f"model.{self.by}"

    def nearest(self, model: ModelSettings, parameters_at: Callable[[int], int], target: int) -> int:
        """The valid value whose parameter count is nearest to `target`. The count grows with the value."""
        # The heads share the width, and rotary positions turn pairs.
        unit = upper = 1 if self.by == "layers" else model.heads * (2 if model.positions == "rotary" else 1)
        while parameters_at(upper) < target:
            upper *= 2
        values = range(unit, upper + 1, unit)
        above = bisect_left(values, target, key=parameters_at)
        either_side = values[max(0, above - 1) : above + 1]
        return min(either_side, key=lambda value: abs(parameters_at(value) - target))


@dataclass(frozen=True)
class Clause:
    """A table such as [[override]], whose values apply to the runs that match `when`."""

    when: Lists
    values: Mapping[str, Any]
    name: Annotated[str, BeforeValidator(str)] = ""
    match_parameters: Match | None = None
    match_compute: _Of | None = None
    search: Literal["grid", "coordinate"] = "grid"

    def __post_init__(self) -> None:
        if (match := self.match_parameters) and match.key in self.values:
            raise ValueError(f"match_parameters chooses {match.key}, so {self.name} cannot also set it")
        if self.match_compute and (lengths := self.values.keys() & LENGTH_KEYS):
            raise ValueError(
                f"match_compute chooses the steps, so {self.name} cannot also set {min(lengths)}"
            )

    def matches(self, point: Mapping[str, Any], control: str | None = None) -> bool:
        """`point` has a run's value of each axis."""
        axes = {**point, "control": control}
        return all(axes.get(axis) in wanted for axis, wanted in self.when.items())


NO_CONTROL = Clause({}, {}, "none")


# Each pair gives one thing in two ways, and a run goes by the second if it has that.
_TWO_WAYS = {"train.steps": "train.tokens_per_parameter", "schedule.warmup": "schedule.warmup_steps"}


def overridden(settings: Mapping[str, Any], newer: Mapping[str, Any]) -> dict[str, Any]:
    for plain, other in _TWO_WAYS.items():
        if plain in newer and other in newer:
            raise InputError(f"{plain} and {other} are set in one place, and they mean the same: keep one")
    replaced = [other for plain, other in _TWO_WAYS.items() if plain in newer]
    return {key: value for key, value in settings.items() if key not in replaced} | dict(newer)


def _clause(read: Callable[[Any], Any], *own: str) -> BeforeValidator:
    """In a file, a clause's values stand beside `when`, `name` and the keys that its kind has of its own."""

    def sorted_out(table: object) -> object:
        if not isinstance(table, dict):
            raise ValueError("it must be a table")
        values = {key: value for key, value in table.items() if key not in ("when", "name", *own)}
        return {"when": {}, **{key: table[key] for key in table.keys() - values}, "values": read(values)}

    return BeforeValidator(sorted_out)


class _SuiteFile(Settings):
    """The keys of one TOML file, before it is merged with the suites that it extends."""

    description: str = ""
    extends: Names = []
    results: str | None = None
    plugins: Names = []
    data: dict[str, str] = {}
    axes: Lists = {}
    settings: dict[str, Any] = {}
    override: list[Annotated[Clause, _clause(flatten)]] = []
    exclude: list[Lists] = []
    control: list[Annotated[Clause, _clause(flatten, "match_parameters", "match_compute")]] = []
    tune: list[Annotated[Clause, _clause(_lists, "search")]] = []
    downstream: Downstream | None = None
    claim: list[UserClaim] = []
    report: ReportSettings = Field(default_factory=ReportSettings)

    @model_validator(mode="after")
    def _has_distinct_names(self) -> Self:
        if not all(control.name for control in self.control):
            raise ValueError("each control needs a name")
        for name, claims in grouped(self.claim, lambda claim: claim.name).items():
            if len(claims) > 1:
                raise ValueError(f"two claims are named {name!r}, so rename one")
            if claims[0].comparisons != 1:
                raise ValueError(f"the claim {name!r} sets `comparisons`, which we count ourselves")
        return self


_KEYS = (
    *_SuiteFile.model_fields,
    *(f"downstream.{key}" for key in Downstream.model_fields),
    *(f"claim.{key}" for key in ("name", "better", "than", "by")),
    *(f"report.{each.name}" for each in fields(ReportSettings)),
    *(f"control.{key}" for key in ("match_parameters.of", "match_parameters.by", "match_compute.of")),
)


@dataclass(frozen=True)
class Suite:
    name: str = ""
    description: str = ""
    results: str = ""  # The name of its default output folder.
    axes: Mapping[str, list[Any]] = field(default_factory=lambda: {"teleport": ["off"], "seed": [0]})
    # Its axis values and those of the suites that it extends, because an inherited `when` may name any of them.
    declared: Mapping[str, list[Any]] = field(default_factory=dict)
    layers: tuple[Clause, ...] = ()  # The settings and overrides. Later ones win.
    excluded: tuple[Clause, ...] = ()
    controls: tuple[Clause, ...] = ()
    sweeps: tuple[Clause, ...] = ()
    plugins: tuple[Path, ...] = ()
    data: Mapping[str, Source] = field(default_factory=dict)
    downstream: Downstream = field(default_factory=Downstream)
    claims: tuple[UserClaim, ...] = ()
    report: ReportSettings = field(default_factory=ReportSettings)
    files: tuple[Path, ...] = ()  # Its own file comes last, after those that it extends.
    # If a file names plugins but no rules, the plugins' rules are added to the inherited ones.
    adds_plugin_rules: bool = False

    def settings_of(
        self, point: Mapping[str, Any], control: Clause, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """An arm's settings, with those of --set as `options`. Each source overrides those before it."""
        layers = (layer.values for layer in self.layers if layer.matches(point, control.name))
        axes = {axis: point.get(axis) for axis in self.axes if "." in axis}
        found = reduce(overridden, (*layers, axes, options, control.values), dict[str, Any]())
        # TOML has no null, so "all" is how a suite removes an inherited limit.
        return found | {"data.documents": None} if found.get("data.documents") == "all" else found

    def for_all_arms(self, axes: Mapping[str, list[Any]]) -> "Suite":
        """The suite with only these axes, and only the settings that all arms of a data set and size share."""
        layers = tuple(layer for layer in self.layers if layer.when.keys() <= {"dataset", "size", *axes})
        return replace(self, axes=axes, layers=layers)

    def sweep_of(self, point: Mapping[str, Any], control: str) -> Clause | None:
        """The last [[tune]] that matches an arm is the one that applies."""
        return next((sweep for sweep in reversed(self.sweeps) if sweep.matches(point, control)), None)


def built_in_suites() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in (PROTOCOL, *BUILT_IN.glob("*.toml"))))


def _read(path: Path) -> _SuiteFile:
    if (size := path.stat().st_size) > MAX_SUITE_BYTES:
        raise InputError(f"{path} has {size:,} bytes, and the limit for a suite file is {MAX_SUITE_BYTES:,}")
    content = read_toml(path)
    for key in ("override", "exclude", "control", "tune", "claim"):
        if isinstance(content.get(key), dict):
            raise InputError(f"{path}: write [[{key}]] with double brackets, since a suite may have several")
    file = validated(_SuiteFile, content, str(path), _KEYS)
    if len({repr(sweep.when) for sweep in file.tune}) < len(file.tune):
        advice = "To sweep several settings, put them in one [[tune]]"
        notice(f"{path}: of several sweeps for the same arms, only the last applies. {advice}")
    return file


def _with_ancestors(path: Path, children: tuple[Path, ...] = ()) -> dict[Path, _SuiteFile]:
    """The file and every suite that it extends, each once, with ancestors first."""
    if path in children:
        raise InputError(f"the suite {path} extends itself")
    file = _read(path)
    ancestors: dict[Path, _SuiteFile] = {}
    for parent in file.extends:
        found = locate("suite", parent, built_in_suites(), path.parent).resolve()
        ancestors |= _with_ancestors(found, (*children, path))
    return ancestors | {path: file}


def _extend(parent: Suite, path: Path, file: _SuiteFile) -> Suite:
    claims = {claim.name: claim for claim in (*parent.claims, *file.claim)}
    axes = {**parent.axes, **file.axes}
    plugins = [path.parent / Path(plugin).expanduser() for plugin in file.plugins]
    data = {name: parse_source(source, path.parent) for name, source in file.data.items()}
    return Suite(
        name=path.stem,
        description=file.description,
        results=file.results or path.stem,
        axes=axes,
        declared={axis: parent.declared.get(axis, []) + values for axis, values in axes.items()},
        layers=(*parent.layers, Clause({}, flatten(file.settings)), *file.override),
        excluded=(*parent.excluded, *(Clause(when, {}) for when in file.exclude)),
        controls=(*parent.controls, *file.control),
        sweeps=(*parent.sweeps, *file.tune),
        plugins=(*parent.plugins, *plugins),
        data={**parent.data, **data},
        downstream=file.downstream or parent.downstream,
        claims=tuple(claims.values()),
        report=parent.report.updated(file.report),
        files=(*parent.files, path),
        adds_plugin_rules="rule" not in file.axes and (bool(plugins) or parent.adds_plugin_rules),
    )


def load_suite(name: str) -> Suite:
    return _merged(_with_ancestors(locate("suite", name, built_in_suites()).resolve()).items())


def load_copies(paths: Iterable[Path]) -> Suite:
    """A suite from copies of its `files`. Nothing else is read, whatever they extend or name."""
    return _merged((path, _read(path)) for path in paths)


def _merged(files: Iterable[tuple[Path, _SuiteFile]]) -> Suite:
    suite = Suite()
    for path, file in files:
        suite = _extend(suite, path, file)
    return suite
