"""What the commands print. Results go to standard output, and everything else to standard error."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"[-+−–]?[\d.,/e+-]* ?[A-Za-z%]{0,2}")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def notice(lines: Iterable[str]) -> None:
    for line in lines:
        say(f"note: {line}")


def print_json(content: object) -> None:
    print(json.dumps(content, indent=1, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """The table is never cut to the terminal's width, because a cut id or number is worse than a long line."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric = [all(_NUMBER.fullmatch(cell) for cell in column[1:]) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    if title:
        print(f"\n{title}")
    for row in cells:
        columns = zip(row, widths, numeric, strict=True)
        padded = (cell.rjust(width) if is_number else cell.ljust(width) for cell, width, is_number in columns)
        print("  ".join(padded).rstrip())


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


def hours(value: float) -> str:
    return f"{value:,.1f}" if value >= 1 else f"{round(value, 4):.2g}"


def count(value: float) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size:
            return f"{value / size:.4g}{unit}"
    return str(value)
