"""The tables that the library takes as input, a typed view of one run's row, and the thinning of its curve."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from paper_tables.arms import ArmKey, Arms, Labels, ReportSettings, RunKey, UserClaim
from paper_tables.differences import record_in
from paper_tables.names import BASELINE, LOSSES
from paper_tables.table import TableError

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
# A row of a CSV that holds no loss is `unreported`. Unlike an unfinished run, nobody is waiting for it.
STATUSES = ("done", "diverged", "unreported", *UNFINISHED)

# The states of a run in W&B, MLflow and SLURM, as our statuses.
STATES = {
    **{status: status for status in STATUSES},
    **dict.fromkeys(("finished", "completed", "complete"), "done"),
    **dict.fromkeys(("crashed", "killed", "cancelled", "timeout"), "failed"),
    **dict.fromkeys(("preempted", "preempting", "stopped", "paused"), "interrupted"),
    "scheduled": "queued",
}
# Only some runs have the settings whose names start like this, and their defaults depend on the rule or the method.
OWN_SETTINGS = ("rule.", "teleportation.")

CURVE_COLUMNS = ["train_loss", "val_loss", "seconds"]
# 240 runs of 30,000 steps are 7 million rows, and a figure can show only a few hundred points of each run.
TRAIN_POINTS = 300


@dataclass(frozen=True, eq=False)
class Results:
    """Everything that was measured, and what the user asks of it. docs/report.md lists each table's columns."""

    runs: pd.DataFrame
    curves: pd.DataFrame = field(default_factory=pd.DataFrame)
    scalars: pd.DataFrame = field(default_factory=pd.DataFrame)
    energies: pd.DataFrame = field(default_factory=pd.DataFrame)
    references: pd.DataFrame = field(default_factory=pd.DataFrame)
    logged: pd.DataFrame = field(default_factory=pd.DataFrame)
    claims: Sequence[UserClaim] = ()
    report: ReportSettings = field(default_factory=ReportSettings)
    command: str = ""  # A shell command that trains more seeds of these runs, once `--seeds N` is added.
    hidden: Sequence[RunKey] = ()  # The other runs that this command would find too.
    warnings: Sequence[str] = ()  # What was left out when the results were read.

    def as_recorded(self, curves: Path) -> "Results":
        """A report's results.csv, with all else that its folder is judged by. `curves` is the report's curves.csv."""
        recorded: dict[str, Any] = {}
        references: dict[str, Any] = {}
        settings: dict[str, Any] = {}
        for run in parse_runs(self.runs):
            recorded |= record_in(run.cells, "claims") or {}
            references |= record_in(run.cells, "references") or {}
            settings |= record_in(run.cells, "report_settings") or {}
        try:
            claims = TypeAdapter(list[UserClaim]).validate_python(list(recorded.values()))
            report = TypeAdapter(ReportSettings).validate_python(settings).updated(self.report)
            columns = ["dataset", "model", "data_digest", "val_loss"]
            scored = pd.DataFrame(references.values(), columns=columns).astype({"val_loss": float})
        except (ValueError, TypeError):
            which = "The claims, references or report_settings column"
            raise TableError(f"{which} is damaged. Restore it, or remove it.") from None
        found = replace(self, claims=[*self.claims, *claims], references=scored, report=report)
        if "recipe" not in self.runs or not curves.exists():
            return found
        try:
            points = pd.read_csv(curves, usecols=["id", "step", *CURVE_COLUMNS])
            return replace(found, curves=points.astype({"step": int} | dict.fromkeys(CURVE_COLUMNS, float)))
        except ValueError:
            raise TableError(
                f"{curves} is damaged. Write the report again, or move that file away."
            ) from None

    def with_baseline(self, arm: str) -> "Results":
        """The same results, with their gaps measured from another arm. The paper's gaps keep their baseline."""
        if arm != BASELINE:
            Arms((run.arm for run in parse_runs(self.runs)), self.report).require(arm)
        return replace(self, report=replace(self.report, baseline=arm))


@dataclass(frozen=True)
class Run:
    """One row of `Results.runs`."""

    key: RunKey
    swept_values: dict[str, str]  # The settings that a sweep chose or is trying, with their values.
    status: str
    cells: Mapping[str, Any]  # Every column that is not empty, defaults included.

    @classmethod
    def from_row(cls, row: Mapping[Any, Any]) -> "Run":
        cells = DEFAULTS | {column: cell for column, cell in row.items() if not _is_empty(cell)}
        if missing := [column for column in REQUIRED if column not in cells]:
            raise TableError(f"A run has no {missing[0]}. Give every run a dataset, a size and a rule.")
        if (status := str(cells["status"]).casefold()) not in STATES:
            raise TableError(f"A run has the unknown status {status!r}. Write one of: {', '.join(STATUSES)}.")
        cells["status"] = STATES[status]
        losses = [cells[loss] for loss in LOSSES if loss in cells]
        if cells["status"] == "done" and not (losses and all(map(math.isfinite, losses))):
            cells["status"] = "diverged"
        return cls(RunKey.of(cells), dict(Labels.parse(str(cells["tuned"]))), str(cells["status"]), cells)

    def text(self, column: str) -> str:
        return str(self.cells.get(column, ""))

    def number(self, column: str) -> float | None:
        """A user's own table may have words in a column of that name, and those are no number."""
        try:
            return float(self.cells[column])
        except (KeyError, ValueError):
            return None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings that the harness recorded, without the axes."""
        return {key: value for key, value in (record_in(self.cells, "settings") or {}).items() if "." in key}

    @cached_property
    def declared(self) -> dict[str, Any] | None:
        """The settings that the suite gives to this arm alone, each with the value that the other arms start from."""
        return record_in(self.cells, "declared")

    @property
    def flops(self) -> float | None:
        """Those of its whole training."""
        per_step, steps = self.number("flops_per_step"), self.number("steps")
        return self.number("flops") or (per_step * steps if per_step and steps else None)

    @property
    def id(self) -> str:
        return self.text("id")

    @property
    def arm(self) -> ArmKey:
        return self.key.arm

    @property
    def is_trial(self) -> bool:
        return self.key.trial is not None

    @property
    def done(self) -> bool:
        return self.status == "done"

    @property
    def from_harness(self) -> bool:
        return "recipe" in self.cells

    @property
    def arm_digest(self) -> tuple[str, str]:
        """Runs with the same key are seeds of one arm only if they also agree in this."""
        return self.text("recipe") or self.text("deviations"), self.text("protocol")


def parse_runs(runs: pd.DataFrame) -> list[Run]:
    """The rows, sorted so that no output depends on their order in the table."""
    by_identity = {}
    for index, row in enumerate(runs.to_dict("records")):
        run = Run.from_row(row)
        # Merged folders may list one run twice. We keep the finished copy.
        identity = (run.key, run.id) if run.id else (run.key, index)
        if identity not in by_identity or run.done:
            by_identity[identity] = run
    return sorted(by_identity.values(), key=lambda run: (run.key.order(), run.id))


def _is_empty(cell: object) -> bool:
    return cell is None or cell is pd.NA or cell == "" or (isinstance(cell, float) and math.isnan(cell))


def thinned(curve: pd.DataFrame) -> pd.DataFrame:
    """Keeps every validation and evenly spaced steps, indexed by step. The train loss is the mean since the last."""
    numbers = curve.reindex(columns=["step", *CURVE_COLUMNS]).to_numpy(dtype=float)
    # A step that was repeated after a restart counts with its last row.
    steps, last_rows = np.unique(numbers[::-1, 0].astype(int), return_index=True)
    _, train, validation, seconds = numbers[::-1][last_rows].T
    stride = max(1, math.ceil(steps[-1] / TRAIN_POINTS))
    kept = (steps % stride == 0) | ~np.isnan(validation) | (steps == steps[-1])
    row, measured = np.searchsorted(steps[kept], steps), ~np.isnan(train)
    counts = np.bincount(row, weights=measured)
    means = np.bincount(row, weights=np.where(measured, train, 0)) / np.where(counts, counts, np.nan)
    columns = np.column_stack([means, validation[kept], seconds[kept]])
    return pd.DataFrame(columns, index=steps[kept], columns=CURVE_COLUMNS)
