"""Tokenises a corpus: streamed, on every core, resumable, and to the same bytes for any number of workers."""

import hashlib
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from harness.data.catalogue import EMBEDDED
from harness.data.corpus import Corpus
from harness.data.documents import Document, documents
from harness.data.encoding import DocumentEncoder
from harness.data.tokenizers import Tokens, load_tokenizer
from harness.data.tokens import SPLITS, TokenFiles, describe_split
from harness.errors import InputError
from harness.spec import DataSettings
from harness.storage import bytes_under, locked, read_json, require_space, write_json

BATCH_CHARACTERS = 1 << 18
SAVE_SECONDS = 2.0

# The split that a document comes from, the one that it goes to, and the document.
Routed = tuple[str, str, Document]


@dataclass
class TokenisingState:
    """What the token files hold. Anything in them beyond these counts is cut off on resuming."""

    documents: int = 0
    rows: dict[str, int] = field(default_factory=dict)  # by source split
    tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SPLITS, 0))


def is_held_out(index: int, recipe: DataSettings) -> bool:
    digest = hashlib.blake2b(f"{recipe.split_seed}:{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") < recipe.validation_share * 2**64


def _routed(corpus: Corpus) -> Iterator[Routed]:
    assert corpus.splits is not None, "fetch the corpus first"
    whole = corpus.name == EMBEDDED
    for source, files in corpus.splits.items():
        stream = (document for file in files for document in documents(file, whole))
        for index, document in enumerate(itertools.islice(stream, corpus.recipe.documents)):
            held_out = "validation" not in corpus.splits and is_held_out(index, corpus.recipe)
            yield source, "validation" if held_out else source, document


def look_at(corpus: Corpus) -> None:
    """Reads each split up to its first text, so that a wrong file is refused before anything is queued."""
    for files in (corpus.splits or {}).values():
        if not any(len(document.content) for file in files for document in documents(file)):
            raise InputError(f"{files[0]} is empty: it holds no text")


def _batches(routed: Iterator[Routed]) -> Iterator[list[Routed]]:
    batch, size = [], 0
    for item in routed:
        batch.append(item)
        size += len(item[2].content) + 100
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _bytes_by_split(encode: DocumentEncoder, batch: list[Routed]) -> dict[str, bytes]:
    parts: dict[str, list[Tokens]] = {split: [np.empty(0, np.uint16)] for split in SPLITS}
    for _, split, document in batch:
        parts[split] += encode(document)
    return {split: np.concatenate(arrays).astype("<u2").tobytes() for split, arrays in parts.items()}


def _encoded(corpus: Corpus, skip: int, workers: int) -> Iterator[tuple[list[Routed], dict[str, bytes]]]:
    """In order, with only a few batches in flight, which keeps memory flat."""
    encode = DocumentEncoder(load_tokenizer(corpus.recipe.tokenizer, corpus.gpt2), corpus.gpt2)
    in_flight: deque[tuple[list[Routed], Future[dict[str, bytes]]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for batch in _batches(itertools.islice(_routed(corpus), skip, None)):
            in_flight.append((batch, pool.submit(_bytes_by_split, encode, batch)))
            if len(in_flight) > 2 * workers:
                oldest, future = in_flight.popleft()
                yield oldest, future.result()
        for batch, future in in_flight:
            yield batch, future.result()


def _saved_progress(folder: Path) -> TokenisingState:
    if not (folder / "progress.json").exists():
        return TokenisingState()
    progress = TokenisingState(**read_json(folder / "progress.json"))
    files = {split: folder / f"{split}.bin" for split in SPLITS}
    intact = all(path.exists() and path.stat().st_size >= 2 * progress.tokens[s] for s, path in files.items())
    return progress if intact else TokenisingState()


def _write_tokens(corpus: Corpus, workers: int, saved: Callable[[TokenisingState], None]) -> TokenisingState:
    progress = _saved_progress(corpus.folder)
    with ExitStack() as stack:
        files = {split: stack.enter_context((corpus.folder / f"{split}.bin").open("ab")) for split in SPLITS}
        for split, file in files.items():
            file.truncate(2 * progress.tokens[split])

        def save() -> None:
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
            write_json(corpus.folder / "progress.json", asdict(progress))
            saved(progress)

        due = time.monotonic() + SAVE_SECONDS
        for batch, encoded in _encoded(corpus, progress.documents, workers):
            for split, data in encoded.items():
                progress.tokens[split] += files[split].write(data) // 2
            for source, _, document in batch:
                progress.rows[source] = progress.rows.get(source, 0) + document.closed
            progress.documents += len(batch)
            if time.monotonic() >= due:
                save()
                due = time.monotonic() + SAVE_SECONDS
        save()
    return progress


def _shortfall(corpus: Corpus, progress: TokenisingState) -> str | None:
    """Why this is not the whole of a known data set, in the split that the paper used; None if it is."""
    known = corpus.known
    if known is None:
        return "it is none of the paper's data sets"
    if progress.rows != dict(known.rows):
        return f"it has the rows {progress.rows}, and the full data set {dict(known.rows)}"
    if corpus.recipe.tokenizer == "gpt2" and known.tokens and progress.tokens != dict(known.tokens):
        return f"it has the tokens {progress.tokens}, and the full data set {dict(known.tokens)}"
    return None


def prepare(
    corpus: Corpus, workers: int = 1, saved: Callable[[TokenisingState], None] = lambda _: None
) -> TokenFiles:
    """Makes the token files unless they exist. `saved` is called whenever a kill would lose nothing."""
    if not corpus.ready:
        with locked(corpus.folder / "lock"):
            if not corpus.ready:
                _prepare(corpus, workers, saved)
    return TokenFiles(corpus.folder)


def _prepare(corpus: Corpus, workers: int, saved: Callable[[TokenisingState], None]) -> None:
    require_space(
        corpus.folder, corpus.estimated_bytes() - bytes_under(corpus.folder), f"tokenising {corpus.name}"
    )
    progress = _write_tokens(corpus, workers, saved)
    shortfall = _shortfall(corpus, progress)
    if shortfall and corpus.from_hub and not corpus.recipe.documents:
        raise InputError(
            f"{corpus.origin} is not as expected: {shortfall}. Delete the download to fetch it again, or pass "
            "its folder with --data to train on it as it is, without comparison to the paper"
        )
    manifest = {
        "dataset": corpus.name,
        "origin": corpus.origin,
        "recipe": corpus.recipe.model_dump(),
        "rows": progress.rows,
        "complete": shortfall is None,
        "shortfall": shortfall,
        "splits": {split: describe_split(corpus.folder / f"{split}.bin") for split in SPLITS},
    }
    # The manifest comes last: it is what marks the files as whole.
    write_json(corpus.folder / "manifest.json", manifest)
    (corpus.folder / "progress.json").unlink()
