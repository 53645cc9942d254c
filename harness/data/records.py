"""Streams the rows of a data file as people have them, and names the file and line of any fault."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.data.sources import format_of
from harness.errors import InputError

# Characters in one document, or in one line. It bounds the memory that tokenising takes.
LONGEST_DOCUMENT = 16_000_000
_LARGEST_JSON_ARRAY = 200_000_000
_OPENERS: Mapping[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_HEADER_WITHIN = 20

# Where it stands (such as "train.jsonl, line 7"), and its content.
Record = tuple[str, Any]


def too_long(where: str) -> InputError:
    return InputError(f"{where}: a document may have {LONGEST_DOCUMENT:,} characters at most; split this one")


def open_bytes(path: Path) -> io.BufferedReader:
    file: io.BufferedReader = _OPENERS.get(path.suffix.lower(), open)(path, "rb")
    return file


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, with every kind of line ending read as a newline and no byte-order mark."""
    number = 0
    try:
        with open_bytes(path) as raw:
            encoding = "utf-16" if raw.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            while line := text.readline(LONGEST_DOCUMENT + 1):
                number += 1
                if len(line) > LONGEST_DOCUMENT:
                    raise too_long(f"{path}, line {number}")
                if "\0" in line:
                    raise InputError(
                        f"{path}, line {number}: it holds a NUL byte; save the file as UTF-8 text"
                    )
                if not line.isascii():
                    line.encode()  # fails on the bytes that could not be decoded
                yield number, line
    except UnicodeError:
        raise InputError(
            f"{path}, line {max(1, number)}: this is not UTF-8; save the file as UTF-8"
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"{path}, line {number + 1}: cannot be read ({error}); copy the file again"
        ) from None


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}"
        raise InputError(f"{where}: not JSON ({error.msg}); each line must hold one whole record") from None


def _json(path: Path) -> Iterator[Record]:
    rest = lines(path)
    is_first = True
    for number, line in rest:
        line = line.lstrip("\ufeff")  # files that were joined keep their marks
        if is_first and line.lstrip().startswith("["):
            yield from _json_array(path, itertools.chain([line], (more for _, more in rest)), number)
        elif line.strip():
            is_first = False
            yield f"{path}, line {number}", _parse(line, path, number)


def _json_array(path: Path, parts: Iterator[str], first_line: int) -> Iterator[Record]:
    text = io.StringIO()
    for part in parts:
        text.write(part)
        if text.tell() > _LARGEST_JSON_ARRAY:
            raise InputError(f"{path} is one JSON array, too large to read at once: save it as JSON Lines")
    for index, item in enumerate(_parse(text.getvalue(), path, first_line), 1):
        yield f"{path}, item {index}", item


def _csv_header(path: Path, column: str) -> tuple[int, str, bool, list[str]]:
    """Of the first row that names the column: its line, its separator, whether spaces follow, its names."""
    head = list(itertools.islice(lines(path), _HEADER_WITHIN))
    for number, line in head:
        for separator in ",;\t|":
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if column in (name.strip().lower() for name in names):
                # With one column nothing separates, so a comma that is not quoted is text.
                return number, separator if len(names) > 1 else "\x1f", f"{separator} " in line, names
    first = next((line.strip()[:80] for _, line in head if line.strip()), None)
    found = f"its first line is {first!r}" if first else "it is empty"
    raise InputError(f"{path}, line 1: no header names a column `{column}`; {found}")


def _csv(path: Path, column: str) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_DOCUMENT)
    header, separator, spaced, names = _csv_header(path, column)
    body = (line for number, line in lines(path) if number > header)
    rows = csv.reader(body, delimiter=separator, strict=True, skipinitialspace=spaced)
    start = header + 1
    try:
        for cells in rows:
            where, start = f"{path}, line {start}", header + rows.line_num + 1
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{where}: {len(cells)} cells under {len(names)} names; put quotes around the text"
                )
            if cells != names and any(cell.strip() for cell in cells):
                yield where, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {start}: {error}; check its quotes") from None


def _through_datasets(path: Path) -> Iterator[Record]:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would call home even for local files
    # `datasets` writes lock files even to stream, and the home folder may be read-only.
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if path.is_dir():
                rows = datasets.load_from_disk(str(path))
            else:
                # It reads names as patterns, so a plain name stands in for one with brackets in it.
                link = Path(scratch, "rows.parquet")
                link.symlink_to(path.resolve())
                rows = datasets.load_dataset(
                    "parquet",
                    data_files=str(link),
                    split="train",
                    streaming=True,
                    cache_dir=scratch,
                    batch_size=1000,
                )
                # One row group at a time: pyarrow reads ahead of a slow consumer without any limit.
                rows = rows.reshard()
            numbers = itertools.count(1)
            for batch in rows.iter(batch_size=1000):
                for values in zip(*batch.values(), strict=True):
                    yield f"{path}, row {next(numbers)}", dict(zip(batch, values, strict=True))
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read ({error}); copy it again") from None


def records(path: Path, column: str = "text") -> Iterator[Record]:
    """The rows of a JSON, CSV or Parquet file or a saved `datasets` folder. A CSV's header names `column`."""
    kind = format_of(path)
    if kind == "json":
        return _json(path)
    return _csv(path, column) if kind == "csv" else _through_datasets(path)
