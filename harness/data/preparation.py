"""Tokenises a corpus into token files.

The text is streamed, the work resumes after a kill, and any number of workers gives the same bytes.
"""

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
from typing import NamedTuple

import numpy as np

from harness.data.corpus import Corpus
from harness.data.documents import split_documents
from harness.data.files import Record, refuse_lfs_pointer
from harness.data.tokenizers import Tokenizer, Tokens, load_tokenizer
from harness.data.tokens import SPLITS, TokenFiles, describe_split
from harness.errors import InputError
from harness.spec import GPT2_TOKENS, DataSettings
from harness.storage import Damaged, bytes_under, naming, read_json, require_space, write_json
from slurm.locks import locked

BATCH_CHARACTERS = 1 << 18
SAVE_SECONDS = 2.0


class SplitDocument(NamedTuple):
    """A document's two splits differ if it is held out of the source's training split."""

    source_split: str
    split: str
    document: Record


class DocumentEncoder:
    """Gives a document's tokens, and the end-of-text token that follows it."""

    def __init__(self, tokenizer: Tokenizer, gpt2_folder: Path | None = None) -> None:
        self.tokenizer, self.gpt2_folder = tokenizer, gpt2_folder
        self.end = np.array([tokenizer.end_of_text], np.uint16)
        self._gpt2: Tokenizer | None = None

    def __call__(self, document: Record) -> list[Tokens]:
        return [self._content(document), self.end] if document.closed else [self._content(document)]

    def _content(self, document: Record) -> Tokens:
        content: str | Tokens = document.content
        if not isinstance(content, str):  # These are GPT-2 tokens, which any other tokenizer needs as text.
            if self.tokenizer.end_of_text == GPT2_TOKENS - 1:
                return content
            self._gpt2 = self._gpt2 or load_tokenizer("gpt2", self.gpt2_folder)
            content = self._gpt2.decode(content.tolist())
        try:
            return self.tokenizer.encode(content)
        except ValueError as error:  # The text has half of a surrogate pair, or overwhelms the BPE's regex.
            raise InputError(f"{document.where}: cannot be tokenised ({error}); fix or remove it") from None


@dataclass
class TokenisingState:
    """How far tokenising has come. On resuming, the token files are truncated to these counts."""

    documents: int = 0
    rows: dict[str, int] = field(default_factory=dict)  # By the source's split.
    tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SPLITS, 0))


def is_held_out(index: int, recipe: DataSettings) -> bool:
    digest = hashlib.blake2b(f"{recipe.split_seed}:{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") < recipe.validation_share * 2**64


def _split_documents(corpus: Corpus) -> Iterator[SplitDocument]:
    assert corpus.splits is not None, "fetch the corpus first"
    for source, files in corpus.splits.items():
        stream = split_documents(files, corpus.recipe.text_column)
        for index, document in enumerate(itertools.islice(stream, corpus.recipe.documents)):
            held_out = "validation" not in corpus.splits and is_held_out(index, corpus.recipe)
            yield SplitDocument(source, "validation" if held_out else source, document)


def check_readable(corpus: Corpus) -> None:
    """Reads each split up to its first text, so that a wrong file is refused before anything is queued."""
    for files in (corpus.splits or {}).values():
        for file in files:
            refuse_lfs_pointer(file)
        if not any(len(document.content) for document in split_documents(files, corpus.recipe.text_column)):
            raise InputError(f"{files[0]} is empty: it holds no text")


def _batches(items: Iterator[SplitDocument]) -> Iterator[list[SplitDocument]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += len(item.document.content) + 100  # The constant bounds a batch of empty documents.
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _bytes_by_split(encode: DocumentEncoder, batch: list[SplitDocument]) -> dict[str, bytes]:
    parts: dict[str, list[Tokens]] = {split: [np.empty(0, np.uint16)] for split in SPLITS}
    for _, split, document in batch:
        parts[split] += encode(document)
    return {split: np.concatenate(arrays).astype("<u2").tobytes() for split, arrays in parts.items()}


def _encoded_batches(
    corpus: Corpus, skip: int, workers: int
) -> Iterator[tuple[list[SplitDocument], dict[str, bytes]]]:
    """Yields the batches in order. Only a few are in flight at once, so memory use stays constant."""
    encode = DocumentEncoder(load_tokenizer(corpus.recipe.tokenizer, corpus.gpt2), corpus.gpt2)
    in_flight: deque[tuple[list[SplitDocument], Future[dict[str, bytes]]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for batch in _batches(itertools.islice(_split_documents(corpus), skip, None)):
            in_flight.append((batch, pool.submit(_bytes_by_split, encode, batch)))
            if len(in_flight) > 2 * workers:
                oldest, future = in_flight.popleft()
                yield oldest, future.result()
        for batch, future in in_flight:
            yield batch, future.result()


def _saved_progress(folder: Path) -> TokenisingState:
    try:
        progress = TokenisingState(**read_json(folder / "progress.json"))
    except (FileNotFoundError, Damaged):
        return TokenisingState()
    for split in SPLITS:
        path = folder / f"{split}.bin"
        if not path.exists() or path.stat().st_size < 2 * progress.tokens[split]:
            return TokenisingState()
    return progress


def _write_tokens(
    corpus: Corpus, workers: int, on_save: Callable[[TokenisingState], None]
) -> TokenisingState:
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
            on_save(progress)

        due = time.monotonic() + SAVE_SECONDS
        for batch, encoded in _encoded_batches(corpus, progress.documents, workers):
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


def _why_incomplete(corpus: Corpus, progress: TokenisingState) -> str | None:
    """Why this is not one of the paper's data sets in full and with the paper's split, or None if it is."""
    known = corpus.known
    if known is None:
        return "it is not one of the paper's data sets"
    rows, tokens, known_tokens = dict(known.rows), progress.tokens, dict(known.tokens)
    if corpus.recipe.validation == "held-out":  # Both token files then come from the training split.
        rows, tokens = {"train": rows["train"]}, {"train": sum(tokens.values())}
        known_tokens.pop("validation", None)
    if progress.rows != rows:
        return f"it has the rows {progress.rows}, and the full data set {rows}"
    if corpus.recipe.tokenizer == "gpt2" and known_tokens and tokens != known_tokens:
        return f"it has the tokens {tokens}, and the full data set {known_tokens}"
    return None


def prepare(
    corpus: Corpus, workers: int = 1, on_save: Callable[[TokenisingState], None] = lambda _: None
) -> TokenFiles:
    """Makes the token files unless they exist. `on_save` is called each time that the progress is saved."""
    if not corpus.ready:
        with locked(corpus.folder / "lock"):
            if not corpus.ready:
                _prepare(corpus, workers, on_save)
    return TokenFiles(corpus.folder)


def _prepare(corpus: Corpus, workers: int, on_save: Callable[[TokenisingState], None]) -> None:
    require_space(
        corpus.folder, corpus.estimated_bytes() - bytes_under(corpus.folder), f"tokenising {corpus.name}"
    )
    with naming(corpus.folder):
        progress = _write_tokens(corpus, workers, on_save)
    why_incomplete = _why_incomplete(corpus, progress)
    if why_incomplete and corpus.from_hub and not corpus.recipe.documents:
        raise InputError(
            f"{corpus.origin} is not as expected: {why_incomplete}. Delete the download to fetch it again, or pass "
            "its folder with --data to train on it as it is, without comparison to the paper"
        )
    manifest = {
        "dataset": corpus.name,
        "origin": corpus.origin,
        "recipe": corpus.recipe.stored(),
        "files": corpus.file_names(),
        "rows": progress.rows,
        "complete": why_incomplete is None,
        "shortfall": why_incomplete,
        "splits": {split: describe_split(corpus.folder / f"{split}.bin") for split in SPLITS},
    }
    # The manifest is written last, because it marks the token files as finished.
    write_json(corpus.folder / "manifest.json", manifest)
    (corpus.folder / "progress.json").unlink()
