"""`check`: judges results against the paper or against earlier results, and curves against the cited one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import paper_tables
from harness.commands.verdicts import print_summary
from harness.errors import InputError
from harness.reporting.checking import compared, judged_selection
from harness.reporting.only import Only
from harness.runs.output import Output
from harness.terminal import print_json, say
from paper_tables import Results, Summary
from paper_tables.curve_checks import curve_checks, with_curves


@dataclass(frozen=True)
class CheckOptions:
    against: Path | None = None
    tolerance: float | None = None
    paper: Path | None = None
    only: Only = field(default_factory=dict)
    baseline: str | None = None
    own_names: Collection[str] = ()
    columns: Sequence[str] = ()
    labels: Sequence[str] = ()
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
    source, earlier = _opened(path, options)
    paper, curves = paper_tables.load_paper(options.paper), []
    if earlier is not None:
        results, checks = compared(source, earlier, options.only, options.tolerance, options.as_json)
    else:
        results, checks = judged_selection(source, options.only, paper, options.baseline)
        if isinstance(source, Results) and not source.curves.empty:
            curves = curve_checks(results)
    # A log is checked early to learn whether its run should go on, so a healthy start passes.
    too_early = bool(curves) and not results.runs["status"].isin(("done", "diverged", "failed")).any()
    checks, runs = (curves, results.runs[:0]) if too_early else ([*checks, *curves], results.runs)
    if options.as_json:
        for text in (*results.warnings, *paper.warnings):
            say(f"warning: {text}")
        print_json({"checks": [found.as_dict() for found in checks]})
    else:
        if too_early:
            summary = Summary("No run is finished, so no final loss is judged.", [], [*results.warnings])
        else:
            summary = paper_tables.summary(results, checks, paper, options.strict)
        print_summary(with_curves(summary, curves) if curves else summary, explain_exit=True)
    return paper_tables.exit_code(checks, runs, options.strict)


def _opened(path: Path, options: CheckOptions) -> tuple[Output | Results, Output | Results | None]:
    """What is checked, and what it is checked against. --column and --label describe the first that is a CSV."""
    described = next((given for given in (path, options.against) if given and not given.is_dir()), None)
    columns, labels = _assignments("--column", options.columns), _assignments("--label", options.labels)
    if (columns or labels) and described is None:
        raise InputError("--column and --label describe a CSV file, and do not apply to an output folder")

    def opened(given: Path, is_baseline: bool = False) -> Output | Results:
        if given.is_dir():
            return Output.existing(given)
        names = {"columns": columns, "labels": labels} if given == described else {}
        return paper_tables.read_table(given, options.own_names, is_baseline=is_baseline, **names)

    return opened(path), opened(options.against, is_baseline=True) if options.against else None


def _assignments(option: str, arguments: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for argument in arguments:
        ours, _, theirs = (part.strip() for part in argument.partition("="))
        if not (ours and theirs):
            raise InputError(f"{option} takes one of our columns, = and a value, not {argument!r}")
        if found.setdefault(ours, theirs) != theirs:
            raise InputError(f"{option} gives {ours} twice. Check one run of such a file at a time")
    return found
