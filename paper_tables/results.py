"""The tables that the library is given, and a typed view of one row."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from paper_tables.errors import TableError
from paper_tables.names import DATASETS, LOSSES, RULES, SIZES, rank

REQUIRED = ("dataset", "size", "rule")
DEFAULTS: dict[str, Any] = {
    "teleport": "off",
    "seed": 0,
    "status": "done",
    "protocol": "paper",
    "variant": "",
    "control": "",
    "tuning": False,
    "tuned": "",
}
UNFINISHED = ("pending", "queued", "running", "interrupted", "failed")
# `unreported` is a row of someone's CSV with no number in it: a cell they lack, not a run that is late.
STATUSES = ("done", "diverged", "unreported", *UNFINISHED)


@dataclass(frozen=True, eq=False)
class Results:
    """Everything that was measured. docs/report.md lists each table's columns."""

    runs: pd.DataFrame
    curves: pd.DataFrame = field(default_factory=pd.DataFrame)
    scalars: pd.DataFrame = field(default_factory=pd.DataFrame)
    energies: pd.DataFrame = field(default_factory=pd.DataFrame)
    references: pd.DataFrame = field(default_factory=pd.DataFrame)


@dataclass(frozen=True)
class Run:
    """One row of `Results.runs`. `cells` holds every column that is not empty, defaults included."""

    dataset: str
    size: str
    rule: str
    teleport: str
    seed: int
    variant: str
    control: str
    tuning: bool
    status: str
    cells: Mapping[str, Any]

    @classmethod
    def from_row(cls, row: Mapping[Any, Any]) -> "Run":
        cells = DEFAULTS | {column: cell for column, cell in row.items() if not _is_empty(cell)}
        if lacking := [column for column in REQUIRED if column not in cells]:
            raise TableError(f"A run has no {lacking[0]}. Give every run a dataset, a size and a rule.")
        losses = [cells[loss] for loss in LOSSES if loss in cells]
        if cells["status"] == "done" and not (losses and all(map(math.isfinite, losses))):
            cells["status"] = "diverged"
        texts = {name: str(cells[name]) for name in (*REQUIRED, "teleport", "variant", "control", "status")}
        return cls(**texts, seed=int(cells["seed"]), tuning=bool(cells["tuning"]), cells=cells)

    def text(self, column: str) -> str:
        return str(self.cells.get(column, ""))

    def number(self, column: str) -> float | None:
        return float(self.cells[column]) if column in self.cells else None

    @property
    def id(self) -> str:
        return self.text("id")

    @property
    def done(self) -> bool:
        return self.status == "done"

    @property
    def swept(self) -> str:
        """The setting and value that a tuning run tries. For any other run they are not an axis."""
        return self.text("tuned") if self.tuning else ""

    @property
    def key(self) -> tuple[Any, ...]:
        """The axes: what identifies a run across tables, in the order in which runs are listed."""
        names = rank(self.dataset, DATASETS), rank(self.size, SIZES), self.variant, rank(self.rule, RULES)
        return (*names, self.teleport, self.control, self.tuning, self.swept, self.seed)


def parse_runs(runs: pd.DataFrame) -> list[Run]:
    """The rows in a fixed order, so that nothing depends on how the table was put together."""
    by_identity = {}
    for index, row in enumerate(runs.to_dict("records")):
        run = Run.from_row(row)
        # Merged folders may list one run twice. The finished copy is the result.
        identity = (run.key, run.id) if run.id else (run.key, index)
        if identity not in by_identity or run.done:
            by_identity[identity] = run
    return sorted(by_identity.values(), key=lambda run: (run.key, run.id))


def _is_empty(cell: object) -> bool:
    return cell is None or cell is pd.NA or cell == "" or (isinstance(cell, float) and math.isnan(cell))
