"""The job behind `doctor`. It runs one check after another, and leaves each one's result in a file.

The imports are among the things that it checks, so this module itself needs only the standard library.
"""

import gc
import importlib
import json
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from harness.runs.metrics import Metrics
from slurm.job import Interrupted, Job
from slurm.secrets import redacted

if TYPE_CHECKING:
    import torch

    from harness.runs.folder import RunFolder
    from harness.training.ranks import Ranks

# A resumed run's losses may differ by rounding. Beyond this many nats, the resume itself must be wrong.
WORST_RESUME_DIFFERENCE = 0.01


@dataclass(frozen=True)
class Finding:
    summary: str
    status: Literal["ok", "warning", "failed"] = "ok"
    numbers: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rehearsal:
    """What the job is to check. It holds only plain values, so unpickling it imports nothing."""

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

    def fail(self, check: str, finding: Finding) -> NoReturn:
        self.record(check, finding)
        raise ArithmeticError(finding.summary)

    def train(self, job: Job, run: Path, **options: Any) -> None:
        from harness import jobs

        jobs.train(job, folder=str(run), tokens=str(self.tokens), options=self.options | options, budget=None)

    def device(self, job: Job) -> "torch.device":
        from harness.training.ranks import open_device

        return open_device(self.options["device"], job.rank_on_node)

    @contextmanager
    def ranks(self, job: Job) -> Iterator["Ranks"]:
        from harness.training.ranks import joined

        with joined(job, self.options["device"]) as ranks:
            yield ranks


def python_version() -> str:
    return "{}.{}".format(*sys.version_info)


def _run(folder: Path) -> "RunFolder":
    from harness.runs.folder import RunFolder

    return RunFolder(folder)


def _start(job: Job, rehearsal: Rehearsal) -> Finding:
    return Finding(f"{job.ranks} rank(s) with {job.cpus} CPU(s) each")


def _imports(job: Job, rehearsal: Rehearsal) -> Finding:
    if rehearsal.python != python_version():  # Tasks are pickled by the submitter's Python.
        raise ImportError(f"the job has Python {python_version()}, and the submitter {rehearsal.python}")
    for name in rehearsal.modules:
        importlib.import_module(name)
    from harness.training.ranks import versions

    return Finding(f"torch {versions()['torch']}", numbers=versions())


def _paths(job: Job, rehearsal: Rehearsal) -> Finding:
    from slurm.locks import locked

    with locked(rehearsal.folder / f"lock-{job.rank}", patience=5):
        if not rehearsal.cache.is_dir():
            raise FileNotFoundError(f"the cache {rehearsal.cache} is not visible from the node")
    return Finding("the cache is visible, and the output folder can be written and locked")


def _locks(job: Job, rehearsal: Rehearsal) -> Finding:
    """The submitter holds a lock for as long as this job runs, so this tries it from a second host."""
    from slurm.locks import parts_seen_held

    parts = parts_seen_held(rehearsal.lock)
    hosts = {"submitter": rehearsal.host, "job": socket.gethostname()}
    between = f"between {hosts['submitter']} and {hosts['job']}"
    if not parts:
        raise OSError(f"no kind of lock holds {between}")
    summary = f"these hold {between}: {', '.join(parts)}"
    if hosts["submitter"] == hosts["job"]:
        summary += "; that is one host, so nothing is known of a second one"
    return Finding(summary, "warning" if parts == ["lease"] else "ok", {"parts": parts, **hosts})


def _sbatch(job: Job, rehearsal: Rehearsal) -> Finding:
    from slurm import commands

    if rehearsal.submission is None or job.rank > 0:
        return Finding("not needed on this machine")
    cluster, script = rehearsal.submission
    try:
        commands.dry_run(script, cluster)
    except commands.SlurmError as error:
        return Finding(f"jobs cannot queue further jobs: {error}", "warning")
    return Finding("jobs can queue further jobs")


def _driver(job: Job, rehearsal: Rehearsal) -> Finding:
    import torch

    from harness.training.ranks import hardware, require_precision

    device = rehearsal.device(job)
    require_precision(_run(rehearsal.paused).spec, device)
    ones = torch.ones(8, 8, device=device)
    (ones @ ones).sum().item()
    return Finding(hardware(device))


def _memory(job: Job, rehearsal: Rehearsal) -> Finding:
    """A GPU that runs out of memory raises an error. A host that does may go down, so it is asked first."""
    from harness.storage import readable_size
    from harness.training import execution

    if rehearsal.options["device"] != "cpu":
        return Finding("the micro-batch is fitted to the GPU's free memory")
    spec = _run(rehearsal.paused).spec
    needed = execution.cpu_bytes_needed(spec, rehearsal.parameters, rehearsal.options.get("micro_batch_size"))
    free = execution.host_bytes_per_rank()
    summary = f"each rank needs about {readable_size(needed)}, and {readable_size(free)} is there for it"
    if needed > free:
        raise MemoryError(summary)
    return Finding(summary, numbers={"needed_bytes": needed, "free_bytes": free})


def _collective(job: Job, rehearsal: Rehearsal) -> Finding:
    with rehearsal.ranks(job) as ranks:
        if ranks.sum(1.0) != [job.ranks]:
            raise ArithmeticError("a sum over the ranks came out wrong")
    return Finding(f"{job.ranks} ranks agree" if job.ranks > 1 else "not needed with one rank")


def _compilation(job: Job, rehearsal: Rehearsal) -> Finding:
    import torch

    from harness.training.execution import Execution

    device = rehearsal.device(job)
    if not rehearsal.options.get("compile", device.type == "cuda"):
        return Finding("not used")
    with Execution(compile=True).private_compiler_cache():
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, 8, device=device)).sum().item()
    return Finding("works")


def _gradients(job: Job, rehearsal: Rehearsal) -> Finding:
    from harness.doctor.gradients import compare_with_float32
    from harness.rules import RuleRegistry
    from harness.runs.snapshot import own_snapshot, plugins_in
    from harness.spec import ExecSettings, RunSpec

    registry, asked = RuleRegistry(plugins_in(own_snapshot())), ExecSettings(**rehearsal.options)
    summaries, numbers = [], {}
    with rehearsal.ranks(job) as ranks:
        for spec in map(RunSpec.model_validate, rehearsal.specs):
            found = compare_with_float32(spec, asked, registry, ranks, job.cpus)
            gc.collect()  # The next model needs this one's memory.
            job.beat()
            title, worst = f"{spec.size} {spec.rule}", found.deviations[0]
            numbers[title] = asdict(found) | {"deviations": [asdict(one) for one in found.deviations[:10]]}
            if wrong := sum(deviation.share_of_tolerance > 1 for deviation in found.deviations):
                count = f"{wrong} of {len(found.deviations)} values are wrong"
                # The failure is recorded before the other ranks lose their connection and report that.
                rehearsal.fail(
                    "gradients", Finding(f"{title} on rank {job.rank}: {worst}; {count}", "failed", numbers)
                )
            ranks.sum(0)  # Rank 0 must not report success while another rank is about to fail.
            summaries.append(
                f"{title} has a relative error of {found.error:.1e} (eager bf16: {found.bf16_error:.1e}), "
                f"and its worst value uses {worst.share_of_tolerance:.0%} of its tolerance"
            )
    return Finding("\n          ".join(["they agree with float32", *summaries]), numbers=numbers)


def _largest_model(job: Job, rehearsal: Rehearsal) -> Finding:
    rehearsal.train(job, rehearsal.undisturbed)
    gc.collect()
    if job.rank > 0:
        return Finding("rank 0 has the results")
    run = _run(rehearsal.undisturbed)
    if (last := run.attempts()[-1]).outcome != "done":
        raise ArithmeticError(f"the run diverged: {last.cause}")
    # The first steps are slower, as they allocate memory. Only the steps between the last validations count.
    *_, earlier, later = Metrics.read(run.metrics).validations()
    step_seconds = (later["seconds"] - earlier["seconds"]) / (later["step"] - earlier["step"])
    numbers = {"step_seconds": step_seconds, "hardware": last.hardware, **last.execution}
    steps, micro_batch = last.step, last.execution["micro_batch_size"]
    return Finding(f"trained {steps} steps in micro-batches of {micro_batch}", numbers=numbers)


def _requeue(job: Job, rehearsal: Rehearsal) -> Finding:
    """The first process stops after one step, as it would before a time limit. The next one finishes the run."""
    from harness.training.execution import peak_bytes

    if not any(attempt.saved_step for attempt in _run(rehearsal.paused).attempts()):
        job.signals.add(signal.SIGUSR2)
    # Free memory may have changed, and another micro-batch size would give other bits.
    micro_batch_size = _run(rehearsal.undisturbed).attempts()[-1].execution["micro_batch_size"]
    rehearsal.train(job, rehearsal.paused, micro_batch_size=micro_batch_size)
    # This process has done nothing but train, so its peak memory is that of training.
    numbers = {"peak_bytes": peak_bytes(rehearsal.device(job))}
    return Finding(
        "saved, stopped, and resumed in a new process with an empty compiler cache", numbers=numbers
    )


def _same_bits(job: Job, rehearsal: Rehearsal) -> Finding:
    from harness.training.weights import read_tensors

    if job.rank > 0:
        return Finding("rank 0 has the results")
    runs = _run(rehearsal.undisturbed), _run(rehearsal.paused)
    if (last := runs[1].attempts()[-1]).outcome != "done":
        raise ArithmeticError(f"the resumed run diverged: {last.cause}")
    first, second = (Metrics.read(run.metrics).lines() for run in runs)
    pairs = [
        (a.get(key), b.get(key))
        for a, b in zip(first, second, strict=True)
        for key in ("train_loss", "val_loss")
    ]
    loss = max(abs(a - b) for a, b in pairs if isinstance(a, float) and isinstance(b, float))
    expected, found = (read_tensors(run.weights("final"))[0] for run in runs)
    weight = max((expected[name] - found[name]).abs().max().item() for name in expected)
    numbers = {"loss_difference": loss, "weight_difference": weight}
    if loss == weight == 0:
        return Finding("the resumed run has the undisturbed run's losses and weights", numbers=numbers)
    summary = f"after resuming, losses differ by up to {loss:.2g} and weights by up to {weight:.2g}"
    if not loss < WORST_RESUME_DIFFERENCE:
        raise ArithmeticError(summary)
    return Finding(summary, "warning", numbers)


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Job, Rehearsal], Finding]
    remedy: str
    slow: bool = False


CHECKS = (
    Check(
        "start",
        _start,
        "make the profile's `python`, `launcher` and `setup` lines work on a compute node, and put the output "
        "folder on a disk that the nodes share; the log shows what was tried",
    ),
    Check(
        "imports",
        _imports,
        "install yuriibench into the profile's `python`, which must have the submitter's version, or load its "
        "modules in `setup`",
    ),
    Check(
        "paths", _paths, "set YURIIBENCH_ROOT to a disk that the nodes share, and bind it into any container"
    ),
    Check(
        "locks",
        _locks,
        "prefer a disk whose locks span nodes (Lustre needs the `flock` mount option). A lease alone is enough "
        "as long as the hosts' clocks agree to within a minute",
    ),
    Check(
        "sbatch",
        _sbatch,
        "keep `reproduce` waiting if the site limits queued jobs or cancels preempted ones, and for sweeps "
        "and budgets",
    ),
    Check(
        "driver",
        _driver,
        "ask for GPUs with bf16 in the profile, give a container --nv, and install a build of torch that "
        "supports the GPU and its driver; for a cluster without GPUs set gpus = 0. Without fast bf16, pass "
        "--set train.precision=float32",
    ),
    Check(
        "memory",
        _memory,
        "free some memory, raise the profile's memory_gb, use fewer ranks, or check a smaller model with "
        "--only size=small",
    ),
    Check(
        "collective",
        _collective,
        "name the nodes' network in `setup` (NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME), or use one node",
    ),
    Check(
        "compilation",
        _compilation,
        "load a C compiler and Python's headers in `setup`, or pass --set exec.compile=false",
        slow=True,
    ),
    Check(
        "gradients",
        _gradients,
        "do not train like this. Try --set exec.compile=false, one rank, another node and another torch "
        "version to find the cause, and attach the output of `doctor --json` to a bug report",
        slow=True,
    ),
    Check(
        "largest model",
        _largest_model,
        "lower exec.micro_batch_size, raise memory_gb, or ask for larger GPUs by `constraint`",
        slow=True,
    ),
    Check(
        "requeue",
        _requeue,
        "if the site forbids requeueing, set requeue = false in the profile",
    ),
    Check(
        "same bits",
        _same_bits,
        "leave exec.deterministic on, and keep each run on one kind of hardware with `constraint`",
    ),
)


def rehearse(job: Job, *, rehearsal: Rehearsal) -> None:
    """Stops at the first failure. After a requeue it repeats only the quick checks, as the nodes may be others."""
    for check in [check for check in CHECKS if not (check.slow and rehearsal.finding(check.name))]:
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
