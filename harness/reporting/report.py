"""Writes the report of one or more output folders."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import pandas as pd

import paper_tables
from harness import storage
from harness.reporting.results import FoundRun, judged, more_seeds_command, runs_in
from harness.runs.output import Output
from harness.runs.snapshot import source_digest
from harness.storage import Damaged, digest_of, read_json, write_json
from harness.terminal import progress
from paper_tables import Check, Paper, Results
from paper_tables.report import damaged_files
from slurm.executor import TaskKey
from slurm.locks import locked
from slurm.states import Submitted

# Holds a digest of what the report was made from.
_STAMP = ".inputs.json"


def refresh_report(output: Output, jobs: Mapping[TaskKey, Submitted] | None = None) -> Path:
    """Brings the report of all the folder's runs up to date, and returns the path of its page.

    Drawing the figures takes seconds, so nothing is written if the results are the same and the files are whole.
    """
    folder = output.report
    with locked(_lock_file(folder)):
        found = runs_in(output, jobs)
        results, checks = judged(found, for_figures=True)
        results = _to_pass_on(results, found)
        inputs = _digest(results, checks)
        if _stamp(folder) != inputs or damaged_files(folder):
            _write(results, checks, folder)
            write_json(folder / _STAMP, {"inputs": inputs})
    return folder / "report.html"


def write_custom_report(
    found: Sequence[FoundRun], wanted: Sequence[bool], folder: Path, paper: Paper, baseline: str | None
) -> tuple[Results, list[Check]]:
    """Writes a report of the wanted runs into `folder`, and returns what it shows."""
    with locked(_lock_file(folder)):
        results, checks = judged(found, paper, wanted=wanted, baseline=baseline, for_figures=True)
        _write(_to_pass_on(results, found), checks, folder, paper)
    return results, checks


def owner_of(folder: Path) -> Output | None:
    """The output folder whose whole report belongs in `folder`, if there is one."""
    output = Output(folder.resolve().parent)
    return output if output.exists() and output.report == folder.resolve() else None


def _to_pass_on(results: Results, found: Sequence[FoundRun]) -> Results:
    """A report gets passed on and its folder moved, so it does not name the folder's path."""
    return replace(results, command=more_seeds_command(found, Path("OUT")))


def _write(results: Results, checks: Sequence[Check], folder: Path, paper: Paper | None = None) -> None:
    if is_ours := owner_of(folder) is not None:
        (folder / _STAMP).unlink(missing_ok=True)  # If we are interrupted, the report is written again.
    _keep_font_cache_out_of_home()
    drawing = partial(progress, what="drawing each setting's figures")
    paper_tables.write_report(results, checks, folder, paper=paper, progress=drawing, repair=is_ours)


def _lock_file(folder: Path) -> Path:
    """An output folder's own report has its lock beside it. Any other report has a hidden one inside."""
    output = owner_of(folder)
    return output.path / "report.lock" if output else folder / ".lock"


def _digest(results: Results, checks: Sequence[Check]) -> str:
    tables = [results.runs.to_csv(), results.references.to_csv()]
    long_tables = (results.curves, results.logged, results.scalars, results.energies)
    hashes = [int(pd.util.hash_pandas_object(table).sum()) for table in long_tables]
    asked = [results.claims, results.report, results.command, results.warnings]
    return digest_of(
        [source_digest(), *tables, hashes, repr(asked), repr([asdict(check) for check in checks])]
    )


def _stamp(folder: Path) -> str | None:
    """A stamp that is missing or damaged only means that the report is written again."""
    try:
        return read_json(folder / _STAMP).get("inputs")
    except (FileNotFoundError, Damaged):
        return None


def _keep_font_cache_out_of_home() -> None:
    """matplotlib caches fonts in the home folder by default, which may be read-only on a compute node."""
    with suppress(OSError):
        folder = storage.cache_folder() / "matplotlib"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ.setdefault("MPLCONFIGDIR", str(folder))
