"""What the commands print. Results go to standard output, and everything else to standard error."""

import json
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from typing import TypeVar, cast

from slurm.secrets import redacted

Item = TypeVar("Item")

QUIET_SECONDS = 2

_BARS = "▁▂▃▄▅▆▇█"
_NUMBER = re.compile(r"[-+−–]?[\d.,/e+-]* ?[A-Za-z%]{0,2}")
# The control characters except tab and newline, and the marks that reverse the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Spells out the characters that a terminal would obey, so that a user's text is only ever shown."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def say(text: str) -> None:
    print(escape_controls(redacted(text)), file=sys.stderr, flush=True)


@cache
def warn(text: str) -> None:
    """A command may read one file many times, so each warning and each note is printed only once."""
    say(f"warning: {text}")


@cache
def notice(text: str) -> None:
    say(f"note: {text}")


def begin_command() -> None:
    """A notebook gives many commands in one process, and each should say all that applies to it."""
    warn.cache_clear()
    notice.cache_clear()


def progress(items: Collection[Item], what: str) -> Iterable[Item]:
    """The items, with a bar if the loop over them is slow. A log gets that bar less often than a terminal."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 10
    return cast(Iterable[Item], tqdm(items, what, delay=QUIET_SECONDS, mininterval=interval, leave=False))


def print_json(content: object) -> None:
    print(json.dumps(content, indent=1, allow_nan=False))


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(escape_controls(redacted(line)))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    print_lines([*(["", title] if title else []), *table_lines(header, rows)])


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """The table is never cut to the terminal's width, because a cut id or number is worse than a long line."""
    cells = [[escape_controls(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric = [all(_NUMBER.fullmatch(cell) for cell in column[1:]) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        columns = zip(row, widths, numeric, strict=True)
        padded = (cell.rjust(width) if is_number else cell.ljust(width) for cell, width, is_number in columns)
        yield "  ".join(padded).rstrip()


def sparkline(values: Sequence[float], width: int = 12) -> str:
    """Draws the last value of each of `width` equal parts, scaled between the lowest and the highest drawn."""
    parts = min(width, len(values))
    drawn = [values[(part + 1) * len(values) // parts - 1] for part in range(parts)]
    lowest, highest = min(drawn, default=0), max(drawn, default=0)
    scale = (len(_BARS) - 1) / ((highest - lowest) or 1)
    return "".join(_BARS[round((value - lowest) * scale)] for value in drawn)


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
