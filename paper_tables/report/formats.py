"""Escapes text for Markdown, CSV and file names, so that a user's names are never run as markup."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from paper_tables.csv_file import escape_formula
from paper_tables.table import BLANK, Table

# A number, which an interval or a unit of time may follow.
NUMBER = re.compile(r"[+−]?\d\S*( [±\[]| [sh]$|$)")


class Best(str):
    """A cell that holds the best number of its column. Every format shows it in bold."""


def with_best(cells: Sequence[str], values: Sequence[float | None], highest: bool = False) -> list[str]:
    """Marks the cell of the best value, and any cell that reads the same. A value of None cannot be the best."""
    ranked = [(value, cell) for value, cell in zip(values, cells, strict=True) if value is not None]
    if len(ranked) < 2:
        return list(cells)
    _, best = max(ranked) if highest else min(ranked)
    return [
        Best(cell) if cell == best and value is not None else cell
        for value, cell in zip(values, cells, strict=True)
    ]


def numeric_columns(table: Table) -> list[bool]:
    """Which columns hold only numbers, and so are aligned to the right."""

    def is_numeric(cell: str) -> bool:
        return cell in ("", BLANK, "baseline") or bool(NUMBER.match(cell))

    return [all(is_numeric(row[index]) for row in table.rows) for index in range(len(table.header))]


def markdown_text(text: object) -> str:
    plain = str(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("\n", " ")
    escaped = re.sub(r"([\\`*_\[\]|$~])", r"\\\1", plain)
    return f"**{escaped}**" if isinstance(text, Best) else escaped


def csv_text(frame: pd.DataFrame) -> str:
    def cell(value: Any) -> Any:
        return escape_formula(value) if isinstance(value, str) else value

    guarded = frame.copy()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        guarded[name] = frame[name].map(cell)
    return guarded.rename(columns=cell).to_csv(index=False, lineterminator="\n")


def file_stem(*parts: str) -> str:
    """A name that is safe on any file system. If characters had to be replaced, a digest keeps it unique."""
    name = "-".join(part for part in parts if part)
    safe = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:80]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
