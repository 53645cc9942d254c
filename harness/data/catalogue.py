"""The data sets that are known by name. Their counts come from public pins and data set cards."""

from collections.abc import Mapping
from dataclasses import dataclass, field

EMBEDDED = "sotu"


@dataclass(frozen=True)
class HubDataset:
    repository: str
    revision: str
    files: Mapping[str, str]  # a pattern for each split
    rows: Mapping[str, int] = field(default_factory=dict)
    # GPT-2 tokens, with one end-of-text a row, where the exact number is known.
    tokens: Mapping[str, int] = field(default_factory=dict)
    # These two are approximate, for estimates of disk space.
    download_bytes: float = 0
    total_tokens: float = 0
    shards: int = 1


HUB_DATASETS = {
    "tinystories": HubDataset(
        "roneneldan/TinyStories",
        "f54c09fd23315a6f9c86f9dc80f725de7d8f9c64",
        files={"train": "data/train-*.parquet", "validation": "data/validation-*.parquet"},
        rows={"train": 2_119_719, "validation": 21_990},
        tokens={"train": 473_992_236, "validation": 4_765_918},
        download_bytes=1.0e9,
        total_tokens=4.8e8,
        shards=4,
    ),
    "openwebtext": HubDataset(
        "Skylion007/openwebtext",
        "79d93d786212f7344586290adb811d4ae6a1762c",
        files={"train": "plain_text/train-*.parquet"},
        rows={"train": 8_013_769},
        download_bytes=24e9,
        total_tokens=9.04e9,
        shards=80,
    ),
}
DATASETS = (*HUB_DATASETS, EMBEDDED)
# What else --data can point to: the tokenizer's two files, and the downstream tasks.
OTHER_SOURCES = ("gpt2", "hellaswag", "arc_easy")
