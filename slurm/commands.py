"""SLURM's command-line tools. Nothing here needs accounting: sacct lags, and many sites lack it."""

import os
import re
import shlex
import subprocess
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from boltons.fileutils import atomic_save

from slurm import secrets

TIMEOUT_SECONDS = 120
KILLED_BY_SITE = ("BOOT_FAIL", "NODE_FAIL", "PREEMPTED")
_ENDED = (*KILLED_BY_SITE, "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY", "TIMEOUT")
# Variables with these prefixes would override a job's own options, or pass an enclosing job's on to it.
_HIDDEN = ("JOB_NOTES", "SBATCH_", "SCANCEL_", "SLURM_", "SLURMD_", "SQUEUE_", "SRUN_", "SUBMITIT_")
# These describe a job's own node, so a job that it queues must not inherit them.
_OF_THE_NODE = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES", "TMPDIR")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_JOB_ID = re.compile(
    r"Submitted batch job (\d+)(?: on cluster (\S+))?|^\s*(\d+)(?:;(\S+))?\s*$", re.MULTILINE
)
_NO_ANSWER = re.compile(
    r"timed out|gave no answer|unable to contact|temporarily unable|zero bytes", re.IGNORECASE
)


class SlurmError(Exception):
    """SLURM cannot be reached, or refused a request."""

    @property
    def is_no_answer(self) -> bool:
        """A busy controller may have carried out the request all the same."""
        return bool(_NO_ANSWER.search(str(self)))

    @property
    def may_be_submit_limit(self) -> bool:
        """SLURM has one message for all of its policies, and names the broken one only in some cases."""
        if re.search(r"(Max|Grp)Submit|too many jobs", str(self), re.IGNORECASE):
            return True
        return "accounting/QOS policy" in str(self) and not re.search(r"\b(QOS|Assoc)[A-Z]", str(self))


class NotQueued(SlurmError):
    """sbatch has not queued a job."""


@dataclass(frozen=True)
class QueuedJob:
    id: str
    name: str
    index: int  # within its array
    state: str
    reason: str
    cluster: str = ""

    @property
    def live(self) -> bool:
        return self.state not in _ENDED

    @property
    def goes_on(self) -> bool:
        """False also while SLURM is ending the job."""
        return self.live and self.state != "COMPLETING"


def write_atomically(path: Path, content: bytes) -> None:
    """Another process sees either no file or all of it."""
    with atomic_save(str(path), part_file=f".{path.name}.{uuid.uuid4().hex[:8]}.draft") as file:
        file.write(content)


def run(*command: str, script: str = "") -> str:
    notes = os.environ.get("JOB_NOTES")
    try:
        done = _run_by_supervisor(command, script, Path(notes)) if notes else _run_here(command, script)
    except FileNotFoundError:
        raise SlurmError(f"`{command[0]}` is not on the PATH: run this on a SLURM login node") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"`{command[0]}` gave no answer in {TIMEOUT_SECONDS} seconds") from None
    if done.returncode:
        # A site's wrapper may explain its refusal on standard output.
        words = " ".join(f"{done.stderr} {done.stdout}".split())
        raise SlurmError(secrets.redacted(words) or f"`{command[0]}` failed")
    return done.stdout


def _run_here(command: Sequence[str], script: str) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in os.environ.items() if name in _KEPT or not name.startswith(_HIDDEN)}
    return subprocess.run(
        command,
        input=secrets.revealed(script),
        env=env,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )


def _run_by_supervisor(command: Sequence[str], script: str, notes: Path) -> subprocess.CompletedProcess[str]:
    """A task may be in a container without SLURM's commands, so it asks `supervise.sh`, which is outside."""
    hidden = " ".join(f"${{!{prefix}@}}" for prefix in _HIDDEN)
    request = (
        f'for name in {hidden}; do [[ " {" ".join(_KEPT)} " == *" $name "* ]] || unset "$name"; done\n'
        f"unset {' '.join(_OF_THE_NODE)}\n"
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


@cache
def _configuration(cluster: str) -> dict[str, str]:
    try:
        text = run("scontrol", *on(cluster), "show", "config")
    except SlurmError as error:
        if error.is_no_answer:
            raise
        return {}
    return dict(re.findall(r"^(\w+)\s+= (.*)$", text, re.MULTILINE))


def configuration(cluster: str) -> dict[str, str]:
    """What `scontrol show config` says, or nothing if the site hides it or is too busy just now."""
    with suppress(SlurmError):
        return _configuration(cluster)
    return {}


def own_cluster() -> str:
    """The cluster that commands reach by default from this host."""
    return configuration("").get("ClusterName", "")


def on(cluster: str) -> list[str]:
    """The option that addresses a cluster. It needs accounting, so it is left out where it can be."""
    return [f"--clusters={cluster}"] if cluster and cluster != own_cluster() else []


def jobs_of(users: Iterable[int], cluster: str = "") -> list[QueuedJob]:
    """Includes jobs that ended recently. Naming the user spares the controller a list of everybody's jobs."""
    options = ["-h", "--all", "--array", "--states=all", f"--user={','.join(map(str, users))}"]
    table = run("squeue", *on(cluster), *options, "-o", "%i|%K|%T|%r|%j")
    rows = (line.split("|", 4) for line in table.splitlines() if line.count("|") >= 4)
    # An array that was cancelled while pending stays one row, without a single index.
    return [
        QueuedJob(id, name, int(index) if index.isdigit() else 0, state, reason, cluster)
        for id, index, state, reason, name in rows
    ]


def is_full_queue(refusal: SlurmError, cluster: str) -> bool:
    """Whether the refusal will pass as jobs end. An account that may queue no job at all gets the same words."""
    queued = (job for one in cluster.split(",") for job in jobs_of([os.getuid()], one))
    return refusal.may_be_submit_limit and any(job.live for job in queued)


def cancel(jobs: Iterable[QueuedJob]) -> None:
    ids = defaultdict(list)
    for job in jobs:
        ids[job.cluster].append(job.id)
    for cluster, of_cluster in ids.items():
        run("scancel", *on(cluster), "--quiet", *of_cluster)


def submit(script: str, cluster: str = "") -> tuple[str, str] | None:
    """The id of the job or array, and its cluster if sbatch names one. None if a wrapper's answer is unclear."""
    answer = run("sbatch", *on(cluster), script=script)
    found = _JOB_ID.findall(answer)
    in_words = {(id, named) for id, named, _, _ in found if id}
    candidates = in_words or {(id, named) for _, _, id, named in found}
    return candidates.pop() if len(candidates) == 1 else None


def dry_run(script: str, cluster: str = "") -> None:
    """Asks whether the script could ever run, without queueing it. Some impossible jobs would wait for ever.

    A busy controller or a full queue says nothing against the script.
    """
    try:
        run("sbatch", *on(cluster), "--test-only", script=script)
    except SlurmError as error:
        if "timed out" not in str(error) and not is_full_queue(error, cluster):
            raise
