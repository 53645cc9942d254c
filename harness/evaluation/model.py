"""Loads a run or a reference model behind the one interface that scoring and sampling use."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from baselines.kernels import matmul
from harness.data.tokenizers import Tokenizer, load_tokenizer
from harness.errors import InputError
from harness.evaluation.references import fetch_reference
from harness.runs.folder import RunFolder
from harness.suites.downstream import REFERENCES
from harness.training.weights import load_with_step


@dataclass(frozen=True)
class LanguageModel:
    """The model always runs in float32, because bf16 moves a log-likelihood enough to flip a close choice."""

    # Maps tokens (batch, time) to the final hidden states (batch, time, width). The head is kept separate,
    # so that logits are computed only at the positions that are scored.
    states: Callable[[Tensor], Tensor]
    head: Tensor  # (vocabulary, width)
    context: int
    tokenizer_name: str
    step: int | None = None  # The step after which a run's weights were saved.

    @property
    def device(self) -> torch.device:
        return self.head.device

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_name)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text).tolist())


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def open_run(run: Path, which: str, plugins: Iterable[Path], device: torch.device) -> LanguageModel:
    (model, step), spec = load_with_step(run, which, plugins), RunFolder(run).spec
    model.to(device)
    return LanguageModel(model.states, model.head.detach(), spec.model.context, spec.data.tokenizer, step)


def _affine(weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """GPT-2's linear layer, computed with the faster CPU matmul that our own models use."""
    return matmul(x, weight).add_(bias)


def open_reference(folder: Path, device: torch.device) -> LanguageModel:
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        model, loading = transformers.GPT2Model.from_pretrained(
            folder, dtype=torch.float32, local_files_only=True, use_safetensors=True, output_loading_info=True
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(f"the model in {folder} cannot be loaded ({error}): fetch it again") from None
    if missing := sorted(loading["missing_keys"]):  # transformers would initialise them at random.
        raise InputError(f"the model in {folder} lacks the weight {missing[0]}: fetch it again")
    model.to(device).eval()
    for layer in model.modules():
        if isinstance(layer, transformers.Conv1D):
            layer.forward = partial(_affine, layer.weight, layer.bias)

    def states(tokens: Tensor) -> Tensor:
        last: Tensor = model(tokens, use_cache=False).last_hidden_state
        return last

    return LanguageModel(states, model.wte.weight.detach(), model.config.n_positions, "gpt2")


def open_named(
    name: str, which: str, plugins: Iterable[Path], device: torch.device, local_gpt2: Path | None = None
) -> LanguageModel:
    """Opens the command line's MODEL, which is a reference model's name or a run's folder."""
    if name in REFERENCES:
        return open_reference(fetch_reference(name, local_gpt2), device)
    if not Path(name).is_dir():
        raise InputError(
            f"the model {name} is neither a run's folder nor an output folder, nor one of {', '.join(REFERENCES)}"
        )
    return open_run(Path(name), which, plugins, device)
