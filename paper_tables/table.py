"""A table of plain text, and helpers that group and format what goes into one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Self, TypeVar

from paper_tables.names import score_in

BLANK = "–"
MAX_LISTED = 10
TERMINAL_WIDTH = 100
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str = ""
    name: str = ""  # The stem of its LaTeX file. A table without a name gets no such file.

    @classmethod
    def of(cls, title: str, rows: Sequence[Mapping[str, str]], caption: str = "", name: str = "") -> Self:
        """Each row has its cells under their headers. A column that is empty in every row is left out."""
        keys = rows[0] if rows else ()
        header = [key for key in keys if any(row[key] not in ("", BLANK) for row in rows)]
        return cls(title, header, [[row[key] for key in header] for row in rows], caption, name)

    def with_footnotes(self, column: str) -> "Table":
        """Moves a column's text under the table if the table is too wide for a terminal, and leaves marks."""
        width = sum(max(map(len, cells)) + 2 for cells in zip(self.header, *self.rows, strict=True))
        if column not in self.header or width <= TERMINAL_WIDTH:
            return self
        index = self.header.index(column)
        texts = dict.fromkeys(row[index] for row in self.rows if row[index])
        marks = {text: f"[{number}]" for number, text in enumerate(texts, start=1)}
        rows = [[*row[:index], marks.get(row[index], ""), *row[index + 1 :]] for row in self.rows]
        lines = [*(f"{mark} {text}" for text, mark in marks.items()), self.caption]
        return replace(self, rows=rows, caption="\n".join(filter(None, lines)))


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def label(value: object) -> str:
    """A setting's value as it is written on the command line and in tables."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_number(
    value: float | None,
    metric: str | None = None,
    margin: float | None = None,
    signed: bool = False,
    digits: int = 0,
) -> str:
    """A loss gets the paper's three decimals, a difference or an interval four, and an accuracy is in percent."""
    if value is None:
        return BLANK
    if metric == "best_step":
        return f"{value:,.0f}"
    scale = 1
    if (score := score_in(metric)) and score.benchmark:
        scale, digits = 100, 1
    elif not digits:
        digits = 4 if signed or margin is not None else 3
    sign = "+" if signed else ""
    text = f"{value * scale:{sign}z.{digits}f}".replace("-", "−")
    return text if margin is None else f"{text} ± {margin * scale:.{digits}f}"


def format_ratio(ratio: float, interval: tuple[float | None, float | None] | None, digits: int) -> str:
    ends = f" [{interval[0]:.{digits}f}, {interval[1]:.{digits}f}]" if interval else ""
    return f"{ratio:.{digits}f}×{ends}"


def significant(value: float, digits: int) -> str:
    """The number with that many significant digits, and never with an exponent."""
    return f"{Decimal(f'{value:.{digits}g}'):,f}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tally(words: Iterable[str]) -> str:
    """For example, `3 done, 1 running`."""
    return ", ".join(f"{count} {word}" for word, count in Counter(words).most_common())


def join_distinct(names: Iterable[str], separator: str = ", ") -> str:
    """Joins the distinct names, and cuts the list short if it is too long to read."""
    distinct = [name for name in dict.fromkeys(names) if name]
    rest = len(distinct) - MAX_LISTED
    return separator.join(distinct[:MAX_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def listed(words: Iterable[str]) -> str:
    *rest, last = dict.fromkeys(words)
    return f"{', '.join(rest)} and {last}" if rest else last


class TableError(ValueError):
    """A table cannot be used. The message says where the problem is, what it is and how to fix it."""
