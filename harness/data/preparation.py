"""Tokenises a corpus into token files.

The text is streamed, the work resumes after a kill, and any number of workers gives the same bytes.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.data import Record
from harness.data.corpus import READER_VERSION, Corpus, fingerprint
from harness.data.documents import refuse_lfs_pointer, split_documents
from harness.data.sources import DataFiles
from harness.data.tokenizers import Tokenizer, Tokens, load_tokenizer
from harness.data.tokens import SPLITS, Manifest, Overlap, SplitFile, TokenFiles, map_ahead
from harness.errors import InputError
from harness.spec import GPT2_TOKENS, DataSettings
from harness.storage import Damaged, bytes_under, naming, read_json, require_space, write_json
from harness.terminal import say
from slurm.locks import locked

BATCH_CHARACTERS = 1 << 18
SAVE_SECONDS = 2.0
SHOWN_EVERY = 100_000_000  # tokens
# While tokenising, each split has a file of these, one for each document. That is all that finding duplicates needs.
_DOCUMENT_HASH = np.dtype([("hash", "<u8"), ("length", "<u4")])
HASHES_IN_MEMORY = 1 << 20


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


OnSave = Callable[[TokenisingState], None]


def is_held_out(index: int, data_settings: DataSettings) -> bool:
    digest = hashlib.blake2b(f"{data_settings.split_seed}:{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") < data_settings.validation_share * 2**64


def check_readable(corpus: Corpus) -> None:
    """Reads each split up to its first text, so that a wrong file is refused before anything is queued."""
    for files in corpus.splits.values():
        for file in files:
            refuse_lfs_pointer(file)
        if not any(len(d.content) for d in split_documents(files, corpus.data_settings.text_column)):
            raise InputError(f"{files[0]} is empty: it holds no text")


class _Placed(NamedTuple):
    source_split: str
    split: str  # It differs from the source's if the document is held out.
    document: Record


def _batches(corpus: Corpus, skip: int) -> Iterator[list[_Placed]]:
    settings, holds_out = corpus.data_settings, "validation" not in corpus.splits
    placed = (
        _Placed(source, "validation" if holds_out and is_held_out(index, settings) else source, document)
        for source, files in corpus.splits.items()
        for index, document in enumerate(
            islice(split_documents(files, settings.text_column), settings.documents)
        )
    )
    batch, size = [], 0
    for item in islice(placed, skip, None):
        batch.append(item)
        size += len(item.document.content) + 100  # The constant bounds a batch of empty documents.
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _hash_of(document: Record) -> tuple[int, int]:
    """White space around a text is left out, because only some formats keep it."""
    content = document.content
    data = content.strip().encode() if isinstance(content, str) else content.tobytes()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little"), len(data)


def _encoded(encode: DocumentEncoder, batch: list[_Placed]) -> tuple[list[_Placed], dict[str, bytes]]:
    """The batch, and what it adds to each file."""
    files = {}
    for split in SPLITS:
        documents = [item.document for item in batch if item.split == split]
        parts = (part for document in documents for part in encode(document))
        files[f"{split}.bin"] = b"".join(part.astype("<u2").tobytes() for part in parts)
        files[f"{split}.hashes"] = np.array(list(map(_hash_of, documents)), _DOCUMENT_HASH).tobytes()
    return batch, files


def _resumed(folder: Path, source: str) -> TokenisingState:
    """The saved progress if it fits both the source and the files that were written, or else a new start."""
    with suppress(FileNotFoundError, Damaged, TypeError):
        progress = TokenisingState(**read_json(folder / "progress.json"))
        is_whole = all((folder / name).stat().st_size >= size for name, size in progress.sizes.items())
        if is_whole and progress.source == source:
            return progress
    sizes = {f"{split}.{kind}": 0 for split in SPLITS for kind in ("bin", "hashes")}
    for name in sizes:  # Writing over an old file would also change a user's hard link to it.
        (folder / name).unlink(missing_ok=True)
    return TokenisingState(source, sizes=sizes)


def _write_tokens(corpus: Corpus, workers: int, on_save: OnSave) -> TokenisingState:
    progress, shown = _resumed(corpus.folder, fingerprint(corpus.splits)), 0
    encode = DocumentEncoder(load_tokenizer(corpus.data_settings.tokenizer, corpus.gpt2), corpus.gpt2)
    with naming(corpus.folder), ExitStack() as stack:
        files = {name: stack.enter_context((corpus.folder / name).open("ab")) for name in progress.sizes}
        for name, file in files.items():
            file.truncate(progress.sizes[name])

        def save() -> None:
            nonlocal shown
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
            write_json(corpus.folder / "progress.json", asdict(progress))
            if (tokens := sum(progress.tokens.values())) >= shown + SHOWN_EVERY:
                say(f"  {progress.documents:,} documents, {(shown := tokens):,} tokens")
            on_save(progress)

        due, batches = time.monotonic() + SAVE_SECONDS, _batches(corpus, progress.documents)
        for batch, encoded in map_ahead(partial(_encoded, encode), batches, workers):
            for name, data in encoded.items():
                progress.sizes[name] += files[name].write(data)
            for split, _, document in batch:
                progress.rows[split] = progress.rows.get(split, 0) + document.closed
            progress.documents += len(batch)
            if time.monotonic() >= due:
                save()
                due = time.monotonic() + SAVE_SECONDS
        save()
    if fingerprint(corpus.splits) != progress.source:
        raise InputError(f"{corpus.origin} changed while it was tokenised: try again once it is final")
    return progress


def _overlap(folder: Path, is_papers_data: bool) -> Overlap:
    """Empty documents do not count. The training split may be huge, so it is read in chunks."""
    validation = np.fromfile(folder / "validation.hashes", _DOCUMENT_HASH)
    is_trained_on = np.zeros(len(validation), bool)
    with (folder / "train.hashes").open("rb") as file:
        while len(train := np.fromfile(file, _DOCUMENT_HASH, HASHES_IN_MEMORY)):
            # NumPy 2.0's other method overflows on hashes.
            is_trained_on |= np.isin(validation["hash"], train["hash"], kind="sort")
    lengths = validation["length"][is_trained_on]
    share = lengths.sum() / max(1, validation["length"].sum())
    return Overlap(documents=int(np.count_nonzero(lengths)), share=share, is_papers_data=is_papers_data)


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


def prepare(corpus: Corpus, workers: int = 1, on_save: OnSave = lambda _: None) -> TokenFiles:
    """Makes the token files unless they exist. `on_save` is called each time that the progress is saved."""
    if not corpus.ready:
        with locked(corpus.folder / "lock"):
            if not corpus.ready:
                needed = corpus.estimated_bytes() - bytes_under(corpus.folder)
                require_space(corpus.folder, needed, f"tokenising {corpus.name}")
                _finish(corpus, _write_tokens(corpus, workers, on_save))
    files = TokenFiles(corpus.folder)
    files.require_separate_splits()
    return files


def _finish(corpus: Corpus, progress: TokenisingState) -> None:
    why_incomplete = _why_incomplete(corpus, progress)
    if why_incomplete and corpus.from_hub and not corpus.data_settings.documents:
        raise InputError(
            f"{corpus.origin} is not as expected: {why_incomplete}. Delete the download to fetch it again, or pass "
            "its folder with --data to train on it as it is, without comparison to the paper"
        )
    found = corpus.files or DataFiles(corpus.splits["train"][0].parent)
    Manifest(
        dataset=corpus.name,
        origin=corpus.origin,
        recipe=corpus.data_settings.stored(),
        reader=READER_VERSION,
        files={split: found.listed(files, 5) for split, files in corpus.splits.items()},
        rows=progress.rows,
        complete=why_incomplete is None,
        shortfall=why_incomplete,
        overlap=_overlap(corpus.folder, corpus.from_hub or why_incomplete is None),
        splits={split: SplitFile.of(corpus.folder / f"{split}.bin") for split in SPLITS},
    ).write(corpus.folder)
    for name in ("progress.json", *(f"{split}.hashes" for split in SPLITS)):
        (corpus.folder / name).unlink()
