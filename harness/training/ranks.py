"""The processes that train one run together. With one process, every call is trivial."""

import itertools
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
from harness.training.devices import open_device
from slurm.job import Job, NodeFault

T = TypeVar("T")

# This is long, because the watchdog decides when a run is stuck.
COLLECTIVE_TIMEOUT = timedelta(hours=2)
# torch raises plain RuntimeErrors for most of these, so only their messages tell them apart.
_MACHINE_FAULT = re.compile(
    r"gloo|nccl|connection (closed|reset)|ECC error|unspecified launch failure|busy or unavailable|"
    r"CUDA (driver|unknown)|CUDA error: unknown|NVLink|launch timed out|no CUDA-capable|initialization error",
    re.IGNORECASE,
)
# A network disk that fails for one node may well work for another, but a full disk is full for all.
_DISK_FAULT = re.compile(r"stale file handle|input/output error|transport endpoint", re.IGNORECASE)
_DISK_FULL = re.compile(r"no space left|quota exceeded", re.IGNORECASE)
_PATH = re.compile(r"'/[^']*'|(?<!\w)/\S+")
# `doctor` joins the ranks several times in one job, and a rendezvous file serves only once.
_joins = itertools.count()


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def share(self, items: int) -> slice:
        """This rank's part of a batch. The parts differ by one at most."""
        return slice(self.rank * items // self.count, (self.rank + 1) * items // self.count)

    def sum(self, *values: Tensor | float) -> list[float]:
        """Adds up each value over all ranks. This waits for the device, so a step calls it once, at its end."""
        stacked = torch.stack(
            [torch.as_tensor(value, dtype=torch.float64).to(self.device) for value in values]
        )
        if self.count > 1:
            dist.all_reduce(stacked)
        return [float(value) for value in stacked.tolist()]

    def from_first(self, value: T) -> T:
        """Gives every rank the value that rank 0 has."""
        shared = [value]
        if self.count > 1:
            dist.broadcast_object_list(shared, 0)
        return shared[0]


def is_node_fault(error: RuntimeError | OSError) -> bool:
    """Whether another node might succeed. Paths are ignored, as a folder may be called anything, "nccl" too."""
    message = _PATH.sub("", str(error))
    if _DISK_FULL.search(message):
        return False
    if isinstance(error, dist.DistError | ConnectionError) or _DISK_FAULT.search(message):
        return True
    return isinstance(error, RuntimeError) and bool(_MACHINE_FAULT.search(message))


@contextmanager
def joined(job: Job, device_kind: str) -> Iterator[Ranks]:
    """Connects this process to the job's other ranks. A fault of the machine becomes a `NodeFault`, for a retry."""
    try:
        device = open_device(device_kind, job.rank_on_node)
        if job.ranks > 1:
            assert job.notes is not None
            # A file, unlike a TCP store, needs no free port and listens on no interface.
            store = dist.FileStore(str(job.notes / f"rendezvous-{next(_joins)}"), job.ranks)  # type: ignore[attr-defined]
            store.set_timeout(COLLECTIVE_TIMEOUT)
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(
                backend, store=store, rank=job.rank, world_size=job.ranks, timeout=COLLECTIVE_TIMEOUT
            )
        yield Ranks(job.rank, job.ranks, device)
    except torch.OutOfMemoryError:
        raise InputError("the GPU ran out of memory: lower it with --set exec.micro_batch_size=N") from None
    except (RuntimeError, OSError) as error:
        if is_node_fault(error):
            raise NodeFault(str(error).strip().partition("\n")[0]) from error
        raise
    if job.ranks > 1:
        dist.destroy_process_group()
