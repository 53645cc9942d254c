"""Tasks that import nothing heavy, so that a test of many jobs stays quick."""

import os
import time
from pathlib import Path

from slurm.job import Interrupted


def work(job, *, folder, name):
    """Notes each start, and goes on for as long as the file `hold-NAME` exists."""
    folder = Path(folder)
    seen = [
        job.name,
        str(os.getpid()),
        os.environ.get("CUDA_VISIBLE_DEVICES", "-"),
        os.environ["SLURMD_NODENAME"],
    ]
    with (folder / f"starts-{name}").open("a") as file:
        print(*seen, file=file)
    print(f"this is {name}")
    while (folder / f"hold-{name}").exists():
        job.beat()
        if job.stop_requested:
            job.saved_progress()
            raise Interrupted
        time.sleep(0.1)
    if (folder / f"fail-{name}").exists():
        raise ValueError(f"{name} was told to fail")
    (folder / f"done-{name}").write_text(" ".join(sorted(path.name[5:] for path in folder.glob("done-*"))))
