"""Writes text and tables as Markdown, CSV, LaTeX and file names, so that a user's names are never run as markup."""

import hashlib
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from string import ascii_lowercase
from typing import Any

import pandas as pd

from paper_tables.names import OTHER_PROTOCOL
from paper_tables.reading.csv_file import escape_formula
from paper_tables.table import BLANK, Table

# A number, which an interval or a unit of time may follow.
NUMBER = re.compile(r"[+−]?\d\S*( [±\[]| [sh]$|$)")

GREEK = {
    unicodedata.lookup(f"GREEK {case} LETTER {name.replace('ambda', 'amda')}"): f"$\\{name}$"
    for case, names in {
        "SMALL": "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
        "upsilon phi chi psi omega",
        "CAPITAL": "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega",
    }.items()
    for name in names.split()
}
ESCAPES = (
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    # These get braces, because LaTeX would read them as an argument after \\ or \midrule.
    | {letter: f"{{{letter}}}" for letter in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {"−": "$-$", "±": r"$\pm$", "×": r"$\times$", "–": "--", "—": "---", "₀": "$_0$", "→": r"$\to$"}
    | {"‘": "`", "’": "'", "“": "``", "”": "''", "†": r"\dag{}"}
    | GREEK
)
# pdflatex fails on a letter that it has no font for. Its default fonts end with Latin Extended-A, and lack these.
LAST_LATIN = 0x17F
NO_FONT = "«»ÐÞðþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲųſ"
LONGEST_CELL, LONGEST_NOTE = 40, 50  # In letters. Longer text is broken into lines.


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


class Code(str):
    """A line of a Markdown code block, in which nothing is markup."""


def markdown_text(text: object) -> str:
    if isinstance(text, Code):
        return " ".join(text.splitlines())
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


def file_stem(*parts: object) -> str:
    """A name that is safe on any file system. If characters had to be replaced, a digest keeps it unique."""
    name = "-".join(str(part) for part in parts if part)
    safe = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:80]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def latex_text(text: str) -> str:
    def escaped(letter: str) -> str:
        if letter in ESCAPES:
            return ESCAPES[letter]
        if unicodedata.category(letter) == "Cc":
            return " "
        return letter if ord(letter) <= LAST_LATIN and letter not in NO_FONT else f"(U+{ord(letter):04X})"

    # LaTeX would join two hyphens into a dash.
    parts = re.split(r"(?<=-)(?=-)", unicodedata.normalize("NFC", text))
    return "{}".join("".join(map(escaped, part)) for part in parts)


def latex_table(table: Table) -> str:
    """A bare booktabs `tabular`, which the author wraps in a float. Our caption follows it as a comment.

    Flags become footnotes, and a column that is the same in every row moves into the caption.
    """
    columns = {name: [row[index] for row in table.rows] for index, name in enumerate(table.header)}
    numeric = dict(zip(table.header, numeric_columns(table), strict=True))
    flags = columns.pop("Flags", [""] * len(table.rows))
    marks = {flag: _mark(index) for index, flag in enumerate(filter(None, dict.fromkeys(flags)))}
    same = {name: cells[0] for name, cells in columns.items() if len(cells) > 1 and len(set(cells)) == 1}
    columns = {name: cells for name, cells in columns.items() if name not in same} or columns

    body = {name: list(map(_cell, cells)) for name, cells in columns.items()}
    marked = "Rule" if "Rule" in body else next(iter(body))
    body[marked] = [cell + marks.get(flag, "") for cell, flag in zip(body[marked], flags, strict=True)]
    notes = [(mark, flag) for flag, mark in marks.items()]
    # A reader must still see the verdict, and the warning that it is not about the paper.
    if "Verdict" in same:
        notes.append(("", f"The verdict in every row is: {same['Verdict']}"))
    if "Verdict" in table.header and OTHER_PROTOCOL in table.title:
        notes.append(("", f"* {OTHER_PROTOCOL.capitalize()}."))

    moved = (f"{name}: {cell}." for name, cell in same.items() if cell)
    caption = " ".join([f"{table.title}.", table.caption, *moved])
    alignment = "".join("r" if numeric[name] else "l" for name in body)
    lines = [
        rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}",
        r"\toprule",
        " & ".join(map(latex_text, body)) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in zip(*body.values(), strict=True)),
        r"\bottomrule",
        *(line for mark, note in notes for line in _note(mark, note, len(body))),
        r"\end{tabular}% " + latex_text(caption).strip(),
    ]
    return "\n".join([*lines, ""])


def _mark(index: int) -> str:
    repeats, letter = divmod(index, len(ascii_lowercase))
    return rf"\textsuperscript{{{ascii_lowercase[letter] * (repeats + 1)}}}"


def _cell(cell: str) -> str:
    if isinstance(cell, Best):
        return rf"\textbf{{{latex_text(cell)}}}"
    if len(cell) > LONGEST_CELL:
        return rf"\parbox[t]{{16em}}{{\raggedright {latex_text(cell)}\strut}}"
    return latex_text(cell)


def _note(mark: str, note: str, columns: int) -> list[str]:
    first, *rest = map(latex_text, textwrap.wrap(note, LONGEST_NOTE, break_on_hyphens=False))
    return [
        rf"\multicolumn{{{columns}}}{{@{{}}l@{{}}}}{{\footnotesize {line}}} \\"
        for line in (mark + first, *rest)
    ]
