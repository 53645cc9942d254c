"""`suite.json`: the runs that an output folder lists, and what it keeps of each `reproduce` command."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints

from harness.data.sources import HubPath
from harness.runs.records import Record
from harness.storage import Damaged, digest_of, write_bytes
from harness.suites.downstream import Downstream
from harness.suites.file import Suite, load_copies
from harness.suites.grid import Grid
from paper_tables.arms import ReportSettings, UserClaim

# The record may be someone else's, so a name in it must not lead out of its folder.
FileName = Annotated[str, StringConstraints(pattern=r"^[^/\x00]*[^/\x00.][^/\x00]*$")]
ModulePath = Annotated[str, StringConstraints(pattern=r"^(\w+/)*\w[\w.-]*$")]


class Sweep(BaseModel):
    when: dict[str, list[Any]]
    values: dict[str, list[Any]]


class Command(BaseModel):
    """Its suite files and plugins are copied to `OUT/sources/DIGEST/`. Nothing runs those plugins by itself."""

    model_config = ConfigDict(frozen=True)

    suite: str
    files: list[FileName] = []  # The suite's own file comes last, after those that it extends.
    plugins: list[FileName] = []
    modules: list[ModulePath] = []  # The user's own modules that the plugins import.
    sources: FileName
    only: dict[str, list[str]] = {}
    settings: dict[str, Any] = {}
    seeds: int | None = None
    data: dict[str, str] = {}
    claims: list[UserClaim] = []
    comparisons: dict[str, PositiveInt] = {}  # By claim, in the whole suite.
    report: ReportSettings = Field(default_factory=ReportSettings)
    sweeps: list[Sweep] = []
    downstream: Downstream = Field(default_factory=Downstream)
    # Its suite was an output folder, so it repeats what that folder's commands declare, and adds nothing.
    repeats_folder: bool = False
    folder_repeated: Path | None = Field(default=None, exclude=True)
    # The files' contents by name, until they are stored.
    contents: dict[str, bytes] = Field(default={}, exclude=True)

    @classmethod
    def of(cls, grid: Grid) -> Self:
        suite, selection = grid.suite, grid.selection
        contents = grid.registry.modules
        files = _read_into(contents, suite.files)
        plugins = _read_into(contents, [*suite.plugins, *selection.plugins])
        return cls(
            suite=suite.name,
            files=files,
            plugins=plugins,
            modules=sorted(grid.registry.modules),
            sources=sources_digest(contents),
            only=dict(selection.only),
            settings=dict(selection.settings),
            seeds=selection.seeds,
            data={
                name: str(source.pinned() if isinstance(source, HubPath) else source.resolve())
                for name, source in {**suite.data, **selection.data}.items()
            },
            claims=[replace(claim, comparisons=1) for claim in suite.claims],
            comparisons={name: count for name, count in grid.comparisons().items() if count > 1},
            report=suite.report,
            sweeps=[Sweep(when=dict(sweep.when), values=dict(sweep.values)) for sweep in suite.sweeps],
            downstream=suite.downstream,
            repeats_folder=grid.folder is not None,
            folder_repeated=grid.folder,
            contents=contents,
        )

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def folder(self, out: Path) -> Path:
        return out / "sources" / self.sources

    def write_sources(self, out: Path) -> None:
        for name, content in self.contents.items():
            path = self.folder(out) / name
            if not path.is_file() or path.read_bytes() != content:
                write_bytes(path, content)

    def read_sources(self, out: Path) -> dict[str, bytes]:
        paths = {name: self.folder(out) / name for name in (*self.files, *self.plugins, *self.modules)}
        contents = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
        if sources_digest(contents) != self.sources:
            suspects = [name for name in paths if name not in contents] or contents
            raise Damaged(f"{self.folder(out)} no longer holds {' or '.join(suspects)} as it was run")
        return contents

    def read_suite(self, out: Path) -> Suite:
        self.read_sources(out)
        return load_copies(self.folder(out) / name for name in self.files)


class Listing(Record):
    # Each entry holds the run's spec too, so that deleting a run's folder simply makes it pending again.
    runs: list[dict[str, Any]]
    scored_datasets: list[str] = []  # Some suite has asked for downstream scores of the runs on these.
    commands: list[Command] = []  # The latest comes last.
    # Numbers each run, by its id, after the command that first listed it. More seeds make a later look.
    looks: dict[str, int] = {}

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"commands": [command.stored() for command in self.commands]}

    def latest_commands(self) -> list[Command]:
        """The latest command of each suite, so that an option which is taken out of a suite file is gone."""
        latest: dict[str, Command] = {}
        for command in reversed([each for each in self.commands if not each.repeats_folder] or self.commands):
            latest.setdefault(command.suite, command)
        return list(reversed(latest.values()))

    def plugin_files(self, out: Path) -> list[Path]:
        """The folder's copy of each version of each plugin, the latest last."""
        return [command.folder(out) / name for command in self.commands for name in command.plugins]

    def was_edited_since(self, command: Command) -> bool:
        """Whether a later command has asked for the same of another version of its suite."""
        later = takewhile(lambda other: other.stored() != command.stored(), reversed(self.commands))
        return any(
            (other.suite, other.settings, other.plugins) == (command.suite, command.settings, command.plugins)
            and other.only in ({}, command.only)
            and other.sources != command.sources
            and not other.repeats_folder
            for other in later
        )

    def claims(self) -> list[UserClaim]:
        """The claims of each suite as it was last run. Different claims of one name get their suites' names."""
        suites: dict[UserClaim, str] = {}
        counts: Counter[tuple[str, str]] = Counter()  # The comparisons of two arms, in the largest suite.
        for command in self.latest_commands():
            # A renamed file may give an earlier claim a new name, and it is still one claim.
            said = {replace(claim, name="") for claim in command.claims}
            suites = {claim: suite for claim, suite in suites.items() if replace(claim, name="") not in said}
            for claim in command.claims:
                suites[claim] = command.suite
                counts |= Counter({(claim.better, claim.than): command.comparisons.get(claim.name, 1)})
        names = Counter(claim.name for claim in suites)
        claims = []
        for claim, suite in suites.items():
            name = f"{claim.name} ({suite})" if names[claim.name] > 1 else claim.name
            claims.append(replace(claim, name=name, comparisons=counts[claim.better, claim.than]))
        return claims

    def report_settings(self) -> ReportSettings:
        settings = (command.report for command in self.latest_commands())
        return reduce(ReportSettings.updated, settings, ReportSettings())


def sources_digest(contents: Mapping[str, bytes]) -> str:
    return digest_of({name: hashlib.sha256(content).hexdigest() for name, content in contents.items()})


def _read_into(contents: dict[str, bytes], paths: Iterable[Path]) -> list[str]:
    """Adds the files under their own names, and returns those. A name that is taken gets a number in front."""
    names = []
    for path in paths:
        content = path.read_bytes()
        name = path.name if contents.get(path.name, content) == content else f"{len(contents)}-{path.name}"
        contents[name] = content
        names.append(name)
    return list(dict.fromkeys(names))
