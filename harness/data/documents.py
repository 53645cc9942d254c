"""The documents in a data file, whatever its format."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.data.records import LONGEST_DOCUMENT, lines, open_bytes, records, too_long
from harness.data.sources import format_of
from harness.data.tokenizers import Tokens
from harness.data.vocabulary import GPT2_TOKENS
from harness.errors import InputError

SEPARATOR = "<|endoftext|>"
# Text without separators is cut into passages of about this length, so that some can be held out.
PASSAGE_CHARACTERS = 4000
_TOKEN_PASSAGE = 1 << 16


class Document(NamedTuple):
    where: str
    content: str | Tokens  # tokens are GPT-2's
    closed: bool = True  # False for a passage that the next one continues


def documents(path: Path, whole: bool = False) -> Iterator[Document]:
    """With `whole`, a plain text file is one document, however long."""
    kind = format_of(path)
    if kind == "tokens":
        return _from_tokens(path)
    if kind != "text":
        return (Document(where, _text_of(record, where)) for where, record in records(path))
    if whole or any(SEPARATOR in line for _, line in lines(path)):
        return _between_separators(path)
    return _passages(path)


def _text_of(record: Any, where: str) -> str:
    text = record
    if isinstance(record, dict):
        keys = [key for key in record if key.strip().lower() == "text"]
        if len(keys) != 1:
            problem = "several columns are" if keys else "no column is"
            raise InputError(f"{where}: {problem} named `text`; it has {', '.join(record) or 'none'}")
        text = record[keys[0]]
    if not isinstance(text, str):
        raise InputError(f"{where}: the text is {repr(text)[:40]}, not a string; mend or remove this row")
    if len(text) > LONGEST_DOCUMENT:
        raise too_long(where)
    return text


def _between_separators(path: Path) -> Iterator[Document]:
    parts: list[str] = []
    start, length = 1, 0
    for number, line in lines(path):
        *endings, rest = line.split(SEPARATOR)
        for ending in endings:
            if text := "".join([*parts, ending]).strip():
                yield Document(f"{path}, line {start}", text)
            parts, start, length = [], number, 0
        parts.append(rest)
        length += len(rest)
        if length > LONGEST_DOCUMENT:
            raise too_long(f"{path}, line {start}")
    if text := "".join(parts).strip():
        yield Document(f"{path}, line {start}", text)


def _passages(path: Path) -> Iterator[Document]:
    """One long text. Each cut comes right before white space, where the BPE would cut as well."""
    text, start = "", 1
    for number, line in lines(path):
        if line.strip() and len(text) >= PASSAGE_CHARACTERS and (passage := text.rstrip()):
            yield Document(f"{path}, line {start}", passage, closed=False)
            text, start = text[len(passage) :], number
        text += line if text else line.lstrip()
    if text := text.rstrip():
        yield Document(f"{path}, line {start}", text)


def _from_tokens(path: Path) -> Iterator[Document]:
    """nanoGPT's files: GPT-2 tokens as 16-bit numbers, each document followed by an end-of-text."""
    if path.with_name("meta.pkl").exists():
        raise InputError(
            f"{path} has a meta.pkl beside it, so its tokens are not GPT-2's: pass the text instead"
        )
    rest, offset = np.empty(0, np.uint16), 0
    with open_bytes(path) as file:
        while data := file.read(2 * _TOKEN_PASSAGE):
            where = f"{path}, from token {offset:,}"
            if len(data) % 2 or (tokens := np.frombuffer(data, "<u2")).max() >= GPT2_TOKENS:
                raise InputError(f"{where}: these are not GPT-2 tokens of 16 bits, as nanoGPT writes them")
            offset += len(tokens)
            tokens = np.concatenate([rest, tokens])
            *whole, rest = np.split(tokens, np.flatnonzero(tokens == GPT2_TOKENS - 1) + 1)
            yield from (Document(where, document[:-1]) for document in whole)
            if len(rest) >= _TOKEN_PASSAGE:
                yield Document(where, rest, closed=False)
                rest = rest[:0]
    if len(rest):
        yield Document(f"{path}, at its end", rest, closed=False)
