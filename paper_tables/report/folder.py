"""Writes the report's files into a folder."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from paper_tables.cells import COUNTS
from paper_tables.checks import CHECK_COLUMNS, Check
from paper_tables.names import LOSSES
from paper_tables.paper import Paper, load_paper
from paper_tables.report.formats import csv_text
from paper_tables.report.latex import latex_table, latex_text
from paper_tables.report.manifest import PAGE, replace_files
from paper_tables.report.methods import methods
from paper_tables.report.sections import Progress, build_page
from paper_tables.results import DEFAULTS, Results
from paper_tables.study import Study
from paper_tables.thinning import CURVE_COLUMNS

AXES = ["id", "dataset", "size", "rule", "teleport", "seed"]
LEADING_COLUMNS = [*AXES, "status", "protocol", "steps", *LOSSES, "batch_digest"]
# These come last in curves.csv, so that the columns of earlier releases keep their places.
CURVE_STATE = ["status", "protocol", "steps"]


def write_report(
    results: Results,
    checks: Sequence[Check],
    folder: Path,
    *,
    paper: Paper | None = None,
    baseline: str | None = None,
    progress: Progress = iter,
    repair: bool = False,
) -> Path:
    """Writes the report into `folder`, and returns the path of its page. The same results give the same bytes.

    `progress` wraps the loop that draws each setting's figures, as `tqdm` does. A file that is in the way raises
    a `TableError`, unless an earlier report wrote it and nobody has changed it since. `repair` replaces changed ones.
    """
    study, paper = Study(results.with_baseline(baseline) if baseline else results), paper or load_paper()
    page, paragraph = build_page(study, checks, paper, progress), methods(study, checks, paper)
    texts = {
        "results.csv": csv_text(_results(study)),
        "verdicts.csv": csv_text(_verdicts(checks)),
        "curves.csv": csv_text(_curves(study)),
        "methods.txt": paragraph + "\n",
        "methods.tex": latex_text(paragraph) + "\n",
        "report.md": page.render("report.md"),
        PAGE: page.render("report.html"),
    }
    files = {name: text.encode() for name, text in texts.items()}
    files |= {f"tables/{table.name}.tex": latex_table(table).encode() for table in page.tables if table.name}
    for figure in page.figures:
        files |= {f"figures/{figure.name}.png": figure.png, f"figures/{figure.name}.pdf": figure.pdf}
    replace_files(folder, files, repair)
    return folder / PAGE


def _results(study: Study) -> pd.DataFrame:
    filled = (column for run in study.runs for column in run.cells if column not in DEFAULTS)
    columns = list(dict.fromkeys([*LEADING_COLUMNS, *study.results.runs.columns, *filled]))
    return _table([dict(run.cells) for run in study.runs], columns, integers=COUNTS)


def _verdicts(checks: Sequence[Check]) -> pd.DataFrame:
    return _table(
        [check.as_dict() for check in checks],
        CHECK_COLUMNS,
        integers=("claim", "seed", "seeds", "seeds_needed", "step"),
    )


def _table(rows: list[dict[str, object]], columns: list[str], integers: Sequence[str]) -> pd.DataFrame:
    """The `integers` get a nullable type, because one empty cell would otherwise turn 10000 into 10000.0."""
    return pd.DataFrame(rows, columns=columns).astype({name: "Int64" for name in integers if name in columns})


def _curves(study: Study) -> pd.DataFrame:
    axes = [*AXES, "variant", "control", "tuning"]
    columns = [*axes, "step", *CURVE_COLUMNS, *CURVE_STATE]
    curves = study.curves | study.unfinished_curves
    if not curves:
        return pd.DataFrame(columns=columns)
    points = pd.concat(curves, names=["id", "step"]).reset_index()
    return _results(study).reindex(columns=[*axes, *CURVE_STATE]).merge(points, on="id")[columns]
