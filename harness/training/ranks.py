"""The processes that train one run together. With one process, every call is trivial."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from harness.errors import InputError
from slurm.job import Job, NodeFault

T = TypeVar("T")

# Long, because the watchdog, not a collective, decides when a run is stuck.
COLLECTIVE_TIMEOUT = timedelta(hours=2)
# torch raises plain RuntimeErrors for most of these.
_MACHINE_FAULT = re.compile(
    r"gloo|nccl|connection (closed|reset)|ECC error|unspecified launch failure|busy or unavailable|"
    r"CUDA (driver|unknown)|CUDA error: unknown|NVLink|launch timed out|no CUDA-capable|initialization error|"
    r"stale file handle|input/output error|transport endpoint",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def share(self, items: int) -> slice:
        """This rank's part of a batch. The parts differ by one at most."""
        return slice(self.rank * items // self.count, (self.rank + 1) * items // self.count)

    def sum(self, *values: Tensor | float) -> list[float]:
        """Over all ranks. This waits for the device, so a step calls it once, at its end."""
        stacked = torch.stack(
            [torch.as_tensor(value, dtype=torch.float64).to(self.device) for value in values]
        )
        if self.count > 1:
            dist.all_reduce(stacked)
        return [float(value) for value in stacked.tolist()]

    def from_first(self, value: T) -> T:
        shared = [value]
        if self.count > 1:
            dist.broadcast_object_list(shared, 0)
        return shared[0]


def open_device(kind: str, index: int = 0) -> torch.device:
    """A job that was given a GPU never falls back to the CPU."""
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.backends.cuda.is_built():
        raise InputError(
            f"the job has a GPU, but torch {torch.__version__} is built without CUDA: install a CUDA build, "
            "or pass --set exec.device=cpu"
        )
    if not torch.cuda.is_available():
        raise NodeFault("torch finds no GPU: the driver may be missing, or too old for this build of torch")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for repeatable products; read at the first
    # Where SLURM binds each task to a GPU of its own, that one is number 0.
    device = torch.device("cuda", index % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


@contextmanager
def joined(job: Job, device_kind: str) -> Iterator[Ranks]:
    """Also tells the machine's faults from the code's, as only the first kind is worth a retry."""
    try:
        device = open_device(device_kind, job.rank_on_node)
        if job.ranks > 1:
            assert job.notes is not None
            # A file, unlike a TCP store, needs no free port and listens on no interface.
            store = dist.FileStore(str(job.notes / "rendezvous"), job.ranks)  # type: ignore[attr-defined]
            store.set_timeout(COLLECTIVE_TIMEOUT)
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(
                backend, store=store, rank=job.rank, world_size=job.ranks, timeout=COLLECTIVE_TIMEOUT
            )
        yield Ranks(job.rank, job.ranks, device)
    except torch.OutOfMemoryError:
        raise InputError("the GPU ran out of memory: lower it with --set exec.micro_batch_size=N") from None
    except (RuntimeError, OSError) as error:
        if isinstance(error, dist.DistError) or _MACHINE_FAULT.search(str(error)):
            raise NodeFault(str(error).strip().partition("\n")[0]) from error
        raise
    if job.ranks > 1:
        dist.destroy_process_group()
