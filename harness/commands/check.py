"""`check`: judges results against the paper or against earlier results, and curves against the cited one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import pandas as pd

import paper_tables
from harness.commands.verdicts import print_summary
from harness.errors import InputError
from harness.reporting.checking import compared, judged_selection
from harness.reporting.only import Only, chosen, values_in
from harness.runs.output import Output
from harness.terminal import print_json, say
from paper_tables import Check, Results
from paper_tables.curve_checks import Rows, curve_checks, curve_summary
from paper_tables.reading import read_curves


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
        results, checks = judged_selection(_opened(path, options), options.only, paper, options.baseline)
    else:
        now, earlier = _opened(path, options), _opened(options.against, options, is_baseline=True)
        results, checks = compared(now, earlier, options.only, options.tolerance, options.as_json)
    if options.as_json:
        _print_as_json(checks, [*results.warnings, *paper.warnings])
    else:
        print_summary(paper_tables.summary(results, checks, paper, options.strict), explain_exit=True)
    return paper_tables.exit_code(checks, results.runs, options.strict)


def _print_as_json(checks: Sequence[Check], warnings: Sequence[str]) -> None:
    for text in warnings:
        say(f"warning: {text}")
    print_json({"checks": [found.as_dict() for found in checks]})


def _opened(path: Path, options: CheckOptions, is_baseline: bool = False) -> Output | Results:
    if path.is_dir():
        return Output.existing(path)
    return paper_tables.read_table(path, options.own_names, is_baseline=is_baseline)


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
