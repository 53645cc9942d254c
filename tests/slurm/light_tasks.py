"""Tasks that import nothing heavy, so that a test of many jobs stays quick."""

import json
import os
import time
from functools import partial
from pathlib import Path

from slurm.cluster import SlurmExecutor, after_job
from slurm.executor import Task, TaskKey, ignore
from slurm.job import Interrupted
from slurm.profile import Resources
from slurm.states import SubmissionLog

ROOT = Path(__file__).parents[2]
LAST = TaskKey("report", "last")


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


def open_request(log, request, say=ignore):
    """The executor and the plan for a task of each name, and a last one after them all."""
    folder, variables = request["folder"], request.get("variables")
    call = partial(note_variables, variables=variables) if variables else work
    tasks = [
        Task(TaskKey("train", name), partial(call, folder=folder, name=name), ROOT)
        for name in request["names"]
    ]
    after = tuple(task.key for task in tasks)
    tasks.append(Task(LAST, partial(call, folder=folder, name="last"), ROOT, after=after))
    asked = {stage: Resources(**keys) for stage, keys in request["resources"].items()}
    on_end = ["-c", f"from {__name__} import after; after({str(log.folder)!r})"]
    executor = SlurmExecutor(
        log, lambda stage, _: asked[stage], "light", json.dumps(request).encode, on_end, say
    )
    return executor, lambda _: tasks


def after(folder):
    log = SubmissionLog(Path(folder))
    after_job(log, lambda file: open_request(log, json.loads(file.read_text())))
