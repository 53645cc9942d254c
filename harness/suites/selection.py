"""The command line's changes to a suite: --only, --set, --seeds, --data and --plugin."""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from harness.data.sources import HubPath, Source, parse_source
from harness.errors import InputError
from harness.suites.downstream import BENCHMARKS


def _pairs(option: str, form: str, arguments: Iterable[str]) -> list[tuple[str, str]]:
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
    for axis, values in _pairs("--only", "AXIS=A,B", arguments):
        only.setdefault(axis, []).extend(value.strip() for value in values.split(",") if value.strip())
    return only


def parse_data(arguments: Iterable[str]) -> dict[str, Source]:
    return {name: parse_source(text) for name, text in _pairs("--data", "NAME=PATH", arguments)}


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
    only: Mapping[str, list[str]] = field(default_factory=dict)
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
        values = {key: parse_value(value) for key, value in _pairs("--set", "KEY=VALUE", settings)}
        return cls(parse_only(only), values, seeds, parse_data(data), plugins)
