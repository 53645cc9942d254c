"""Streams the rows and documents of a data file in any format, and names the file and line of any fault."""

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
from typing import Any, NamedTuple

import numpy as np

from harness.data.sources import format_of
from harness.data.tokenizers import Tokens
from harness.errors import InputError
from harness.spec import GPT2_TOKENS
from harness.storage import text_encoding

SEPARATOR = "<|endoftext|>"
# The most characters in one document or one line. This bounds the memory that tokenising takes.
LONGEST_DOCUMENT = 16_000_000
# Text without separators is cut into passages of about this length, so that some can be held out.
PASSAGE_CHARACTERS = 4000
_PASSAGE_TOKENS = 1 << 16
_LARGEST_JSON_ARRAY = 200_000_000
_CSV_HEADER_WITHIN_LINES = 20
_OPENERS: Mapping[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class Record(NamedTuple):
    where: str  # For error messages, such as "train.jsonl, line 7".
    content: Any


class Document(NamedTuple):
    where: str
    content: str | Tokens  # Tokens are always GPT-2's.
    closed: bool = True  # False for a passage that the next one continues, with no end-of-text between.


class _CsvHeader(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    space_after_delimiter: bool


def documents(path: Path, whole: bool = False) -> Iterator[Document]:
    """With `whole`, a text file without separators is one document instead of many passages."""
    kind = format_of(path)
    if kind == "tokens":
        return _from_tokens(path)
    if kind != "text":
        return (Document(where, _text_of(record, where)) for where, record in records(path))
    if whole or any(SEPARATOR in line for _, line in _lines(path)):
        return _between_separators(path)
    return _passages(path)


def records(path: Path) -> Iterator[Record]:
    """The rows of a JSON, CSV or Parquet file, or of a folder saved by `datasets`."""
    readers = {"json": _json, "csv": _csv, "parquet": _through_datasets, "saved": _through_datasets}
    return readers[str(format_of(path))](path)


def _too_long(where: str) -> InputError:
    return InputError(f"{where}: a document may have {LONGEST_DOCUMENT:,} characters at most; split this one")


def _open_bytes(path: Path) -> io.BufferedReader:
    file: io.BufferedReader = _OPENERS.get(path.suffix.lower(), open)(path, "rb")
    return file


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields numbered lines. Every kind of line ending becomes a newline, and a byte-order mark is dropped."""
    number = 0
    try:
        with _open_bytes(path) as raw:
            text = io.TextIOWrapper(raw, text_encoding(raw.peek(2)), errors="surrogateescape")
            while line := text.readline(LONGEST_DOCUMENT + 1):
                number += 1
                if len(line) > LONGEST_DOCUMENT:
                    raise _too_long(f"{path}, line {number}")
                if "\0" in line:
                    raise InputError(
                        f"{path}, line {number}: it holds a NUL byte; save the file as UTF-8 text"
                    )
                if not line.isascii():
                    line.encode()  # This raises if the line held bytes that could not be decoded.
                yield number, line
    except UnicodeError:
        raise InputError(
            f"{path}, line {max(1, number)}: this is not UTF-8; save the file as UTF-8"
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"{path}, line {number + 1}: cannot be read ({error}); copy the file again"
        ) from None


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}"
        raise InputError(f"{where}: not JSON ({error.msg}); each line must hold one whole record") from None


def _json(path: Path) -> Iterator[Record]:
    rest = _lines(path)
    is_first = True
    for number, line in rest:
        line = line.lstrip("\ufeff")  # Concatenated files keep their byte-order marks.
        if is_first and line.lstrip().startswith("["):
            yield from _json_array(path, itertools.chain([line], (more for _, more in rest)), number)
        elif line.strip():
            is_first = False
            yield Record(f"{path}, line {number}", _parse_json(line, path, number))


def _json_array(path: Path, parts: Iterator[str], first_line: int) -> Iterator[Record]:
    text = io.StringIO()
    for part in parts:
        text.write(part)
        if text.tell() > _LARGEST_JSON_ARRAY:
            raise InputError(f"{path} is one JSON array, too large to read at once: save it as JSON Lines")
    for index, item in enumerate(_parse_json(text.getvalue(), path, first_line), 1):
        yield Record(f"{path}, item {index}", item)


def _csv_header(path: Path) -> _CsvHeader:
    """Finds the first row that names a `text` column under some delimiter. A title may stand above it."""
    head = list(itertools.islice(_lines(path), _CSV_HEADER_WITHIN_LINES))
    for number, line in head:
        for delimiter in ",;\t|":
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if "text" in (name.strip().lower() for name in names):
                # A single column needs no delimiter. An unused character keeps unquoted commas in the text.
                return _CsvHeader(
                    number, names, delimiter if len(names) > 1 else "\x1f", f"{delimiter} " in line
                )
    first = next((line.strip()[:80] for _, line in head if line.strip()), None)
    found = f"its first line is {first!r}" if first else "it is empty"
    raise InputError(f"{path}, line 1: no header names a column `text`; {found}")


def _csv(path: Path) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_DOCUMENT)
    header = _csv_header(path)
    body = (line for number, line in _lines(path) if number > header.line)
    rows = csv.reader(
        body, delimiter=header.delimiter, strict=True, skipinitialspace=header.space_after_delimiter
    )
    names, start = header.names, header.line + 1
    try:
        for cells in rows:
            where, start = f"{path}, line {start}", header.line + rows.line_num + 1
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{where}: {len(cells)} cells under {len(names)} names; put quotes around the text"
                )
            # Files that were concatenated repeat their header.
            if cells != names and any(cell.strip() for cell in cells):
                yield Record(where, dict(zip(names, cells, strict=False)))
    except csv.Error as error:
        raise InputError(f"{path}, line {start}: {error}; check its quotes") from None


def _through_datasets(path: Path) -> Iterator[Record]:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report even local loads.
    # `datasets` writes lock files even to stream, and the home folder may be read-only.
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if path.is_dir():
                rows = datasets.load_from_disk(str(path))
            else:
                # `datasets` takes a file name for a glob pattern, so we give it a link with a plain name.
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
                # Resharding reads one row group at a time. Otherwise pyarrow reads ahead without limit.
                rows = rows.reshard()
            numbers = itertools.count(1)
            for batch in rows.iter(batch_size=1000):
                for values in zip(*batch.values(), strict=True):
                    yield Record(f"{path}, row {next(numbers)}", dict(zip(batch, values, strict=True)))
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read ({error}); copy it again") from None


def _text_of(record: Any, where: str) -> str:
    text = record
    if isinstance(record, dict):
        keys = [key for key in record if key.strip().lower() == "text"]
        if len(keys) != 1:
            problem = "several columns are" if keys else "no column is"
            raise InputError(f"{where}: {problem} named `text`; it has {', '.join(record) or 'none'}")
        text = record[keys[0]]
    if not isinstance(text, str):
        raise InputError(f"{where}: the text is {repr(text)[:40]}, not a string; fix or remove this row")
    if len(text) > LONGEST_DOCUMENT:
        raise _too_long(where)
    return text


def _between_separators(path: Path) -> Iterator[Document]:
    parts: list[str] = []
    start, length = 1, 0
    for number, line in _lines(path):
        *endings, rest = line.split(SEPARATOR)
        for ending in endings:
            if text := "".join([*parts, ending]).strip():
                yield Document(f"{path}, line {start}", text)
            parts, start, length = [], number, 0
        parts.append(rest)
        length += len(rest)
        if length > LONGEST_DOCUMENT:
            raise _too_long(f"{path}, line {start}")
    if text := "".join(parts).strip():
        yield Document(f"{path}, line {start}", text)


def _passages(path: Path) -> Iterator[Document]:
    """Cuts one long text into passages. Each cut is just before white space, where the BPE splits anyway."""
    text, start = "", 1
    for number, line in _lines(path):
        if line.strip() and len(text) >= PASSAGE_CHARACTERS and (passage := text.rstrip()):
            yield Document(f"{path}, line {start}", passage, closed=False)
            text, start = text[len(passage) :], number
        text += line if text else line.lstrip()
    if text := text.rstrip():
        yield Document(f"{path}, line {start}", text)


def _from_tokens(path: Path) -> Iterator[Document]:
    """Reads nanoGPT's files, which hold 16-bit GPT-2 tokens with an end-of-text after each document."""
    if path.with_name("meta.pkl").exists():
        raise InputError(
            f"{path} has a meta.pkl beside it, so its tokens are not GPT-2's: pass the text instead"
        )
    rest, offset = np.empty(0, np.uint16), 0
    with _open_bytes(path) as file:
        while data := file.read(2 * _PASSAGE_TOKENS):
            where = f"{path}, from token {offset:,}"
            if len(data) % 2 or (tokens := np.frombuffer(data, "<u2")).max() >= GPT2_TOKENS:
                raise InputError(f"{where}: these are not GPT-2 tokens of 16 bits, as nanoGPT writes them")
            offset += len(tokens)
            tokens = np.concatenate([rest, tokens])
            *whole, rest = np.split(tokens, np.flatnonzero(tokens == GPT2_TOKENS - 1) + 1)
            yield from (Document(where, document[:-1]) for document in whole)
            if len(rest) >= _PASSAGE_TOKENS:
                yield Document(where, rest, closed=False)
                rest = rest[:0]
    if len(rest):
        yield Document(f"{path}, at its end", rest, closed=False)
