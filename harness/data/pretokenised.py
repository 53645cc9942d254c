"""Reads GPT-2 tokens that other tools wrote, such as nanoGPT and llm.c, and checks that they are GPT-2's."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.data import Record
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
    header_bytes: int = 0
    length: int | None = None  # Known only if the file has a header.
    is_llmc: bool = False


_NANOGPT = _Layout(np.dtype("<u2"))


def _layout(path: Path) -> _Layout:
    if path.suffix.lower() not in (".bin", ".npy"):
        raise InputError(f"{path} holds compressed tokens: decompress it")
    if path.with_name("meta.pkl").exists():
        raise InputError(
            f"{path} has a meta.pkl beside it, so its tokens are not GPT-2's: pass the text instead"
        )
    words = np.fromfile(path, "<u4", _LLMC_HEADER_BYTES // 4)
    if words.tobytes().startswith(np.lib.format.MAGIC_PREFIX):
        try:
            array = np.load(path, mmap_mode="r")
        except ValueError as error:
            raise InputError(f"{path} cannot be read ({error}); copy it again") from None
        if array.dtype.kind not in "iu" or array.ndim != 1:
            raise InputError(
                f"{path} holds {array.dtype} in the shape {array.shape}, not one row of whole numbers"
            )
        return _Layout(array.dtype, array.offset, len(array))
    if tuple(words[:2]) == _LLMC_LLAMA3:
        raise InputError(f"{path} holds Llama 3's tokens by its header, not GPT-2's: pass the text instead")
    if tuple(words[:2]) == _LLMC_GPT2 and len(words) > 2:
        return _Layout(np.dtype("<u2"), _LLMC_HEADER_BYTES, int(words[2]), is_llmc=True)
    # Nothing states the width. But if these were 16-bit tokens, every second one would be "!", which is 0.
    if len(words) > 1 and words.any() and words.max() < 1 << 18:
        return _Layout(np.dtype("<u4" if words[1::2].any() else "<u8"))
    return _NANOGPT


def _chunks(path: Path) -> Iterator[tuple[str, Tokens]]:
    dtype, header_bytes, stated, _ = _layout(path)
    count, rest = divmod(path.stat().st_size - header_bytes, dtype.itemsize)
    width = f"{8 * dtype.itemsize}-bit"
    if rest:
        raise InputError(f"{path} ends in the middle of a {width} token: copy it again")
    if stated not in (None, count):
        raise InputError(f"{path} has {count:,} tokens, and its header says {stated:,}: copy it again")
    for first in range(0, count, _PASSAGE_TOKENS):
        tokens = np.fromfile(path, dtype, _PASSAGE_TOKENS, offset=header_bytes + first * dtype.itemsize)
        where = f"{path}, from token {first:,}"
        if tokens.min() < 0 or tokens.max() > END_OF_TEXT:
            raise InputError(
                f"{where}: these are not GPT-2 tokens, which go from 0 to {END_OF_TEXT:,}. As {width} numbers "
                f"they go from {tokens.min():,} to {tokens.max():,}: pass the text instead"
            )
        if bytes(4096) in tokens.tobytes():
            raise InputError(f"{where}: a long stretch is all zeros, so it is damaged or unfinished")
        yield where, tokens.astype(np.uint16)


def _pieces(path: Path) -> Iterator[Record]:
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
    layout, pieces = _layout(files[0]), (piece for file in files for piece in _pieces(file))
    if layout == _NANOGPT or (first := next(pieces, None)) is None:
        return pieces
    # If an end-of-text also ends the stream, the first document is just empty. In llm.c's shards it always leads.
    if not len(first.content) and (layout.is_llmc or not any(p.closed for p in deque(_pieces(files[-1]), 1))):
        return _joined(itertools.chain(pieces, [first]))  # The end-of-text that leads moves to the end.
    return _joined(itertools.chain([first], pieces))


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
