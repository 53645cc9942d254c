"""Prints verdicts, for `reproduce`, `check` and `report` alike."""

from collections.abc import Sequence

import paper_tables
from harness.reporting.results import judged
from harness.runs.output import Output
from harness.runs.status import Status
from harness.terminal import print_lines, print_table
from paper_tables import Summary

FAILED = 1
UNFINISHED = 3


def print_summary(summary: Summary, explain_exit: bool = False) -> None:
    """The answer comes first, as in the report."""
    print_lines([*summary.opening, summary.headline])
    for table in summary.tables:
        print_table(table.header, table.rows, table.title)
        print_lines(filter(None, [table.caption]))
    if summary.notes:
        print_lines(["", *summary.notes])
    if explain_exit and summary.exit_reason:
        print_lines(["", summary.exit_reason])


def show_verdicts(output: Output, found: Sequence[Status]) -> bool:
    """Prints the verdicts on these runs, and returns whether one of them fails."""
    results, checks = judged([(output, status) for status in found])
    fails = any(check.fails() for check in checks)
    print()
    print_summary(paper_tables.summary(results, checks), explain_exit=fails)
    return fails
