"""Prints verdicts, for `reproduce`, `check` and `report` alike."""

from collections.abc import Sequence

import paper_tables
from harness.reporting.results import judged, runs_in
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
    """Prints the folder's claims and its verdicts on these runs, and returns whether one of them fails."""
    everything, places = runs_in(output, jobs={}), {status.planned.place: status for status in found}
    # The given statuses know of the queue, and so of runs that wait in it.
    everything = [(output, places.get(status.planned.place, status)) for _, status in everything]
    results, checks = judged(everything, wanted=[status.planned.place in places for _, status in everything])
    fails = any(check.fails() for check in checks)
    print()
    print_summary(paper_tables.summary(results, checks), explain_exit=fails)
    return fails
