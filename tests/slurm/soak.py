"""Runs a 48-run grid on the local SLURM under a submit limit of 4, and disturbs it at random until it is done.

    python -m tests.slurm.soak [FOLDER]

The profile does not know the limit, and nothing waits for the jobs, so they alone keep the grid going.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from harness.runs.output import Output
from tests.slurm.conftest import is_local_slurm, preempt, slurm
from tests.slurm.site import limit_submissions
from tests.tiny import COMMAND, TINY, as_options, losses

LIMIT = 4
SECONDS_BETWEEN_DISTURBANCES = (10, 40)
GRID = ["quick", "--seeds", "4", *as_options(TINY | {"train.steps": 300, "exec.checkpoint_seconds": 1})]
# Half of the runs are preempted by requeueing, and the other half by cancelling.
PROFILE = """
partition = "debug"
gpus = 0
cpus = 1
retries = 10
[[override]]
when = { seed = [1, 3] }
partition = "cancel"
"""


def disturb(output, choose):
    """Returns what it did, or None if no run was training."""
    attempts = [run.attempts()[-1] for run in output.all_runs() if run.is_held() and run.attempts()]
    if not (training := [attempt for attempt in attempts if attempt.outcome is None and attempt.step]):
        return None
    victim = choose(training)
    disturbances = {
        "preemptions": preempt,
        "requeues": lambda: slurm("scontrol", "requeue", victim.job),
        "time limits": lambda: slurm("scancel", "--batch", "--signal=USR2", victim.job),
        "killed ranks": lambda: os.kill(victim.pid, signal.SIGKILL),
    }
    name = choose(sorted(disturbances))
    with suppress(subprocess.CalledProcessError, ProcessLookupError):  # The run may just have ended.
        disturbances[name]()
        return name
    return None


def faults_of(run, undisturbed):
    attempts = run.attempts()
    if not run.finished:
        yield "it is unfinished"
    elif losses(run) != losses(undisturbed):
        yield "its losses differ"
    elif run.weights("final").read_bytes() != undisturbed.weights("final").read_bytes():
        yield "its weights differ"
    if any(first.started + first.seconds > second.started for first, second in pairwise(attempts)):
        yield "two attempts overlapped"
    if sum(attempt.outcome == "done" for attempt in attempts) > 1:
        yield "it was finished twice"


def main():
    if not is_local_slurm():
        sys.exit('this needs the local SLURM: slurm/local-slurm.sh up; eval "$(slurm/local-slurm.sh env)"')
    folder = Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="soak-")).resolve()
    folder.mkdir(exist_ok=True)
    limit_submissions(folder / "bin", LIMIT)
    (folder / "site.toml").write_text(PROFILE)
    env = os.environ | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "YURIIBENCH_ROOT": str(folder)}
    calm, output = Output(folder / "undisturbed"), Output(folder / "disturbed")
    subprocess.run([COMMAND, "reproduce", *GRID, "--jobs", "1", "--out", calm.path], env=env, check=True)
    on_slurm = ["--cluster", folder / "site.toml", "--out", output.path, "--no-wait"]
    subprocess.run([COMMAND, "reproduce", *GRID, *on_slurm], env=env, check=True)

    chance, done, began, due = random.Random(0), Counter(), time.monotonic(), 0
    while slurm("squeue", "-h"):
        time.sleep(1)
        if time.monotonic() > due and (name := disturb(output, chance.choice)):
            done[name] += 1
            due = time.monotonic() + chance.uniform(*SECONDS_BETWEEN_DISTURBANCES)

    runs = output.all_runs()
    faults = [
        f"{run.path.name}: {fault}"
        for run in runs
        for fault in faults_of(run, calm.run_with_id(run.path.name))
    ]
    if not (output.report / "report.html").exists():
        faults.append("there is no report")
    print(f"\n{len(runs)} runs took {sum(len(run.attempts()) for run in runs)} attempts", end=" ")
    print(f"and {(time.monotonic() - began) / 60:.0f} minutes, with {dict(done)}. The queue is empty.")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
