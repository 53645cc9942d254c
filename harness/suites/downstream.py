"""The downstream tasks and reference models that a suite can ask for, and where the models' weights are.

The revisions and row counts come from the public data set cards.
"""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from pydantic import PositiveInt

from baselines.settings import Settings
from harness.data import hub
from harness.data.hub import GPT2_REPOSITORY, HubDataset
from harness.errors import InputError
from harness.storage import cache_folder, require_space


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


MODEL_FILES = ("config.json", "model.safetensors")


def _holds_model(folder: Path, name: str) -> bool:
    """`--data gpt2=FOLDER` may hold either model, so the configuration's shape tells which it is."""
    if not all((folder / file).is_file() for file in MODEL_FILES):
        return False
    try:
        config = json.loads((folder / "config.json").read_bytes())
        shape = config.get("n_layer"), config.get("n_embd")
    except (ValueError, AttributeError):
        raise InputError(f"{folder / 'config.json'} is not a model's configuration: copy it again") from None
    return shape == (REFERENCES[name].layers, REFERENCES[name].width)


def find_reference(name: str, local: Path | None = None) -> Path | None:
    """The model's folder, if it needs no download. A `local` folder may hold each model in a subfolder."""
    given = [local.resolve(), local.resolve() / name] if local else []
    folders = [*given, cache_folder() / "hub" / name]
    return next((folder for folder in folders if _holds_model(folder, name)), None)


def fetch_reference(name: str, local: Path | None = None) -> Path:
    if find_spec("transformers") is None:
        raise InputError(f"{name} is loaded by a package that is not installed: pip install transformers")
    if found := find_reference(name, local):
        return found
    reference, folder = REFERENCES[name], cache_folder() / "hub" / name
    require_space(folder, reference.download_bytes, f"downloading {name}")
    remedy = f"Put its {' and '.join(MODEL_FILES)} into FOLDER/{name}, and pass --data gpt2=FOLDER."
    hub.fetch(reference.repository, MODEL_FILES, folder, remedy)
    return folder
