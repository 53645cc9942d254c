"""SLURM's command-line tools. Nothing here needs accounting: sacct lags, and many sites lack it."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

TIMEOUT_SECONDS = 120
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
# Variables with these prefixes would override a job's own options, or pass an enclosing job's on to it.
_HIDDEN = ("JOB_NOTES", "SBATCH_", "SCANCEL_", "SLURM_", "SLURMD_", "SQUEUE_", "SRUN_", "SUBMITIT_")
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


def write_atomically(path: Path, content: bytes) -> None:
    """Another process sees either no file or all of it."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content)
    draft.replace(path)


def _run(*command: str, script: str = "") -> str:
    notes = os.environ.get("JOB_NOTES")
    try:
        done = _run_by_supervisor(command, script, Path(notes)) if notes else _run_here(command, script)
    except FileNotFoundError:
        raise SlurmError(f"`{command[0]}` is not on the PATH: run this on a SLURM login node") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"`{command[0]}` gave no answer in {TIMEOUT_SECONDS} seconds") from None
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split()) or f"`{command[0]}` failed")
    return done.stdout


def _run_here(command: Sequence[str], script: str) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in os.environ.items() if name in _KEPT or not name.startswith(_HIDDEN)}
    return subprocess.run(
        command, input=script, env=env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


def _run_by_supervisor(command: Sequence[str], script: str, notes: Path) -> subprocess.CompletedProcess[str]:
    """A task may be in a container without SLURM's commands, so it asks `supervise.sh`, which is outside."""
    hidden = " ".join(f"${{!{prefix}@}}" for prefix in _HIDDEN)
    request = (
        f'for name in {hidden}; do [[ " {" ".join(_KEPT)} " == *" $name "* ]] || unset "$name"; done\n'
        f"exec {shlex.join(command)}\n"
    )
    reply = notes / "command.status"
    reply.unlink(missing_ok=True)
    (notes / "command.in").write_text(script)
    write_atomically(notes / "command", request.encode())
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (reply.exists() and (status := reply.read_text())):
        if time.monotonic() > deadline:
            raise subprocess.TimeoutExpired(command, TIMEOUT_SECONDS)
        time.sleep(0.05)
    stdout, stderr = ((notes / name).read_text() for name in ("command.out", "command.err"))
    return subprocess.CompletedProcess(command, int(status), stdout, stderr)


def jobs_named(names: Iterable[str]) -> list[QueuedJob]:
    """Includes jobs that ended recently. It asks by name, because ids repeat when a cluster is restarted."""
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


def submit(script: str) -> str:
    """Returns the id of the job, or of the whole array."""
    answer = _run("sbatch", script=script)
    if match := re.search(r"^(?:Submitted batch job )?(\d+)\b", answer, re.MULTILINE):
        return match[1]
    raise SlurmError(f"`sbatch` printed no job id: {answer.strip()}")


def dry_run(script: str) -> None:
    """Asks whether the script could ever run, without queueing it. Some impossible jobs would wait for ever."""
    _run("sbatch", "--test-only", script=script)


def largest_array() -> int:
    match = re.search(r"^MaxArraySize\s*=\s*(\d+)", _run("scontrol", "show", "config"), re.MULTILINE)
    return max(1, int(match[1])) if match else 1000
