"""Judges output folders and tables, chooses what to show of them, and writes their report."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd

import paper_tables
from harness import storage
from harness.reporting.results import LOGGED_COLUMNS, FoundRun, collect, more_seeds_command, runs_in
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.snapshot import source_digest
from harness.runs.status import FINISHED
from harness.spec import ADDED_SETTINGS, AXES
from harness.storage import Damaged, digest_of, read_json, write_json
from harness.suites.planned import LABELS
from harness.suites.selection import Choices, Only, choices, chosen, matches
from harness.terminal import progress
from harness.training.same_code import require_one_code
from paper_tables.judging import DEFAULT_TOLERANCE, compare, curve_checks, judge
from paper_tables.judging.checks import Check, RegressionCheck, of_type, own_claims
from paper_tables.paper import Paper
from paper_tables.report import PAGE, damaged_files
from paper_tables.results import CURVE_COLUMNS, Results, Run, parse_runs
from slurm.executor import TaskKey
from slurm.locks import locked
from slurm.states import Submitted

# Holds the final losses of the suite `quick`, by platform and then by run id. `make record` writes it.
RECORD = Path(__file__).with_name("recorded.json")

# Holds a digest of what the report was made from.
_STAMP = ".inputs.json"
Judged = tuple[Results, list[Check]]


def judged(found: Sequence[FoundRun], paper: Paper | None = None, for_figures: bool = False) -> Judged:
    """Checks the runs against the paper, the folders' claims, and the losses recorded for this release."""
    require_one_code([output.run(status.planned) for output, status in found if status.state in FINISHED])
    results, record = collect(found, for_figures), read_json(RECORD)
    checks = judge(results, paper)
    for index, (output, status) in enumerate(found):
        if any(status.planned.id in runs for runs in record["losses"].values()):
            checks += _against_record(output.run(status.planned), results.runs.iloc[[index]], record)
    return results, checks


def _against_record(run: RunFolder, row: pd.DataFrame, record: dict[str, Any]) -> list[Check]:
    # An id names the data set but not its text, which --data can replace.
    is_same_run = row["data_digest"].item() == record["data_digest"] and row["status"].item() == "done"
    if not (is_same_run and (platform := platform_of(run))):
        return []
    losses = {name: runs[run.spec.id] for name, runs in record["losses"].items() if run.spec.id in runs}
    if platform in losses:
        source, tolerance, caveat = platform, record["tolerance"], ""
    else:
        source, tolerance = next(iter(losses)), record["tolerance_elsewhere"]
        caveat = f"; none are for {platform}, so the tolerance is wider"
    checks = of_type(RegressionCheck, compare(row, row.assign(**losses[source]), tolerance))
    return [replace(check, remark=f"recorded on {source}{caveat}", recorded=True) for check in checks]


def platform_of(run: RunFolder) -> str:
    """The platform that trained the run, which may differ from the one that checks it. It is empty if unknown."""
    for versions in (attempt.versions for attempt in reversed(run.attempts()) if attempt.versions):
        major, minor = versions["torch"].split(".")[:2]
        return f"{versions['platform']}, torch {major}.{minor}"
    return ""


def judged_selection(
    source: Output | Results, path: Path, only: Only, paper: Paper, baseline: str | None
) -> Judged:
    if isinstance(source, Output):
        results, checks = judged(runs_in(source, jobs={}), paper)
    else:
        results = source.as_recorded(path.with_name("curves.csv")) if source.curves.empty else source
        checks = judge(results, paper)
    results, checks = shown(results, checks, chosen(_choices_in(results), only) if only else [], baseline)
    if isinstance(source, Output) or source.curves.empty:
        return results, checks
    # While all runs of a log are under way, only their curves are judged.
    has_ended = results.runs["status"].isin(("done", "diverged", "failed")).any()
    return results, [*(checks if has_ended else ()), *curve_checks(results)]


def compared_with(
    source: Output | Results, against: Output | Results, only: Only, tolerance: float | None
) -> Judged:
    now, earlier = (collect(runs_in(x, jobs={})) if isinstance(x, Output) else x for x in (source, against))
    tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
    runs = now.runs[chosen(_choices_in(now), only)]
    # A chosen run keeps its counterpart even if --only names an id or a setting that has changed since.
    keys = {run.key for run in parse_runs(runs)}
    rows = zip(earlier.runs.to_dict("records"), _choices_in(earlier), strict=True)
    kept = [matches(values, only) or Run.from_row(row).key in keys for row, values in rows]
    warnings = list(dict.fromkeys([*now.warnings, *earlier.warnings]))
    hidden = [run.key for run in parse_runs(now.runs) if run.key not in keys]
    return Results(runs, hidden=hidden, warnings=warnings), compare(runs, earlier.runs[kept], tolerance)


def _choices_in(results: Results) -> list[Choices]:
    """What --only can choose each row by. A table leaves out the added settings at their defaults."""
    found = []
    for run in map(Run.from_row, results.runs.to_dict("records")):
        lacked = () if run.arm.teleport == "on" else "teleportation."
        has = (key for key in ADDED_SETTINGS if not key.startswith(lacked))
        defaults = {key: ADDED_SETTINGS[key] for key in has if run.settings}
        found.append(choices(run.key, {**defaults, **run.settings, **run.cells}))
    return found


def shown(
    results: Results, checks: list[Check], wanted: Sequence[bool], baseline: str | None = None
) -> Judged:
    """The wanted runs and the checks about them. Choosing after judging is what keeps every verdict the same.

    The user's claims are always shown, so that every command agrees on them.
    """
    if not all(wanted):
        # Without the claims, nobody can judge them again on this part of the table.
        part = results.runs[list(wanted)].drop(columns="claims", errors="ignore")
        note = f"{len(part)} of {len(wanted)} runs are shown, but the verdicts rest on all of them."
        keys = [run.key for run in parse_runs(part)]
        hidden = [run.key for run in parse_runs(results.runs[[not each for each in wanted]])]
        results = replace(results, runs=part, warnings=[*results.warnings, note], hidden=hidden)
        own = set(own_claims(checks))
        checks = [check for check in checks if check in own or any(map(check.is_about, keys))]
    return results if baseline is None else results.with_baseline(baseline), checks


def refresh_report(output: Output, jobs: Mapping[TaskKey, Submitted] | None = None) -> Path:
    """Brings the report of all the folder's runs up to date, and returns the path of its page.

    Drawing the figures takes seconds, so nothing is written if the results are the same and the files are whole.
    """
    folder = output.report
    with locked(output.path / "report.lock"):
        found = runs_in(output, jobs)
        results, checks = judged(found, for_figures=True)
        if _stamp(folder) != _digest(results, checks) or damaged_files(folder):
            write_report_of(found, results, checks, folder, is_whole=True)
    return folder / PAGE


@cache
def load_drawing() -> None:
    # matplotlib caches fonts in the home folder by default, which may be read-only on a compute node.
    with suppress(OSError):
        (fonts := storage.cache_folder() / "matplotlib").mkdir(parents=True, exist_ok=True)
        if os.access(fonts, os.W_OK):
            os.environ.setdefault("MPLCONFIGDIR", str(fonts))
    import_module("paper_tables.report.figures")


def write_report_of(
    found: Sequence[FoundRun],
    results: Results,
    checks: Sequence[Check],
    folder: Path,
    is_whole: bool,
    paper: Paper | None = None,
) -> None:
    """`is_whole` says that this is the output folder's own report, of all its runs."""
    load_drawing()
    if is_whole:
        (folder / _STAMP).unlink(missing_ok=True)  # If we are interrupted, the report is written again.
    # A report gets passed on and its folder moved, so it does not name the folder's path.
    portable = replace(results, command=more_seeds_command(found, Path("OUT")))
    drawing = partial(progress, what="drawing the figures")
    paper_tables.write_report(portable, checks, folder, paper=paper, progress=drawing, repair=is_whole)
    if is_whole:
        write_json(folder / _STAMP, {"inputs": _digest(results, checks)})


def tidy_results(output: Output) -> Results:
    """The folder's results, with a column for each setting, and with its run's axes in each row of every table."""
    found = runs_in(output, jobs={})
    results, _ = judged(found, for_figures=True)
    settings = pd.DataFrame([status.planned.spec.settings() for _, status in found]).filter(like=".")
    axes = results.runs[["id", *AXES, *LABELS, "recipe"]]

    def labelled(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
        return axes.merge(table.reindex(columns=["id", *columns]).astype({"id": axes["id"].dtype}), on="id")

    curves, by_id = labelled(results.curves, "step", *CURVE_COLUMNS), results.runs.groupby("id").first()
    curves["tokens"] = curves["step"] * curves["id"].map(by_id["tokens"] // by_id["steps"]).astype("Int64")
    curves["flops"] = curves["step"] * curves["id"].map(by_id["flops_per_step"]).astype(float)
    return replace(
        results,
        runs=results.runs.join(settings),
        curves=curves,
        scalars=labelled(results.scalars, "layer", "name", "value"),
        energies=labelled(results.energies, "depth", "log_interaction", "potential"),
        logged=labelled(results.logged, *LOGGED_COLUMNS),
    )


def _digest(results: Results, checks: Sequence[Check]) -> str:
    tables = [results.runs.to_csv(), results.references.to_csv()]
    long_tables = (results.curves, results.logged, results.scalars, results.energies)
    hashes = [int(pd.util.hash_pandas_object(table).sum()) for table in long_tables]
    asked = [results.claims, results.report, results.warnings]
    return digest_of([source_digest(), *tables, hashes, repr(asked), [check.as_dict() for check in checks]])


def _stamp(folder: Path) -> str | None:
    """A stamp that is missing or damaged only means that the report is written again."""
    try:
        return read_json(folder / _STAMP).get("inputs")
    except (FileNotFoundError, Damaged):
        return None
