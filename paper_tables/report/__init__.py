"""The report: one HTML page with Markdown, LaTeX, CSV and figures beside it, and a list of their checksums."""

import hashlib
import os
import re
import uuid
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from boltons.fileutils import atomic_save

from paper_tables.judging.checks import CHECK_COLUMNS, Check
from paper_tables.judging.study import Study
from paper_tables.names import LOSSES
from paper_tables.paper import Paper, published
from paper_tables.reading.columns import COUNTS
from paper_tables.report.formats import csv_text, latex_table, latex_text
from paper_tables.report.methods import methods
from paper_tables.report.page import Progress, build_page
from paper_tables.results import CURVE_COLUMNS, DEFAULTS, Results
from paper_tables.table import TableError, join_distinct

# Lists the files that we wrote, in the format of `sha256sum`. No other file is ever replaced or removed, as the
# folder may hold the user's own paper.
MANIFEST = ".generated"
PAGE = "report.html"
# A line without a checksum stands for any content. A name can never lead out of the folder.
_LINE = re.compile(r"(?:(?P<checksum>[0-9a-f]{64})  )?(?P<name>(?:tables/|figures/)?[a-z0-9-]+\.[a-z]+)")
_OUR_NAMES = re.compile(
    r"(results|verdicts|curves)\.csv|methods\.(txt|tex)|report\.(md|html)|(tables|figures)/[a-z0-9-]+\.(tex|png|pdf)"
)

AXES = ["id", "dataset", "size", "rule", "teleport", "seed"]
LEADING_COLUMNS = [*AXES, "status", "protocol", "steps", *LOSSES, "batch_digest"]
# These come last in curves.csv, so that scripts find the other columns in their places.
CURVE_STATE = ["status", "protocol", "steps"]


def write_report(
    results: Results,
    checks: Sequence[Check],
    folder: Path | str,
    *,
    paper: Paper | None = None,
    baseline: str | None = None,
    progress: Progress = iter,
    repair: bool = False,
) -> Path:
    """Writes the report into `folder`, and returns the path of its page. The same results give the same bytes.

    `progress` wraps the loop that draws each group's figures, as `tqdm` does. A file that is in the way raises
    a `TableError`, unless an earlier report wrote it and nobody has changed it since. `repair` replaces changed ones.
    """
    study, paper = Study(results.with_baseline(baseline) if baseline else results), paper or published()
    page, paragraph = build_page(study, checks, paper, progress), methods(study, checks, paper)
    runs = _results(study)
    verdicts = pd.DataFrame([check.as_dict() for check in checks], columns=CHECK_COLUMNS)
    texts = {
        "results.csv": csv_text(runs),
        "verdicts.csv": csv_text(_with_integers(verdicts, "claim", "seeds", "seeds_needed")),
        "curves.csv": csv_text(_curves(study, runs)),
        "methods.txt": paragraph + "\n",
        "methods.tex": latex_text(paragraph) + "\n",
        "report.md": page.render("report.md"),
        PAGE: page.render("report.html"),
    }
    files = {name: text.encode() for name, text in texts.items()}
    files |= {f"tables/{table.name}.tex": latex_table(table).encode() for table in page.tables if table.name}
    for figure in page.figures:
        files |= {f"figures/{figure.name}.png": figure.png, f"figures/{figure.name}.pdf": figure.pdf}
    replace_files(Path(folder), files, repair)
    return Path(folder, PAGE)


def _results(study: Study) -> pd.DataFrame:
    filled = (column for run in study.runs for column in run.cells if column not in DEFAULTS)
    columns = list(dict.fromkeys([*LEADING_COLUMNS, *study.results.runs.columns, *filled]))
    return _with_integers(pd.DataFrame([dict(run.cells) for run in study.runs], columns=columns))


def _with_integers(table: pd.DataFrame, *more: str) -> pd.DataFrame:
    """Counts get a nullable type, because one empty cell would otherwise turn 10000 into 10000.0."""
    return table.astype({name: "Int64" for name in (*COUNTS, *more) if name in table})


def _curves(study: Study, runs: pd.DataFrame) -> pd.DataFrame:
    axes = [*AXES, "variant", "control", "tuning"]
    columns = [*axes, "step", *CURVE_COLUMNS, *CURVE_STATE]
    curves = study.curves | study.unfinished_curves
    if not curves:
        return pd.DataFrame(columns=columns)
    points = pd.concat(curves, names=["id", "step"]).reset_index()
    return runs.reindex(columns=[*axes, *CURVE_STATE]).merge(points, on="id")[columns]


def replace_files(folder: Path, files: dict[str, bytes], repair: bool = False) -> None:
    """Writes `files`, and removes the tables and figures of an earlier report that are not among them.

    With `repair`, a file that has changed since we wrote it counts as damaged, and not as the user's work.
    """
    listed = _listed(folder)
    checksums = {name: _checksum(files[name]) for name in sorted(files, key=lambda name: name == PAGE)}

    def is_ours(name: str) -> bool:
        if not (folder / name).is_file():
            return False
        if repair and (name in listed or PAGE not in listed):
            return True
        known = listed.get(name, [])
        return "" in known or _checksum((folder / name).read_bytes()) in (*known, checksums.get(name))

    in_the_way = [name for name in files if os.path.lexists(folder / name) and not is_ours(name)]
    if not (listed or repair) and os.path.lexists(folder / MANIFEST):
        in_the_way.append(MANIFEST)
    if in_the_way:
        raise TableError(
            f"The report would overwrite files in {folder} that are yours, or that you have edited: "
            f"{join_distinct(in_the_way)}. Move them away, or write the report to another folder."
        )
    for name in listed.keys() - files.keys():
        if "/" in name and is_ours(name):
            (folder / name).unlink()
    # Until all files are written, the list has their old checksums too, so that an interruption disowns none.
    old = "".join(_line(name, checksum) for name in checksums for checksum in listed.get(name, ()))
    new = "".join(_line(name, checksum) for name, checksum in checksums.items())
    for name, content in [(MANIFEST, (old + new).encode()), *files.items(), (MANIFEST, new.encode())]:
        _write(folder / name, content)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_save(str(path), part_file=f".{path.name}.{uuid.uuid4().hex}") as file:
            file.write(content)
    except OSError as error:
        error.filename = str(path)  # The error of a full disk names no file.
        raise


def damaged_files(folder: Path) -> list[str]:
    """The files of the report in `folder` that are missing, or have changed since they were written."""
    listed = _listed(folder)
    # The page is listed last, so a list that lacks it was cut short.
    if not any(listed.get(PAGE, ())):
        return [MANIFEST]
    return [
        name
        for name, checksums in listed.items()
        if not (folder / name).is_file() or _checksum((folder / name).read_bytes()) != checksums[-1]
    ]


def foreign_files(folder: Path) -> list[str]:
    """The files in `folder` that have a name which a report may write, although no report wrote them."""
    listed = _listed(folder)
    names = (file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")))
    return [name for name in names if name not in listed and _OUR_NAMES.fullmatch(name)]


def _listed(folder: Path) -> dict[str, list[str]]:
    """The checksums that each file may have, the newest last. An empty one stands for any."""
    manifest = folder / MANIFEST
    lines = manifest.read_text(encoding="utf-8", errors="replace").splitlines() if manifest.exists() else []
    listed: dict[str, list[str]] = {}
    for match in filter(None, map(_LINE.fullmatch, lines)):
        listed.setdefault(match["name"], []).append(match["checksum"] or "")
    return listed


def _line(name: str, checksum: str) -> str:
    return f"{checksum}  {name}\n" if checksum else f"{name}\n"


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
