"""Reads the cells of a CSV, however a person or a spreadsheet saved it. No line is left out without a warning."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import webencodings

from paper_tables.names import LOSSES
from paper_tables.reading.columns import column_name, normalise, parser_of, setting_in
from paper_tables.results import REQUIRED
from paper_tables.table import TableError, join_distinct

# If a header has several of these, the first is its delimiter. Commas and spaces also occur inside names.
DELIMITERS = "\t;|, "
# A spreadsheet would run text that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
INVISIBLE = "\u200b\u200e\u200f\u202a\u202c\u2060\ufeff"  # Pasted text often carries these characters.
UNDECODED = "\ufffd"  # It stands for bytes that are not UTF-8, which do no harm in a cell that nothing reads.
TITLE_LINES = 200  # The header is looked for in this many lines.
Cells = dict[str, str]  # One row, by our names for its columns.


def escape_formula(cell: str) -> str:
    """Stops a spreadsheet from running the cell as a formula. Reading the file removes the escape."""
    return f"'{cell}" if cell.lstrip("'").startswith(FORMULA_STARTS) else cell


class CsvFile:
    """`named` maps our name for a column to its title in the file, and `labels` are cells that every row gets."""

    def __init__(self, path: Path, named: Mapping[str, str], labels: Mapping[str, str]) -> None:
        self.path = path
        self.named = {_known(ours): theirs for ours, theirs in named.items()}
        self.labels = {_known(ours): value for ours, value in labels.items()}
        self.lines = io.StringIO(_text(path), newline=None).readlines()
        self.header_line, self.delimiter, self.titles = self._header()
        self.places = self._places()  # Each column's index in a row.
        self.columns = [*self.places, *self.labels]
        self.left_out: list[int] = []  # Titles, comments and footnotes, by line number.
        self.unnamed: set[int] = set()  # The columns that have cells but no name, counted from 1.

    def _header(self) -> tuple[int, str, list[str]]:
        """The first line that names the columns that we need, or else the one that names most of them."""
        needed = set(REQUIRED) - {*self.named, *self.labels} | set(self.named.values())
        found: dict[tuple[int, int], tuple[int, str, list[str]]] = {}
        sniffer = csv.Sniffer()
        sniffer.preferred = list(DELIMITERS)
        for start, line in enumerate(self.lines[:TITLE_LINES]):
            try:
                delimiter = sniffer.sniff(line.strip("\n "), DELIMITERS).delimiter
            except csv.Error:
                continue  # The line has only one cell.
            _, titles = next(self._split(start, delimiter))
            names = {*titles, *map(column_name, titles)}
            fit = len(needed & names), min(2, sum(bool(parser_of(column_name(title))) for title in titles))
            found.setdefault(fit, (start + 1, delimiter, titles))
            if fit == (len(needed), 2):
                break
        if not found:
            raise TableError(f"{self.path} has no header. Start it with a row that names its columns.")
        return found[max(found)]

    def _places(self) -> dict[str, int]:
        places = {}
        for ours, theirs in self.named.items():
            if self.titles.count(theirs) != 1 or ours in self.labels:
                raise TableError(
                    f"{self.path}: --column {ours}=THEIRS takes the one column that holds {ours}, and no --label "
                    f"beside it. {theirs!r} was given, and the columns are ({', '.join(self.titles)})."
                )
            places[ours] = self.titles.index(theirs)
        replaced = {setting_in(ours) or ours for ours in (*self.named, *self.labels)}
        # A setting that tells runs apart, as with `--column variant=n_layer`, is still a setting.
        taken = {theirs for ours, theirs in self.named.items() if setting_in(ours) or not setting_in(theirs)}
        for index, title in enumerate(self.titles):
            if not (name := column_name(title)) or title in taken:
                continue
            if (setting_in(name) or name) in replaced:
                name = f"{title} (replaced)"
            if places.setdefault(name, index) != index:
                remedy = f"Choose one with --column {name}=THEIRS." if parser_of(name) else "Keep one."
                raise self.error(self.header_line, f"two columns mean {name}. {remedy}")
        # In the W&B export of the harness's own runs, we know that these columns hold the last value.
        names_a_loss = places.keys() & LOSSES or "val_loss" in self.named
        if {"state", "train.steps"} <= set(places) and not names_a_loss:
            final = {"val_loss": "final_val_loss", "train_loss": "final_train_loss"}
            return {final.get(name, name): index for name, index in places.items()}
        return places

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

    def rows(self) -> dict[int, Cells]:
        """The rows under the header, by line number. A row that ends early lacks the last columns."""
        header = list(map(column_name, self.titles))
        width = max(self.places.values()) + 1
        first = min(self.places, key=self.places.__getitem__)
        first_column_is_free_text = first not in REQUIRED and parser_of(first) in (None, str)
        above = enumerate(self.lines[: self.header_line - 1], start=1)
        self.left_out = [line for line, text in above if normalise(text) not in ("", "sep")]
        _, *body = self._split(self.header_line - 1, self.delimiter)
        row_starts = {next(filter(None, cells)) for _, cells in body if sum(map(bool, cells)) > 1}
        rows = {}
        for line, cells in body:
            filled = [cell for cell in cells if cell]
            is_ruled = all(re.fullmatch(r"[-=:+ \x1a]+", cell) for cell in filled)
            if is_ruled or all(column_name(cell) == name for cell, name in zip(cells, header, strict=False)):
                continue  # An empty row, a ruled line, or the header again.
            if filled[0].startswith("#") and self._is_comment(line, cells, width, first_column_is_free_text):
                self.left_out.append(line)
            elif len(filled) == 1 and not (len(cells) >= width and filled[0].isdecimal()):  # Not a lone step.
                self._require_footnote(line, filled[0], width, row_starts)
                self.left_out.append(line)
            else:
                self._require_row(line, cells, width)
                given = {name: cells[at] for name, at in self.places.items() if at < len(cells)}
                rows[line] = given | self.labels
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

    def _split(self, start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Each row from this line on, with its line number."""
        reader = csv.reader(self.lines[start:], delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                yield start + reader.line_num, [_clean(cell) for cell in cells]
        except csv.Error as error:
            raise self.error(start + reader.line_num, f"{error}. Save it as CSV again.") from error


def _known(ours: str) -> str:
    if parser_of(name := column_name(ours)) or setting_in(name):
        return name
    raise TableError(
        f"{ours!r} is not one of our columns. Before the =, --column and --label take a name such as "
        "dataset, size, rule, seed, step, val_loss or best_val_loss."
    )


def _text(path: Path) -> str:
    try:
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors="replace")[0]
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error.strerror}. Give the path of a CSV file.") from error
    if "\0" in text:
        raise TableError(
            f"{path} is a workbook, an archive or text in another encoding. Save it as CSV in UTF-8."
        )
    return text


def _clean(cell: str) -> str:
    cell = cell.strip().strip(INVISIBLE).strip()
    return cell[1:] if cell.startswith("'") and escape_formula(cell[1:]) == cell else cell
