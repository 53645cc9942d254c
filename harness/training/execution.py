"""How a run is carried out: chosen at its first attempt, stored, and reused, so that resuming changes no bit."""

import math
import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from baselines.kernels import cpu_name
from baselines.model import GPT
from harness.errors import InputError
from harness.runs.folder import Attempt
from harness.spec import ExecSettings, RunSpec
from harness.suites.file import label
from harness.training.allocator import keep_freed_memory
from harness.training.ranks import Ranks

CPU_ACTIVATION_BYTES = 1e9
GPU_MEMORY_SHARE = 0.8
# For each weight: itself, its gradient, DDP's copy of that, two moments, and the optimiser's scratch.
BYTES_PER_WEIGHT = 24


@dataclass(frozen=True)
class Execution:
    device: str = "cpu"
    ranks: int = 1
    threads: int = 1
    micro_batch_size: int = 1
    compile: bool = False
    deterministic: bool = True

    def apply(self) -> None:
        torch.set_num_threads(self.threads)
        if self.device == "cpu":
            keep_freed_memory()
        if self.device == "cuda":  # the CPU's kernels that we use are deterministic already
            torch.use_deterministic_algorithms(self.deterministic)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
            # cuDNN's attention has no deterministic backward pass; flash attention has.
            torch.backends.cuda.enable_cudnn_sdp(not self.deterministic)


def autocast(spec: RunSpec, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=spec.train.precision == "bf16")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()})"


def versions() -> dict[str, str]:
    found = {
        "platform": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": version("numpy"),
    }
    return found | ({"cuda": torch.version.cuda} if torch.version.cuda else {})


def _saved_bytes(model: GPT, spec: RunSpec, device: torch.device, sequences: int) -> int:
    sizes: dict[int, int] = {}

    def measure(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    tokens = torch.zeros(sequences, spec.model.context, dtype=torch.long, device=device)
    with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor), autocast(spec, device):
        model.states(tokens)
    return sum(sizes.values())


def fitting_micro_batch(model: GPT, spec: RunSpec, ranks: Ranks, compiled: bool) -> int:
    """From what autograd keeps for one more sequence: measured, so that it holds for any rule."""
    share = math.ceil(spec.train.batch_size / ranks.count)
    if share == 1:
        return 1
    one, two = (_saved_bytes(model, spec, ranks.device, sequences) for sequences in (1, 2))
    sequence = two - one
    loss_is_tiled = ranks.device.type == "cpu" and spec.train.precision == "float32" and not compiled
    if not loss_is_tiled:
        # The logits in bf16 and float32, their log-softmax, and the gradient.
        sequence += 14 * spec.model.context * spec.vocabulary
    room = CPU_ACTIVATION_BYTES
    if ranks.device.type == "cuda":
        memory = torch.cuda.get_device_properties(ranks.device).total_memory
        room = GPU_MEMORY_SHARE * memory - BYTES_PER_WEIGHT * sum(p.numel() for p in model.parameters())
    passes = math.ceil(share / max(1, int(room // sequence)))
    return math.ceil(share / passes)


def choose(
    asked: ExecSettings, previous: Attempt | None, model: GPT, spec: RunSpec, ranks: Ranks, cpus: int
) -> Execution:
    """What was asked for wins. Then what the run had before, if the hardware is the same. Then a fit."""
    if spec.train.batch_size < ranks.count:
        raise InputError(f"{ranks.count} ranks cannot share a batch of {spec.train.batch_size}: use fewer")
    options: dict[str, Any] = {"threads": cpus, "compile": ranks.device.type == "cuda"}
    if previous and previous.hardware == hardware(ranks.device):
        options |= previous.execution
    elif previous:
        options["deterministic"] = previous.execution["deterministic"]
    options |= asked.model_dump(include=set(asdict(Execution())), exclude_none=True)
    options |= {"device": ranks.device.type, "ranks": ranks.count}
    Execution(**options).apply()
    if "micro_batch_size" not in options:
        options["micro_batch_size"] = fitting_micro_batch(model, spec, ranks, options["compile"])
    return Execution(**options)


def changes(previous: Attempt, now: Attempt) -> list[str]:
    """Bit for bit is promised only while there are none."""
    before, after = (
        {"hardware": attempt.hardware, "code": attempt.code, **attempt.execution, **attempt.versions}
        for attempt in (previous, now)
    )
    return [
        f"{key} changed from {label(before.get(key))} to {label(value)} at step {now.from_step}"
        for key, value in after.items()
        if before.get(key) != value
    ]
