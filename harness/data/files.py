"""Opens a user's data file as bytes or as lines of text, and names the file and the line of any fault."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

import webencodings

from harness.errors import InputError

SEPARATOR = "<|endoftext|>"
# The most characters in one document or one line. This bounds the memory that tokenising takes.
LONGEST_DOCUMENT = 16_000_000
# What the decompressors raise on a damaged file.
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    "test": "test",
}

Splits = dict[str, list[Path]]


class Record(NamedTuple):
    """A row of a table, or a document."""

    where: str  # For error messages, such as "train.jsonl, line 7".
    content: Any  # A document's content is a string, or an array of GPT-2 tokens.
    closed: bool = True  # False for a passage that the next one continues, with no end-of-text between.


class Reading(NamedTuple):
    """What a reader must know beside the file."""

    column: str = "text"
    whole_files: bool = False  # A text file without separators is one document, and not many passages.


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


DECOMPRESSORS: Mapping[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def is_compressed(path: PurePath) -> bool:
    return path.suffix.lower() in DECOMPRESSORS


def uncompressed_name(path: PurePath) -> PurePath:
    return path.with_suffix("") if is_compressed(path) else path


def splits_in(name: str) -> set[str]:
    """The splits that the words of a name give."""
    return {SPLIT_WORDS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in SPLIT_WORDS}


def missing_shards(files: Iterable[Path]) -> int:
    """How many files are absent, by names such as train-00003-of-00080."""
    numbered = ((file, re.match(r"(.*?)-\d+-of-(\d+)", file.name)) for file in files)
    series = Counter((file.parent, match[1], int(match[2])) for file, match in numbered if match)
    return sum(max(0, total - present) for (_, _, total), present in series.items())


def decompressed(file: Any, name: PurePath) -> Any:
    return DECOMPRESSORS[name.suffix.lower()](file) if is_compressed(name) else file


def unreadable(where: object, error: object) -> InputError:
    return InputError(f"{where} cannot be read ({error}); copy it again")


def too_long(where: str) -> InputError:
    return InputError(f"{where}: a document may have {LONGEST_DOCUMENT:,} characters at most; split this one")


def refuse_lfs_pointer(path: Path) -> None:
    if path.is_dir():
        for shard in path.glob("*.arrow"):
            refuse_lfs_pointer(shard)
        return
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is only a Git LFS pointer to the data: run `git lfs pull` in its clone")


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield decompressed(file, path)
    except READ_ERRORS as error:
        raise unreadable(path, error) from None


def lines(path: Path, longest: int = LONGEST_DOCUMENT) -> Iterator[tuple[int, str]]:
    with open_bytes(path) as file:
        yield from lines_in(file, str(path), longest)


def lines_in(file: Any, name: str, longest: int = LONGEST_DOCUMENT) -> Iterator[tuple[int, str]]:
    """Yields numbered lines. Every kind of line ending becomes a newline, and a byte-order mark is dropped."""
    number = 0
    try:
        _, encoding = webencodings.decode(file.peek(3)[:3], "utf-8")
        text = io.TextIOWrapper(file, encoding.name, errors="surrogateescape")
        while line := text.readline(longest + 1):
            number += 1
            if len(line) > longest:
                raise InputError(f"{name}, line {number}: a line may have {longest:,} characters at most")
            if "\0" in line:
                raise InputError(f"{name}, line {number}: it holds a NUL byte; save the file as UTF-8 text")
            if not line.isascii():
                line.encode()  # This raises if the line held bytes that could not be decoded.
            yield number, line.removeprefix("\ufeff") if number == 1 else line
    except UnicodeError:
        raise InputError(
            f"{name}, line {max(1, number)}: this is not UTF-8; save the file as UTF-8"
        ) from None
    except READ_ERRORS as error:
        raise InputError(
            f"{name}, line {number + 1}: cannot be read ({error}); copy the file again"
        ) from None
