"""Writes the report of one or more output folders."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import paper_tables
from harness import places
from harness.reporting.results import FoundRun, judged, runs_in
from harness.runs.output import Output
from harness.runs.snapshot import source_digest
from harness.storage import digest_of, locked, read_json, write_json
from paper_tables import Check, Paper, Results
from slurm.executor import TaskKey
from slurm.submissions import Submitted

# Lists the report's files and holds a digest of what they were made from.
_STAMP = ".inputs.json"


def refresh_report(output: Output, jobs: Mapping[TaskKey, Submitted] | None = None) -> Path:
    """Brings the report of all the folder's runs up to date, and returns the path of its page.

    Drawing the figures takes seconds, so nothing is written if the results have not changed.
    """
    folder = output.report
    with locked(_lock_file(folder)):
        results, checks = judged(runs_in(output, jobs))
        inputs = _digest(results, checks)
        if not _is_current(folder, inputs):
            _keep_font_cache_out_of_home()
            paper_tables.write_report(results, checks, folder)
            files = [str(file.relative_to(folder)) for file in sorted(folder.rglob("[!.]*"))]
            write_json(folder / _STAMP, {"inputs": inputs, "files": files})
    return folder / "report.html"


def write_custom_report(
    found: Sequence[FoundRun], folder: Path, paper: Paper, baseline: str | None
) -> tuple[Results, list[Check]]:
    """Writes a report of the chosen runs into `folder`, and returns what it shows."""
    with locked(_lock_file(folder)):
        results, checks = judged(found, paper)
        # Without the stamp, the next `refresh_report` writes the standard report again.
        (folder / _STAMP).unlink(missing_ok=True)
        _keep_font_cache_out_of_home()
        options = {"baseline": baseline} if baseline else {}
        paper_tables.write_report(results, checks, folder, paper=paper, **options)
    return results, checks


def _lock_file(folder: Path) -> Path:
    """An output folder's own report has its lock beside it. Any other report has a hidden one inside."""
    folder = folder.resolve()
    is_an_outputs_report = folder.name == "report" and (folder.parent / "suite.json").exists()
    return folder.parent / "report.lock" if is_an_outputs_report else folder / ".lock"


def _digest(results: Results, checks: Sequence[Check]) -> str:
    tables = [results.runs.to_csv(), results.references.to_csv(), len(results.curves)]
    return digest_of([source_digest(), *tables, repr([asdict(check) for check in checks])])


def _is_current(folder: Path, inputs: str) -> bool:
    if not (folder / _STAMP).exists():
        return False
    stamp = read_json(folder / _STAMP)
    return stamp["inputs"] == inputs and all((folder / name).exists() for name in stamp["files"])


def _keep_font_cache_out_of_home() -> None:
    """matplotlib caches fonts in the home folder by default, which may be read-only on a compute node."""
    with suppress(OSError):
        folder = places.cache() / "matplotlib"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ.setdefault("MPLCONFIGDIR", str(folder))
