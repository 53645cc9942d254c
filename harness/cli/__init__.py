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

# Each module's commands, with their help. Only the called one is imported, which keeps the quick commands quick.
COMMANDS = {
    "reproduce": {
        "reproduce": "Prepare, train what is unfinished, evaluate, report and check. Safe to repeat."
    },
    "plan": {
        "plan": "List the runs, with their size, hours and disk. Writes and downloads nothing.",
        "prepare": "Download and tokenise only.",
    },
    "status": {"status": "Show progress, the latest losses, hours, and the cause of each failure."},
    "results": {
        "report": "Rebuild the report. Unfinished runs are drawn, and left out of every verdict.",
        "check": "Judge your claims and the paper's. Exits 1 if one fails, and 3 if it is too early to say.",
        "diff": "Name what differs between two runs, and where their losses part. Exits 1 if they differ.",
    },
    "folders": {
        "cancel": "Stop this folder's jobs, and no others. `reproduce` resumes them.",
        "clean": "Remove the weights and checkpoints of finished runs. This never causes retraining.",
        "bundle": "Write a small archive of the runs' records, without weights, paths or host names.",
        "verify": "Check the results against the logs, checksums and ids. Exits 1 on a difference.",
        "batch": "Print the text that a run trains on at one step.",
    },
    "models": {
        "eval": "Score a run, all the runs of an output folder, or GPT-2, on text or on a downstream task.",
        "sample": "Print text from a run.",
        "export": "Write a run's weights for other tools.",
    },
    "doctor": {
        "doctor": "Check gradients, speed and resuming at the suite's largest size, here or on SLURM."
    },
    "bench": {
        "bench": "Time steps beside `transformers`' GPT-2, a grid beside a plain script, and tokenising."
    },
}


def _app(called: str | None) -> typer.Typer:
    app = typer.Typer(
        help="Reproduce YuriiFormer and attention teleportation, on this machine or on SLURM.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for module, commands in COMMANDS.items():
        for name, summary in commands.items():
            function = "evaluate" if name == "eval" else name
            found = getattr(import_module(f"{__name__}.{module}"), function) if name == called else None
            app.command(name, help=summary)(found or (lambda: None))
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Tables hold − and ±, which an ASCII locale lacks.
    try:
        _app(next((word for word in sys.argv[1:] if word != "--"), None))(prog_name="yuriibench")
    except (InputError, OSError, SlurmError, TableError) as error:
        say(f"error: {error}")
        sys.exit(BAD_INPUT)
