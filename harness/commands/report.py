"""`report`: rebuilds the report from the runs of one or more output folders."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import paper_tables
from harness.commands.verdicts import print_summary
from harness.errors import InputError
from harness.reporting.only import Only
from harness.reporting.report import owner_of, write_custom_report
from harness.reporting.results import merged_runs, selection
from harness.runs.output import Output, require_one_text
from paper_tables.arm_names import require_arm


def report(
    folders: Sequence[Path], only: Only, baseline: str | None, paper: Path | None, out: Path | None
) -> None:
    outputs = [Output.existing(folder) for folder in folders]
    is_whole = len(outputs) == 1 and not only and baseline is None and paper is None
    name = "report" if is_whole else "custom-report"
    folder = out or outputs[0].shown / name
    if out is None:
        outputs[0].require_no_older_jobs()
        outputs[0].refuse_links_out(name, "report.lock", "report.lock.posix")
    if (owner := owner_of(folder)) and not (is_whole and owner.path == outputs[0].path):
        raise InputError(f"{folder} is kept for the whole report of that folder alone: choose another --out")
    found = merged_runs(outputs)
    wanted = selection(found, only)
    runs = (output.run(status.planned) for output, status in compress(found, wanted))
    require_one_text(runs, "report them separately, or leave that data set out with --only")
    if baseline is not None:
        require_arm(baseline, [status.planned.axes() for _, status in compress(found, wanted)])
    published = paper_tables.load_paper(paper)
    results, checks = write_custom_report(found, wanted, folder, published, baseline)
    print_summary(paper_tables.summary(results, checks, published))
    print(f"\nReport: {folder / 'report.html'}")
