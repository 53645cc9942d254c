"""A table of plain text, and how numbers are written in it."""

from dataclasses import dataclass

from paper_tables.names import ACCURACIES

BLANK = "–"


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str = ""
    name: str = ""  # The stem of its LaTeX file; a table without one is not meant for a manuscript.

    def without_empty_columns(self) -> "Table":
        kept = [
            index
            for index in range(len(self.header))
            if any(row[index] not in ("", BLANK) for row in self.rows)
        ]
        rows = [[row[index] for index in kept] for row in self.rows]
        return Table(self.title, [self.header[index] for index in kept], rows, self.caption, self.name)


def shown(
    value: float | None,
    metric: str | None = None,
    margin: float | None = None,
    signed: bool = False,
    digits: int = 0,
) -> str:
    """Losses to the paper's three decimals, or four for a difference or an interval; accuracies in %."""
    if value is None:
        return BLANK
    if metric == "best_step":
        return f"{value:,.0f}"
    scale, digits = (
        (100, 1) if metric in ACCURACIES else (1, digits or (4 if signed or margin is not None else 3))
    )
    text = f"{value * scale:{'+' if signed else ''}z.{digits}f}".replace("-", "−")
    return text if margin is None else f"{text} ± {margin * scale:.{digits}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
