"""Reads the documents in a user's files, with one reader for each format. A refusal names the file and the line."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import math
import re
import tarfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

import webencodings

from harness.data import SEPARATOR, Record
from harness.errors import InputError

# The most characters in one document or one line. This bounds the memory that tokenising takes.
LONGEST_DOCUMENT = 16_000_000
# A JSON array is parsed at once. Each shard of TinyStories is one, on a single line.
LARGEST_JSON = 500_000_000
# Text without separators is cut into passages of about this length, so that some can be held out.
PASSAGE_CHARACTERS = 4000
# From this many text files on, each is taken for one document. Of fewer documents, too few would be held out.
MANY_FILES = 30
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    "test": "test",
}
_CSV_HEADER_WITHIN_LINES = 20
_BATCH_ROWS = 1000
_COMPRESSION_RATIO = 3
_TINYSTORIES_FIELDS = {"story", "instruction", "summary"}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_HIDDEN_OR_DESCRIPTION = re.compile(r"(^|/)(\.[^./]|(readme|licen[cs]e)[/.])", re.IGNORECASE)
_ADDED_BY_MACOS = ("._", ".DS_Store")
# What the decompressors, tarfile and pyarrow raise on a damaged file.
_READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    NotImplementedError,
    zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
)

Lines = Iterator[tuple[int, str]]


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


_DECOMPRESSORS: Mapping[str, Callable[[IO[bytes]], Any]] = {
    **dict.fromkeys((".gz", ".tgz"), gzip.open),
    **dict.fromkeys((".zst", ".zstd"), _open_zstd),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def is_compressed(path: PurePath) -> bool:
    return path.suffix.lower() in _DECOMPRESSORS


def uncompressed_name(path: PurePath) -> PurePath:
    return path.with_suffix("") if is_compressed(path) else path


def _decompressed(file: Any, name: PurePath) -> Any:
    return _DECOMPRESSORS[name.suffix.lower()](file) if is_compressed(name) else file


def splits_in(name: str) -> set[str]:
    """The splits that the words of a name give."""
    return {SPLIT_WORDS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in SPLIT_WORDS}


def named(name: str, keys: Iterable[str]) -> list[str]:
    """The columns that have this name, in any letter case."""
    return [key for key in keys if key.strip().lower() == name.lower()]


def _too_long(where: str) -> InputError:
    return InputError(f"{where}: a document may have {LONGEST_DOCUMENT:,} characters at most; split this one")


def _lines(path: Path, longest: int = LONGEST_DOCUMENT, newline: str | None = None) -> Lines:
    with path.open("rb") as file:
        yield from _lines_in(_decompressed(file, path), str(path), longest, newline)


def _lines_in(file: Any, name: str, longest: int = LONGEST_DOCUMENT, newline: str | None = None) -> Lines:
    """Yields numbered lines, without a byte-order mark. `newline` is that of `open`."""
    _, encoding = webencodings.decode(file.peek(3)[:3], "utf-8")
    # The decoder reads ahead, so a strict one could not tell which line has the wrong byte.
    text, number = io.TextIOWrapper(file, encoding.name, "surrogateescape", newline), 1
    try:
        for number, line in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
            if len(line) > longest:
                raise InputError(f"{name}, line {number}: a line may have {longest:,} characters at most")
            if "\0" in line:
                raise InputError(f"{name}, line {number}: it holds a NUL byte; save the file as UTF-8 text")
            if not line.isascii():
                line.encode()  # This raises if the line held bytes that could not be decoded.
            yield number, line.removeprefix("\ufeff") if number == 1 else line
    except UnicodeError:
        raise InputError(f"{name}, line {number}: this is not UTF-8; save the file as UTF-8") from None


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}"
        raise InputError(f"{where}: not JSON ({error.msg}); each line must hold one whole record") from None


def _read_json(path: Path, _: str) -> Iterator[Record]:
    """Reads JSON Lines, one array of records, or one record."""
    # Concatenated files keep their byte-order marks.
    lines = ((number, line.lstrip("\ufeff")) for number, line in _lines(path, LARGEST_JSON))
    for index, (number, line) in enumerate((number, line) for number, line in lines if line.strip()):
        if index == 0 and (line.lstrip().startswith("[") or line.strip() == "{"):
            text = io.StringIO()
            for part in itertools.chain([line], (rest for _number, rest in lines)):
                if text.tell() + text.write(part) > LARGEST_JSON:
                    raise InputError(
                        f"{path} is one JSON value, too large to read at once: save it as JSON Lines"
                    )
            value = _parse_json(text.getvalue(), path, number)
            items = value if isinstance(value, list) else [value]
            yield from (Record(f"{path}, item {place}", item) for place, item in enumerate(items, 1))
        else:
            yield Record(f"{path}, line {number}", _parse_json(line, path, number))


class _OneColumn(csv.excel):
    delimiter = "\x1f"  # An unused character keeps unquoted commas in the text.


def _csv_header(path: Path, lines: Lines, column: str) -> tuple[int, str, list[str], type[csv.Dialect]]:
    """Reads up to the first row that names the column, since a title may stand above it."""
    first = ""
    for number, line in itertools.islice(lines, _CSV_HEADER_WITHIN_LINES):
        first = first or line.strip()[:80]
        with suppress(csv.Error):
            is_alone = named(column, [line.replace('"', "")])
            dialect = _OneColumn if is_alone else csv.Sniffer().sniff(line[:1000], ",;\t|")
            names = next(csv.reader([line], dialect, quotechar='"', skipinitialspace=True))
            if len(named(column, names)) > 1:
                raise InputError(f"{path}, line {number}: several columns are named `{column}`")
            if named(column, names):
                return number, line, names, dialect
    advice = "Name another with data.text_column, or put quotes around a name that holds a delimiter"
    found = f"its first line is {first!r}. {advice}" if first else "it is empty"
    raise InputError(f"{path}, line 1: no header names a column `{column}`; {found}")


def _read_csv(path: Path, column: str) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_DOCUMENT)
    lines = _lines(path, newline="")
    number, line, names, dialect = _csv_header(path, lines, column)
    ending, start = line[len(line.rstrip("\r\n")) :], number + 1
    body = (line := text for _, text in lines)  # This keeps `line` at the last line of each row.
    # A header cannot show how its rows are quoted, so that is as in the standard.
    rows = csv.reader(body, dialect, quotechar='"', doublequote=True, strict=True)
    try:
        for cells in rows:
            where, start = f"{path}, line {start}", number + rows.line_num + 1
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{where}: {len(cells)} cells under {len(names)} names; put quotes around the text"
                )
            # Concatenated files repeat their header, and spreadsheets save blank rows. But "" is an empty document.
            if cells != names and (any(cell.strip() for cell in cells) or (len(cells) == 1 and '"' in line)):
                # A program that saves the rows with other line endings changes those inside the cells too.
                ending = line[len(line.rstrip("\r\n")) :] or ending
                texts = (cell.replace(ending, "\n") for cell in cells)
                yield Record(where, dict(zip(names, texts, strict=False)))
    except csv.Error as error:
        raise InputError(f"{path}, line {start}: {error}; check its quotes") from None


def _numbered_rows(path: Path, batches: Iterable[Any]) -> Iterator[Record]:
    # A file may be one large batch, of which only a slice at a time becomes Python objects.
    slices = (b.slice(start, _BATCH_ROWS) for b in batches for start in range(0, len(b), _BATCH_ROWS))
    rows = (row for part in slices for row in part.to_pylist())
    return (Record(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _read_parquet(path: Path, _: str) -> Iterator[Record]:
    from pyarrow import parquet

    # With a buffer and no read-ahead, pyarrow holds only a few pages of a row group in memory.
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield from _numbered_rows(path, file.iter_batches(_BATCH_ROWS, use_threads=False))


def _read_arrow(path: Path, _: str) -> Iterator[Record]:
    """`datasets` writes Arrow's streaming format, and most other tools write its file format."""
    from pyarrow import ipc

    with path.open("rb") as packed, _decompressed(packed, path) as file:
        if file.peek(6).startswith(b"ARROW1"):
            reader = ipc.open_file(file)
            yield from _numbered_rows(path, map(reader.get_batch, range(reader.num_record_batches)))
        else:
            yield from _numbered_rows(path, ipc.open_stream(file))
            if file.read(1):  # Zeros, as an interrupted copy leaves them, look like the end of the stream.
                raise ValueError("it goes on after its last row")


def _read_saved(path: Path, _: str) -> Iterator[Record]:
    import datasets

    return _numbered_rows(path, datasets.load_from_disk(str(path)).with_format("arrow").iter(_BATCH_ROWS))


def _read_text(name: str, read: Callable[[], Lines], is_one_document: bool) -> Iterator[Record]:
    length = 0
    for _, line in read():
        if SEPARATOR in line:
            return _separated(name, read)
        length += len(line)
    stays_whole = is_one_document and length <= LONGEST_DOCUMENT
    return _passages(name, read(), math.inf if stays_whole else PASSAGE_CHARACTERS)


def _between_separators(name: str, lines: Lines) -> Iterator[Record]:
    """A separator ends a document, even an empty one. White space beside it cannot be told from layout."""
    parts: list[str] = []
    start, length = 1, 0
    for number, line in lines:
        *endings, rest = line.split(SEPARATOR)
        for ending in endings:
            yield Record(f"{name}, line {start}", "".join([*parts, ending]).strip())
            parts, start, length = [], number, 0
        parts.append(rest)
        length += len(rest)
        if length > LONGEST_DOCUMENT:
            raise _too_long(f"{name}, line {start}")
    if text := "".join(parts).strip():
        yield Record(f"{name}, line {start}", text)


def _separated(name: str, read: Callable[[], Lines]) -> Iterator[Record]:
    """In a text that begins with a separator and does not end with one, a separator leads each document."""
    documents = _between_separators(name, read())
    first = next(documents)
    last_line = () if first.content else deque((line for _, line in read() if line.strip()), maxlen=1)
    if all(line.rstrip().endswith(SEPARATOR) for line in last_line):
        yield first
    yield from documents


def _passages(name: str, lines: Lines, characters: float) -> Iterator[Record]:
    """Cuts one text into passages. Each cut is just before white space, where the BPE splits anyway.

    Blank lines around the text and its last line ending are dropped, because editors add them.
    """
    text, start = "", 1
    for number, line in itertools.dropwhile(lambda numbered: not numbered[1].strip(), lines):
        if line.strip() and len(text) >= characters and (passage := text.rstrip()):
            yield Record(f"{name}, line {start}", passage, closed=False)
            text, start = text[len(passage) :], number
        text += line
    passage = text.rstrip()
    yield Record(f"{name}, line {start}", passage + text[len(passage) :].partition("\n")[0])


def _read_archive(path: Path, _: str) -> Iterator[Record]:
    with path.open("rb") as file:
        yield from _members(_decompressed(file, path), str(path), splits_in(path.name) or {"train"})


def _members(file: Any, name: str, splits: set[str]) -> Iterator[Record]:
    """Each text file in a tar archive, or in the archives inside it, is one document of the archive's split."""
    with tarfile.open(fileobj=file, mode="r|", bufsize=tarfile.BLOCKSIZE) as archive:
        for member in archive:
            path, where = PurePath(member.name), f"{name}, {member.name}"
            if member.isdir() or path.name.startswith(_ADDED_BY_MACOS):
                continue
            is_data = (kind := format_by_name(path)) in ("text", "archive") and member.isfile()
            if not is_data or _HIDDEN_OR_DESCRIPTION.search(member.name) or splits_in(member.name) - splits:
                raise InputError(
                    f"{where}: an archive may hold only text of one split. Unpack it, and pass the folder"
                )
            content = _decompressed(archive.extractfile(member), path)
            yield from _text_member(content, where) if kind == "text" else _members(content, where, splits)
    # tarfile takes a missing or damaged header for the end. The real end has a second block of zeros.
    if not (end := file.read(1 << 20)) or any(end):
        raise tarfile.ReadError("it is cut off or damaged")


def _text_member(file: IO[bytes], where: str) -> Iterator[Record]:
    # A member of a stream can be read only once. No character takes more than 4 bytes.
    if len(data := file.read(4 * LONGEST_DOCUMENT + 1)) > 4 * LONGEST_DOCUMENT:
        raise _too_long(where)
    return _read_text(where, lambda: _lines_in(io.BufferedReader(io.BytesIO(data)), where), True)


class Format(NamedTuple):
    endings: tuple[str, ...]
    # It gets the text's column. Text and token files have none, as their split decides how they are read.
    read: Callable[[Path, str], Iterator[Record]] | None
    text_per_byte: float = 1  # This serves only to estimate disk space.


FORMATS = {
    "json": Format((".jsonl", ".ndjson", ".json"), _read_json),
    "parquet": Format((".parquet",), _read_parquet, 1.7),
    "arrow": Format((".arrow",), _read_arrow),
    "csv": Format((".csv", ".tsv"), _read_csv),
    "text": Format((".txt", ".text"), None),
    # OpenWebText's inner archives have names such as urlsf_subset00-1_data.xz.
    "archive": Format((".tar", ".tgz", "_data.xz"), _read_archive, 1.5),
    "tokens": Format((".bin", ".npy"), None, 2),
    "saved": Format((), _read_saved),  # A folder from `datasets`' save_to_disk.
}
ENDINGS = ", ".join(ending for kind in FORMATS.values() for ending in kind.endings)
ENDINGS += ", also with .gz, .bz2, .xz or .zst"


def format_by_name(path: PurePath) -> str | None:
    names = path.name.lower(), uncompressed_name(path).name.lower()
    return next((key for key, kind in FORMATS.items() if any(n.endswith(kind.endings) for n in names)), None)


def format_of(path: Path) -> str | None:
    """A key of FORMATS, or None for anything else."""
    if path.is_dir():
        return "saved" if (path / "state.json").exists() else None
    return format_by_name(path)


def estimated_text_bytes(path: PurePath, size: float) -> float:
    ratio = _COMPRESSION_RATIO if is_compressed(path) else 1
    return size * ratio * FORMATS[format_by_name(path) or "saved"].text_per_byte


def refuse_lfs_pointer(path: Path) -> None:
    for shard in path.glob("*.arrow") if path.is_dir() else [path]:
        with shard.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(
                    f"{shard} is only a Git LFS pointer to the data: run `git lfs pull` in its clone"
                )


def records(path: Path, column: str = "text", is_one_document: bool = False) -> Iterator[Record]:
    """The rows of a table, or the documents of a text file or an archive."""
    refuse_lfs_pointer(path)
    try:
        if read := FORMATS[str(format_of(path))].read:
            yield from read(path, column)
        else:
            yield from _read_text(str(path), lambda: _lines(path), is_one_document)
    except _READ_ERRORS as error:
        raise InputError(f"{path} cannot be read ({error}); copy it again") from None


def split_documents(files: Sequence[Path], column: str = "text") -> Iterator[Record]:
    """The documents of one split, whose files all have the same format."""
    if format_of(files[0]) == "tokens":
        from harness.data.pretokenised import read_shards  # It loads NumPy, which `status` does without.

        return read_shards(files)
    rows = (row for file in files for row in records(file, column, len(files) >= MANY_FILES))
    return (row._replace(content=_text_of(row, column)) for row in rows)


def _text_of(row: Record, column: str) -> str:
    text: Any = row.content
    if isinstance(text, dict):
        keys = named(column, text)
        if not keys and column == "text" and text.keys() >= _TINYSTORIES_FIELDS:
            keys = ["story"]
        if len(keys) != 1:
            problem = "several columns are" if keys else "no column is"
            raise InputError(
                f"{row.where}: {problem} named `{column}`; it has {', '.join(itertools.islice(text, 20)) or 'none'}. "
                "Each row, line or item of an array must hold one document, in the column that data.text_column names"
            )
        text = text[keys[0]]
    if not isinstance(text, str):
        raise InputError(f"{row.where}: the text is {repr(text)[:40]}, not a string; fix or remove this row")
    if len(text) > LONGEST_DOCUMENT:
        raise _too_long(row.where)
    return text
