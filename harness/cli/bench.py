"""`bench`: runs the benchmarks and prints them."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Option

from harness.cli.options import Json
from harness.errors import InputError, unknown
from harness.storage import FORMAT
from harness.terminal import print_json, print_table

PARTS = ("steps", "memory", "teleport", "tokens", "startup", "grid")


def _rows(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """A row for each figure of --json, under the keys that lead to it."""
    if isinstance(value, list):
        for one in value:
            yield from _rows(name, one)
    elif isinstance(value, dict):
        name = f"{name} ({value['shape']})" if "shape" in value else name
        for key in (key for key in value if key != "shape"):
            yield from _rows(f"{name}: {key.replace('_', ' ')}".removeprefix(": "), value[key])
    elif isinstance(value, float | int):
        yield name, f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    elif value is not None:
        yield name, value


def bench(
    only: Annotated[list[str] | None, Option(metavar="PART", help=f"Any of {', '.join(PARTS)}.")] = None,
    repeats: Annotated[int, Option(min=1, metavar="N", help="Timed steps of the slowest contender.")] = 9,
    as_json: Json = False,
) -> None:
    parts = [part for listed in only or () for part in listed.split(",")] or PARTS
    for part in set(parts) - set(PARTS):
        raise unknown("part", part, PARTS, "--only")
    if {"steps", "memory"} & set(parts) and not find_spec("transformers"):
        raise InputError("the peers are built on `transformers`: pip install transformers")
    from harness.bench import measure

    found = measure(parts, repeats)
    if as_json:
        print_json({"format": FORMAT, **found})
    else:
        print_table(["measure", "value"], _rows("", found))
