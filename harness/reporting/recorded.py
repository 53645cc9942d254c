"""Checks runs against the losses of the `quick` suite that were recorded for this release."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from harness.runs.folder import RunFolder
from harness.storage import read_json
from paper_tables import Check, compare

# Holds the losses by platform and then by run id. `make record` writes it.
RECORD = Path(__file__).with_name("recorded.json")


def platform_of(run: RunFolder) -> str:
    """The platform that trained the run, which may differ from the one that checks it."""
    versions = run.attempts()[-1].versions
    major, minor = versions["torch"].split(".")[:2]
    return f"{versions['platform']}, torch {major}.{minor}"


@cache
def _record() -> dict[str, Any]:
    return read_json(RECORD)


def has_record(run_id: str) -> bool:
    return any(run_id in runs for runs in _record()["losses"].values())


def checks(run: RunFolder, row: pd.DataFrame) -> list[Check]:
    """Compares the run's one `row` of the results table with its recorded losses, if it has any."""
    record, run_id = _record(), row["id"].item()
    by_platform = {platform: runs[run_id] for platform, runs in record["losses"].items() if run_id in runs}
    # An id names the data set but not its text, which --data can replace.
    same_text = row["data_digest"].item() == record["data_digest"]
    if not (by_platform and same_text and row["status"].item() == "done" and run.attempts()):
        return []
    platform = platform_of(run)
    if platform in by_platform:
        source, tolerance, caveat = platform, record["tolerance"], ""
    else:
        source, tolerance = next(iter(by_platform)), record["tolerance_elsewhere"]
        caveat = f"; none are for {platform}, so the tolerance is wider"
    found = compare(row, row.assign(**by_platform[source]), tolerance)
    return [replace(check, note=f"recorded on {source}{caveat}", recorded=True) for check in found]
