"""Cuts a user's text into blocks of tokens, to score a model on."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from harness.data import hub
from harness.data.documents import ENDINGS, format_of, split_documents
from harness.data.preparation import DocumentEncoder
from harness.data.pretokenised import require_gpt2_tokens
from harness.data.sources import HubPath, Source, absolute, find_files
from harness.data.tokenizers import Tokenizer, Tokens, load_tokenizer
from harness.data.tokens import validation_blocks
from harness.errors import InputError
from harness.terminal import notice

_SHOWN_FILES = 10


def _local_files(path: Path) -> Iterator[list[Path]]:
    """Yields every file of every split, in groups of one format."""
    found = find_files(absolute(path))
    notice(found.notices(_SHOWN_FILES))
    if not found.splits:
        raise InputError(f"{path} holds no text to score: a file's name must end in one of {ENDINGS}")
    if len(found.splits) > 1:
        notice([f"{path} has several splits, and all are scored: {found.listed(found.used(), _SHOWN_FILES)}"])
    for files in found.splits.values():
        yield from (list(group) for _, group in itertools.groupby(files, format_of))


def _hub_files(address: HubPath) -> Iterator[list[Path]]:
    """Yields the files of one split. Each is downloaded only when the scored text reaches it."""
    address.resolve("loss")
    found = address.files()
    dataset = address.dataset(found)
    split = next((split for split in ("validation", "test", "train") if split in dataset.files), None)
    if split is None:
        raise InputError(f"{address} holds no text to score: a file's name must end in one of {ENDINGS}")
    notice([*found.notices(_SHOWN_FILES), f"the {split} split of {address.pinned()} is scored"])
    return ([file] for file in hub.shards("loss", dataset, split))


def _tokens(source: Source, tokenizer: Tokenizer, column: str) -> Iterator[Tokens]:
    encode = DocumentEncoder(tokenizer)
    for files in _hub_files(source) if isinstance(source, HubPath) else _local_files(source):
        if format_of(files[0]) == "tokens":
            require_gpt2_tokens(files, load_tokenizer("gpt2"))
        for document in split_documents(files, column):
            yield from encode(document)


def text_blocks(
    source: Source, tokenizer: Tokenizer, context: int, limit: int | None, column: str = "text"
) -> Tokens:
    """The blocks are in file order. With a limit, it reads only as much text as those need."""
    parts, count = [], 0
    for part in _tokens(source, tokenizer, column):
        parts.append(part)
        count += len(part)
        if limit and count > limit * context:
            count = limit * context + 1
            break
    if count <= context:
        raise InputError(f"{source} is too short: it has {count} tokens, and one block needs {context + 1}")
    return validation_blocks(np.concatenate(parts)[:count], context, count)
