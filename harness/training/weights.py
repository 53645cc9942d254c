"""A run's weights and checkpoints in safetensors files, and its model from those."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from baselines.model import GPT
from baselines.settings import ModelSettings
from baselines.vetting import smallest_like
from harness.errors import InputError
from harness.rules import RuleRegistry
from harness.runs.folder import WEIGHTS, RunFolder
from harness.runs.integrity import checked_weights, checkpoint_is_whole, checksum
from harness.runs.migrate import recognise_plugins
from harness.runs.snapshot import source_digest
from harness.spec import RunSpec
from harness.storage import DRAFT_SUFFIX, FORMAT, Damaged, check_format, draft_of, require_space, saving
from harness.terminal import warn

_NARROW = {"heads": 2, "width": 16, "context": 12}


def build_model(spec: RunSpec, registry: RuleRegistry) -> GPT:
    return GPT(spec.model, spec.vocabulary, registry.scheme(spec), spec.seed)


def narrow_model(spec: RunSpec, registry: RuleRegistry) -> ModelSettings:
    """The model of the run's probes. A plugin's rule may need one that is more like the run's."""
    if not spec.rule_code:
        return spec.model.model_copy(update=_NARROW)
    return smallest_like(registry.scheme(spec), spec.model, _NARROW)


@torch.no_grad()
def forward_probe(spec: RunSpec, registry: RuleRegistry) -> float:
    """The loss of a narrow model with fixed weights, which shows any change to what stored weights compute."""
    model = GPT(narrow_model(spec, registry), 32, registry.scheme(spec)).eval()
    for weight in model.parameters():
        places = torch.arange(1, weight.numel() + 1, dtype=torch.float64)
        weight.copy_(0.3 * places.square().sin().view_as(weight))
    tokens = torch.arange(2 * model.settings.context).view(2, -1) % 32
    return float(model.logits(tokens).logsumexp(-1).mean())


def _require_same_model(run: RunFolder, registry: RuleRegistry) -> None:
    probe = run.probe()
    if probe is None or probe.forward is None or (source_digest() in probe.code and not run.spec.rule_code):
        return
    if not math.isclose(forward_probe(run.spec, registry), probe.forward, rel_tol=2e-5):
        raise InputError(
            f"{run.path} was trained by other code, and the installed model computes something else from the "
            "same weights: undo the change, or repeat its `reproduce` command with --retrain"
        )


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
    """safetensors writes only to a path, so it fills the draft that `saving` will rename."""
    require_space(path.parent, sum(tensor.nbytes for tensor in tensors.values()), "saving the run")
    header = {"yuriibench": json.dumps({"format": FORMAT, **metadata})}
    draft = draft_of(path)
    with saving(path, draft) as file:
        try:
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, draft, header)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        # It may have put a new, private file there, but colleagues reuse runs.
        draft.chmod(os.fstat(file.fileno()).st_mode)
        with draft.open("rb") as written:
            os.fsync(written.fileno())


def read_tensors(path: Path, prefix: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors whose names begin with the prefix, without it, and the file's metadata."""
    try:
        with safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()["yuriibench"])
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            tensors = {name.removeprefix(prefix): file.get_tensor(name) for name in names}
    except (SafetensorError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged ({error}): restore it from a copy") from None
    check_format(metadata.pop("format"), path)
    return tensors, metadata


def _latest_weights(run: RunFolder) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """This takes no lock, so training may replace the checkpoints meanwhile. It then reads the new ones."""
    while True:
        saved_step = max((attempt.saved_step for attempt in run.attempts()[-1:]), default=0)
        found = run.newest_checkpoints()
        if run.has_all_steps():
            return read_tensors(checked_weights(run, "final"))
        try:
            for checkpoint in found:
                if checkpoint_is_whole(checkpoint):
                    weights, state = read_tensors(checkpoint, "model/")
                    if checkpoint == found[0] and state["step"] < saved_step:
                        warn(f"the checkpoint of step {saved_step} is gone, so {checkpoint} is read")
                    return weights, state
                warn(f"{checkpoint} is damaged, so it is passed over")
        except (OSError, RuntimeError):  # torch raises the latter if the file vanishes as it is opened.
            if found == run.newest_checkpoints():
                raise
            continue
        raise InputError(
            f"{run.checkpoints} holds no whole checkpoint. A run saves one every exec.checkpoint_seconds, and "
            "when it is stopped"
        )


def load_with_step(run: Path | str, which: str, plugins: Iterable[Path | str] = ()) -> tuple[GPT, int | None]:
    """The model of `load_model`, and the step after which its weights were saved."""
    folder = RunFolder(Path(run))
    spec = folder.spec
    if which not in (*WEIGHTS, "latest"):
        raise InputError(f"a run has its `best`, its `final` and its `latest` weights, not {which!r}")
    is_latest = which == "latest"
    weights, saved = _latest_weights(folder) if is_latest else read_tensors(checked_weights(folder, which))
    registry = RuleRegistry(map(Path, plugins))
    recognise_plugins(registry, folder.path.resolve().parent.parent)
    model = build_model(spec, registry)
    _require_same_model(folder, registry)
    load_weights(model, weights)
    return model.eval(), saved.get("step")


def load_model(run: Path | str, which: str = "best", plugins: Iterable[Path | str] = ()) -> GPT:
    """The `best` or `final` model of a finished run, or the `latest` of any run, on the CPU.

    A plugin's rule needs its file.
    """
    return load_with_step(run, which, plugins)[0]


KEPT = 2


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.split("-")[1])


def save(run: RunFolder, step: int, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> Path:
    unnamed = run.checkpoints / f".unnamed{DRAFT_SUFFIX}"
    write_tensors(unnamed, tensors, metadata)
    saved = unnamed.replace(run.checkpoints / f"step-{step:09}-{checksum(unnamed)}.safetensors")
    for old in run.newest_checkpoints()[KEPT:]:
        old.unlink()
    return saved


def newest_valid(run: RunFolder, expected_step: int, warn: Callable[[str], None]) -> Path | None:
    """Returns None only if the run never had a checkpoint. One that lost them must not quietly start again."""
    # A process that was killed while saving leaves these. safetensors calls its own drafts `.tmp…`.
    for leftover in [*run.checkpoints.glob(f".*{DRAFT_SUFFIX}"), *run.checkpoints.glob(".tmp??????")]:
        leftover.unlink()
    found = run.newest_checkpoints()
    valid = next(filter(checkpoint_is_whole, found), None)
    if not (found or expected_step):
        return None
    if valid is None:
        gone = f"its checkpoint of step {expected_step} is gone"
        problem = f"all its checkpoints are damaged, {found[0].name} too" if found else gone
        raise InputError(
            f"the run cannot resume, as {problem}: restore {run.checkpoints} from a copy, or move "
            f"{run.path} out of the output folder to train it from the start"
        )
    for damaged in found[: found.index(valid)]:
        warn(f"the checkpoint {damaged.name} is damaged: resuming from {valid.name}")
        damaged.rename(damaged.with_suffix(".damaged"))
    if valid == found[0] and step_of(valid) < expected_step:
        warn(f"the checkpoint of step {expected_step} is gone: resuming from {valid.name}")
    return valid
