"""The entry point of each rank of a SLURM job. It notes how the task ended, for `supervise.sh` to act on."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from slurm.job import Interrupted, Job, NodeFault
from slurm.secrets import RedactingStream, redacted


def run(call: Callable[[Job], object]) -> None:
    env = os.environ
    array = env.get("SLURM_ARRAY_JOB_ID")
    job = Job(
        name=f"{array}_{env['SLURM_ARRAY_TASK_ID']}" if array else env["SLURM_JOB_ID"],
        rank=int(env["SLURM_PROCID"]),
        ranks=int(env["SLURM_NTASKS"]),
        rank_on_node=int(env["SLURM_LOCALID"]),
        cpus=int(env.get("SLURM_CPUS_PER_TASK", "1")),
        notes=Path(env["JOB_NOTES"]),
    )
    if int(env["SLURM_JOB_NUM_NODES"]) > 1:
        job.host = env.get("JOB_HOST") or env["SLURMD_NODENAME"]
    # These replace submitit's handlers, which ignore SIGTERM and would requeue in the middle of a step.
    job.catch_signals()
    sys.stdout, sys.stderr = RedactingStream(1), RedactingStream(2)
    job.note("started")
    status = 0
    try:
        call(job)
        job.note("finished")
    except Interrupted:
        job.note("terminated" if signal.SIGTERM in job.signals else "paused")
    except Exception as error:
        traceback.print_exc()
        kind = "fault" if isinstance(error, NodeFault) else "error"
        job.note(f"{kind}.{job.rank}", redacted(" ".join(str(error).split())) or type(error).__name__)
        status = 1
    # Skip the exit hooks. They can hang, on a broken process group or on a tracker's upload.
    sys.stdout.flush()
    os._exit(status)
