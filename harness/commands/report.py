"""`report`: rebuilds the report from the runs of one or more output folders."""

from collections.abc import Sequence
from pathlib import Path

import paper_tables
from harness.commands.verdicts import print_summary
from harness.reporting.only import Only
from harness.reporting.report import write_custom_report
from harness.reporting.results import merged_runs, selected_runs
from harness.runs.output import Output, require_one_text
from paper_tables.arm_names import require_arm


def report(
    folders: Sequence[Path], only: Only, baseline: str | None, paper: Path | None, out: Path | None
) -> None:
    outputs = [Output.existing(folder) for folder in folders]
    if out is None:
        outputs[0].refuse_links_out("report", "report.lock", "report.lock.posix")
    found = selected_runs(merged_runs(outputs), only)
    runs = (output.run(status.planned) for output, status in found)
    require_one_text(runs, "report them separately, or leave that data set out with --only")
    if baseline is not None:
        require_arm(baseline, [status.planned.axes() for _, status in found])
    folder = out or outputs[0].shown / "report"
    published = paper_tables.load_paper(paper)
    results, checks = write_custom_report(found, folder, published, baseline)
    print_summary(paper_tables.summary(results, checks, published))
    print(f"\nReport: {folder / 'report.html'}")
