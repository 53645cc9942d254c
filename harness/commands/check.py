"""`check`: verdicts against the paper, or against earlier results."""

from collections.abc import Sequence
from pathlib import Path

import paper_tables
from harness import recorded
from harness.errors import InputError
from harness.runs.output import Output
from harness.runs.results import collect
from harness.runs.status import Status, statuses
from harness.terminal import print_json, print_table
from paper_tables import Check, Paper, Results

FAILED = 1
UNFINISHED = 3


def judged(found: Sequence[tuple[Output, Status]], paper: Paper | None = None) -> tuple[Results, list[Check]]:
    """Against the paper, and against the recorded losses of any run that has some."""
    results = collect(found)
    regressions = [
        check for output, status in found for check in recorded.checks(output.run(status.planned), status)
    ]
    return results, [*paper_tables.judge(results, paper), *regressions]


def print_summary(results: Results, checks: Sequence[Check]) -> None:
    summary = paper_tables.summary(results, list(checks))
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


def _read(path: Path, paper: Paper) -> tuple[Results, list[Check]]:
    if path.is_dir():
        output = Output.existing(path)
        return judged([(output, status) for status in statuses(output, output.planned_runs(), {})], paper)
    if not path.exists():
        raise InputError(f"{path} does not exist: pass an output folder or a CSV file of results")
    results = Results(paper_tables.read_results(path))
    return results, paper_tables.judge(results, paper)


def check(
    path: Path, against: Path | None, tolerance: float | None, paper: Path | None, strict: bool, as_json: bool
) -> int:
    if tolerance is not None and against is None:
        raise InputError("--tolerance goes with --against: the paper's own bands are fixed")
    published = paper_tables.load_paper(paper)
    results, checks = _read(path, published)
    if against is not None:
        allowed = paper_tables.DEFAULT_TOLERANCE if tolerance is None else tolerance
        checks = paper_tables.compare(results.runs, _read(against, published)[0].runs, allowed)
    if as_json:
        print_json({"checks": [found.as_dict() for found in checks]})
    else:
        print_summary(results, checks)
    return paper_tables.exit_code(checks, results.runs, strict)
