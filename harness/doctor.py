"""The job behind `doctor`. It runs one check after another, and leaves each one's result in a file.

Whether torch imports is among the things that it checks, so whatever needs torch is imported late.
"""

import fcntl
import gc
import importlib
import json
import math
import mmap
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from harness import jobs
from harness.rules import RuleRegistry
from harness.runs.folder import RunFolder
from harness.runs.metrics import Metrics
from harness.runs.snapshot import own_snapshot, plugins_in
from harness.spec import ExecSettings, RunSpec
from harness.storage import readable_size
from slurm import commands
from slurm.job import Interrupted, Job
from slurm.locks import locked, parts_seen_held
from slurm.secrets import redacted

# A resumed run's losses may differ by rounding. Beyond this many nats, the resume itself must be wrong.
WORST_RESUME_DIFFERENCE = 0.01
# Each rank makes this many reads to time the disk. Without token files, it reads a scratch file of this size.
DISK_READS = 1024
SCRATCH_BYTES = 1 << 25


@dataclass(frozen=True)
class Finding:
    summary: str
    status: Literal["ok", "warning", "failed"] = "ok"
    numbers: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rehearsal:
    """What the job is to check."""

    folder: Path
    cache: Path
    python: str  # the submitter's version
    modules: tuple[str, ...]
    tokens: Path
    options: dict[str, Any]  # the execution options
    parameters: int  # of the largest model
    specs: list[dict[str, Any]]  # the runs whose gradients are checked
    # The same short run in two output folders. One is trained in one go, and the other is paused and resumed.
    undisturbed: Path
    paused: Path
    # The cluster and the script of a training job, which the job tries out. A workstation has none.
    submission: tuple[str, str] | None = None
    host: str = field(default_factory=socket.gethostname)  # the submitter's

    @property
    def lock(self) -> Path:
        return self.folder / "submitter.lock"

    def _file(self, check: str, suffix: str) -> Path:
        return self.folder / "findings" / f"{check.replace(' ', '-')}.{suffix}"

    def finding(self, check: str) -> Finding | None:
        """A failure on any rank outweighs rank 0's result. A check that has not ended has no finding."""
        for file in (self._file(check, "failed"), self._file(check, "json")):
            if file.exists() and (text := file.read_text()).endswith("\n"):
                return Finding(**json.loads(text))
        return None

    def record(self, check: str, finding: Finding) -> None:
        file = self._file(check, "failed" if finding.status == "failed" else "json")
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(asdict(finding)) + "\n")

    def train(self, job: Job, run: Path, **options: Any) -> None:
        jobs.train(job, folder=str(run), tokens=str(self.tokens), options=self.options | options, budget=None)


def python_version() -> str:
    return "{}.{}".format(*sys.version_info)


def start(job: Job, rehearsal: Rehearsal) -> Finding:
    return Finding(f"{job.ranks} rank(s) with {job.cpus} CPU(s) each")


def imports(job: Job, rehearsal: Rehearsal) -> Finding:
    if rehearsal.python != python_version():  # Tasks are pickled by the submitter's Python.
        raise ImportError(f"the job has Python {python_version()}, and the submitter {rehearsal.python}")
    for name in rehearsal.modules:
        importlib.import_module(name)
    from harness.training.ranks import versions

    return Finding(f"torch {versions()['torch']}", numbers=versions())


def paths(job: Job, rehearsal: Rehearsal) -> Finding:
    with locked(rehearsal.folder / f"lock-{job.rank}", patience=5):
        if not rehearsal.cache.is_dir():
            raise FileNotFoundError(f"the cache {rehearsal.cache} is not visible from the node")
    return Finding("the cache is visible, and the output folder can be written and locked")


def locks(job: Job, rehearsal: Rehearsal) -> Finding:
    """The submitter holds a lock for as long as this job runs, so this tries it from a second host."""
    parts, host = parts_seen_held(rehearsal.lock), socket.gethostname()
    if not parts:
        raise OSError(f"no kind of lock holds between {rehearsal.host} and {host}")
    summary = f"these hold between {rehearsal.host} and {host}: {', '.join(parts)}"
    if rehearsal.host == host:
        summary += "; that is one host, so nothing is known of a second one"
    numbers = {"parts": parts, "submitter": rehearsal.host, "job": host}
    return Finding(summary, "warning" if parts == ["lease"] else "ok", numbers)


def sbatch(job: Job, rehearsal: Rehearsal) -> Finding:
    if rehearsal.submission is None or job.rank > 0:
        return Finding("not needed on this machine")
    cluster, script = rehearsal.submission
    try:
        commands.dry_run(script, cluster)
    except commands.SlurmError as error:
        return Finding(f"jobs cannot queue further jobs: {error}", "warning")
    return Finding("jobs can queue further jobs")


def driver(job: Job, rehearsal: Rehearsal) -> Finding:
    import torch

    from harness.training.ranks import hardware, open_device, require_precision

    device = open_device(rehearsal.options["device"], job.rank_on_node)
    require_precision(RunFolder(rehearsal.paused).spec, device)
    ones = torch.ones(8, 8, device=device)
    (ones @ ones).sum().item()
    return Finding(hardware(device))


def memory(job: Job, rehearsal: Rehearsal) -> Finding:
    """A GPU that runs out of memory raises an error. A host that does may go down, so it is asked first."""
    from harness.training import execution

    if rehearsal.options["device"] != "cpu":
        return Finding("the micro-batch is fitted to the GPU's free memory")
    spec = RunFolder(rehearsal.paused).spec
    needed = execution.cpu_bytes_needed(spec, rehearsal.parameters, rehearsal.options.get("micro_batch_size"))
    free = execution.host_bytes_per_rank()
    summary = f"each rank needs about {readable_size(needed)}, and {readable_size(free)} is there for it"
    if needed > free:
        raise MemoryError(summary)
    return Finding(summary, numbers={"needed_bytes": needed, "free_bytes": free})


def collective(job: Job, rehearsal: Rehearsal) -> Finding:
    from harness.training.ranks import joined

    with joined(job, rehearsal.options["device"]) as ranks:
        if ranks.sum(1.0) != [job.ranks]:
            raise ArithmeticError("a sum over the ranks came out wrong")
    return Finding(f"{job.ranks} ranks agree" if job.ranks > 1 else "not needed with one rank")


def compilation(job: Job, rehearsal: Rehearsal) -> Finding:
    import torch

    from harness.training.execution import Execution

    device = rehearsal.options["device"]  # `driver` has made this rank's GPU the current one.
    if not rehearsal.options.get("compile", device == "cuda"):
        return Finding("not used")
    with Execution(compile=True).private_compiler_cache():
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, 8, device=device)).sum().item()
    return Finding("works")


def gradients(job: Job, rehearsal: Rehearsal) -> Finding:
    from harness.training.gradients import compare_with_float32
    from harness.training.ranks import joined

    registry, asked = RuleRegistry(plugins_in(own_snapshot())), ExecSettings(**rehearsal.options)
    summaries, numbers = [], {}
    with joined(job, rehearsal.options["device"]) as ranks:
        for spec in map(RunSpec.model_validate, rehearsal.specs):
            found = compare_with_float32(spec, asked, registry, ranks, job.cpus)
            gc.collect()  # The next model needs this one's memory.
            job.beat()
            title, worst = f"{spec.size} {spec.rule}", found.deviations[0]
            numbers[title] = asdict(found) | {"deviations": [asdict(one) for one in found.deviations[:10]]}
            if wrong := sum(deviation.share_of_tolerance > 1 for deviation in found.deviations):
                count = f"{wrong} of {len(found.deviations)} values are wrong"
                summary = f"{title} on rank {job.rank}: {worst}; {count}"
                # The failure is recorded before the other ranks lose their connection and report that.
                rehearsal.record("gradients", Finding(summary, "failed", numbers))
                raise ArithmeticError(summary)
            ranks.sum(0)  # Rank 0 must not report success while another rank is about to fail.
            summaries.append(
                f"{title} has a relative error of {found.error:.1e} (eager bf16: {found.bf16_error:.1e}), "
                f"and its worst value uses {worst.share_of_tolerance:.0%} of its tolerance"
            )
    return Finding("\n          ".join(["they agree with float32", *summaries]), numbers=numbers)


def _step_seconds(run: RunFolder) -> float:
    """The first steps are slower, as they allocate memory. Only the steps between the last validations count."""
    *_, earlier, later = Metrics.read(run.metrics).validations()
    return float((later["seconds"] - earlier["seconds"]) / (later["step"] - earlier["step"]))


def largest_model(job: Job, rehearsal: Rehearsal) -> Finding:
    rehearsal.train(job, rehearsal.undisturbed)
    gc.collect()
    if job.rank > 0:
        return Finding("rank 0 has the results")
    run = RunFolder(rehearsal.undisturbed)
    if (last := run.attempts()[-1]).outcome != "done":
        raise ArithmeticError(f"the run diverged: {last.cause}")
    summary = f"trained {last.step} steps in micro-batches of {last.execution['micro_batch_size']}"
    numbers = {"step_seconds": _step_seconds(run), "hardware": last.hardware, **last.execution}
    return Finding(summary, numbers=numbers)


def _time_reads(tokens: Path | None, cache: Path, sequence_bytes: int) -> float:
    """The seconds for scattered reads that bypass the page cache, with as many threads as training has."""
    from harness.training.loop import READ_AHEAD

    with tokens.open("rb") if tokens else tempfile.TemporaryFile(dir=cache, buffering=0) as file:
        if not tokens:
            file.write(os.urandom(SCRATCH_BYTES))
            os.fsync(file.fileno())
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        # O_DIRECT reads only whole pages, into memory that starts at a page too.
        size = math.ceil(sequence_bytes / mmap.PAGESIZE) * mmap.PAGESIZE
        starts = random.choices(range(0, os.fstat(file.fileno()).st_size + 1, mmap.PAGESIZE), k=DISK_READS)
        buffers, began = [[mmap.mmap(-1, size)] for _ in starts], time.perf_counter()
        with ThreadPoolExecutor(READ_AHEAD) as readers:
            list(readers.map(partial(os.preadv, file.fileno()), buffers, starts))
        return time.perf_counter() - began


def disk(job: Job, rehearsal: Rehearsal) -> Finding:
    """Training makes one read for each sequence of the global batch, and waits for its slowest rank."""
    from harness.training.ranks import joined

    run, files = RunFolder(rehearsal.undisturbed), rehearsal.cache.glob("tokens/*/train.bin")
    tokens = max(files, key=lambda file: file.stat().st_size, default=None)
    with joined(job, rehearsal.options["device"]) as ranks:
        ranks.sum(0)  # The ranks start together, as they share the disk.
        try:
            seconds, cause = _time_reads(tokens, rehearsal.cache, 2 * (run.spec.model.context + 1)), ""
        except (OSError, AttributeError) as error:  # macOS has no O_DIRECT.
            seconds, cause = math.inf, f": {error}"
        slowest = max(ranks.sum(*(seconds if rank == job.rank else 0 for rank in range(job.ranks))))
    if job.rank > 0:
        return Finding("rank 0 has the results")
    if slowest == math.inf:
        return Finding(f"reads from {rehearsal.cache} could not be timed{cause}", "warning")
    rate, needed = job.ranks * DISK_READS / slowest, run.spec.train.batch_size / _step_seconds(run)
    source = tokens or f"a scratch file in {rehearsal.cache}, which has no token files yet,"
    summary = f"{source} gives {rate:,.0f} scattered reads a second, and training needs {needed:,.0f}"
    numbers = {"reads_per_second": rate, "needed_reads_per_second": needed, "file": tokens and str(tokens)}
    if rate < needed:
        summary += f". That would starve the GPUs: steps would take {needed / rate:.1f} times as long"
    return Finding(summary, "warning" if rate < needed else "ok", numbers)


def requeue(job: Job, rehearsal: Rehearsal) -> Finding:
    """The first process stops after one step, as it would before a time limit. The next one finishes the run."""
    from harness.training import execution, ranks

    if not any(attempt.saved_step for attempt in RunFolder(rehearsal.paused).attempts()):
        job.signals.add(signal.SIGUSR2)
    # Free memory may have changed, and another micro-batch size would give other bits.
    micro_batch_size = RunFolder(rehearsal.undisturbed).attempts()[-1].execution["micro_batch_size"]
    rehearsal.train(job, rehearsal.paused, micro_batch_size=micro_batch_size)
    # This process has done nothing but train, so its peak memory is that of training.
    peak = execution.peak_bytes(ranks.open_device(rehearsal.options["device"], job.rank_on_node))
    summary = "saved, stopped, and resumed in a new process with an empty compiler cache"
    return Finding(summary, numbers={"peak_bytes": peak})


def same_bits(job: Job, rehearsal: Rehearsal) -> Finding:
    from harness.training.weights import read_tensors

    if job.rank > 0:
        return Finding("rank 0 has the results")
    runs = RunFolder(rehearsal.undisturbed), RunFolder(rehearsal.paused)
    if (last := runs[1].attempts()[-1]).outcome != "done":
        raise ArithmeticError(f"the resumed run diverged: {last.cause}")
    lines = zip(*(Metrics.read(run.metrics).lines() for run in runs), strict=True)
    loss = max(abs(a[key] - b[key]) for a, b in lines for key in ("train_loss", "val_loss") if key in a)
    expected, found = (read_tensors(run.weights("final"))[0] for run in runs)
    weight = max((expected[name] - found[name]).abs().max().item() for name in expected)
    numbers = {"loss_difference": loss, "weight_difference": weight}
    if loss == weight == 0:
        return Finding("the resumed run has the undisturbed run's losses and weights", numbers=numbers)
    summary = f"after resuming, losses differ by up to {loss:.2g} and weights by up to {weight:.2g}"
    if not loss < WORST_RESUME_DIFFERENCE:
        raise ArithmeticError(summary)
    return Finding(summary, "warning", numbers)


class Check(NamedTuple):
    name: str
    run: Callable[[Job, Rehearsal], Finding]
    remedy: str


# The checks in their order, each with what to do if it does not pass.
_REMEDIES = {
    start: "install yuriibench into the profile's `python`, make its `launcher` and `setup` lines work on a "
    "compute node, and put the output folder on a disk that the nodes share; the log shows what was tried",
    imports: "install yuriibench into the profile's `python`, which must have the submitter's version, or load "
    "its modules in `setup`",
    paths: "set YURIIBENCH_ROOT to a disk that the nodes share, and bind it into any container",
    locks: "prefer a disk whose locks span nodes (Lustre needs the `flock` mount option). A lease alone is enough "
    "as long as the hosts' clocks agree to within a minute",
    sbatch: "keep `reproduce` waiting if the site limits queued jobs or cancels preempted ones, and for sweeps "
    "and budgets",
    driver: "ask for GPUs with bf16 in the profile, give a container --nv, and install a build of torch that "
    "supports the GPU and its driver; for a cluster without GPUs set gpus = 0. Without fast bf16, pass "
    "--set train.precision=float32",
    memory: "free some memory, raise the profile's memory_gb, use fewer ranks, or check a smaller model with "
    "--only size=small",
    collective: "name the nodes' network in `setup` (NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME), or use one node",
    compilation: "load a C compiler and Python's headers in `setup`, or pass --set exec.compile=false",
    gradients: "do not train like this. Try --set exec.compile=false, one rank, another node and another torch "
    "version to find the cause, and attach the output of `doctor --json` to a bug report",
    largest_model: "lower exec.micro_batch_size, raise memory_gb, or ask for larger GPUs by `constraint`",
    disk: "set YURIIBENCH_CACHE to a disk that is faster at small reads, such as the site's flash storage",
    requeue: "if the site forbids requeueing, set requeue = false in the profile",
    same_bits: "leave exec.deterministic on, and keep each run on one kind of hardware with `constraint`",
}
CHECKS = [Check(run.__name__.replace("_", " "), run, remedy) for run, remedy in _REMEDIES.items()]
_SLOW = (compilation, gradients, largest_model, disk)


def rehearse(job: Job, *, rehearsal: Rehearsal) -> None:
    """Stops at the first failure. After a requeue it repeats only the quick checks, as the nodes may be others."""
    for check in [check for check in CHECKS if not (check.run in _SLOW and rehearsal.finding(check.name))]:
        try:
            finding = check.run(job, rehearsal)
        except Interrupted:
            raise
        except Exception as error:
            # When one rank fails, the others lose their connection. The first failure names the real cause.
            if not (earlier := rehearsal.finding(check.name)) or earlier.status != "failed":
                cause = redacted(" ".join(str(error).split()) or repr(error))
                rehearsal.record(check.name, Finding(cause, "failed"))
            raise
        if job.rank == 0:
            rehearsal.record(check.name, finding)
            job.beat()
