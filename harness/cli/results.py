"""`check`, `report` and `diff`: the commands that judge and compare results."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import compress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from harness.cli import FAILED
from harness.cli.options import Baseline, Json, OnlyOption, PaperFile
from harness.errors import InputError
from harness.reporting.diff import Difference, difference
from harness.reporting.report import compared_with, judged, judged_selection, shown, write_report_of
from harness.reporting.results import merged_runs, runs_in
from harness.runs.folder import RunFolder
from harness.runs.output import Output, require_one_text
from harness.runs.status import Status
from harness.suites.planned import PlannedRun
from harness.suites.selection import Only, choices_of, chosen, parse_only, parse_pairs
from harness.terminal import print_json, print_lines, print_table, progress, say
from paper_tables.differences import in_words
from paper_tables.judging.checks import outcome
from paper_tables.reading import load_paper, read_table
from paper_tables.report.summary import Summary, cautions, summary
from paper_tables.results import Results, parse_runs
from slurm.locks import locked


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
    given = {status.planned.row_key: status for status in found}
    # The given statuses know of the queue, and so of runs that wait in it.
    runs = [(output, given.get(status.planned.row_key, status)) for _, status in runs_in(output, jobs={})]
    results, checks = shown(*judged(runs), [status.planned.row_key in given for _, status in runs])
    fails = any(check.fails() for check in checks)
    print()
    print_summary(summary(results, checks), explain_exit=fails)
    return fails


def check(
    path: Annotated[Path, Argument(metavar="OUT_OR_CSV")],
    against: Annotated[
        Path | None, Option(metavar="OUT_OR_CSV", help="Earlier results to compare with.")
    ] = None,
    tolerance: Annotated[float | None, Option(min=0, metavar="T", help="For --against, in nats.")] = None,
    corrections: PaperFile = None,
    only: OnlyOption = None,
    baseline: Baseline = None,
    own: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A name in a CSV that is yours, and no typo. Repeatable."),
    ] = None,
    column: Annotated[
        list[str] | None, Option(metavar="OURS=THEIRS", help="Name one of a CSV's columns. Repeatable.")
    ] = None,
    label: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Give every row of a CSV a value. Repeatable.")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on `close` too.")] = False,
    as_json: Json = False,
) -> None:
    if tolerance is not None and against is None:
        raise InputError("--tolerance needs --against, as the tolerances for the paper's numbers are fixed")
    if baseline is not None and against is not None:
        raise InputError("--baseline does not go with --against, which compares each run with itself")
    for given in filter(None, (path, against)):
        if not given.exists():
            raise InputError(f"{given} does not exist: pass an output folder or a CSV file of results")
    source, earlier = _opened(path, against, own or (), column or (), label or ())
    wanted, paper = parse_only(only or ()), load_paper(corrections)
    if earlier is None:
        results, checks = judged_selection(source, path, wanted, paper, baseline)
    else:
        results, checks = compared_with(source, earlier, wanted, tolerance)
    if as_json:
        for text in (*results.warnings, *(cautions(checks) if against else ()), *paper.warnings):
            say(f"warning: {text}")
        print_json({"checks": [found.as_dict() for found in checks]})
    else:
        print_summary(summary(results, checks, paper, strict), explain_exit=True)
    raise typer.Exit(outcome(checks, parse_runs(results.runs), strict, results.hidden)[0])


def _opened(
    path: Path, against: Path | None, own_names: Collection[str], column: Sequence[str], label: Sequence[str]
) -> tuple[Output | Results, Output | Results | None]:
    """What is checked, and what it is checked against. --column and --label describe the first that is a CSV."""
    described = next((given for given in (path, against) if given and not given.is_dir()), None)
    columns, labels = _once_each("--column", "OURS=THEIRS", column), _once_each("--label", "KEY=VALUE", label)
    if (columns or labels) and described is None:
        raise InputError("--column and --label describe a CSV file, and do not apply to an output folder")

    def opened(given: Path, is_baseline: bool = False) -> Output | Results:
        if given.is_dir():
            return Output.existing(given)
        names = {"columns": columns, "labels": labels} if given == described else {}
        return read_table(given, own_names, is_baseline=is_baseline, **names)

    return opened(path), opened(against, is_baseline=True) if against else None


def _once_each(option: str, form: str, arguments: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for ours, theirs in parse_pairs(option, form, arguments):
        if found.setdefault(ours, theirs) != theirs:
            raise InputError(f"{option} gives {ours} twice. Check one run of such a file at a time")
    return found


def report(
    folders: Annotated[list[Path], Argument(metavar="OUT...", help="Output folders to merge.")],
    only: OnlyOption = None,
    baseline: Baseline = None,
    paper: PaperFile = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: report/ in the first folder]")] = None,
) -> None:
    outputs = [Output.existing(folder) for folder in folders]
    is_whole = len(outputs) == 1 and not only and baseline is None and paper is None
    name = "report" if is_whole else "custom-report"
    folder = out or outputs[0].shown / name
    owner = Output(folder.resolve().parent)
    is_owned = owner.exists() and owner.report == folder.resolve()
    if out is None or is_owned:
        outputs[0].require_writable(name, "report.lock")
    if is_owned and not (is_whole and owner.path == outputs[0].path):
        raise InputError(f"{folder} is kept for the whole report of that folder alone: choose another --out")
    found, corrected = merged_runs(outputs), load_paper(paper)
    wanted = chosen([choices_of(status.planned) for _, status in found], parse_only(only or ()))
    runs = (output.run(status.planned) for output, status in compress(found, wanted))
    require_one_text(runs, "report them separately, or leave that data set out with --only")
    results, checks = shown(*judged(found, corrected, for_figures=True), wanted, baseline)
    # Jobs write only a folder's own report, so no other needs a lock.
    with locked(owner.path / "report.lock") if is_owned else nullcontext():
        write_report_of(found, results, checks, folder, is_owned, corrected)
    print_summary(summary(results, checks, corrected))
    print(f"\nReport: {folder / 'report.html'}")


_LOSS_NAMES = {"train_loss": "train loss", "val_loss": "validation loss"}


def diff(
    a: Annotated[Path, Argument(metavar="A", help="A run's folder, or an output folder.")],
    b: Annotated[Path, Argument(metavar="B", help="Another of the same kind.")],
    only: OnlyOption = None,
    tolerance: Annotated[
        float, Option(min=0, metavar="T", help="Losses this many nats apart count as equal.")
    ] = 0.0,
    as_json: Json = False,
) -> None:
    wanted = parse_only(only or ())
    if not math.isfinite(tolerance):
        raise InputError(f"--tolerance must be a finite number of nats, and not {tolerance}")
    first, second = _run_or_output(a), _run_or_output(b)
    if isinstance(first, Output) and isinstance(second, Output):
        raise typer.Exit(0 if _diff_outputs(first, second, wanted, tolerance, as_json) else FAILED)
    if isinstance(first, Output) or isinstance(second, Output):
        output, run = (a, b) if isinstance(first, Output) else (b, a)
        raise InputError(
            f"{output} is an output folder and {run} is a run's folder: pass two of one kind. "
            f"The runs of {output} are in {output / 'runs'}"
        )
    if only:
        raise InputError("--only chooses among the runs of two output folders, and these are two runs")
    found = difference(first, second, tolerance)
    if as_json:
        print_json(_as_json(found))
    else:
        print_lines([*_in_words(found, tolerance), f"The runs {'agree' if found.agree else 'differ'}."])
    raise typer.Exit(0 if found.agree else FAILED)


def _run_or_output(path: Path) -> Output | RunFolder:
    if not path.is_dir():
        raise InputError(f"{path} is no folder: pass two output folders, or two run folders in OUT/runs/")
    run = RunFolder(path)
    return run if run.spec_file.exists() or run.attempts_file.exists() else Output.existing(path)


def _diff_outputs(a: Output, b: Output, only: Only, tolerance: float, as_json: bool) -> bool:
    """Runs are matched by their axes, because a changed setting changes the id."""
    in_a, in_b = ({planned.row_key: planned for planned in output.planned_runs()} for output in (a, b))
    both = [*in_a.values(), *in_b.values()]
    wanted = chosen(list(map(choices_of, both)), only)
    runs = {planned.row_key: planned for planned, is_wanted in zip(both, wanted, strict=True) if is_wanted}
    found = {
        key: difference(a.run(in_a[key]), b.run(in_b[key]), tolerance)
        for key in progress([key for key in runs if key in in_a and key in in_b], "comparing runs")
    }
    alone = [[side[key] for key in side if key in runs and key not in found] for side in (in_a, in_b)]
    agree = not any(alone) and all(one.agree for one in found.values())
    if as_json:
        compared = [
            {**runs[key].axes(), "ids": [in_a[key].id, in_b[key].id], **_as_json(one)}
            for key, one in found.items()
        ]
        only_in_a, only_in_b = ([planned.id for planned in side] for side in alone)
        print_json({"agree": agree, "runs": compared, "only_in_a": only_in_a, "only_in_b": only_in_b})
    else:
        titled = {runs[key].title: one for key, one in found.items()}
        print_lines(_outputs_in_words(titled, zip((a, b), alone, strict=True), tolerance))
    return agree


def _outputs_in_words(
    found: Mapping[str, Difference], alone: Iterable[tuple[Output, list[PlannedRun]]], tolerance: float
) -> Iterator[str]:
    for title, one in found.items():
        if not one.agree:
            yield title
            yield from (f"  {line}" for line in _in_words(one, tolerance))
    summary = [f"{sum(one.agree for one in found.values())} of the {len(found)} run(s) that both have agree."]
    if unfinished := sum(one.agree and not one.both_finished for one in found.values()):
        summary.append(f"That includes {unfinished} unfinished run(s), which agree so far.")
    for output, runs in alone:
        yield from (f"Only in {output.shown}: {planned.title}" for planned in runs)
        if runs:
            summary.append(f"{len(runs)} run(s) are only in {output.shown}; --only can leave them out.")
    yield " ".join(summary)


def _in_words(found: Difference, tolerance: float) -> Iterator[str]:
    yield from (f"Changed: {phrase}" for phrase in (*in_words(found.settings), *found.changed.values()))
    if found.batches.words:
        yield found.batches.words
    yield from (f"warning: {problem}" for problem in found.problems)
    if (parting := found.parting) and not parting.loss:
        yield f"They part at step {parting.step}, where only one of them diverged."
    elif parting:
        first, second = ("not finite" if math.isnan(loss) else repr(loss) for loss in parting.values)
        yield f"Their losses part at step {parting.step}: the {_LOSS_NAMES[parting.loss]} is {first} → {second}."
        if not (found.settings or found.changed):
            yield "Nothing that the runs record explains this. On a GPU, see whether exec.deterministic was off."
    elif found.last_shared_step is None:
        yield "There are no losses of both runs to compare."
    else:
        how = f"within {tolerance:g} nats" if tolerance else "identical"
        end = "" if found.both_finished else ", the last that both have reached"
        yield f"Their losses are {how} up to step {found.last_shared_step}{end}."


def _as_json(found: Difference) -> dict[str, Any]:
    return {
        "agree": found.agree,
        "settings": found.settings,
        "changed": list(found.changed),
        "first_different_step": found.parting.step if found.parting else None,
        "first_different_batch": found.batches.first_different,
        "last_shared_step": found.last_shared_step,
        "details": found.changed,
        "problems": found.problems,
    }
