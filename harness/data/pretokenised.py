"""Reads the token files of nanoGPT and llm.c, and checks that they are GPT-2's."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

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


def _has_llmc_header(path: Path) -> bool:
    """Refuses a file that does not hold 16-bit tokens of GPT-2, by what its start and its size show."""
    if path.suffix.lower() != ".bin":
        raise InputError(f"{path} holds compressed tokens: decompress it")
    words, size = np.fromfile(path, "<u4", _LLMC_HEADER_BYTES // 4), path.stat().st_size
    if tuple(words[:2]) == _LLMC_LLAMA3 or path.with_name("meta.pkl").exists():
        raise InputError(f"{path} has Llama 3's header or a meta.pkl, so it is not GPT-2's: pass the text")
    # Nothing states the width. But if these were 16-bit tokens, every second one would be "!", which is 0.
    if len(words) > 1 and words.any() and words.max() < 1 << 18:
        raise InputError(f"{path} holds 32-bit or wider numbers: save them with .astype('<u2').tofile()")
    is_llmc = tuple(words[:2]) == _LLMC_GPT2 and len(words) > 2
    if size % 2 or (is_llmc and size != _LLMC_HEADER_BYTES + 2 * int(words[2])):
        raise InputError(f"{path} ends inside a token, or is not as long as its header says: copy it again")
    return is_llmc


def _chunks(path: Path) -> Iterator[tuple[str, Tokens]]:
    header = _LLMC_HEADER_BYTES if _has_llmc_header(path) else 0
    for offset in range(header, path.stat().st_size, 2 * _PASSAGE_TOKENS):
        where = f"{path}, from token {(offset - header) // 2:,}"
        tokens = np.fromfile(path, "<u2", _PASSAGE_TOKENS, offset=offset)
        if tokens.max() > END_OF_TEXT:
            raise InputError(f"{where}: {tokens.max():,} is no token of GPT-2: pass the text instead")
        if bytes(4096) in tokens.tobytes():
            raise InputError(f"{where}: a long stretch is all zeros, so it is damaged or unfinished")
        yield where, tokens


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
    """nanoGPT's files are taken as they are. llm.c cuts one stream of tokens into shards."""
    pieces = (piece for file in files for piece in _pieces(file))
    if not _has_llmc_header(files[0]) or (first := next(pieces, None)) is None:
        return pieces
    # There an end-of-text leads each document, so the first one moves to the end.
    return _joined(chain([first], pieces) if len(first.content) else chain(pieces, [first]))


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
