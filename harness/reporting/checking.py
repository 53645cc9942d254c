"""Judges the chosen runs of an output folder or a table, against the paper or against earlier results."""

from dataclasses import replace

import paper_tables
from harness.reporting.only import Only, chosen, matches, shown, values_in
from harness.reporting.results import collect, judged, runs_in, selection
from harness.runs.output import Output
from paper_tables import Check, Paper, Results, regression
from paper_tables.results import Run


def judged_selection(
    source: Output | Results, only: Only, paper: Paper, baseline: str | None
) -> tuple[Results, list[Check]]:
    if isinstance(source, Output):
        found = runs_in(source, jobs={})
        return judged(found, paper, wanted=selection(found, only), baseline=baseline)
    results = source.with_recorded_claims()
    wanted = chosen(values_in(results.runs), only) if only else []
    return shown(results, paper_tables.judge(results, paper), wanted, baseline)


def compared(
    source: Output | Results, against: Output | Results, only: Only, tolerance: float | None, as_json: bool
) -> tuple[Results, list[Check]]:
    now, earlier = _selected(_final_losses(source), only), _final_losses(against)
    # A chosen run keeps its counterpart even if --only names an id or a setting that has changed since.
    places = {Run.from_row(row).key for row in now.runs.to_dict("records")}
    rows = zip(earlier.runs.to_dict("records"), values_in(earlier.runs), strict=True)
    kept = [matches(values, only) or Run.from_row(row).key in places for row, values in rows]
    tolerance = paper_tables.DEFAULT_TOLERANCE if tolerance is None else tolerance
    checks = paper_tables.compare(now.runs, earlier.runs[kept], tolerance)
    warnings = list(dict.fromkeys([*now.warnings, *earlier.warnings]))
    if as_json:  # Without --json, these open the summary.
        warnings += regression.cautions(checks)
    return Results(now.runs, warnings=warnings), checks


def _final_losses(source: Output | Results) -> Results:
    return collect(runs_in(source, jobs={})) if isinstance(source, Output) else source


def _selected(results: Results, only: Only) -> Results:
    return replace(results, runs=results.runs[chosen(values_in(results.runs), only)]) if only else results
