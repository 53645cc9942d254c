"""The reader of each data format, and the documents that its files hold."""

import csv
import io
import itertools
import json
import re
import tarfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from harness.data.files import (
    LONGEST_DOCUMENT,
    READ_ERRORS,
    SEPARATOR,
    Reading,
    Record,
    decompressed,
    is_compressed,
    lines,
    lines_in,
    open_bytes,
    refuse_lfs_pointer,
    splits_in,
    too_long,
    uncompressed_name,
    unreadable,
)
from harness.errors import InputError

# A JSON array is parsed at once. Each shard of TinyStories is one, on a single line.
LARGEST_JSON = 500_000_000
_CSV_HEADER_WITHIN_LINES = 20
_BATCH_ROWS = 1000
TEXT_ENDINGS = (".txt", ".text")
# OpenWebText's inner archives have names such as urlsf_subset00-1_data.xz.
INNER_ARCHIVE = "_data.xz"
ARCHIVE_ENDINGS = (".tar", ".tgz", INNER_ARCHIVE)
# Text without separators is cut into passages of about this length, so that some can be held out.
PASSAGE_CHARACTERS = 4000
_HIDDEN_OR_DESCRIPTION = re.compile(r"(^|/)(\.[^./]|(readme|licen[cs]e)[/.])", re.IGNORECASE)
# macOS adds these files to the archives that it packs.
_ADDED_BY_MACOS = ("._", ".DS_Store")

Lines = Iterable[tuple[int, str]]
# From this many text files on, each is taken for one document. Of fewer documents, too few would be held out.
MANY_FILES = 30
_COMPRESSION_RATIO = 3
_TINYSTORIES_FIELDS = {"story", "instruction", "summary"}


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


def has_ending(path: PurePath, endings: tuple[str, ...]) -> bool:
    """Whether the name has one of the endings, with or without that of a compression after it."""
    return any(name.name.lower().endswith(endings) for name in (path, uncompressed_name(path)))


def _between_separators(name: str, numbered: Lines) -> Iterator[Record]:
    """A separator ends a document, even an empty one. Text without any is one document, even if it is empty."""
    parts: list[str] = []
    start, length, is_separated = 1, 0, False
    for number, line in numbered:
        *endings, rest = line.split(SEPARATOR)
        for ending in endings:
            yield Record(f"{name}, line {start}", "".join([*parts, ending]).strip())
            parts, start, length, is_separated = [], number, 0, True
        parts.append(rest)
        length += len(rest)
        if length > LONGEST_DOCUMENT:
            raise too_long(f"{name}, line {start}")
    if (text := "".join(parts).strip()) or not is_separated:
        yield Record(f"{name}, line {start}", text)


def _separated(name: str, read: Callable[[], Lines]) -> Iterator[Record]:
    """In a text that begins with a separator and does not end with one, a separator leads each document."""
    documents = _between_separators(name, read())
    first = next(documents)
    last_line = () if first.content else deque((line for _, line in read() if line.strip()), maxlen=1)
    if all(line.rstrip().endswith(SEPARATOR) for line in last_line):
        yield first
    yield from documents


def _passages(name: str, numbered: Lines) -> Iterator[Record]:
    """Cuts one long text into passages. Each cut is just before white space, where the BPE splits anyway."""
    text, start = "", 1
    for number, line in numbered:
        if line.strip() and len(text) >= PASSAGE_CHARACTERS and (passage := text.rstrip()):
            yield Record(f"{name}, line {start}", passage, closed=False)
            text, start = text[len(passage) :], number
        text += line if text else line.lstrip()
    yield Record(f"{name}, line {start}", text.rstrip())


def _is_continuous(path: Path, reading: Reading) -> bool:
    length = 0
    for _, line in lines(path):
        if SEPARATOR in line:
            return False
        length += len(line)
    return not reading.whole_files or length > LONGEST_DOCUMENT


def read_text(path: Path, reading: Reading) -> Iterator[Record]:
    if _is_continuous(path, reading):
        return _passages(str(path), lines(path))
    return _separated(str(path), lambda: lines(path))


def read_archive(path: Path, _: Reading) -> Iterator[Record]:
    """Each text file in a tar archive, or in the archives inside it, is one document."""
    with open_bytes(path) as file:
        yield from _members(file, str(path), splits_in(path.name) or {"train"})


def _members(file: Any, name: str, splits: set[str]) -> Iterator[Record]:
    """A member's name may give only one of `splits`, since the whole archive goes into one split."""
    try:
        with tarfile.open(fileobj=file, mode="r|", bufsize=tarfile.BLOCKSIZE) as archive:
            for member in archive:
                if not member.isdir() and not PurePath(member.name).name.startswith(_ADDED_BY_MACOS):
                    yield from _member(archive, member, f"{name}, {member.name}", splits)
        # tarfile takes a missing or damaged header for the end. The real end has a second block of zeros.
        if not (end := file.read(1 << 20)) or any(end):
            raise tarfile.ReadError("it is cut off or damaged")
    except (tarfile.TarError, *READ_ERRORS) as error:
        raise unreadable(name, error) from None


def _member(
    archive: tarfile.TarFile, member: tarfile.TarInfo, where: str, splits: set[str]
) -> Iterator[Record]:
    name = PurePath(member.name)
    is_data = member.isfile() and has_ending(name, TEXT_ENDINGS + ARCHIVE_ENDINGS)
    if not is_data or _HIDDEN_OR_DESCRIPTION.search(member.name) or splits_in(member.name) - splits:
        raise InputError(
            f"{where}: an archive may hold only text files of one split. Unpack it, and pass the folder"
        )
    content = decompressed(archive.extractfile(member), name)
    if has_ending(name, ARCHIVE_ENDINGS):
        return _members(content, where, splits)
    # A member of a stream cannot be read as text in place. No character takes more than 4 bytes.
    if len(data := content.read(4 * LONGEST_DOCUMENT + 1)) > 4 * LONGEST_DOCUMENT:
        raise too_long(where)
    return _separated(where, lambda: lines_in(io.BufferedReader(io.BytesIO(data)), where))


def _read_tokens(path: Path, _: Reading) -> Iterator[Record]:
    from harness.data import pretokenised  # It loads NumPy, which `plan` and `status` do without.

    return pretokenised.read(path)


class Format(NamedTuple):
    endings: tuple[str, ...]
    read: Callable[[Path, Reading], Iterator[Record]]
    text_per_byte: float = 1  # This serves only to estimate disk space.


FORMATS = {
    "json": Format((".jsonl", ".ndjson", ".json"), read_json),
    "parquet": Format((".parquet",), read_parquet, 1.7),
    "arrow": Format((".arrow",), read_arrow),
    "csv": Format((".csv", ".tsv"), read_csv),
    "text": Format(TEXT_ENDINGS, read_text),
    "archive": Format(ARCHIVE_ENDINGS, read_archive, 1.5),
    "tokens": Format((".bin", ".npy"), _read_tokens, 2),
    "saved": Format((), read_saved),  # A folder from `datasets`' save_to_disk.
}
ENDINGS = ", ".join(ending for kind in FORMATS.values() for ending in kind.endings)
ENDINGS += ", also with .gz, .bz2, .xz or .zst"


def format_by_name(path: PurePath) -> str | None:
    return next((name for name, kind in FORMATS.items() if has_ending(path, kind.endings)), None)


def format_of(path: Path) -> str | None:
    """A key of FORMATS, or None for anything else."""
    if path.is_dir():
        return "saved" if (path / "state.json").exists() else None
    return format_by_name(path)


def estimated_text_bytes(path: PurePath, size: float) -> float:
    ratio = _COMPRESSION_RATIO if is_compressed(path) else 1
    return size * ratio * FORMATS[format_by_name(path) or "saved"].text_per_byte


def records(path: Path, reading: Reading | None = None) -> Iterator[Record]:
    refuse_lfs_pointer(path)
    return FORMATS[str(format_of(path))].read(path, reading or Reading())


def documents(path: Path, reading: Reading | None = None) -> Iterator[Record]:
    reading = reading or Reading()
    if format_of(path) == "tokens":
        return records(path)
    return (row._replace(content=_text_of(row, reading.column)) for row in records(path, reading))


def split_documents(files: Sequence[Path], column: str = "text") -> Iterator[Record]:
    """The documents of one split, whose files all have the same format."""
    if format_of(files[0]) == "tokens":
        from harness.data import pretokenised

        return pretokenised.read_shards(files)
    reading = Reading(column, whole_files=len(files) >= MANY_FILES)
    return (document for file in files for document in documents(file, reading))


def _text_of(row: Record, column: str) -> str:
    text: Any = row.content
    if isinstance(text, dict):
        keys = named(column, text)
        if not keys and column == "text" and text.keys() >= _TINYSTORIES_FIELDS:
            keys = ["story"]
        if len(keys) != 1:
            problem = "several columns are" if keys else "no column is"
            raise InputError(
                f"{row.where}: {problem} named `{column}`; it has {', '.join(text) or 'none'}. Each record "
                "must hold one document, in the column that data.text_column names"
            )
        text = text[keys[0]]
    if not isinstance(text, str):
        raise InputError(f"{row.where}: the text is {repr(text)[:40]}, not a string; fix or remove this row")
    if len(text) > LONGEST_DOCUMENT:
        raise too_long(row.where)
    return text
