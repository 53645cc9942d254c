"""Stores what a user would have stored, in today's format: `python -m tests.harness.store_sample`.

Run it once for each new format. The samples of earlier formats are never made again.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness import jobs
from harness.evaluation.plan import EvalPlan
from harness.runs.output import Output
from harness.storage import FORMAT, read_json, write_json
from harness.suites.downstream import Downstream
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import DataPaths
from slurm.job import Interrupted, Job
from tests.harness.evaluation.samples import task_folders
from tests.tiny import COMMAND, ROOT, StopsAfter, train_in_process

SAMPLES = Path(__file__).with_name("stored")
PAUSED_STEP = 5
SUITE = """\
[axes]
dataset = "sums"
size = "tiny"
rule = "nesterov-lie-trotter"
teleport = ["off", "on"]

[data]
sums = "text"

[settings]
data.tokenizer = "bytes"
model = { layers = 1, heads = 2, width = 8, context = 16 }
train = { steps = 12, batch_size = 4, precision = "float32" }
teleportation.until = 1.0
eval = { every = 4, tokens = 128 }
exec = { device = "cpu", threads = 1 }
"""


def write_inputs(sample):
    (sample / "text").mkdir(parents=True)
    for split, numbers in (("train", range(20, 80)), ("validation", range(20))):
        (sample / "text" / f"{split}.txt").write_text("".join(f"{n} + 7 = {n + 7}\n" for n in numbers))
    (sample / "suite.toml").write_text(SUITE)
    shutil.copy(ROOT / "slurm" / "profiles" / "one-gpu.toml", sample / "profile.toml")


def write_runs(sample, scratch):
    """One run is finished and scored, and one is paused. `results.csv` is of the two left undisturbed."""
    subprocess.run([COMMAND, "reproduce", sample / "suite.toml", "--out", scratch / "whole"], check=True)
    shutil.copy(scratch / "whole" / "report" / "results.csv", sample)
    grid, output = Grid(load_suite(str(sample / "suite.toml"))), Output(sample / "out")
    finished, paused = grid.expand().planned_runs
    train_in_process(output.path, finished, data=grid.data)
    with suppress(Interrupted):
        train_in_process(output.path, paused, StopsAfter(steps=PAUSED_STEP), grid.data)
    data = DataPaths.parse(task_folders(scratch))
    plan = EvalPlan.fetch(Downstream(datasets=("sums",)), data, output, [finished])
    for evaluation in plan.evaluations([finished], {}):
        jobs.evaluate(Job(), evaluation=evaluation, device="cpu")
    [tokens] = (scratch / "tokens").glob("sums-*/")
    shutil.copytree(tokens, sample / "tokens")


def remove_this_machine(sample):
    for run in Output(sample / "out").all_runs():
        run.write_attempts([replace(attempt, host="node", code="gone") for attempt in run.attempts()])
    manifest = sample / "tokens" / "manifest.json"
    write_json(manifest, read_json(manifest) | {"origin": "text"})
    for lock in sample.rglob("*lock"):
        lock.unlink()


if __name__ == "__main__":
    folder = SAMPLES / f"format-{FORMAT}"
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["YURIIBENCH_CACHE"] = temporary
        write_inputs(folder)
        write_runs(folder, Path(temporary))
        remove_this_machine(folder)
