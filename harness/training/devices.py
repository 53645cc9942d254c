"""Opens the CPU or GPU that a job was given, refuses a GPU that cannot train the run, and describes both."""

import os
import platform
from importlib.metadata import version

import torch

from baselines.kernels import cpu_name
from harness.errors import InputError
from harness.spec import RunSpec
from slurm.job import NodeFault

# What CUDA and ROCm say when torch was built without code for the GPU.
_NO_KERNELS = ("no kernel image", "invalid device function")
# torch's fallback for bf16 manages 1 to 3 GFLOP/s on a CPU, so it gets through this much work in about a minute.
_MOST_FLOPS_IN_SLOW_BF16 = 1e11


def open_device(kind: str, index: int = 0) -> torch.device:
    """A job that was given a GPU never falls back to the CPU."""
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.backends.cuda.is_built():
        raise InputError(
            f"the job has a GPU, but torch {torch.__version__} is built for CPUs only: install a CUDA or ROCm "
            "build, or pass --set exec.device=cpu"
        )
    if not torch.cuda.is_available():
        raise NodeFault(
            f"torch {torch.__version__} finds no GPU: the driver may be missing, or too old for this build "
            "(`make install TORCH=cu126` installs one for older drivers)"
        )
    # cuBLAS needs this for repeatable matmuls, and reads it at the first one.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Where SLURM binds each task to a GPU of its own, that GPU is number 0.
    device = torch.device("cuda", index % torch.cuda.device_count())
    torch.cuda.set_device(device)
    _require_kernels(device)
    return device


def _require_kernels(device: torch.device) -> None:
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if not any(words in str(error) for words in _NO_KERNELS):
            raise
        raise InputError(
            f"torch {torch.__version__} has no kernels for the {hardware(device)}, only for "
            f"{', '.join(torch.cuda.get_arch_list())}: install a build that supports this GPU "
            "(`make install TORCH=cu126` for older ones), or ask for another GPU"
        ) from None


def has_fast_bf16(device: torch.device) -> bool:
    """On a CPU only oneDNN has fast bf16 matmuls. It needs AVX-512, or the bf16 instructions of newer chips."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def require_precision(spec: RunSpec, device: torch.device) -> None:
    """Refuses a run that would crawl. On a GPU without bf16, autocast emulates it and Inductor compiles nothing."""
    if spec.train.precision != "bf16" or has_fast_bf16(device):
        return
    if device.type == "cuda":
        raise InputError(
            f"the {hardware(device)} has no bf16 instructions: ask for an A100 or a later GPU with the profile's "
            "gpu_type or constraint, or pass --set train.precision=float32, which is several times slower and "
            "leaves the paper's protocol"
        )
    matrices = spec.model.width * (12 * spec.model.layers * spec.model.width + spec.vocabulary)
    if 6 * matrices * spec.tokens > _MOST_FLOPS_IN_SLOW_BF16:
        raise InputError(
            f"the {hardware(device)} has no fast bf16 matmuls, so training would be up to 100 times slower than in "
            "float32: pass --set train.precision=float32, which leaves the paper's protocol, or use a GPU"
        )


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
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
    }
    return {name: number for name, number in found.items() if number}
