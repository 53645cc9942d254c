"""Reads a suite file, with the suites that it extends. `docs/suites.md` describes the format."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from baselines.settings import Settings
from harness.errors import InputError, invalid, unknown
from harness.spec import flatten
from harness.storage import read_toml
from harness.suites.downstream import Downstream

BUILT_IN = Path(__file__).parent


def label(value: object) -> str:
    """An axis value as it is written on the command line and in tables."""
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Clause:
    """Values for the runs whose axes match `when`."""

    when: Mapping[str, list[Any]]
    values: Mapping[str, Any]
    name: str = ""

    def matches(self, planned: Mapping[str, Any]) -> bool:
        return all(planned.get(axis) in wanted for axis, wanted in self.when.items())


class _Document(Settings):
    description: str = ""
    extends: str | list[str] = []
    results: str | None = None
    plugins: list[str] = []
    data: dict[str, str] = {}
    axes: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    override: list[dict[str, Any]] = []
    exclude: list[dict[str, Any]] = []
    control: list[dict[str, Any]] = []
    tune: list[dict[str, Any]] = []
    downstream: Downstream | None = None


@dataclass(frozen=True)
class Suite:
    name: str = ""
    description: str = ""
    results: str = ""  # the name of its default output folder
    axes: Mapping[str, list[Any]] = field(default_factory=lambda: {"teleport": ["off"], "seed": [0]})
    # The axis values of the suites that it extends too, whose clauses may still name them.
    declared: Mapping[str, list[Any]] = field(default_factory=dict)
    layers: tuple[Clause, ...] = ()  # later ones win
    excluded: tuple[Clause, ...] = ()
    controls: tuple[Clause, ...] = ()
    sweeps: tuple[Clause, ...] = ()
    plugins: tuple[Path, ...] = ()
    data: Mapping[str, Path] = field(default_factory=dict)
    downstream: Downstream = field(default_factory=Downstream)
    # A file that names plugins but no rules wants the plugins' rules beside the inherited ones.
    adds_plugin_rules: bool = False


def built_in_suites() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def _locate(name: str, beside: Path) -> Path:
    if name in built_in_suites():
        return BUILT_IN / f"{name}.toml"
    path = beside / Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    if path.suffix or "/" in name:
        raise InputError(f"the suite file {path} does not exist")
    raise unknown("suite", name, built_in_suites())


def _lists(table: object, where: str) -> dict[str, list[Any]]:
    if not isinstance(table, Mapping):
        raise InputError(f'{where} must be a table, such as {{ size = "small" }}')
    lists = {key: value if isinstance(value, list) else [value] for key, value in flatten(table).items()}
    for key, values in lists.items():
        if not values or any(isinstance(value, list | dict) for value in values):
            raise InputError(f"{where}: {key} needs one value, or a list of one or more")
    return lists


def _clause(table: Mapping[str, Any], where: str) -> Clause:
    values = {key: value for key, value in table.items() if key not in ("when", "name")}
    return Clause(
        _lists(table.get("when", {}), f"{where}: when"), flatten(values), str(table.get("name", ""))
    )


def _lineage(path: Path, children: tuple[Path, ...] = ()) -> dict[Path, _Document]:
    """The file and all that it extends, each once, ancestors first."""
    if path in children:
        raise InputError(f"the suite {path} extends itself")
    try:
        document = _Document.model_validate(read_toml(path))
    except ValidationError as error:
        keys = [*_Document.model_fields, *(f"downstream.{key}" for key in Downstream.model_fields)]
        raise invalid(error, str(path), keys) from None
    lineage: dict[Path, _Document] = {}
    for parent in [document.extends] if isinstance(document.extends, str) else document.extends:
        lineage |= _lineage(_locate(parent, path.parent), (*children, path))
    return lineage | {path: document}


def _extended(parent: Suite, path: Path, document: _Document) -> Suite:
    overrides, controls, sweeps = (
        tuple(_clause(table, f"{path}, [[{kind}]]") for table in getattr(document, kind))
        for kind in ("override", "control", "tune")
    )
    if not all(control.name for control in controls):
        raise InputError(f"{path}: each [[control]] needs a name")
    axes = {**parent.axes, **_lists(document.axes, f"{path}, [axes]")}
    return Suite(
        name=path.stem,
        description=document.description,
        results=document.results or path.stem,
        axes=axes,
        declared={axis: parent.declared.get(axis, []) + values for axis, values in axes.items()},
        layers=(*parent.layers, Clause({}, flatten(document.settings)), *overrides),
        excluded=(
            *parent.excluded,
            *(Clause(_lists(t, f"{path}, [[exclude]]"), {}) for t in document.exclude),
        ),
        controls=parent.controls + controls,
        sweeps=(*parent.sweeps, *(replace(s, values=_lists(s.values, f"{path}, [[tune]]")) for s in sweeps)),
        plugins=(*parent.plugins, *(path.parent / Path(plugin).expanduser() for plugin in document.plugins)),
        data={
            **parent.data,
            **{key: path.parent / Path(to).expanduser() for key, to in document.data.items()},
        },
        downstream=document.downstream or parent.downstream,
        adds_plugin_rules="rule" not in document.axes
        and (bool(document.plugins) or parent.adds_plugin_rules),
    )


def load_suite(name: str) -> Suite:
    suite = Suite()
    for path, document in _lineage(_locate(name, Path())).items():
        suite = _extended(suite, path, document)
    return suite
