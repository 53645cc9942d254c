"""The job behind `doctor`: one check after another, each leaving a finding in the rehearsal's folder."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm.job import Interrupted, Job

NEEDED = (
    "torch",
    "numpy",
    "pydantic",
    "safetensors",
    "tiktoken",
    "datasets",
    "pandas",
    "scipy",
    "matplotlib",
)
# Each check, in order, with the remedy for its failure.
REMEDIES = {
    "start": "make the profile's `python`, `launcher` and `setup` lines work on a compute node, and put the "
    "output folder on a disk that the nodes share; the log shows what was tried",
    "imports": "install yuriibench into the profile's `python`, of the submitter's version, or "
    "load its modules in `setup`",
    "paths": "set YURIIBENCH_ROOT to a disk that the nodes share, and bind it into any container",
    "driver": "ask for GPU nodes in the profile, give a container --nv, and install a CUDA build of torch that "
    "the driver supports; for a cluster without GPUs set gpus = 0",
    "collective": "name the nodes' network in `setup` (NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME), or use one node",
    "compilation": "load a C compiler and Python's headers in `setup`, or pass --set exec.compile=false",
    "largest model": "lower exec.micro_batch_size, raise memory_gb, or ask for larger GPUs by `constraint`",
    "requeue": "if the site forbids requeueing, raise time_limit, or repeat `reproduce` after each time limit",
}


def python_version() -> str:
    return "{}.{}".format(*sys.version_info)


def finding(folder: Path, check: str) -> Path:
    return folder / "findings" / check.replace(" ", "-")


@contextmanager
def _checking(job: Job, folder: Path, check: str) -> Iterator[list[str]]:
    """Plain files and the standard library only, as the imports are among the things on trial."""
    details: list[str] = []
    try:
        yield details
    except Interrupted:
        raise
    except Exception as error:
        finding(folder, check).with_suffix(".failed").write_text(" ".join(str(error).split()))
        raise
    if job.rank == 0:
        finding(folder, check).with_suffix(".passed").write_text(", ".join(details))
        job.beat()


def rehearse(job: Job, *, out: str, cache: str, python: str, training: dict[str, Any]) -> None:
    """`training` holds the arguments of `jobs.train`."""
    folder, options = Path(out), training["options"]
    resumed = finding(folder, "largest model").with_suffix(".passed").exists()
    if not resumed:
        _check_machine(job, folder, Path(cache), python, options)
    from harness import jobs

    with _checking(job, folder, "requeue" if resumed else "largest model") as details:
        if resumed:
            jobs.train(job, **training)
            details.append("saved, was requeued, and resumed")
            return
        job.note("stop")  # what the warning before a time limit does
        try:
            jobs.train(job, **training)
        except Interrupted:
            details.append("made a step and saved a checkpoint")
    raise Interrupted


def _check_machine(job: Job, folder: Path, cache: Path, python: str, options: dict[str, Any]) -> None:
    with _checking(job, folder, "start") as details:
        details.append(f"{job.ranks} rank(s) with {job.cpus} CPU(s) each")
    with _checking(job, folder, "imports") as details:
        if python != python_version():  # tasks are pickled, and plugins hashed, by the submitter's Python
            raise ImportError(f"the job has Python {python_version()}, and the submitter {python}")
        modules = [importlib.import_module(name) for name in NEEDED]
        details.append(f"torch {modules[0].__version__}")

    import torch

    from harness.jobs import keep_compiler_caches_in
    from harness.storage import locked
    from harness.training.execution import hardware
    from harness.training.ranks import joined, open_device

    keep_compiler_caches_in(folder)
    with _checking(job, folder, "paths") as details, locked(folder / f"lock-{job.rank}", patience=5):
        if not cache.is_dir():
            raise FileNotFoundError(f"the cache {cache} is not visible from the node")
        details.append("the cache is visible, and the output folder takes writes and locks")
    with _checking(job, folder, "driver") as details:
        device = open_device(options["device"], job.rank_on_node)
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()
        details.append(hardware(device))
    with _checking(job, folder, "collective") as details:
        assert job.notes is not None
        meeting = job.notes / "collective"  # training has the usual meeting place
        meeting.mkdir(exist_ok=True)
        with joined(replace(job, notes=meeting), options["device"]) as ranks:
            if ranks.sum(1.0) != [job.ranks]:
                raise ArithmeticError("a sum over the ranks came out wrong")
        details.append(f"{job.ranks} ranks agree" if job.ranks > 1 else "not needed with one rank")
    with _checking(job, folder, "compilation") as details:
        compiles = options.get("compile", device.type == "cuda")
        if compiles:
            torch.compile(lambda x: x.sin() + 1)(ones).sum().item()
        details.append("works" if compiles else "not used")
