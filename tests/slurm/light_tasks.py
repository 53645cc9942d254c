"""Tasks that import nothing heavy, so that a test of many jobs stays quick."""

import json
import os
import time
from pathlib import Path

from slurm.job import Interrupted


def note_variables(job, *, folder, name, variables):
    """Works, and writes down the values that it was given. It prints them too, as a library might."""
    values = {variable: os.environ.get(variable) for variable in variables}
    with Path(folder, f"variables-{name}").open("a") as file:
        print(json.dumps(values), file=file)
    print(values["HF_ENDPOINT"], values["WANDB_API_KEY"])
    work(job, folder=folder, name=name)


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
