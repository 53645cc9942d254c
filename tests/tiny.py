"""Runs that take a fraction of a second, for tests."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import jobs
from harness.launch.inputs import Inputs
from harness.runs.integrity import write_checksums
from harness.runs.metrics import Metrics
from harness.runs.output import Output
from harness.runs.records import Result
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import DataPaths, Selection
from paper_tables.names import LOSSES
from slurm.job import Interrupted, Job

ROOT = Path(__file__).parent.parent
COMMAND = str(Path(sys.executable).with_name("yuriibench"))
TINY = {
    "model.layers": 2,
    "model.heads": 2,
    "model.width": 16,
    "model.context": 16,
    "train.steps": 12,
    "train.batch_size": 8,
    "eval.every": 4,
    "eval.tokens": 256,
}
# The least that the result of a finished run holds.
DONE = {"status": "done", "step": 0, "best_step": 0} | dict.fromkeys(LOSSES, 5.0)


def as_options(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def tiny_options(rule="nesterov-lie-trotter", teleport="on", **settings):
    """The command line's spelling of `tiny_cell`. `rule` and `teleport` may list several values."""
    return ["--only", f"rule={rule}", "--only", f"teleport={teleport}", *as_options(TINY | settings)]


def tiny_run(rule="gd-lie-trotter", teleport="off", seed=0, plugins=(), **settings):
    only = {"rule": [rule], "teleport": [teleport], "seed": [str(seed)]}
    [planned] = (
        Grid(load_suite("quick"), Selection(only, TINY | settings, plugins=plugins)).expand().planned_runs
    )
    return planned


def train_in_process(out, planned, job=None, data=None, budget=None):
    output, inputs = Output(out), Inputs(data or DataPaths())
    inputs.prepare([planned])
    output.add([planned])
    jobs.train(
        job or Job(),
        folder=str(output.run(planned).path),
        tokens=str(inputs.of(planned).folder),
        options=planned.options(has_gpu=False),
        budget=budget,
    )
    return output.run(planned)


@dataclass
class StopsAfter(Job):
    steps: int = 1

    @property
    def stop_requested(self):
        self.steps -= 1
        return self.steps <= 0


def interrupted(out, planned, *steps):
    for count in steps:
        with pytest.raises(Interrupted):
            train_in_process(out, planned, StopsAfter(steps=count))
    return Output(out).run(planned)


def result_of(run):
    """The content of result.json, as docs/formats.md describes it."""
    result = run.result()
    return result and result.stored()


def store_result(run, content, checksums=False):
    Result.model_validate(content).write(run.result_file)
    if checksums:
        write_checksums(run, run.result())


def log_of(run):
    return Metrics.read(run.metrics).lines()


def losses(run):
    """Every logged number that does not depend on the clock."""
    return [
        (
            line["step"],
            line.get("train_loss"),
            line.get("val_loss"),
            line.get("grad_norm"),
            line.get("teleport"),
        )
        for line in log_of(run)
    ]


def move_loss(run, step, key, change):
    """Moves a loss in a finished run's log, and makes its result and its checksums agree with that."""
    lines = log_of(run)
    lines[step][key] += change
    run.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
    store_result(run, result_of(run) | Metrics.read(run.metrics).summary(), checksums=True)
