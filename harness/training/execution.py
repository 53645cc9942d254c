"""A run's execution options. Its first attempt chooses them and later ones reuse them, so resuming changes no bit."""

import ctypes
import math
import os
import platform
import re
import resource
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baselines.kernels import CHUNK_ROWS
from baselines.model import GPT
from harness.errors import InputError
from harness.runs.records import Attempt
from harness.spec import ExecSettings, RunSpec
from harness.training.ranks import GpuMemory, Ranks, autocast, hardware, require_precision
from paper_tables.differences import differences
from paper_tables.table import label
from slurm.job import NodeFault

CPU_ACTIVATION_BYTES = 1e9
GPU_MEMORY_SHARE = 0.8
# A run keeps its micro-batch, so it does not start on a GPU whose other processes shrink that by more than this.
MOST_SHRINKING = 4
# Each weight has itself, its gradient, DDP's copy of that, two moments, and the optimiser's scratch space.
BYTES_PER_WEIGHT = 24
# A Nesterov block keeps about 25 float32 values for each of a token's coordinates.
BYTES_PER_ACTIVATION = 100
TORCH_BYTES = 8e8
# The plain loss holds each logit in bf16 and in float32, with its log-softmax and its gradient.
BYTES_PER_LOGIT = 14
# From this many elements on, kernels change to 64-bit indices, which are slower and far less tested.
LARGEST_TENSOR = 2**31 - 1

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NEVER = -1
_LARGEST_HEAP_BLOCK = 32 << 20  # glibc allows no more, and still gives larger blocks back to the kernel.


def keep_freed_memory() -> None:
    """Makes glibc keep the memory that a step frees, or the next step pays a page fault for every 4 kB.

    This lasts as long as the process. It changes no result, and does nothing under another C library.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _NEVER)


def linux_bytes(file: str, field: str) -> int | None:
    """Reads a size from a file in /proc. It is None on other systems, or if the process has ended."""
    with suppress(OSError):
        if found := re.search(rf"{field}:\s*(\d+) kB", Path(file).read_text()):
            return 1024 * int(found[1])
    return None


def peak_bytes(device: torch.device) -> int:
    """The most that this process has held so far."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # On Linux getrusage would also count the parent's peak, so it serves only macOS.
    return linux_bytes("/proc/self/status", "VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def host_bytes_per_rank() -> float:
    """The main memory that each rank may take: its share of what is free, within every limit that is set."""
    ranks_on_node = int(os.environ.get("SLURM_NTASKS_PER_NODE", "1"))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [(linux_bytes("/proc/meminfo", "MemAvailable") or installed) / ranks_on_node]
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", "0")):
        limits.append(2**20 * megabytes / ranks_on_node)
    elif megabytes := int(os.environ.get("SLURM_MEM_PER_CPU", "0")):
        limits.append(2**20 * megabytes * int(os.environ.get("SLURM_CPUS_PER_TASK", "1")))
    with suppress(OSError, ValueError):  # Outside a container this file is absent, or says "max".
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) / ranks_on_node)
    own_limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    return min(limits + [limit for limit in own_limits if limit != resource.RLIM_INFINITY])


def cpu_bytes_needed(spec: RunSpec, parameters: int, micro_batch_size: int | None) -> float:
    """An estimate for one rank on a CPU, on the high side, that needs no model."""
    model = spec.model
    sequence = model.context * (
        BYTES_PER_ACTIVATION * model.loops * model.layers * model.width + BYTES_PER_LOGIT * spec.vocabulary
    )
    fitted = max(sequence, min(CPU_ACTIVATION_BYTES, spec.train.batch_size * sequence))
    activations = micro_batch_size * sequence if micro_batch_size else fitted
    # The host also holds the best weights so far, and a checkpoint while it is read.
    return TORCH_BYTES + (BYTES_PER_WEIGHT + 12) * parameters + activations


def _saved_bytes(model: GPT, spec: RunSpec, device: torch.device, sequences: int) -> int:
    sizes: dict[int, int] = {}

    def measure(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    tokens = torch.zeros(sequences, spec.model.context, dtype=torch.long, device=device)
    with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor), autocast(spec, device):
        model.states(tokens)
    return sum(sizes.values())


def fitting_micro_batch(model: GPT, spec: RunSpec, device: torch.device, ranks: int, compiled: bool) -> int:
    """Splits a rank's share of the batch into the fewest equal micro-batches that fit.

    It measures what autograd keeps for one more sequence, so it holds for a plugin's rule too.
    """
    share, context = math.ceil(spec.train.batch_size / ranks), spec.model.context
    if share == 1:
        return 1
    one, two = (_saved_bytes(model, spec, device, sequences) for sequences in (1, 2))
    sequence_bytes, widest_row = two - one, model.stack()[0].mlp.hidden.out_features
    if not compiled and (device.type, spec.train.precision) != ("cpu", "float32"):
        # This is the one case in which the loss holds all its logits.
        sequence_bytes += BYTES_PER_LOGIT * context * spec.vocabulary
        widest_row = max(widest_row, spec.vocabulary)

    def fitting(room: float) -> int:
        return min(share, int(room // sequence_bytes), LARGEST_TENSOR // (context * widest_row))

    most = fitting(CPU_ACTIVATION_BYTES)
    if device.type == "cuda":
        weights = BYTES_PER_WEIGHT * sum(weight.numel() for weight in model.parameters())
        chunk_of_logits = 4 * CHUNK_ROWS * spec.vocabulary  # They and their gradient, in bf16.
        memory = GpuMemory.of(device)
        most, if_alone = (
            fitting(GPU_MEMORY_SHARE * size - weights - chunk_of_logits)
            for size in (memory.usable, memory.share)
        )
        if memory.is_crowded and MOST_SHRINKING * most < if_alone:
            raise memory.fault()
    return math.ceil(share / math.ceil(share / max(1, most)))


# A block is compiled for whole and ragged micro-batches, in training and in validation, and a rule that reads
# its layer's index is compiled again for each layer. Past this limit torch would silently run it eagerly.
MAX_GRAPHS = 8192
COMPILER_CACHE_BYTES = 5e8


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
        if self.device == "cpu":  # The CPU kernels that we use are deterministic already.
            keep_freed_memory()
        else:
            torch.use_deterministic_algorithms(self.deterministic)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
            # cuDNN's attention has no deterministic backward pass, but flash attention has one.
            torch.backends.cuda.enable_cudnn_sdp(not self.deterministic)
        if self.compile:
            dynamo = torch._dynamo.config
            dynamo.recompile_limit = dynamo.accumulated_recompile_limit = MAX_GRAPHS
            # Otherwise DDP cuts each block into several graphs, for an overlap that separate blocks already give.
            dynamo.optimize_ddp = False

    @property
    def inductor_options(self) -> dict[str, bool]:
        return {
            # These kernels have silently corrupted other models' gradients, and baselines/kernels.py needs none.
            "triton.mix_order_reduction": False,
            # Autotuning picks kernels by timing them, so a resumed run could get others, with other last bits.
            "deterministic": self.deterministic,
            "triton.autotune_pointwise": not self.deterministic,
        }

    @contextmanager
    def private_compiler_cache(self) -> Iterator[None]:
        """Gives this process an empty cache on the node's own disk, and removes it afterwards.

        Ranks and jobs that share a cache race on its files, above all on a network disk.
        """
        if not self.compile:
            yield
            return
        from torch._inductor.utils import fresh_cache

        # A container may not see the folder that SLURM names.
        parent = os.environ.get("SLURM_TMPDIR", "")
        parent = parent if os.access(parent, os.W_OK) else tempfile.gettempdir()
        if shutil.disk_usage(parent).free < COMPILER_CACHE_BYTES:
            raise NodeFault(f"{parent} is too full for the compiler's cache: free some space, or set TMPDIR")
        scratch = tempfile.TemporaryDirectory(
            prefix="yuriibench-compiler-", dir=parent, ignore_cleanup_errors=True
        )
        with scratch as folder, fresh_cache(dir=folder, delete=False):
            yield


def _required(asked: ExecSettings, ranks: Ranks) -> dict[str, Any]:
    options = asked.model_dump(include=set(asdict(Execution())), exclude_none=True)
    return options | {"device": ranks.device.type, "ranks": ranks.count}


def could_repeat(attempt: Attempt, asked: ExecSettings, ranks: Ranks) -> bool:
    """Whether this job could have trained the steps of another's attempt, bit for bit."""
    has_options = _required(asked, ranks).items() <= attempt.execution.items()
    return has_options and attempt.hardware == hardware(ranks.device)


def choose(
    asked: ExecSettings, previous: Attempt | None, model: GPT, spec: RunSpec, ranks: Ranks, cpus: int
) -> Execution:
    """The user's options win over those of the previous attempt on the same hardware, and those over defaults."""
    require_precision(spec, ranks.device)
    if spec.train.batch_size < ranks.count:
        raise InputError(f"{ranks.count} ranks cannot share a batch of {spec.train.batch_size}: use fewer")
    options: dict[str, Any] = {"threads": cpus, "compile": ranks.device.type == "cuda"}
    if previous and previous.hardware == hardware(ranks.device):
        options |= previous.execution
    elif previous:
        options["deterministic"] = previous.execution["deterministic"]
    options |= _required(asked, ranks)
    Execution(**options).apply()
    if "micro_batch_size" not in options:
        fitting = fitting_micro_batch(model, spec, ranks.device, ranks.count, options["compile"])
        options["micro_batch_size"] = fitting
    return Execution(**options)


def changes(previous: Attempt, now: Attempt) -> list[str]:
    """What differs between two attempts. A run repeats bit for bit only if nothing does."""
    before, after = (
        {"hardware": attempt.hardware, "code": attempt.code, **attempt.execution, **attempt.versions}
        for attempt in (previous, now)
    )
    return [
        f"{key} changed from {label(old)} to {label(new)} at step {now.from_step}"
        for key, (old, new) in differences(before, after).items()
        if key in after
    ]
