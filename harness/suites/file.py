"""Reads a suite file, with the suites that it extends. `docs/suites.md` describes the format."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, reduce
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import Field, TypeAdapter, ValidationError

from baselines.settings import ModelSettings, Settings
from harness.data.sources import Source, parse_source
from harness.errors import InputError, invalid, unknown, validated
from harness.spec import flatten
from harness.storage import read_toml
from harness.suites.downstream import Downstream
from harness.terminal import notice
from paper_tables.arms import ReportSettings, UserClaim
from paper_tables.names import LENGTH_KEYS
from paper_tables.paper import PROTOCOL

BUILT_IN = Path(__file__).parent
MAX_SUITE_BYTES = 1_000_000
Option = TypeVar("Option", UserClaim, ReportSettings)
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


class _Of(Settings):
    of: Annotated[str, Field(min_length=1)]  # A rule, a control's name, or RULE:CONTROL.


Matching = TypeVar("Matching", bound=_Of)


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
        return min(
            values[max(0, above - 1) : above + 1], key=lambda value: abs(parameters_at(value) - target)
        )


@dataclass(frozen=True)
class Clause:
    """A table such as [[override]], whose values apply to the runs that match `when`."""

    when: Mapping[str, list[Any]]
    values: Mapping[str, Any]
    name: str = ""
    match: Match | None = None  # A control's `match_parameters`.
    match_compute: str = ""  # The arm whose FLOPs a control gets.
    search: str = "grid"  # A sweep's.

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


class _SuiteFile(Settings):
    """The keys of one TOML file, before it is merged with the suites that it extends."""

    description: str = ""
    extends: str | list[str] = []
    results: str | None = None
    plugins: str | list[str] = []
    data: dict[str, str] = {}
    axes: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    override: list[dict[str, Any]] = []
    exclude: list[dict[str, Any]] = []
    control: list[dict[str, Any]] = []
    tune: list[dict[str, Any]] = []
    downstream: Downstream | None = None
    claim: list[dict[str, Any]] = []
    report: dict[str, Any] = {}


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


def _locate(name: str, beside: Path) -> Path:
    if name in built_in_suites():
        return built_in_suites()[name]
    path = beside / Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    if path.suffix or "/" in name:
        raise InputError(f"the suite file {path} does not exist")
    raise unknown("suite", name, built_in_suites())


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _lists(table: object, where: str) -> dict[str, list[Any]]:
    """Reads a table whose values are lists, where a single value stands for a list of one."""
    if not isinstance(table, Mapping):
        raise InputError(f'{where} must be a table, such as {{ size = "small" }}')
    lists = {key: _as_list(value) for key, value in flatten(table).items()}
    for key, values in lists.items():
        if not values or any(isinstance(value, list | dict) for value in values):
            raise InputError(f"{where}: {key} needs one value, or a list of one or more")
    return lists


def _clause(table: Mapping[str, Any], where: str) -> Clause:
    values = {key: value for key, value in table.items() if key not in ("when", "name")}
    return Clause(
        _lists(table.get("when", {}), f"{where}: when"), flatten(values), str(table.get("name", ""))
    )


def _read(path: Path) -> _SuiteFile:
    if (size := path.stat().st_size) > MAX_SUITE_BYTES:
        raise InputError(f"{path} has {size:,} bytes, and the limit for a suite file is {MAX_SUITE_BYTES:,}")
    content = read_toml(path)
    for key in ("override", "exclude", "control", "tune", "claim"):
        if isinstance(content.get(key), dict):
            raise InputError(f"{path}: write [[{key}]] with double brackets, since a suite may have several")
    keys = [*_SuiteFile.model_fields, *(f"downstream.{key}" for key in Downstream.model_fields)]
    return validated(_SuiteFile, content, str(path), keys)


def _with_ancestors(path: Path, children: tuple[Path, ...] = ()) -> dict[Path, _SuiteFile]:
    """The file and every suite that it extends, each once, with ancestors first."""
    if path in children:
        raise InputError(f"the suite {path} extends itself")
    file = _read(path)
    ancestors: dict[Path, _SuiteFile] = {}
    for parent in _as_list(file.extends):
        ancestors |= _with_ancestors(_locate(parent, path.parent), (*children, path))
    return ancestors | {path: file}


def _sweeps(tables: list[dict[str, Any]], where: str) -> list[Clause]:
    sweeps = []
    for table in map(dict, tables):
        if (search := table.pop("search", "grid")) not in ("grid", "coordinate"):
            raise unknown("search", str(search), ("grid", "coordinate"), where)
        clause = _clause(table, where)
        sweeps.append(replace(clause, values=_lists(clause.values, where), search=search))
    if len({repr(sweep.when) for sweep in sweeps}) < len(sweeps):
        advice = "To sweep several settings, put them in one [[tune]]"
        notice([f"{where}: of several sweeps for the same arms, only the last applies. {advice}"])
    return sweeps


def _match(kind: type[Matching], table: Mapping[str, Any], name: str, where: str) -> Matching | None:
    if name not in table:
        return None
    if not isinstance(table[name], Mapping):
        raise InputError(f'{where}: {name} must be a table, such as {{ of = "RULE" }}')
    return validated(
        kind, table[name], where, [f"{name}.{key}" for key in kind.model_fields], prefix=f"{name}."
    )


def _control(table: Mapping[str, Any], where: str) -> Clause:
    matching = ("match_parameters", "match_compute")
    control = _clause({key: value for key, value in table.items() if key not in matching}, where)
    if not control.name:
        raise InputError(f"{where}: each control needs a name")
    where = f"{where} {control.name}"
    match, compute = _match(Match, table, matching[0], where), _match(_Of, table, matching[1], where)
    if match and match.key in control.values:
        raise InputError(f"{where}: match_parameters chooses {match.key}, so the control cannot also set it")
    if compute and (lengths := [key for key in LENGTH_KEYS if key in control.values]):
        raise InputError(
            f"{where}: match_compute chooses the steps, so the control cannot also set {lengths[0]}"
        )
    return replace(control, match=match, match_compute=compute.of if compute else "")


def _option(kind: type[Option], table: Mapping[str, Any], where: str, prefix: str = "") -> Option:
    """A claim or the report's settings. We count a claim's comparisons ourselves."""
    keys = [prefix + each.name for each in fields(kind) if each.name != "comparisons"]
    if extra := [prefix + key for key in table if prefix + key not in keys]:
        raise unknown("key", extra[0], keys, where)
    try:
        return cast(Option, _adapter(kind).validate_python(table))
    except ValidationError as error:
        raise invalid(error, where, prefix=prefix) from None


def _claims(tables: list[dict[str, Any]], where: str) -> dict[str, UserClaim]:
    claims: dict[str, UserClaim] = {}
    for table in tables:
        claim = _option(UserClaim, table, where)
        if claim.name in claims:
            raise InputError(f"{where}: two claims are named {claim.name!r}, so rename one")
        claims[claim.name] = claim
    return claims


def _extend(parent: Suite, path: Path, file: _SuiteFile) -> Suite:
    overrides = [_clause(table, f"{path}, [[override]]") for table in file.override]
    controls = [_control(table, f"{path}, [[control]]") for table in file.control]
    sweeps = _sweeps(file.tune, f"{path}, [[tune]]")
    excluded = [Clause(_lists(table, f"{path}, [[exclude]]"), {}) for table in file.exclude]
    claims = {claim.name: claim for claim in parent.claims} | _claims(file.claim, f"{path}, [[claim]]")
    axes = {**parent.axes, **_lists(file.axes, f"{path}, [axes]")}
    plugins = [path.parent / Path(plugin).expanduser() for plugin in _as_list(file.plugins)]
    data = {name: parse_source(source, path.parent) for name, source in file.data.items()}
    return Suite(
        name=path.stem,
        description=file.description,
        results=file.results or path.stem,
        axes=axes,
        declared={axis: parent.declared.get(axis, []) + values for axis, values in axes.items()},
        layers=(*parent.layers, Clause({}, flatten(file.settings)), *overrides),
        excluded=(*parent.excluded, *excluded),
        controls=(*parent.controls, *controls),
        sweeps=(*parent.sweeps, *sweeps),
        plugins=(*parent.plugins, *plugins),
        data={**parent.data, **data},
        downstream=file.downstream or parent.downstream,
        claims=tuple(claims.values()),
        report=parent.report.updated(_option(ReportSettings, file.report, str(path), "report.")),
        files=(*parent.files, path),
        adds_plugin_rules="rule" not in file.axes and (bool(plugins) or parent.adds_plugin_rules),
    )


def load_suite(name: str) -> Suite:
    return _merged(_with_ancestors(_locate(name, Path())).items())


def load_copies(paths: Iterable[Path]) -> Suite:
    """A suite from copies of its `files`. Nothing else is read, whatever they extend or name."""
    return _merged((path, _read(path)) for path in paths)


def _merged(files: Iterable[tuple[Path, _SuiteFile]]) -> Suite:
    suite = Suite()
    for path, file in files:
        suite = _extend(suite, path, file)
    return suite
