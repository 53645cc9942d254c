"""`check`: judges results against the paper, or against earlier results."""

from collections.abc import Sequence
from pathlib import Path

import paper_tables
from harness.errors import InputError
from harness.reporting.results import judged, read_judged
from harness.runs.output import Output
from harness.runs.status import Status
from harness.terminal import print_json, print_table
from paper_tables import Check, Paper, Results

FAILED = 1
UNFINISHED = 3


def print_summary(results: Results, checks: Sequence[Check], paper: Paper | None = None) -> None:
    summary = paper_tables.summary(results, checks, paper)
    for table in summary.tables:
        print_table(table.header, table.rows, table.title)
    print()
    for line in [*summary.notes, summary.headline]:
        print(line)


def show_verdicts(output: Output, found: Sequence[Status]) -> bool:
    """Prints the verdicts on these runs, and returns whether one of them fails."""
    results, checks = judged([(output, status) for status in found])
    print_summary(results, checks)
    return any(check.fails() for check in checks)


def check(
    path: Path, against: Path | None, tolerance: float | None, paper: Path | None, strict: bool, as_json: bool
) -> int:
    if tolerance is not None and against is None:
        raise InputError(
            "--tolerance needs --against, because the tolerances for the paper's numbers are fixed"
        )
    published = paper_tables.load_paper(paper)
    results, checks = read_judged(path, published)
    if against is not None:
        allowed = paper_tables.DEFAULT_TOLERANCE if tolerance is None else tolerance
        earlier, _ = read_judged(against, published)
        checks = paper_tables.compare(results.runs, earlier.runs, allowed)
    if as_json:
        print_json({"checks": [found.as_dict() for found in checks]})
    else:
        print_summary(results, checks, published)
    return paper_tables.exit_code(checks, results.runs, strict)
