"""Write the report's files."""

import os
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import pandas as pd

from paper_tables import curves
from paper_tables.checks import Check
from paper_tables.errors import TableError
from paper_tables.names import BASELINE, LOSSES
from paper_tables.paper import Paper, load_paper
from paper_tables.reading import COUNTS
from paper_tables.report.formats import csv_text, latex_table, latex_text
from paper_tables.report.page import build_page
from paper_tables.report.provenance import methods
from paper_tables.results import Results
from paper_tables.study import Study

AXES = ["id", "dataset", "size", "rule", "teleport", "seed"]
LEADING_COLUMNS = [*AXES, "status", "protocol", "steps", *LOSSES, "batch_digest"]
# The folder may be a manuscript's, with figures of its own. Only files listed here are ever removed.
MANIFEST = ".generated"


def write_report(
    results: Results,
    checks: Sequence[Check],
    folder: Path,
    *,
    paper: Paper | None = None,
    baseline: str = BASELINE,
) -> Path:
    """Write the report into `folder`, and return its page. The same results give the same bytes."""
    study, paper = Study(results), paper or load_paper()
    rules = list(dict.fromkeys(run.rule for run in study.runs))
    if baseline not in (BASELINE, *rules):
        raise TableError(f"No run has the rule {baseline!r}. Choose the baseline among: {', '.join(rules)}.")
    page, paragraph = build_page(study, checks, paper, baseline), methods(study, paper)
    texts = {
        "results.csv": csv_text(_results(study)),
        "verdicts.csv": csv_text(_verdicts(checks)),
        "curves.csv": csv_text(_curves(study)),
        "methods.txt": paragraph + "\n",
        "methods.tex": latex_text(paragraph) + "\n",
        "report.md": page.render("report.md"),
        "report.html": page.render("report.html"),
    }
    for section in page.sections:
        texts |= {f"tables/{table.name}.tex": latex_table(table) for table in section.tables if table.name}
    files = {name: text.encode() for name, text in texts.items()}
    for picture in (picture for section in page.sections for picture in section.pictures):
        files |= {f"figures/{picture.name}.png": picture.png, f"figures/{picture.name}.pdf": picture.pdf}
    _replace_files(folder, files)
    return folder / "report.html"


def _results(study: Study) -> pd.DataFrame:
    columns = list(dict.fromkeys([*LEADING_COLUMNS, *study.results.runs.columns]))
    return _table([dict(run.cells) for run in study.runs], columns, whole=COUNTS)


def _verdicts(checks: Sequence[Check]) -> pd.DataFrame:
    columns = [field.name for field in fields(Check) if field.name != "parts"]
    return _table([check.as_dict() for check in checks], columns, whole=("claim", "seed", "seeds"))


def _table(rows: list[dict[str, object]], columns: list[str], whole: Sequence[str]) -> pd.DataFrame:
    """One empty cell would otherwise turn a column's 10000 into 10000.0."""
    return pd.DataFrame(rows, columns=columns).astype({name: "Int64" for name in whole if name in columns})


def _curves(study: Study) -> pd.DataFrame:
    axes = [*AXES, "variant", "control", "tuning"]
    runs = [run for run in study.runs if run.id in study.curves]
    if not runs:
        return pd.DataFrame(columns=[*axes, "step", *curves.COLUMNS])
    points = pd.concat({run.id: study.curves[run.id] for run in runs}, names=["id", "step"]).reset_index()
    return _results(study).reindex(columns=axes).merge(points, on="id")


def _replace_files(folder: Path, files: dict[str, bytes]) -> None:
    manifest = folder / MANIFEST
    earlier = manifest.read_text(encoding="utf-8").splitlines() if manifest.exists() else []
    for name in set(earlier) - set(files):
        if re.fullmatch(r"(tables|figures)/[a-z0-9-]+\.(tex|png|pdf)", name):
            (folder / name).unlink(missing_ok=True)
    for name, content in {MANIFEST: "\n".join(files).encode(), **files}.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # A reader, or a second writer, never sees half a file.
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_bytes(content)
        draft.replace(path)
