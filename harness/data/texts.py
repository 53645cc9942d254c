"""Readers of plain text, and of archives of text files such as OpenWebText's."""

import io
import re
import tarfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

from harness.data.files import (
    LONGEST_DOCUMENT,
    READ_ERRORS,
    Reading,
    Record,
    decompressed,
    lines,
    lines_in,
    open_bytes,
    splits_in,
    too_long,
    uncompressed_name,
    unreadable,
)
from harness.errors import InputError

SEPARATOR = "<|endoftext|>"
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
