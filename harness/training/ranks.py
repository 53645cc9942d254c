"""The processes that train one run together, and the device of each. With one process, every call is trivial."""

import itertools
import os
import platform
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from importlib.metadata import version
from ipaddress import ip_address
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]

from baselines.kernels import cpu_name
from harness.data.tokenizers import Tokens
from harness.errors import InputError
from harness.hardware import RUNS_PER_GPU
from harness.spec import RunSpec
from harness.storage import readable_size, write_bytes
from slurm.job import LOOPBACK, Job, NodeFault

# What CUDA and ROCm say when torch was built without code for the GPU.
_NO_KERNELS = ("no kernel image", "invalid device function")
# torch's fallback for bf16 manages 1 to 3 GFLOP/s on a CPU, so it gets through this much work in about a minute.
_MOST_FLOPS_IN_SLOW_BF16 = 1e11
# What torch's allocator, CUDA, NCCL and cuBLAS say when a GPU is full.
_NO_MEMORY = re.compile(r"out of memory|_STATUS_ALLOC_FAILED")
# CUDA's context, its libraries and NCCL hold memory that torch does not count as ours. This bound is an assumption.
_UNCOUNTED_GPU_BYTES = 4e9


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
    return device


def has_fast_bf16(device: torch.device) -> bool:
    """On a CPU only oneDNN has fast bf16 matmuls. It needs AVX-512, or the bf16 instructions of newer chips."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def require_precision(spec: RunSpec, device: torch.device) -> None:
    """Refuses a run that would crawl. On a GPU without bf16, autocast emulates it and Inductor compiles nothing."""
    if spec.train.precision != "bf16" or has_fast_bf16(device):
        return
    # A replay must keep its run's precision, so float32 is a way out only for a new run.
    or_float32 = "A new run can instead take --set train.precision=float32, which leaves the paper's protocol"
    if device.type == "cuda":
        raise InputError(
            f"the {hardware(device)} has no bf16 instructions: use an A100 or a later GPU, which a profile asks for "
            f"with gpu_type or constraint. {or_float32} and is several times slower"
        )
    matrices = spec.model.width * (12 * spec.model.layers * spec.model.width + spec.vocabulary)
    if 6 * matrices * spec.tokens > _MOST_FLOPS_IN_SLOW_BF16:
        raise InputError(
            f"the {hardware(device)} has no fast bf16 matmuls, so this run's steps would be up to 100 times slower "
            f"than in float32: use a GPU, or a CPU with AVX-512. {or_float32}"
        )


class GpuMemory(NamedTuple):
    share: float  # What is meant for this run: the whole GPU, unless several runs were put on it.
    usable: float  # The part of that which is free, or ours already.
    reserved: float  # What torch holds for this process.

    @classmethod
    def of(cls, device: torch.device) -> "GpuMemory":
        free, total = torch.cuda.mem_get_info(device)
        # Runs that start together on one GPU each find all of it free, so they must also keep to their shares.
        share = total / int(os.environ.get(RUNS_PER_GPU, "1"))
        reserved = torch.cuda.memory_reserved(device)
        return cls(share, min(share, free + reserved), reserved)

    @property
    def is_crowded(self) -> bool:
        return self.share - self.usable > _UNCOUNTED_GPU_BYTES

    def fault(self) -> NodeFault:
        return NodeFault(
            f"other processes leave only {readable_size(self.usable)} of the GPU's {readable_size(self.share)} to "
            "this run: end them, or pass --set exec.micro_batch_size=N with a size that fits beside them"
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
# `doctor` joins the ranks several times in one job, and each meeting has a port of its own.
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
        stacked = torch.stack([torch.as_tensor(v, dtype=torch.float64).to(self.device) for v in values])
        if self.count > 1:
            dist.all_reduce(stacked)
        return [float(value) for value in stacked.tolist()]

    def gather(self, share: Tokens, rows: int) -> Tokens:
        """Gives every rank the whole of a batch with this many rows, of which each has read its own share."""
        if self.count == 1:
            return share
        # The shares may differ in size, which all_gather does not allow, so each is padded with zeros and added.
        batch = torch.zeros(rows, share.shape[1], dtype=torch.int32, device=self.device)
        batch[self.share(rows)] = torch.from_numpy(share.astype(np.int32)).to(self.device)
        dist.all_reduce(batch)
        return batch.cpu().numpy().astype(np.uint16)

    @contextmanager
    def as_default_group(self) -> Iterator[None]:
        """Muon and teleportation share their work over torch's default group, if there is one.

        What one rank of a job trains by itself, such as the probe, must not find it, or it would wait for the others.
        """
        world = dist.GroupMember.WORLD
        dist.GroupMember.WORLD = world if self.count > 1 else None
        try:
            yield
        finally:
            dist.GroupMember.WORLD = world

    def broadcast(self, value: T) -> T:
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


def _out_of_memory(error: RuntimeError, device: torch.device | None) -> InputError | NodeFault:
    """The messages are the same whether this run or a stray process has filled the GPU, so the GPU is asked."""
    if device and device.type == "cuda":  # Without a device, not even the first small tensor had room.
        with suppress(RuntimeError):
            if (memory := GpuMemory.of(device)).is_crowded:
                return memory.fault()
            if isinstance(error, torch.OutOfMemoryError) or memory.reserved > memory.share / 2:
                return InputError("the GPU ran out of memory: pass a lower --set exec.micro_batch_size=N")
    return NodeFault("the GPU is out of memory, probably because another process has filled it")


def _address_of(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except socket.gaierror:  # SLURM's name for a node need not be a host name.
        return socket.gethostbyname(socket.gethostname())


def _meet(job: Job) -> Store:
    """Rank 0 serves the store on a free port of its own address, and tells the others through a file.

    torch would listen on every interface, so it is handed a socket. Its FileStore needs `flock` across nodes.
    """
    assert job.notes is not None
    note = job.notes / f"rendezvous-{next(_joins)}"
    if job.host == LOOPBACK:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    connect = partial(TCPStore, world_size=job.ranks, timeout=COLLECTIVE_TIMEOUT, wait_for_workers=False)
    if job.rank == 0:
        listener = socket.create_server((_address_of(job.host), 0), backlog=job.ranks)
        address, port = listener.getsockname()
        store = connect(address, port, is_master=True, master_listen_fd=listener.detach())
        write_bytes(note, f"{socket.gethostname()} {address} {port}".encode())
        return store
    deadline = time.monotonic() + COLLECTIVE_TIMEOUT.total_seconds()
    # Listing the folder refreshes NFS's cache, which would go on saying that the file does not exist.
    while note not in job.notes.iterdir():
        if time.monotonic() > deadline:
            raise NodeFault("rank 0 never said where the ranks should meet")
        time.sleep(0.1)
    host, address, port = note.read_text().split()
    if ip_address(address).is_loopback and host != socket.gethostname():
        raise InputError(
            f"{host} resolves its own name to {address}, which other nodes cannot reach: set JOB_HOST to "
            "the node's address in the profile's `setup`"
        )
    return connect(address, int(port))


@contextmanager
def joined(job: Job, device_kind: str) -> Iterator[Ranks]:
    """Connects this process to the job's other ranks. A fault of the machine becomes a `NodeFault`, for a retry."""
    device = None
    try:
        device = open_device(device_kind, job.rank_on_node)
        if job.ranks > 1:
            store = _meet(job)
            backend = "nccl" if device.type == "cuda" else "gloo"
            if backend == "nccl":
                # Only if this is on now does NCCL leave out NVLS, whose sums do not always repeat. The ranks need
                # NCCL to learn the run's own choice, which `Execution.apply` then sets for everything else.
                torch.use_deterministic_algorithms(True)
            dist.init_process_group(
                backend, store=store, rank=job.rank, world_size=job.ranks, timeout=COLLECTIVE_TIMEOUT
            )
        yield Ranks(job.rank, job.ranks, device)
    except (RuntimeError, OSError) as error:
        if isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)):
            raise _out_of_memory(error, device) from error
        if is_node_fault(error):
            raise NodeFault(str(error).strip().partition("\n")[0]) from error
        raise
    if job.ranks > 1:
        dist.destroy_process_group()
