"""The downstream tasks and reference models that a suite can ask for.

The revisions and row counts come from the public data set cards.
"""

from dataclasses import dataclass

from pydantic import PositiveInt

from baselines.settings import Settings
from harness.data.hub import GPT2_REPOSITORY, HubDataset


class Downstream(Settings):
    """A suite's [downstream] table."""

    datasets: tuple[str, ...] = ()  # Runs that train on these are scored.
    limit: PositiveInt | None = None  # Only the first items of each task are scored.
    references: tuple[str, ...] = ()


@dataclass(frozen=True)
class Benchmark:
    hub: HubDataset
    # The split that is scored. Few-shot examples always come from `train`.
    split: str
    # The numbers of shots that the paper reports.
    shots: tuple[int, ...]
    # If a task declares no test split, lm-eval draws one example too many and drops it.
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
    "gpt2": Reference(GPT2_REPOSITORY, layers=12, width=768, download_bytes=5.5e8),
    "gpt2-medium": Reference("openai-community/gpt2-medium", layers=24, width=1024, download_bytes=1.6e9),
}
