"""The command line: each module parses, calls and prints for the commands of one subject."""

import io
import sys
from importlib import import_module

import typer

from harness.errors import InputError
from harness.terminal import say
from paper_tables.table import TableError
from slurm.commands import SlurmError

# The exit codes, apart from 0.
FAILED, BAD_INPUT, UNFINISHED = 1, 2, 3

# Each command's function and help. Only the one that is called is imported, which keeps the quick commands quick.
COMMANDS = {
    "reproduce": (
        "reproduce.reproduce",
        "Prepare, train what is unfinished, evaluate, report and check. Always safe to run again.",
    ),
    "plan": ("plan.plan", "List the runs, with their size, hours and disk. Writes and downloads nothing."),
    "prepare": ("plan.prepare", "Download and tokenise only."),
    "status": ("status.status", "Show progress, the latest losses, hours, and the cause of each failure."),
    "cancel": ("folders.cancel", "Stop this folder's jobs, and no others. `reproduce` resumes them."),
    "report": (
        "results.report",
        "Rebuild the report. Unfinished runs are drawn, and left out of every verdict.",
    ),
    "check": (
        "results.check",
        "Give verdicts against the paper. Exits 1 if one fails, 3 if runs are unfinished or none was judged.",
    ),
    "diff": (
        "results.diff",
        "Name what differs between two runs, and the step at which their losses part. Exits 1 if they differ.",
    ),
    "batch": ("folders.batch", "Print the text that a run trains on at one step."),
    "verify": (
        "folders.verify",
        "Check the results against the logs, checksums and ids. Exits 1 on a difference.",
    ),
    "bundle": (
        "folders.bundle",
        "Write a small archive of the runs' records, without weights, paths or host names.",
    ),
    "eval": (
        "models.evaluate",
        "Score a run, all the runs of an output folder, or GPT-2, on text or on a downstream task.",
    ),
    "sample": ("models.sample", "Print text from a run."),
    "export": ("models.export", "Write a run's weights for other tools."),
    "doctor": (
        "doctor.doctor",
        "Check gradients, speed and resuming at the suite's largest size, on a cluster or on this machine.",
    ),
    "clean": (
        "folders.clean",
        "Remove the weights and checkpoints of finished runs. This never causes retraining.",
    ),
    "bench": (
        "bench.bench",
        "Time training steps beside `transformers`' GPT-2, a grid beside a plain script, and tokenising.",
    ),
}


def _app(called: str | None) -> typer.Typer:
    app = typer.Typer(
        help="Reproduce YuriiFormer and attention teleportation, on this machine or on SLURM.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, (path, summary) in COMMANDS.items():
        module, function = path.split(".")
        command = getattr(import_module(f"{__name__}.{module}"), function) if name == called else lambda: None
        app.command(name, help=summary)(command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Tables hold − and ±, which an ASCII locale lacks.
    try:
        _app(next((word for word in sys.argv[1:] if word != "--"), None))(prog_name="yuriibench")
    except (InputError, OSError, SlurmError, TableError) as error:
        say(f"error: {error}")
        sys.exit(BAD_INPUT)
