"""Token files: `train.bin` and `validation.bin` of little-endian 16-bit tokens, and their manifest."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from harness import places
from harness.data.batches import TrainingBatches
from harness.data.documents import format_of
from harness.data.tokenizers import Tokens
from harness.errors import InputError
from harness.spec import RunSpec, token_count
from harness.storage import Damaged, digest_of, file_digest, read_json, write_json
from harness.terminal import progress

SPLITS = ("train", "validation")
# A larger file is hashed only if its modification time has changed, so that a run need not read 18 GB to start.
ALWAYS_HASHED_BYTES = 1 << 28


def describe_split(path: Path) -> dict[str, Any]:
    status = path.stat()
    return {"tokens": status.st_size // 2, "sha256": file_digest(path), "modified": status.st_mtime_ns}


class TokenFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / "manifest.json").exists():
            raise InputError(
                f"the token files in {folder} are missing: run the same command again to make them"
            )
        try:
            self.manifest = read_json(folder / "manifest.json")
        except Damaged:
            raise Damaged(
                f"{folder / 'manifest.json'} is damaged: delete {folder} to make it again"
            ) from None

    @property
    def digest(self) -> str:
        return digest_of([self.manifest["splits"][split]["sha256"] for split in SPLITS], 16)

    def split_digest(self, split: str) -> str:
        return str(self.manifest["splits"][split]["sha256"][:16])

    @property
    def complete(self) -> bool:
        """Whether this is the whole of one of the paper's data sets."""
        return bool(self.manifest["complete"])

    def count(self, split: str) -> int:
        return int(self.manifest["splits"][split]["tokens"])

    def documents(self) -> dict[str, int]:
        """The number of documents that end in each split."""
        rows = self.manifest["rows"]
        if "validation" in rows:
            return dict(rows)
        tokens = (
            np.memmap(self.folder / "validation.bin", "<u2", "r") if self.count("validation") else np.empty(0)
        )
        end, size = token_count(self.manifest["recipe"]["tokenizer"]) - 1, 1 << 24
        held_out = sum(int(np.sum(tokens[i : i + size] == end)) for i in range(0, len(tokens), size))
        return {"train": rows["train"] - held_out, "validation": held_out}

    def tokens(self, split: str) -> Tokens:
        with (self.folder / f"{split}.bin").open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)  # Read-ahead would fetch far more than each 2 kB block.
        return np.frombuffer(mapped, "<u2")

    def batches(self, spec: RunSpec) -> TrainingBatches:
        return TrainingBatches(self.tokens("train"), spec.model.context, spec.train.batch_size, spec.seed)

    def verify(self) -> None:
        for split in SPLITS:
            if not self._is_unchanged(split):
                raise InputError(
                    f"{self.folder / f'{split}.bin'} has changed since it was made: delete {self.folder} to "
                    "make it again"
                )

    def _is_unchanged(self, split: str) -> bool:
        path, recorded = self.folder / f"{split}.bin", self.manifest["splits"][split]
        if not path.exists() or (status := path.stat()).st_size != 2 * recorded["tokens"]:
            return False
        touched = status.st_mtime_ns != recorded["modified"]
        if (touched or status.st_size <= ALWAYS_HASHED_BYTES) and file_digest(path) != recorded["sha256"]:
            return False
        if touched:  # The file was copied. Recording its new time saves the next run from hashing it.
            recorded["modified"] = status.st_mtime_ns
            with suppress(OSError):  # The cache may be read-only.
                write_json(self.folder / "manifest.json", self.manifest)
        return True

    def require_length(self, context: int) -> None:
        for split, needed in (("train", 2 * context), ("validation", context + 1)):
            if self.count(split) < needed:
                raise InputError(
                    f"{self.manifest['origin']} is too short: its {split} split has {self.count(split)} tokens, "
                    f"and a context of {context} needs {needed}. Give more text, or a validation file of its "
                    "own, or lower model.context"
                )


def cached_copies(digest: str | None) -> Iterator[TokenFiles]:
    for manifest in sorted(places.cache().glob("tokens/*/manifest.json")):
        try:
            files = TokenFiles(manifest.parent)
        except Damaged:  # The commands that need these files report that.
            continue
        if files.digest == digest:
            yield files


def cached_tokens(digest: str | None) -> TokenFiles | None:
    """The token files with this digest, if the cache has them."""
    return next(cached_copies(digest), None)


def required_tokens(digest: str | None, run: str, other_remedy: str = "") -> TokenFiles:
    if files := cached_tokens(digest):
        return files
    raise InputError(
        f"the token files of {run} are not in {places.cache()}: make them again with `yuriibench prepare` and "
        f"the run's options{other_remedy}"
    )


def first_release_tokens(digest: str, source: Path) -> TokenFiles | None:
    """The token files with this digest, if the first release made them of a source that has not changed since.

    That release misread some sources, so reading them again may give other tokens.
    """
    for files in cached_copies(digest):
        if "files" not in files.manifest and files.manifest["origin"] == str(source.resolve()):
            made = (files.folder / "manifest.json").stat().st_mtime_ns
            data = (path for path in (source, *source.rglob("*")) if path.is_file() and format_of(path))
            if all(path.stat().st_mtime_ns <= made for path in data):
                return files
    return None


def first_different_batch(a: RunSpec, a_files: TokenFiles, b: RunSpec, b_files: TokenFiles) -> int | None:
    """The first step at which two runs train on different tokens, among the steps that both take."""
    sources = {
        (files.split_digest("train"), spec.model.context, spec.train.batch_size, spec.seed)
        for spec, files in ((a, a_files), (b, b_files))
    }
    if len(sources) == 1:
        return None
    a_batches, b_batches = a_files.batches(a), b_files.batches(b)
    steps = progress(range(1, min(a.train.steps, b.train.steps) + 1), "comparing batches")
    return next((step for step in steps if not np.array_equal(a_batches(step), b_batches(step))), None)
