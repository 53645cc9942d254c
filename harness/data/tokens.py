"""Token files: `train.bin` and `validation.bin` of little-endian 16-bit tokens, and their manifest."""

import mmap
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from harness.data.tokenizers import Tokens
from harness.errors import InputError
from harness.storage import digest_of, file_digest, read_json, write_json

SPLITS = ("train", "validation")
# A larger file is hashed again only if its time has changed: a start must not wait for 18 GB to be read.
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
        self.manifest = read_json(folder / "manifest.json")

    @property
    def digest(self) -> str:
        return digest_of([self.manifest["splits"][split]["sha256"] for split in SPLITS], 16)

    @property
    def complete(self) -> bool:
        """Whether this is the whole of one of the paper's data sets."""
        return bool(self.manifest["complete"])

    def count(self, split: str) -> int:
        return int(self.manifest["splits"][split]["tokens"])

    def tokens(self, split: str) -> Tokens:
        with (self.folder / f"{split}.bin").open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)  # reading ahead of each 2 kB window would multiply the traffic
        return np.frombuffer(mapped, "<u2")

    def verify(self) -> None:
        for split in SPLITS:
            path, recorded = self.folder / f"{split}.bin", self.manifest["splits"][split]
            changed = InputError(
                f"{path} has changed since it was made: delete {self.folder} to make it again"
            )
            if not path.exists() or path.stat().st_size != 2 * recorded["tokens"]:
                raise changed
            touched = path.stat().st_mtime_ns != recorded["modified"]
            if (touched or path.stat().st_size <= ALWAYS_HASHED_BYTES) and file_digest(path) != recorded[
                "sha256"
            ]:
                raise changed
            if touched:  # a copy: spare the next start the read, unless the cache is read-only
                recorded["modified"] = path.stat().st_mtime_ns
                with suppress(OSError):
                    write_json(self.folder / "manifest.json", self.manifest)

    def require_length(self, context: int) -> None:
        for split, needed in (("train", 2 * context), ("validation", context + 1)):
            if self.count(split) < needed:
                raise InputError(
                    f"{self.manifest['origin']} is too short: its {split} split has {self.count(split)} tokens, "
                    f"and a context of {context} needs {needed}. Give more text, or a validation file of its "
                    "own, or lower model.context"
                )
