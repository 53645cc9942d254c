"""Escapes text for LaTeX, Markdown, CSV and file names, so that a user's names are never run as markup."""

import hashlib
import re
from typing import Any

import pandas as pd

from paper_tables.reading import escape_formula
from paper_tables.table import BLANK, Table

LATEX = (
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    # These get braces, because LaTeX would read them as an argument after \\ or \midrule.
    | {letter: f"{{{letter}}}" for letter in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"−": "$-$", "±": r"$\pm$", "×": r"$\times$", "–": "--", "—": "---", "₀": "$_0$", "→": r"$\to$"}
    | {"α": r"$\alpha$", "β": r"$\beta$", "γ": r"$\gamma$", "λ": r"$\lambda$", "μ": r"$\mu$"}
)
# pdflatex fails on a letter that it has no font for, and its fonts end with Latin Extended-A.
LAST_LATIN = 0x17F
# A number, which an interval or a unit of time may follow.
NUMBER = re.compile(r"[+−]?\d\S*( [±\[]| [sh]$|$)")


def latex_text(text: str) -> str:
    return "".join(LATEX.get(c, c if ord(c) <= LAST_LATIN else f"(U+{ord(c):04X})") for c in text)


def latex_table(table: Table) -> str:
    """A bare booktabs `tabular`, which the author wraps in a float. Our caption follows it as a comment."""
    header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in (table.header, *table.rows))
    alignment = "".join("r" if numeric else "l" for numeric in numeric_columns(table))
    comment = f"% {latex_text(table.title)}. {latex_text(table.caption)}".strip()
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}" + comment, ""])


def numeric_columns(table: Table) -> list[bool]:
    """Which columns hold only numbers, and so are aligned to the right."""

    def is_numeric(cell: str) -> bool:
        return cell in ("", BLANK, "baseline") or bool(NUMBER.match(cell))

    return [all(is_numeric(row[index]) for row in table.rows) for index in range(len(table.header))]


def markdown_text(text: object) -> str:
    plain = str(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("\n", " ")
    return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", plain)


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
