"""Reads GPT-2 tokens that other tools wrote, such as nanoGPT and llm.c, and checks that they are GPT-2's."""

import io
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.data.files import Record, open_bytes, unreadable
from harness.data.tokenizers import Tokenizer, Tokens
from harness.errors import InputError
from harness.spec import GPT2_TOKENS

END_OF_TEXT = GPT2_TOKENS - 1
_PASSAGE_TOKENS = 1 << 16
# llm.c's header is 256 integers of 32 bits, which begin with a magic number, a version and the token count.
_LLMC_HEADER_BYTES = 1024
_LLMC_GPT2, _LLMC_LLAMA3 = (20240520, 1), (20240801, 7)
# This many tokens at the start of each file are decoded and encoded again, and this share of them may change.
_SAMPLE_TOKENS = 8192
MOST_CHANGED = 0.02
_EDGE_TOKENS = 8


class _Layout(NamedTuple):
    dtype: np.dtype[Any]
    length: int | None = None  # Known only if the file has a header.
    is_llmc: bool = False


_NANOGPT = _Layout(np.dtype("<u2"))


def _npy_layout(file: io.BufferedReader, path: Path) -> _Layout:
    npy = np.lib.format
    try:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, _, dtype = read_header(file)
    except ValueError as error:
        raise unreadable(path, error) from None
    if dtype.kind not in "iu" or len(shape) != 1:
        raise InputError(
            f"{path} holds {dtype} in the shape {shape}, but tokens are one row of whole numbers"
        )
    return _Layout(dtype, shape[0])


def _layout(file: io.BufferedReader, path: Path) -> _Layout:
    """Leaves the file at its first token."""
    start = file.peek(_LLMC_HEADER_BYTES)[:_LLMC_HEADER_BYTES]
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy_layout(file, path)
    words = np.frombuffer(start, "<u4", len(start) // 4)
    if tuple(words[:2]) == _LLMC_LLAMA3:
        raise InputError(
            f"{path} holds Llama 3's tokens by its header, and not GPT-2's: pass the text instead"
        )
    if tuple(words[:2]) == _LLMC_GPT2 and len(words) > 2:
        file.read(_LLMC_HEADER_BYTES)
        return _Layout(np.dtype("<u2"), int(words[2]), is_llmc=True)
    # Nothing states the width. But if these were 16-bit tokens, every second one would be "!", which is 0.
    if len(words) > 1 and words.any() and words.max() < 1 << 18:
        return _Layout(np.dtype("<u4" if words[1::2].any() else "<u8"))
    return _NANOGPT


def _chunks(path: Path) -> Iterator[tuple[str, Tokens]]:
    if path.with_name("meta.pkl").exists():
        raise InputError(
            f"{path} has a meta.pkl beside it, so its tokens are not GPT-2's: pass the text instead"
        )
    with open_bytes(path) as file:
        (dtype, count, _), offset = _layout(file, path), 0
        while data := file.read(dtype.itemsize * _PASSAGE_TOKENS):
            where, width = f"{path}, from token {offset:,}", f"{8 * dtype.itemsize}-bit"
            if len(data) % dtype.itemsize:
                raise InputError(f"{path} ends in the middle of a {width} token: copy it again")
            tokens = np.frombuffer(data, dtype)
            if tokens.min() < 0 or tokens.max() > END_OF_TEXT:
                raise InputError(
                    f"{where}: these are not GPT-2 tokens, which go from 0 to {END_OF_TEXT:,}. As {width} numbers "
                    f"they go from {tokens.min():,} to {tokens.max():,}: pass the text instead"
                )
            if bytes(4096) in data:
                raise InputError(f"{where}: a long stretch is all zeros, so it is damaged or unfinished")
            offset += len(tokens)
            yield where, tokens.astype(np.uint16)
    if count not in (None, offset):
        raise InputError(f"{path} has {offset:,} tokens, and its header says {count:,}: copy it again")


def read(path: Path) -> Iterator[Record]:
    """Cuts at each end-of-text, and cuts a long stretch without one into passages."""
    rest = np.empty(0, np.uint16)
    for where, tokens in _chunks(path):
        tokens = np.concatenate([rest, tokens])
        *whole, rest = np.split(tokens, np.flatnonzero(tokens == END_OF_TEXT) + 1)
        yield from (Record(where, document[:-1]) for document in whole)
        if len(rest) >= _PASSAGE_TOKENS:
            yield Record(where, rest, closed=False)
            rest = rest[:0]
    if len(rest):
        yield Record(f"{path}, at its end", rest, closed=False)


def read_shards(files: Sequence[Path]) -> Iterator[Record]:
    """nanoGPT's files are taken as they are. Other tools cut one stream of tokens into shards."""
    pieces = (piece for file in files for piece in read(file))
    with open_bytes(files[0]) as file:
        layout = _layout(file, files[0])
    if layout == _NANOGPT:
        return pieces
    first = next(pieces, None)
    # If an end-of-text also ends the stream, the first document is just empty. In llm.c's shards it always leads.
    if (
        first
        and not len(first.content)
        and (layout.is_llmc or not any(last.closed for last in deque(read(files[-1]), 1)))
    ):
        return _joined(itertools.chain(pieces, [first]))  # The end-of-text that leads moves to the end.
    return _joined(itertools.chain([first] if first else [], pieces))


def _joined(pieces: Iterable[Record]) -> Iterator[Record]:
    """Joins a document that two shards share."""
    begun: Record | None = None
    for piece in pieces:
        if begun and len(begun.content) >= _PASSAGE_TOKENS:
            yield begun
        elif begun:
            piece = piece._replace(content=np.concatenate([begun.content, piece.content]))
        begun = None if piece.closed else piece
        if piece.closed:
            yield piece
    if begun:
        yield begun


def changed_share(tokens: Tokens, gpt2: Tokenizer) -> float:
    """The share of the tokens that do not come back when their text is encoded again.

    GPT-2's own tokens come back, except at the sample's edges, and white space where the text was encoded
    line by line. Another tokenizer's ids spell a text that GPT-2 would have cut in other places.
    """
    lost: Counter[int] = Counter()
    for document in np.split(tokens, np.flatnonzero(tokens == END_OF_TEXT)):
        given = document[document != END_OF_TEXT].tolist()
        lost += Counter(given) - Counter(gpt2.encode(gpt2.decode(given)).tolist())
    changed = sum(count for token, count in lost.items() if gpt2.decode([token]).strip())
    return max(0, changed - _EDGE_TOKENS) / len(tokens)


def require_gpt2_tokens(files: Iterable[Path], gpt2: Tokenizer) -> None:
    """Any file of small enough numbers can be read as tokens, and a model would train on it without complaint."""
    for file in files:
        _, tokens = next(_chunks(file), ("", np.empty(0, np.uint16)))
        if len(tokens) and (share := changed_share(tokens[:_SAMPLE_TOKENS], gpt2)) > MOST_CHANGED:
            raise InputError(
                f"{file} does not hold GPT-2's tokens: they read {gpt2.decode(tokens[:20].tolist())[:60]!r}, and "
                f"{share:.0%} of them change when that text is encoded again. Another tokenizer probably made "
                "them: pass the text instead"
            )
