"""Readers of the formats that have rows and columns: JSON, CSV, Parquet, Arrow and saved `datasets` folders."""

import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.data.files import LONGEST_DOCUMENT, Reading, Record, lines, open_bytes, too_long, unreadable
from harness.errors import InputError

# A JSON array is parsed at once. Each shard of TinyStories is one, on a single line.
LARGEST_JSON = 500_000_000
_CSV_HEADER_WITHIN_LINES = 20
_BATCH_ROWS = 1000


def named(name: str, keys: Iterable[str]) -> list[str]:
    """The columns that have this name, in any letter case."""
    return [key for key in keys if key.strip().lower() == name.lower()]


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}"
        raise InputError(f"{where}: not JSON ({error.msg}); each line must hold one whole record") from None


def _parse_to_the_end(path: Path, first_line: int, line: str, rest: Iterator[tuple[int, str]]) -> Any:
    text = io.StringIO()
    for _, part in itertools.chain([(first_line, line)], rest):
        text.write(part)
        if text.tell() > LARGEST_JSON:
            raise InputError(f"{path} is one JSON value, too large to read at once: save it as JSON Lines")
    return _parse_json(text.getvalue(), path, first_line)


def _wrong_shape(path: Path, value: dict[str, Any]) -> InputError:
    lists = [key for key, field in value.items() if isinstance(field, list)]
    example = f", as `jq -c '.[{json.dumps(lists[0])}][]'` prints them" if len(lists) == 1 else ""
    return InputError(
        f"{path} is one JSON object, with the fields {', '.join(itertools.islice(value, 10))}: save its records "
        f"as an array, or as JSON Lines{example}"
    )


def read_json(path: Path, reading: Reading) -> Iterator[Record]:
    """Reads JSON Lines, one array of records, or one record."""
    rest = lines(path, LARGEST_JSON)
    is_first = True
    for number, line in rest:
        line = line.lstrip("\ufeff")  # Concatenated files keep their byte-order marks.
        if is_first and (line.lstrip().startswith("[") or line.strip() == "{"):
            value = _parse_to_the_end(path, number, line, rest)
            if isinstance(value, list):
                yield from (Record(f"{path}, item {index}", item) for index, item in enumerate(value, 1))
            elif named(reading.column, value):
                yield Record(str(path), value)
            else:
                raise _wrong_shape(path, value)
        elif len(line) > LONGEST_DOCUMENT:
            raise too_long(f"{path}, line {number}")
        elif line.strip():
            is_first = False
            yield Record(f"{path}, line {number}", _parse_json(line, path, number))


class _OneColumn(csv.excel):
    delimiter = "\x1f"  # An unused character keeps unquoted commas in the text.


def _csv_header(path: Path, column: str) -> tuple[int, list[str], type[csv.Dialect]]:
    """Finds the line, the names and the dialect of the first row that names the column. A title may stand above."""
    head = list(itertools.islice(lines(path), _CSV_HEADER_WITHIN_LINES))
    for number, line in head:
        with suppress(csv.Error):
            is_alone = named(column, [line.replace('"', "")])
            dialect = _OneColumn if is_alone else csv.Sniffer().sniff(line[:1000], ",;\t|")
            names = next(csv.reader([line], dialect, quotechar='"', skipinitialspace=True))
            if named(column, names):
                return number, names, dialect
    first = next((line.strip()[:80] for _, line in head if line.strip()), None)
    advice = "Name another with data.text_column, or put quotes around a name that holds a delimiter"
    found = f"its first line is {first!r}. {advice}" if first else "it is empty"
    raise InputError(f"{path}, line 1: no header names a column `{column}`; {found}")


def read_csv(path: Path, reading: Reading) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_DOCUMENT)
    header_line, names, dialect = _csv_header(path, reading.column)
    body = (line for number, line in lines(path) if number > header_line)
    # A header cannot show how its rows are quoted, so that is as in the standard.
    rows, start = csv.reader(body, dialect, quotechar='"', doublequote=True, strict=True), header_line + 1
    if len(named(reading.column, names)) > 1:
        raise InputError(f"{path}, line {header_line}: several columns are named `{reading.column}`")
    try:
        for cells in rows:
            where, start = f"{path}, line {start}", header_line + rows.line_num + 1
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{where}: {len(cells)} cells under {len(names)} names; put quotes around the text"
                )
            # Concatenated files repeat their header, and spreadsheets save blank rows. But "" is an empty document.
            if cells != names and (any(cell.strip() for cell in cells) or cells == [""]):
                yield Record(where, dict(zip(names, cells, strict=False)))
    except csv.Error as error:
        raise InputError(f"{path}, line {start}: {error}; check its quotes") from None


@contextmanager
def _arrow_errors(path: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise unreadable(path, error) from None


def _numbered_rows(path: Path, batches: Iterable[Any]) -> Iterator[Record]:
    # A file may be one large batch, of which only a slice at a time becomes Python objects.
    slices = (b.slice(start, _BATCH_ROWS) for b in batches for start in range(0, len(b), _BATCH_ROWS))
    rows = (row for part in slices for row in part.to_pylist())
    return (Record(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def read_parquet(path: Path, _: Reading) -> Iterator[Record]:
    from pyarrow import parquet

    # With a buffer and no read-ahead, pyarrow holds only a few pages of a row group in memory.
    with _arrow_errors(path), parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield from _numbered_rows(path, file.iter_batches(_BATCH_ROWS, use_threads=False))


def parquet_rows(path: Path) -> int:
    from pyarrow import parquet

    with _arrow_errors(path):
        return int(parquet.read_metadata(path).num_rows)


def read_arrow(path: Path, _: Reading) -> Iterator[Record]:
    """`datasets` writes Arrow's streaming format, and most other tools write its file format."""
    from pyarrow import ipc

    with open_bytes(path) as file, _arrow_errors(path):
        if file.peek(6).startswith(b"ARROW1"):
            reader = ipc.open_file(file)
            yield from _numbered_rows(path, map(reader.get_batch, range(reader.num_record_batches)))
        else:
            yield from _numbered_rows(path, ipc.open_stream(file))
            if file.read(1):  # Zeros, as an interrupted copy leaves them, look like the end of the stream.
                raise unreadable(path, "it goes on after its last row")


def read_saved(path: Path, _: Reading) -> Iterator[Record]:
    import datasets

    with _arrow_errors(path):
        rows = datasets.load_from_disk(str(path)).with_format("arrow")
        yield from _numbered_rows(path, rows.iter(_BATCH_ROWS))
