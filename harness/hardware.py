"""The GPUs that we know by name, with their peak speeds, and the GPUs and cores that this machine has."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass

# Tells a worker how many runs share its GPU, so that each takes only its part of the memory.
RUNS_PER_GPU = "YURIIBENCH_RUNS_PER_GPU"


@dataclass(frozen=True)
class Gpu:
    """The maker's peak TFLOP/s: dense bf16 on tensor cores, and float32 without them."""

    name: str
    bf16_tflops: float
    float32_tflops: float

    @property
    def with_article(self) -> str:
        return f"{'an' if self.name[0] in 'AHLMR' else 'a'} {self.name}"


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


GPUS = {
    "-".join(_words(gpu.name)): gpu
    for gpu in (
        Gpu("A10", 125, 31),
        Gpu("A30", 165, 10),
        Gpu("A40", 150, 37),
        Gpu("A100", 312, 19.5),
        Gpu("A6000", 155, 39),
        Gpu("B200", 2250, 75),
        Gpu("GB200", 2500, 80),
        Gpu("GH200", 989, 67),
        Gpu("H100", 989, 67),
        Gpu("H100 NVL", 835, 60),
        Gpu("H100 PCIe", 756, 51),
        Gpu("H200", 989, 67),
        Gpu("H200 NVL", 835, 60),
        Gpu("L4", 121, 30),
        Gpu("L40", 181, 90),
        Gpu("L40S", 362, 92),
        # torch and SLURM see each of an MI250X's two dies as one GPU.
        Gpu("MI250X", 191, 24),
        Gpu("MI300A", 981, 123),
        Gpu("MI300X", 1307, 163),
        Gpu("RTX 4090", 165, 83),
    )
}


def identify(name: str) -> Gpu | None:
    """Finds the GPU that a driver's device name or a SLURM GPU type stands for.

    Whole words must match, since an RTX A1000 is no A100. A MIG slice or a laptop chip has no known peak.
    """
    words = _words(name)
    if any(re.fullmatch(r"mig|\dg|laptop", word) for word in words):
        return None
    matches = [gpu for key, gpu in GPUS.items() if set(key.split("-")) <= set(words)]
    return max(matches, key=lambda gpu: len(gpu.name), default=None)


def mfu(flops_per_second: float, hardware: str) -> float | None:
    """The model's FLOP/s on one device as a share of its bf16 peak, or None if the peak is unknown."""
    gpu = identify(hardware)
    return flops_per_second / (1e12 * gpu.bf16_tflops) if gpu else None


def visible_gpus() -> list[dict[str, str]]:
    """For each GPU that torch finds, NVIDIA's or AMD's, the environment that limits a process to it."""
    # A child process asks, so that this one needs neither torch nor a CUDA context.
    question = "import json, torch; print(json.dumps([torch.cuda.device_count(), torch.version.hip]))"
    answer = subprocess.run([sys.executable, "-P", "-c", question], capture_output=True, text=True)
    if answer.returncode:
        raise OSError(f"torch cannot be imported: {answer.stderr.strip().rpartition(chr(10))[2]}")
    count, rocm = json.loads(answer.stdout.splitlines()[-1])
    # ROCm reads both variables, and prefers its own.
    is_hip = rocm and "HIP_VISIBLE_DEVICES" in os.environ
    variable = "HIP_VISIBLE_DEVICES" if is_hip else "CUDA_VISIBLE_DEVICES"
    devices = os.environ[variable].split(",") if variable in os.environ else list(map(str, range(count)))
    return [{variable: device} for device in devices[:count]]


def usable_cpus() -> int:
    """The cores that this process may use. macOS has no CPU affinity, so there it is all of them."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
