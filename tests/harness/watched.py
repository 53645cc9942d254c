"""Runs the command line in this process, and makes up the logs of runs that are too large to train."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from harness import cli
from harness.runs.output import Output
from harness.runs.records import Attempt
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import Selection
from harness.terminal import begin_command
from tests.conftest import Finished


def command(*words, code=0):
    begin_command()
    out, err = io.StringIO(), io.StringIO()
    argv = mock.patch.object(sys, "argv", ["yuriibench", *map(str, words)])
    with argv, redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        cli.main()
    assert code in (None, ended.value.code), f"exit {ended.value.code}\n{out.getvalue()}\n{err.getvalue()}"
    return Finished(ended.value.code, out.getvalue(), err.getvalue())


def listed(out, rules, suite="published", only=("dataset=openwebtext", "size=small"), **selection):
    """Lists runs of the paper's protocol in a new output folder, and returns their folders."""
    chosen = Selection.parse([*only, f"rule={','.join(rules)}"], **selection)
    planned_runs = Grid(load_suite(suite), chosen).expand().planned_runs
    Output(out).add(planned_runs)
    in_order = sorted(planned_runs, key=lambda planned: rules.index(planned.spec.rule))
    return [Output(out).run(planned) for planned in in_order]


def log(run, curve, until=None):
    """Writes the log of a run that has these validation losses, and was paused at its last step."""
    until = max(curve) if until is None else until
    lines = [{"step": 0, "val_loss": curve.get(0, 11.0), "format": 1}]
    for step in range(1, until + 1):
        validation = {"val_loss": curve[step], "seconds": step} if step in curve else {}
        lines.append({"step": step, "train_loss": 1 / step, **validation})
    run.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
    run.write_attempts([Attempt("local", "code", step=until, saved_step=until, outcome="interrupted")])
