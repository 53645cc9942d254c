"""A model's weights in safetensors files, and a finished run's model from its folder."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from baselines.model import GPT
from harness.errors import InputError
from harness.rules import RuleRegistry
from harness.runs.folder import RunFolder
from harness.runs.snapshot import plugin_copies
from harness.spec import RunSpec
from harness.storage import FORMAT, check_format, replacing, require_space


def build_model(spec: RunSpec, registry: RuleRegistry) -> GPT:
    return GPT(spec.model, spec.vocabulary, registry.scheme(spec), spec.seed)


def model_weights(model: nn.Module) -> dict[str, Tensor]:
    """Each weight once, under its first name, although a rule may share it between its steps."""
    return {name: weight.detach() for name, weight in model.named_parameters()}


@torch.no_grad()
def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    own = model_weights(model)
    if {name: w.shape for name, w in own.items()} != {name: w.shape for name, w in weights.items()}:
        raise InputError("the stored weights do not fit the model that the run's spec describes")
    for name, weight in own.items():
        weight.copy_(weights[name])


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    require_space(path.parent, sum(tensor.nbytes for tensor in tensors.values()), "saving the run")
    header = {"yuriibench": json.dumps({"format": FORMAT, **metadata})}
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, draft, header)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        draft.chmod(mode)  # safetensors may make the file private, but colleagues reuse runs.


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()["yuriibench"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}): restore it from a copy") from None
    check_format(metadata.pop("format"), path)
    return tensors, metadata


def load_model(run: Path | str, which: str = "best", plugins: Iterable[Path | str] = ()) -> GPT:
    """The `best` or `final` model of a finished run, on the CPU. A plugin's rule needs its file."""
    folder = RunFolder(Path(run))
    spec, result = folder.spec, folder.result()
    if which not in ("best", "final"):
        raise InputError(f"a run keeps its `best` and its `final` weights, not {which!r}")
    if not folder.weights(which).exists():
        state = (
            "is unfinished" if result is None else "diverged" if result["status"] != "done" else "was cleaned"
        )
        raise InputError(f"{run} has no {which} weights: it {state}")
    registry = RuleRegistry(map(Path, plugins))
    registry.learn_former_digests(plugin_copies(folder.path.resolve().parent.parent))
    model = build_model(spec, registry)
    load_weights(model, read_tensors(folder.weights(which))[0])
    return model.eval()
