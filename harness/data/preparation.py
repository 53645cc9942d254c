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
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.data.corpus import READER_VERSION, Corpus, fingerprint
from harness.data.documents import split_documents
from harness.data.files import Record, refuse_lfs_pointer
from harness.data.tokenizers import Tokenizer, Tokens, load_tokenizer
from harness.data.tokens import SPLITS, Overlap, TokenFiles, describe_split
from harness.errors import InputError
from harness.spec import GPT2_TOKENS, DataSettings
from harness.storage import Damaged, bytes_under, naming, read_json, require_space, write_json
from slurm.locks import locked

BATCH_CHARACTERS = 1 << 18
SAVE_SECONDS = 2.0
# While tokenising, each split has a file of these, one for each document. That is all that finding duplicates needs.
_DOCUMENT_HASH = np.dtype([("hash", "<u8"), ("length", "<u4")])
HASHES_IN_MEMORY = 1 << 20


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
    """How far tokenising has come. On resuming, the files are truncated to these sizes."""

    source: str = ""  # The fingerprint of the files that are being read.
    documents: int = 0
    rows: dict[str, int] = field(default_factory=dict)  # By the source's split.
    sizes: dict[str, int] = field(default_factory=dict)  # The bytes in each file that is being written.

    @property
    def tokens(self) -> dict[str, int]:
        return {split: self.sizes.get(f"{split}.bin", 0) // 2 for split in SPLITS}


def is_held_out(index: int, data_settings: DataSettings) -> bool:
    digest = hashlib.blake2b(f"{data_settings.split_seed}:{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") < data_settings.validation_share * 2**64


def _split_documents(corpus: Corpus) -> Iterator[SplitDocument]:
    assert corpus.splits is not None, "fetch the corpus first"
    for source, files in corpus.splits.items():
        stream = split_documents(files, corpus.data_settings.text_column)
        for index, document in enumerate(itertools.islice(stream, corpus.data_settings.documents)):
            held_out = "validation" not in corpus.splits and is_held_out(index, corpus.data_settings)
            yield SplitDocument(source, "validation" if held_out else source, document)


def check_readable(corpus: Corpus) -> None:
    """Reads each split up to its first text, so that a wrong file is refused before anything is queued."""
    for files in (corpus.splits or {}).values():
        for file in files:
            refuse_lfs_pointer(file)
        if not any(
            len(document.content) for document in split_documents(files, corpus.data_settings.text_column)
        ):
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


def _hash_of(document: Record) -> tuple[int, int]:
    """White space around a text is left out, because only some formats keep it."""
    content = document.content
    data = content.strip().encode() if isinstance(content, str) else content.tobytes()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little"), len(data)


def _bytes_by_file(encode: DocumentEncoder, batch: list[SplitDocument]) -> dict[str, bytes]:
    files = {}
    for split in SPLITS:
        documents = [item.document for item in batch if item.split == split]
        tokens = [np.empty(0, np.uint16), *itertools.chain(*map(encode, documents))]
        files[f"{split}.bin"] = np.concatenate(tokens).astype("<u2").tobytes()
        files[f"{split}.hashes"] = np.array(list(map(_hash_of, documents)), _DOCUMENT_HASH).tobytes()
    return files


def _encoded_batches(
    corpus: Corpus, skip: int, workers: int
) -> Iterator[tuple[list[SplitDocument], dict[str, bytes]]]:
    """Yields the batches in order. Only a few are in flight at once, so memory use stays constant."""
    encode = DocumentEncoder(load_tokenizer(corpus.data_settings.tokenizer, corpus.gpt2), corpus.gpt2)
    in_flight: deque[tuple[list[SplitDocument], Future[dict[str, bytes]]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for batch in _batches(itertools.islice(_split_documents(corpus), skip, None)):
            in_flight.append((batch, pool.submit(_bytes_by_file, encode, batch)))
            if len(in_flight) > 2 * workers:
                oldest, future = in_flight.popleft()
                yield oldest, future.result()
        for batch, future in in_flight:
            yield batch, future.result()


def _saved_progress(folder: Path, source: str) -> TokenisingState | None:
    """None unless the saved progress fits both the source and the files that were written."""
    with suppress(FileNotFoundError, Damaged, TypeError):
        progress = TokenisingState(**read_json(folder / "progress.json"))
        is_whole = all((folder / name).stat().st_size >= size for name, size in progress.sizes.items())
        if is_whole and progress.source == source:
            return progress
    return None


def _write_tokens(
    corpus: Corpus, workers: int, on_save: Callable[[TokenisingState], None]
) -> TokenisingState:
    source = fingerprint(corpus.splits or {})
    if (progress := _saved_progress(corpus.folder, source)) is None:
        names = (f"{split}.{kind}" for split in SPLITS for kind in ("bin", "hashes"))
        progress = TokenisingState(source, sizes=dict.fromkeys(names, 0))
        for name in progress.sizes:  # Writing over an old file would also change a user's hard link to it.
            (corpus.folder / name).unlink(missing_ok=True)
    with ExitStack() as stack:
        files = {name: stack.enter_context((corpus.folder / name).open("ab")) for name in progress.sizes}
        for name, file in files.items():
            file.truncate(progress.sizes[name])

        def save() -> None:
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
            write_json(corpus.folder / "progress.json", asdict(progress))
            on_save(progress)

        due = time.monotonic() + SAVE_SECONDS
        for batch, encoded in _encoded_batches(corpus, progress.documents, workers):
            for name, data in encoded.items():
                progress.sizes[name] += files[name].write(data)
            for split, _, document in batch:
                progress.rows[split] = progress.rows.get(split, 0) + document.closed
            progress.documents += len(batch)
            if time.monotonic() >= due:
                save()
                due = time.monotonic() + SAVE_SECONDS
        save()
    if fingerprint(corpus.splits or {}) != source:
        raise InputError(
            f"{corpus.origin} changed while it was tokenised: repeat the command once it is final"
        )
    return progress


def _hashes(path: Path) -> Iterator[NDArray[np.void]]:
    with path.open("rb") as file:
        while len(chunk := np.fromfile(file, _DOCUMENT_HASH, HASHES_IN_MEMORY)):
            yield chunk


def _overlap(folder: Path, is_papers_data: bool) -> Overlap:
    """Looks up one chunk of validation documents at a time, so memory stays bounded. Empty ones do not count."""
    documents, repeated, total = 0, 0, 0
    for validation in _hashes(folder / "validation.hashes"):
        wanted, places = np.unique(validation["hash"], return_inverse=True)
        is_trained_on = np.zeros(len(wanted), bool)
        for train in _hashes(folder / "train.hashes"):
            nearest = np.searchsorted(wanted, hashes := np.sort(train["hash"])) % len(wanted)
            is_trained_on[nearest[wanted[nearest] == hashes]] = True
        lengths = validation["length"][is_trained_on[places]]
        documents += int(np.count_nonzero(lengths))
        repeated += int(lengths.sum())
        total += int(validation["length"].sum())
    return Overlap(documents, repeated / max(1, total), is_papers_data)


def _why_incomplete(corpus: Corpus, progress: TokenisingState) -> str | None:
    """Why this is not one of the paper's data sets in full and with the paper's split, or None if it is."""
    known = corpus.known
    if known is None:
        return "it is not one of the paper's data sets"
    rows, tokens, known_tokens = dict(known.rows), progress.tokens, dict(known.tokens)
    if corpus.data_settings.validation == "held-out":  # Both token files then come from the training split.
        rows, tokens = {"train": rows["train"]}, {"train": sum(tokens.values())}
        known_tokens.pop("validation", None)
    if progress.rows != rows:
        return f"it has the rows {progress.rows}, and the full data set {rows}"
    if corpus.data_settings.tokenizer == "gpt2" and known_tokens and tokens != known_tokens:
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
    files = TokenFiles(corpus.folder)
    files.require_separate_splits()
    return files


def _prepare(corpus: Corpus, workers: int, on_save: Callable[[TokenisingState], None]) -> None:
    require_space(
        corpus.folder, corpus.estimated_bytes() - bytes_under(corpus.folder), f"tokenising {corpus.name}"
    )
    with naming(corpus.folder):
        progress = _write_tokens(corpus, workers, on_save)
    why_incomplete = _why_incomplete(corpus, progress)
    if why_incomplete and corpus.from_hub and not corpus.data_settings.documents:
        raise InputError(
            f"{corpus.origin} is not as expected: {why_incomplete}. Delete the download to fetch it again, or pass "
            "its folder with --data to train on it as it is, without comparison to the paper"
        )
    manifest = {
        "dataset": corpus.name,
        "origin": corpus.origin,
        "recipe": corpus.data_settings.stored(),
        "reader": READER_VERSION,
        "files": corpus.file_names(),
        "rows": progress.rows,
        "complete": why_incomplete is None,
        "shortfall": why_incomplete,
        "overlap": _overlap(corpus.folder, corpus.from_hub or why_incomplete is None)._asdict(),
        "splits": {split: describe_split(corpus.folder / f"{split}.bin") for split in SPLITS},
    }
    # The manifest is written last, because it marks the token files as finished.
    write_json(corpus.folder / "manifest.json", manifest)
    for name in ("progress.json", *(f"{split}.hashes" for split in SPLITS)):
        (corpus.folder / name).unlink()
