"""A run's execution options. Its first attempt chooses them and later ones reuse them, so resuming changes no bit."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch

from baselines.model import GPT
from harness.errors import InputError
from harness.runs.records import Attempt
from harness.spec import ExecSettings, RunSpec
from harness.suites.file import label
from harness.training.devices import hardware, require_precision
from harness.training.memory import fitting_micro_batch, keep_freed_memory
from harness.training.ranks import Ranks
from slurm.job import NodeFault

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
            torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = (
                MAX_GRAPHS
            )
            # Otherwise DDP cuts each block into several graphs, for an overlap that separate blocks already give.
            torch._dynamo.config.optimize_ddp = False

    @property
    def inductor_options(self) -> dict[str, bool]:
        return {
            # These kernels have silently corrupted other models' gradients, and baselines/norms.py needs none.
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
    options |= asked.model_dump(include=set(asdict(Execution())), exclude_none=True)
    options |= {"device": ranks.device.type, "ranks": ranks.count}
    Execution(**options).apply()
    if "micro_batch_size" not in options:
        options["micro_batch_size"] = fitting_micro_batch(
            model, spec, ranks.device, ranks.count, options["compile"]
        )
    return Execution(**options)


def changes(previous: Attempt, now: Attempt) -> list[str]:
    """What differs between two attempts. A run repeats bit for bit only if nothing does."""
    before, after = (
        {"hardware": attempt.hardware, "code": attempt.code, **attempt.execution, **attempt.versions}
        for attempt in (previous, now)
    )
    return [
        f"{key} changed from {label(before.get(key))} to {label(value)} at step {now.from_step}"
        for key, value in after.items()
        if before.get(key) != value
    ]
