"""Find the table in a text file, however a person or a spreadsheet saved it."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from paper_tables.errors import TableError

SEPARATORS = (",", ";", "\t", "|", " ")
# A spreadsheet would run text that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
INVISIBLE = "\u200b\u200e\u200f\u202a\u202c\u2060\ufeff"  # These come along when text is pasted.
Row = tuple[int, list[str]]  # Its line number, and its cells.


def as_text(cell: str) -> str:
    """Guard a cell against being run as a formula. `read_sheet` takes the guard off again."""
    return f"'{cell}" if cell.lstrip("'").startswith(FORMULA_STARTS) else cell


def read_sheet(
    path: Path, column_name: Callable[[str], str], required: Collection[str]
) -> dict[int, dict[str, str]]:
    """The rows under the first line that names all `required` columns, keyed by line number."""
    text = _decode(path)
    fewest_lacking = list(required)
    for separator in SEPARATORS:
        rows = _split(path, text, separator)
        for line, cells in rows:
            header = [column_name(cell) for cell in cells]
            lacking = [name for name in required if name not in header]
            if not lacking:
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise TableError(f"{path}, row {line}: two columns mean {twice[0]}. Keep one.")
                body = [row for row in rows if [column_name(cell) for cell in row[1]] != header]
                return dict(_records(path, header, body))
            fewest_lacking = min(fewest_lacking, lacking, key=len)
    raise TableError(
        f"{path}: no header row has the column{'s' * (len(fewest_lacking) > 1)} {', '.join(fewest_lacking)}. "
        f"Start the table with a row like: {','.join(required)},best_val_loss"
    )


def _decode(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error.strerror}. Give the path of a CSV file.") from error
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise TableError(f"{path} is a workbook or an archive, not text. Save the sheet as CSV.")
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return raw.decode("utf-32", errors="replace")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    if b"\0" in raw[:2]:
        return raw.decode("utf-16-be" if raw[0] == 0 else "utf-16-le", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")  # What Excel writes on Windows.


def _split(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [_clean(cell) for cell in cells]
    except csv.Error as error:
        raise TableError(f"{path}, row {reader.line_num}: {error}. Save the table as CSV again.") from error


def _clean(cell: str) -> str:
    cell = cell.strip().strip(INVISIBLE).strip()
    return cell[1:] if cell.startswith("'") and as_text(cell[1:]) == cell else cell


def _records(path: Path, header: list[str], rows: list[Row]) -> Iterator[tuple[int, dict[str, str]]]:
    width = max(index for index, name in enumerate(header) if name) + 1
    row_starts = {next(filter(None, cells)) for _, cells in rows if sum(map(bool, cells)) > 1}
    for line, cells in rows:
        filled = [cell for cell in cells if cell]
        if all(re.fullmatch(r"[-=:+ \x1a]+", cell) for cell in filled) or filled[0].startswith("#"):
            continue  # An empty row, a ruled line or a comment.
        if len(filled) == 1:
            if filled[0] in row_starts or len(re.split(r"[;\t|]|,(?! )", filled[0])) >= width:
                raise TableError(
                    f"{path}, row {line}: {filled[0]!r} fills only one cell. "
                    "Give every column, with the header's separator."
                )
            continue  # A footnote.
        if any(cells[width:]):
            raise TableError(
                f"{path}, row {line}: more cells than the header has names. "
                "Name every column; if a number has a decimal comma, quote it or use a point."
            )
        padded = cells + [""] * width
        yield line, {name: cell for name, cell in zip(header, padded, strict=False) if name}
