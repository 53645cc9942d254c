"""`report`: rebuilds the report from the finished runs of one or more output folders."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import paper_tables
from harness.commands.check import print_summary
from harness.errors import unknown
from harness.reporting.report import write_custom_report
from harness.reporting.results import merged_runs, selected_runs
from harness.runs.output import Output, require_one_text


def report(
    folders: Sequence[Path],
    only: Mapping[str, list[str]],
    baseline: str | None,
    paper: Path | None,
    out: Path | None,
) -> None:
    outputs = [Output.existing(folder) for folder in folders]
    found = selected_runs(merged_runs(outputs), only)
    runs = (output.run(status.planned) for output, status in found)
    require_one_text(runs, "report them separately, or leave that data set out with --only")
    rules = list(dict.fromkeys(status.planned.spec.rule for _, status in found))
    if baseline is not None and baseline not in rules:
        raise unknown("baseline", baseline, rules, "these results")
    folder = out or outputs[0].shown / "report"
    published = paper_tables.load_paper(paper)
    results, checks = write_custom_report(found, folder, published, baseline)
    print_summary(results, checks, published)
    print(f"\nReport: {folder / 'report.html'}")
