"""`check`: judges results against the paper or against earlier results, and curves against the cited one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import pandas as pd

import paper_tables
from harness.errors import InputError
from harness.reporting.only import Only, chosen, matches, values_in
from harness.reporting.results import collect, judged, runs_in, selected_runs
from harness.runs.output import Output
from harness.runs.status import Status
from harness.terminal import print_json, print_lines, print_table, say
from paper_tables import Check, Paper, Results, Summary, regression
from paper_tables.curve_checks import Rows, curve_checks, curve_summary
from paper_tables.reading import read_curves
from paper_tables.results import Run

FAILED = 1
UNFINISHED = 3


@dataclass(frozen=True)
class CheckOptions:
    against: Path | None = None
    tolerance: float | None = None
    paper: Path | None = None
    only: Only = field(default_factory=dict)
    baseline: str | None = None
    own_names: Collection[str] = ()
    strict: bool = False
    as_json: bool = False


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


def check(path: Path, options: CheckOptions) -> int:
    if options.tolerance is not None and options.against is None:
        raise InputError(
            "--tolerance needs --against, because the tolerances for the paper's numbers are fixed"
        )
    if options.baseline is not None and options.against is not None:
        raise InputError(
            "--baseline does not go with --against, which compares each run with its earlier self"
        )
    for given in filter(None, (path, options.against)):
        if not given.exists():
            raise InputError(f"{given} does not exist: pass an output folder or a CSV file of results")
    if path.is_file() and (curves := read_curves(path, options.own_names)):
        return _check_curves(path, *curves, options)
    paper = paper_tables.load_paper(options.paper)
    if options.against is None:
        results, checks = _judged(path, paper, options)
    else:
        results, checks = _compared(path, options.against, options)
    if options.as_json:
        _print_as_json(checks, [*results.warnings, *paper.warnings])
    else:
        print_summary(paper_tables.summary(results, checks, paper, options.strict), explain_exit=True)
    return paper_tables.exit_code(checks, results.runs, options.strict)


def _print_as_json(checks: Sequence[Check], warnings: Sequence[str]) -> None:
    for text in warnings:
        say(f"warning: {text}")
    print_json({"checks": [found.as_dict() for found in checks]})


def _judged(path: Path, paper: Paper, options: CheckOptions) -> tuple[Results, list[Check]]:
    if path.is_dir():
        found = selected_runs(runs_in(Output.existing(path), jobs={}), options.only)
        return judged(found, paper, baseline=options.baseline)
    results = _selected(paper_tables.read_table(path, options.own_names), options.only)
    if options.baseline is not None:
        results = results.with_baseline(options.baseline)
    return results, paper_tables.judge(results, paper)


def _compared(path: Path, against: Path, options: CheckOptions) -> tuple[Results, list[Check]]:
    now = _selected(_final_losses(path, options.own_names, is_baseline=False), options.only)
    earlier = _final_losses(against, options.own_names, is_baseline=True)
    # A chosen run keeps its counterpart even if --only names an id or a setting that has changed since.
    places = {Run.from_row(row).key for row in now.runs.to_dict("records")}
    rows = zip(earlier.runs.to_dict("records"), values_in(earlier.runs), strict=True)
    kept = [matches(values, options.only) or Run.from_row(row).key in places for row, values in rows]
    tolerance = paper_tables.DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
    checks = paper_tables.compare(now.runs, earlier.runs[kept], tolerance)
    warnings = list(dict.fromkeys([*now.warnings, *earlier.warnings]))
    if options.as_json:  # Without --json, these open the summary.
        warnings += regression.cautions(checks)
    return Results(now.runs, warnings=warnings), checks


def _final_losses(path: Path, own_names: Collection[str], is_baseline: bool) -> Results:
    if path.is_dir():
        return collect(runs_in(Output.existing(path), jobs={}))
    return paper_tables.read_table(path, own_names, is_baseline=is_baseline)


def _selected(results: Results, only: Only) -> Results:
    return replace(results, runs=results.runs[chosen(values_in(results.runs), only)]) if only else results


def _check_curves(path: Path, rows: Rows, warnings: list[str], options: CheckOptions) -> int:
    if options.against or options.baseline or options.paper:
        raise InputError(
            f"{path} is a table of curves, which is compared with the cited curve only, so it takes no --against, "
            "--baseline or --paper. `status OUT --against EARLIER` compares runs with your own curves"
        )
    if options.only:
        wanted = chosen(values_in(pd.DataFrame(list(rows.values()))), options.only)
        rows = dict(compress(rows.items(), wanted))
    checks = curve_checks(path, rows)
    if options.as_json:
        _print_as_json(checks, warnings)
    else:
        print_summary(curve_summary(checks, warnings))
    return paper_tables.exit_code(checks, pd.DataFrame(), options.strict)
