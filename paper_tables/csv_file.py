"""Reads the cells of a CSV, however a person or a spreadsheet saved it. No line is left out without a warning."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import charset_normalizer

from paper_tables.errors import TableError
from paper_tables.names import normalise
from paper_tables.table import join_distinct

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# If a header has several of these, the first is its delimiter. Commas and spaces also occur inside names.
DELIMITERS = "\t;|, "
# A spreadsheet would run text that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
INVISIBLE = "\u200b\u200e\u200f\u202a\u202c\u2060\ufeff"  # Pasted text often carries these characters.
Row = tuple[int, list[str]]  # A line number and the cells on that line.


def escape_formula(cell: str) -> str:
    """Stops a spreadsheet from running the cell as a formula. Reading the file removes the escape."""
    return f"'{cell}" if cell.lstrip("'").startswith(FORMULA_STARTS) else cell


@dataclass
class CsvFile:
    """A CSV whose header is the first line that names all the required columns."""

    path: Path
    column_name: Callable[[str], str]  # Gives the name of the column that a cell of the header stands for.
    lines: list[str]
    header_line: int
    delimiter: str
    titles: list[str]  # The header as it was written.
    left_out: list[int] = field(default_factory=list)  # Titles, comments and footnotes, by line number.
    unnamed: set[int] = field(default_factory=set)  # The columns that have cells but no name, counted from 1.

    @classmethod
    def open(cls, path: Path, required: Sequence[str], column_name: Callable[[str], str]) -> "CsvFile":
        lines = io.StringIO(_text(path), newline=None).readlines()
        sniffer, fewest_missing = csv.Sniffer(), list(required)
        sniffer.preferred = list(DELIMITERS)
        for start, line in enumerate(lines):
            if not any(normalise(name) in normalise(line) for name in required):
                continue
            try:
                delimiter = sniffer.sniff(line.strip("\n "), DELIMITERS).delimiter
            except csv.Error:
                continue  # The line has only one cell.
            _, titles = next(_split(path, lines, start, delimiter))
            missing = [name for name in required if name not in map(column_name, titles)]
            if not missing:
                return cls(path, column_name, lines, start + 1, delimiter, titles)
            fewest_missing = min(fewest_missing, missing, key=len)
        noun = "column" if len(fewest_missing) == 1 else "columns"
        raise TableError(
            f"{path}: no header row has the {noun} {', '.join(fewest_missing)}. "
            f"Start the table with a row that names {', '.join(required)} and the loss, such as best_val_loss."
        )

    @property
    def header(self) -> list[str]:
        return [self.column_name(title) for title in self.titles]

    @property
    def ends_with_line_break(self) -> bool:
        return self.lines[-1].endswith("\n")

    def error(self, line: int, problem: str) -> TableError:
        return TableError(f"{self.path}, row {line}: {problem}")

    def cut_off(self) -> TableError:
        return self.error(
            len(self.lines),
            "the file seems to be cut off in the middle of this row. Copy it again or, if it is whole, "
            "give the row all its cells and end it with a line break.",
        )

    def rows(self, first_column_is_free_text: bool) -> dict[int, dict[str, str]]:
        """The rows under the header, by line number. A row that ends early lacks the last columns."""
        header = self.header
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise self.error(self.header_line, f"two columns mean {twice[0]}. Keep one.")
        width = max(index for index, name in enumerate(header) if name) + 1
        above = enumerate(self.lines[: self.header_line - 1], start=1)
        self.left_out = [line for line, text in above if normalise(text) not in ("", "sep")]
        _, *body = _split(self.path, self.lines, self.header_line - 1, self.delimiter)
        row_starts = {next(filter(None, cells)) for _, cells in body if sum(map(bool, cells)) > 1}
        rows = {}
        for line, cells in body:
            filled = [cell for cell in cells if cell]
            is_ruled = all(re.fullmatch(r"[-=:+ \x1a]+", cell) for cell in filled)
            if is_ruled or all(
                self.column_name(cell) == name for cell, name in zip(cells, header, strict=False)
            ):
                continue  # An empty row, a ruled line, or the header again.
            if filled[0].startswith("#") and self._is_comment(line, cells, width, first_column_is_free_text):
                self.left_out.append(line)
            elif len(filled) == 1:
                self._require_footnote(line, filled[0], width, row_starts)
                self.left_out.append(line)
            else:
                self._require_row(line, cells, width)
                rows[line] = {name: cell for name, cell in zip(header, cells, strict=False) if name}
                self.unnamed |= {index + 1 for index, cell in enumerate(cells) if cell and not header[index]}
        return rows

    def warnings(self) -> list[str]:
        if not self.left_out:
            return []
        lines = join_distinct(map(str, self.left_out))
        which = f"line {lines} was" if len(self.left_out) == 1 else f"lines {lines} were"
        return [f"{self.path}: {which} left out as a title, a comment or a footnote."]

    def _is_comment(self, line: int, cells: list[str], width: int, may_be_a_label: bool) -> bool:
        """A line that starts with # is a comment, unless that is a run's label, as in `#2`."""
        if not may_be_a_label or len(cells) <= max(1, width // 2):
            return True
        if re.fullmatch(r"#\d+", next(filter(None, cells))) or self.lines[line - 1].startswith('"'):
            return False
        if len(cells) < width:
            return True
        raise self.error(
            line, f"{cells[0]!r} may be a run's label or start a comment. Remove either the # or the row."
        )

    def _require_footnote(self, line: int, text: str, width: int, row_starts: set[str]) -> None:
        """One cell is a footnote, unless it starts like a row of data or is a row with another delimiter."""
        if self._is_unended(line) and any(start.startswith(text) for start in row_starts):
            raise self.cut_off()
        if text in row_starts or len(re.split(r"[;\t|]|,(?! )", text)) >= width:
            raise self.error(
                line, f"{text!r} fills only one cell. Give every column, with the header's separator."
            )

    def _require_row(self, line: int, cells: list[str], width: int) -> None:
        if any(cells[width:]):
            raise self.error(
                line,
                "more cells than the header has names. "
                "Name every column; if a number has a decimal comma, quote it or use a point.",
            )
        if self.delimiter == " " and len(list(filter(None, cells))) < len(list(filter(None, self.titles))):
            raise self.error(line, "a cell is missing, and spaces do not show which. Write ? in its place.")
        swallowed = (text for cell in cells for text in cell.splitlines()[1:])
        if self.delimiter != " " and any(text.count(self.delimiter) >= width - 1 for text in swallowed):
            raise self.error(line, "an earlier quotation mark is not closed, and hides this row. Remove it.")
        if self._is_unended(line) and (len(cells) < width or self.lines[-1].count('"') % 2):
            raise self.cut_off()

    def _is_unended(self, line: int) -> bool:
        return line == len(self.lines) and not self.ends_with_line_break


def _text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error.strerror}. Give the path of a CSV file.") from error
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise TableError(f"{path} is a workbook or an archive, not text. Save the sheet as CSV.")
    # A table is mostly digits and punctuation, which the default threshold would reject as garbled text.
    readings = charset_normalizer.from_bytes(raw, cp_isolation=ENCODINGS, threshold=10.0)
    if not readings:
        raise TableError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")
    # The readings are sorted by how much they look like prose, so `β₂` can lose to `Î²â‚‚`. But text is never
    # valid UTF-8 by chance, except for UTF-16, whose zero bytes give it away.
    return str(max(readings, key=lambda reading: reading.encoding == "utf_8" and b"\0" not in raw))


def _split(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield start + reader.line_num, [_clean(cell) for cell in cells]
    except csv.Error as error:
        raise TableError(f"{path}, row {start + reader.line_num}: {error}. Save it as CSV again.") from error


def _clean(cell: str) -> str:
    cell = cell.strip().strip(INVISIBLE).strip()
    return cell[1:] if cell.startswith("'") and escape_formula(cell[1:]) == cell else cell
