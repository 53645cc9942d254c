"""The downstream tasks and the reference models. Pins and counts come from public data set cards."""

from dataclasses import dataclass

from harness.data.catalogue import HubDataset
from harness.data.tokenizers import GPT2_REPOSITORY


@dataclass(frozen=True)
class Benchmark:
    hub: HubDataset
    # The split that is scored. Examples come from `train`.
    split: str
    # The paper's settings.
    shots: tuple[int, ...]
    # lm-eval draws one example too many, and drops it, for a task that declares no test split.
    spare_examples: int = 0


BENCHMARKS = {
    "hellaswag": Benchmark(
        HubDataset(
            "Rowan/hellaswag",
            "218ec52e09a7e7462a5400043bb9a69a41d06b76",
            files={"train": "data/train-*.parquet", "validation": "data/validation-*.parquet"},
            rows={"train": 39_905, "validation": 10_042},
            download_bytes=4e7,
        ),
        split="validation",
        shots=(0, 10),
        spare_examples=1,
    ),
    "arc_easy": Benchmark(
        HubDataset(
            "allenai/ai2_arc",
            "210d026faf9955653af8916fad021475a3f00453",
            files={"train": "ARC-Easy/train-*.parquet", "test": "ARC-Easy/test-*.parquet"},
            rows={"train": 2_251, "test": 2_376},
            download_bytes=1e6,
        ),
        split="test",
        shots=(0, 25),
    ),
}


@dataclass(frozen=True)
class Reference:
    repository: str
    layers: int
    width: int
    download_bytes: float


REFERENCE_CONTEXT = 1024
REFERENCES = {
    "gpt2": Reference(GPT2_REPOSITORY, 12, 768, 5.5e8),
    "gpt2-medium": Reference("openai-community/gpt2-medium", 24, 1024, 1.6e9),
}
