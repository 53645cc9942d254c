"""The table of data formats, and the documents that the files of each hold."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from harness.data import rows, texts
from harness.data.files import LONGEST_DOCUMENT, Reading, Record, is_compressed, refuse_lfs_pointer, too_long
from harness.errors import InputError

# From this many text files on, each is taken for one document. Of fewer documents, too few would be held out.
MANY_FILES = 30
_COMPRESSION_RATIO = 3
_TINYSTORIES_FIELDS = {"story", "instruction", "summary"}


def _read_tokens(path: Path, _: Reading) -> Iterator[Record]:
    from harness.data import pretokenised  # It loads NumPy, which `plan` and `status` do without.

    return pretokenised.read(path)


class Format(NamedTuple):
    endings: tuple[str, ...]
    read: Callable[[Path, Reading], Iterator[Record]]
    text_per_byte: float = 1  # This serves only to estimate disk space.


FORMATS = {
    "json": Format((".jsonl", ".ndjson", ".json"), rows.read_json),
    "parquet": Format((".parquet",), rows.read_parquet, 1.7),
    "arrow": Format((".arrow",), rows.read_arrow),
    "csv": Format((".csv", ".tsv"), rows.read_csv),
    "text": Format(texts.TEXT_ENDINGS, texts.read_text),
    "archive": Format(texts.ARCHIVE_ENDINGS, texts.read_archive, 1.5),
    "tokens": Format((".bin", ".npy"), _read_tokens, 2),
    "saved": Format((), rows.read_saved),  # A folder from `datasets`' save_to_disk.
}
ENDINGS = ", ".join(ending for kind in FORMATS.values() for ending in kind.endings)
ENDINGS += ", also with .gz, .bz2, .xz or .zst"


def format_by_name(path: PurePath) -> str | None:
    return next((name for name, kind in FORMATS.items() if texts.has_ending(path, kind.endings)), None)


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
        keys = rows.named(column, text)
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
