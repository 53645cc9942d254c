"""SLURM's command-line tools. Nothing here needs accounting: sacct lags, and many sites lack it."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

ENDED = frozenset(
    {
        "BOOT_FAIL",
        "CANCELLED",
        "COMPLETED",
        "DEADLINE",
        "FAILED",
        "NODE_FAIL",
        "OUT_OF_MEMORY",
        "PREEMPTED",
        "TIMEOUT",
    }
)
# These override a job's own options, or carry an enclosing job's resources into a new one.
_MEDDLING = ("SBATCH_", "SCANCEL_", "SLURM_", "SLURMD_", "SQUEUE_", "SRUN_", "SUBMITIT_")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


class SlurmError(Exception):
    """SLURM cannot be reached, or refused a request."""


@dataclass(frozen=True)
class QueuedJob:
    id: str
    name: str
    index: int
    state: str
    reason: str

    @property
    def live(self) -> bool:
        return self.state not in ENDED


@contextmanager
def clean_environment() -> Iterator[None]:
    hidden = {k: v for k, v in os.environ.items() if k.startswith(_MEDDLING) and k not in _KEPT}
    for name in hidden:
        del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(hidden)


def _run(*command: str, script: str | None = None) -> str:
    try:
        with clean_environment():
            done = subprocess.run(command, input=script, capture_output=True, text=True, timeout=120)
    except FileNotFoundError:
        raise SlurmError(f"`{command[0]}` is not on the PATH: run this on a SLURM login node") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"`{command[0]}` gave no answer in two minutes") from None
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split()) or f"`{command[0]}` failed")
    return done.stdout


def jobs_named(names: Iterable[str]) -> list[QueuedJob]:
    """By name, because ids repeat when a cluster is restarted. Jobs that ended lately are included."""
    wanted = ",".join(names)
    if not wanted:
        return []
    table = _run(
        "squeue", "-h", "--all", "--array", "--states=all", f"--name={wanted}", "-o", "%i|%j|%K|%T|%r"
    )
    rows = (line.split("|", 4) for line in table.splitlines())
    # An array that was cancelled while pending stays one row, without a single index.
    return [QueuedJob(id, name, int(i) if i.isdigit() else 0, state, why) for id, name, i, state, why in rows]


def cancel(jobs: Iterable[QueuedJob]) -> None:
    if ids := [job.id for job in jobs]:
        _run("scancel", "--quiet", *ids)


def rehearse(script: str) -> None:
    """Asks whether the script could ever run, without queueing it. Some impossible jobs would wait for ever."""
    _run("sbatch", "--test-only", script=script)


def largest_array() -> int:
    match = re.search(r"^MaxArraySize\s*=\s*(\d+)", _run("scontrol", "show", "config"), re.MULTILINE)
    return max(1, int(match[1])) if match else 1000
