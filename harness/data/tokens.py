"""Token files and the batches that are cut from them.

A folder holds `train.bin` and `validation.bin`, of little-endian 16-bit tokens, and their manifest.
"""

import hashlib
import mmap
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from harness import storage
from harness.data.tokenizers import Tokens
from harness.errors import InputError
from harness.spec import RunSpec, token_count
from harness.storage import Damaged, digest_of, file_digest, read_versioned, write_json
from harness.terminal import progress

SPLITS = ("train", "validation")
# A larger file is hashed only if something has written to it, so that a run need not read 18 GB to start.
ALWAYS_HASHED_BYTES = 1 << 28
# A source is refused if more than this share of its validation text is training text too.
MOST_OVERLAP = 0.1
Indices = NDArray[np.uint64]
_FEISTEL_ROUNDS = 6
T = TypeVar("T")


class Overlap(BaseModel):
    """The validation documents that are training documents too."""

    documents: int
    share: float  # Of the validation text. Repeated headings are many, but hardly move the loss.
    is_papers_data: bool  # The paper's protocol stands whatever the overlap.

    def __str__(self) -> str:
        return (
            f"{self.documents:,} validation document(s), or {self.share:.1%} of the validation text, are training "
            "documents too"
        )


class SplitFile(BaseModel):
    tokens: int
    sha256: str
    modified: int
    # A program can set the modification time back after an edit, but not this one.
    changed: int | None = None

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        times = {"modified": status.st_mtime_ns, "changed": status.st_ctime_ns}
        return cls(tokens=status.st_size // 2, sha256=file_digest(path), **times)


class Manifest(BaseModel):
    """It is written last, so it marks finished token files. Older ones lack the fields that have defaults."""

    # It is kept when the file is written again, since jobs of the release that made it may still be reading it.
    format: int = storage.FORMAT
    dataset: str
    origin: str
    recipe: dict[str, Any]  # The data settings.
    reader: int | None = None
    files: dict[str, str] = {}  # The first few names, by the source's split.
    rows: dict[str, int]  # By the source's split.
    complete: bool  # Whether this is the whole of one of the paper's data sets.
    shortfall: str | None  # Why it is not.
    overlap: Overlap | None = None
    splits: dict[str, SplitFile]

    def write(self, folder: Path) -> None:
        write_json(folder / "manifest.json", self.model_dump(exclude_unset=True))


class TokenFiles:
    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, folder / "manifest.json"
        if not path.exists():
            raise InputError(
                f"the token files in {folder} are missing: run the same command again to make them"
            )
        try:
            content, version = read_versioned(path)
            self.manifest = Manifest(**content, format=version)
        except (Damaged, ValidationError):
            raise Damaged(f"{path} is damaged: delete {folder} to make it again") from None
        self.complete, self.overlap = self.manifest.complete, self.manifest.overlap
        self.digest = digest_of([self.manifest.splits[split].sha256 for split in SPLITS], 16)

    def digests(self) -> dict[str, str]:
        """Those of both splits together and of each, as a run records them."""
        by_split = {f"{split}_data": self.manifest.splits[split].sha256[:16] for split in SPLITS}
        return {"data_digest": self.digest, **by_split}

    def count(self, split: str) -> int:
        return self.manifest.splits[split].tokens

    def documents(self) -> dict[str, int]:
        """The number of documents that end in each split."""
        if "validation" in (rows := self.manifest.rows):
            return rows
        tokens = self.tokens("validation") if self.count("validation") else np.empty(0)
        end, size = token_count(self.manifest.recipe["tokenizer"]) - 1, 1 << 24
        held_out = sum(int(np.sum(tokens[i : i + size] == end)) for i in range(0, len(tokens), size))
        return {"train": rows["train"] - held_out, "validation": held_out}

    def tokens(self, split: str) -> Tokens:
        with (self.folder / f"{split}.bin").open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)  # Read-ahead would fetch far more than each 2 kB block.
        return np.frombuffer(mapped, "<u2")

    def batches(self, spec: RunSpec) -> "TrainingBatches":
        return TrainingBatches(self.tokens("train"), spec.model.context, spec.train.batch_size, spec.seed)

    def verify(self) -> None:
        for split in SPLITS:
            if not self._is_unchanged(split, path := self.folder / f"{split}.bin"):
                raise InputError(
                    f"{path} has changed since it was made: delete {self.folder} to make it again"
                )

    def _is_unchanged(self, split: str, path: Path) -> bool:
        recorded = self.manifest.splits[split]
        if not path.exists() or (status := path.stat()).st_size != 2 * recorded.tokens:
            return False
        is_touched = (status.st_mtime_ns, status.st_ctime_ns) != (recorded.modified, recorded.changed)
        if not is_touched and status.st_size > ALWAYS_HASHED_BYTES:
            return True
        if (found := SplitFile.of(path)).sha256 != recorded.sha256:
            return False
        if is_touched:  # The file was copied. Recording its new times saves the next run from hashing it.
            self.manifest.splits[split] = found
            with suppress(OSError):  # The cache may be read-only.
                self.manifest.write(self.folder)
        return True

    def require_separate_splits(self) -> None:
        if (overlap := self.overlap) and overlap.share > MOST_OVERLAP and not overlap.is_papers_data:
            raise InputError(
                f"{self.manifest.origin} cannot be validated on: {overlap}, so the validation loss would reward "
                "memorising. Remove the duplicates, such as a copy of a shard, or give a validation file that has none"
            )

    def require_length(self, context: int) -> None:
        for split, needed in (("train", 2 * context), ("validation", context + 1)):
            if self.count(split) < needed:
                raise InputError(
                    f"{self.manifest.origin} is too short: its {split} split has {self.count(split)} tokens, "
                    f"and a context of {context} needs {needed}. Give more text, or a validation file of its "
                    "own, or lower model.context"
                )


def cached_copies(digest: str | None) -> Iterator[TokenFiles]:
    for manifest in sorted(storage.cache_folder().glob("tokens/*/manifest.json")):
        with suppress(Damaged):  # The commands that need these files report that.
            if (files := TokenFiles(manifest.parent)).digest == digest:
                yield files


def cached_tokens(digest: str | None) -> TokenFiles | None:
    """The token files with this digest, if the cache has them."""
    return next(cached_copies(digest), None)


def required_tokens(digest: str | None, run: str, other_remedy: str = "") -> TokenFiles:
    if files := cached_tokens(digest):
        files.verify()
        return files
    raise InputError(
        f"the token files of {run} are not in {storage.cache_folder()}: make them again with `yuriibench prepare` and "
        f"the run's options{other_remedy}"
    )


def first_different_batch(a: RunSpec, a_files: TokenFiles, b: RunSpec, b_files: TokenFiles) -> int | None:
    """The first step at which two runs train on different tokens, among the steps that both take."""
    sources = {
        (files.digests()["train_data"], spec.model.context, spec.train.batch_size, spec.seed)
        for spec, files in ((a, a_files), (b, b_files))
    }
    if len(sources) == 1:
        return None
    a_batches, b_batches = a_files.batches(a), b_files.batches(b)
    steps = progress(range(1, min(a.train.steps, b.train.steps) + 1), "comparing batches")
    return next((step for step in steps if not np.array_equal(a_batches(step), b_batches(step))), None)


def _key(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little")


def _mix(x: Indices) -> Indices:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def permute(indices: Indices, size: int, key: int) -> Indices:
    """Applies the permutation of range(size) that the key selects, without building the whole permutation.

    A Feistel network permutes a range whose size is a power of four. Results that are too large go through it
    again until they fit, which is known as cycle walking.
    """
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = [np.uint64(_key(key, number)) for number in range(_FEISTEL_ROUNDS)]
    result, outside = indices.copy(), np.ones(len(indices), bool)
    while outside.any():
        left, right = result[outside] >> half, result[outside] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_mix(right ^ round_key) & mask)
        result[outside] = (left << half) | right
        outside = result >= size
    return result


def windows(tokens: Tokens, starts: NDArray[np.int64], context: int) -> Tokens:
    """Has the shape (len(starts), context + 1), as the targets are the inputs shifted by one token."""
    return np.take(tokens, starts[:, None] + np.arange(context + 1))


class TrainingBatches:
    """An epoch visits each block once. Later epochs shift the blocks' boundaries and use a new order.

    The order depends only on the file's length, the seed and the position in the run. It uses no library's random
    generator, because those change between releases. It keeps no state, so a run can resume at any step.
    """

    def __init__(self, tokens: Tokens, context: int, batch_size: int, seed: int) -> None:
        self.tokens, self.context, self.batch_size, self.seed = tokens, context, batch_size, seed
        # One block is left over as room for the shift, so that every epoch has the same length.
        self.blocks = len(tokens) // context - 1

    def starts(self, step: int) -> NDArray[np.int64]:
        positions = (step - 1) * self.batch_size + np.arange(self.batch_size, dtype=np.int64)
        epochs, within = np.divmod(positions, self.blocks)
        starts = np.empty_like(positions)
        for epoch in map(int, np.unique(epochs)):
            shift = _key(self.seed, "shift", epoch) % self.context if epoch else 0
            rows, key = epochs == epoch, _key(self.seed, "order", epoch)
            order = permute(within[rows].astype(np.uint64), self.blocks, key)
            starts[rows] = shift + self.context * order.astype(np.int64)
        return starts

    def __call__(self, step: int, rows: slice = slice(None)) -> Tokens:
        """Reads these rows of the global batch of a step, which is counted from 1."""
        return windows(self.tokens, self.starts(step)[rows], self.context)


def validation_starts(length: int, context: int, wanted_tokens: int) -> NDArray[np.int64]:
    """Distinct blocks that are spread evenly over the split. They are the same for every seed."""
    available = (length - 1) // context
    count = min(available, wanted_tokens // context)
    return np.arange(count, dtype=np.int64) * available // count * context


def validation_blocks(tokens: Tokens, context: int, wanted_tokens: int) -> Tokens:
    return windows(tokens, validation_starts(len(tokens), context, wanted_tokens), context)


def map_ahead(function: Callable[[Any], T], items: Iterable[Any], threads: int) -> Iterator[T]:
    """Like `Executor.map`, but it keeps only a few items ahead of its caller, so that memory stays bounded."""
    with ThreadPoolExecutor(threads) as pool:
        futures = (pool.submit(function, item) for item in items)
        begun = deque(islice(futures, 2 * threads))
        while begun:
            begun.extend(islice(futures, 1))
            yield begun.popleft().result()


def extend_digest(digest: str, batch: Tokens) -> str:
    """Adds a batch to the running digest of the tokens that a run has trained on."""
    return hashlib.sha256(digest.encode() + batch.astype("<u2").tobytes()).hexdigest()[:16]
