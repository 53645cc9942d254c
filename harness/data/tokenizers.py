"""The tokenizers: GPT-2's BPE, the same BPE with only its first merges, and raw bytes."""

import itertools
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness import storage
from harness.data import SEPARATOR
from harness.data.hub import GPT2_REPOSITORY, fetch
from harness.errors import InputError
from harness.spec import token_count
from harness.storage import copy_file, file_digest

Tokens = NDArray[np.uint16]

# Many clusters cannot reach tiktoken's host, so we use the hub's files and check them against tiktoken's hashes.
GPT2_FILES = {
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
}


class Bytes:
    end_of_text = 256

    def encode(self, text: str) -> Tokens:
        return np.frombuffer(text.encode(), np.uint8).astype(np.uint16)

    def decode(self, tokens: list[int]) -> str:
        return bytes(token for token in tokens if token < self.end_of_text).decode(errors="replace")


class BytePairs:
    """GPT-2's BPE up to some rank. Every prefix is a valid BPE, because a merge builds only on earlier ones."""

    def __init__(self, name: str, folder: Path) -> None:
        import tiktoken
        from tiktoken.load import data_gym_to_mergeable_bpe_ranks
        from tiktoken_ext.openai_public import r50k_pat_str

        _verify(folder)
        os.environ.setdefault("TIKTOKEN_CACHE_DIR", "")  # Otherwise tiktoken copies local files to /tmp.
        ranks = data_gym_to_mergeable_bpe_ranks(*(str(folder / file) for file in GPT2_FILES))  # type: ignore[arg-type]
        self.end_of_text = token_count(name) - 1
        kept = {piece: rank for piece, rank in ranks.items() if rank < self.end_of_text}
        # Text never encodes to this token. It is declared because tiktoken is slow without any special token.
        special = {SEPARATOR: self.end_of_text}
        self.encoding = tiktoken.Encoding(
            name, pat_str=r50k_pat_str, mergeable_ranks=kept, special_tokens=special
        )

    def encode(self, text: str) -> Tokens:
        # This method builds no Python list, so it hardly holds the GIL and threads run in parallel.
        return self.encoding.encode_to_numpy(text, disallowed_special=()).astype(np.uint16)

    def decode(self, tokens: list[int]) -> str:
        return self.encoding.decode([token for token in tokens if token < self.end_of_text])


Tokenizer = Bytes | BytePairs


def with_separators(tokenizer: Tokenizer, tokens: list[int], separator: str = SEPARATOR) -> str:
    """Decodes the tokens, and spells out each end-of-text token."""
    groups = itertools.groupby(tokens, lambda token: token == tokenizer.end_of_text)
    return "".join(
        separator * len(list(group)) if is_end else tokenizer.decode(list(group)) for is_end, group in groups
    )


def _verify(folder: Path) -> None:
    for name, digest in GPT2_FILES.items():
        if not (folder / name).is_file():
            raise InputError(f"{folder} lacks {name}: it needs both files of the hub model {GPT2_REPOSITORY}")
        if file_digest(folder / name) != digest:
            raise InputError(f"{folder / name} is not GPT-2's file, as its SHA-256 differs: fetch it again")


def fetch_gpt2(local: Path | None = None) -> Path:
    """Puts the two files of GPT-2's BPE into the cache, from a local folder or from the hub."""
    folder = storage.cache_folder() / "gpt2"
    if local:
        _verify(local)
        for name in GPT2_FILES:
            if not (folder / name).exists():
                copy_file(local / name, folder / name)
    remedy = f"Pass a folder with {' and '.join(GPT2_FILES)} of {GPT2_REPOSITORY} as --data gpt2=FOLDER."
    fetch(GPT2_REPOSITORY, GPT2_FILES, folder, remedy)
    return folder


def load_tokenizer(name: str, folder: Path | None = None) -> Tokenizer:
    """With a `folder` from `fetch_gpt2`, this never touches the network."""
    return Bytes() if name == "bytes" else BytePairs(name, folder or fetch_gpt2())
