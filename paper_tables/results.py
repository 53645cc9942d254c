"""The tables that the library takes as input, and a typed view of one run's row."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from paper_tables.arm_names import require_arm
from paper_tables.errors import TableError
from paper_tables.names import BASELINE, DATASETS, LOSSES, RULES, SIZES, rank, setting_label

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
# Only some runs have the settings whose names start like this, and their defaults depend on the rule or the method.
OWN_SETTINGS = ("rule.", "teleportation.")


@dataclass(frozen=True)
class UserClaim:
    """A user's claim that the arm `better` has a lower validation loss than `than`, by at least `by` nats."""

    name: str
    better: str
    than: str
    by: float = 0.0
    comparisons: int = (
        1  # How many it makes in its whole suite, some of whose runs may never have been asked for.
    )


@dataclass(frozen=True)
class ReportSettings:
    """How a user wants the results shown. arm_names.py says how the arms are named here."""

    baseline: str = ""
    names: Mapping[str, str] = field(default_factory=dict)
    colours: Mapping[str, str] = field(default_factory=dict)
    order: Sequence[str] = ()
    titles: bool = True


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
    warnings: Sequence[str] = ()  # What was left out when the results were read.

    def with_recorded_claims(self) -> "Results":
        """The same results, with the claims that the harness wrote into their table."""
        recorded: dict[str, Any] = {}
        for run in parse_runs(self.runs):
            recorded |= run.record("claims") or {}
        try:
            claims = TypeAdapter(list[UserClaim]).validate_python(list(recorded.values()))
        except ValidationError:
            raise TableError("The claims column is damaged. Restore it, or remove it.") from None
        return replace(self, claims=[*self.claims, *claims])

    def with_baseline(self, arm: str) -> "Results":
        """The same results, with their gaps measured from another arm. The paper's gaps keep their baseline."""
        if arm != BASELINE:
            require_arm(arm, [run.cells for run in parse_runs(self.runs)])
        return replace(self, report=replace(self.report, baseline=arm))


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
    tuned: Mapping[str, str]  # The settings that a sweep chose or is trying, with their values.
    cells: Mapping[str, Any]

    @classmethod
    def from_row(cls, row: Mapping[Any, Any]) -> "Run":
        cells = DEFAULTS | {column: cell for column, cell in row.items() if not _is_empty(cell)}
        if missing := [column for column in REQUIRED if column not in cells]:
            raise TableError(f"A run has no {missing[0]}. Give every run a dataset, a size and a rule.")
        losses = [cells[loss] for loss in LOSSES if loss in cells]
        if cells["status"] == "done" and not (losses and all(map(math.isfinite, losses))):
            cells["status"] = "diverged"
        texts = {name: str(cells[name]) for name in (*REQUIRED, "teleport", "variant", "control", "status")}
        tuned = _parse_tuned(str(cells["tuned"]))
        return cls(**texts, seed=int(cells["seed"]), tuning=bool(cells["tuning"]), tuned=tuned, cells=cells)

    def text(self, column: str) -> str:
        return str(self.cells.get(column, ""))

    def number(self, column: str) -> float | None:
        """A user's own table may have words in a column of that name, and those are no number."""
        try:
            return float(self.cells[column])
        except (KeyError, ValueError):
            return None

    def record(self, column: str) -> dict[str, Any] | None:
        """A JSON object that the harness wrote. In a user's own table the column may hold anything."""
        return json_cell(self.cells, column) if "recipe" in self.cells else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings that the harness recorded, without the axes."""
        return {key: value for key, value in (self.record("settings") or {}).items() if "." in key}

    @cached_property
    def declared(self) -> dict[str, Any] | None:
        """The settings that the suite gives to this arm alone, each with the value that the other arms start from."""
        return self.record("declared")

    @property
    def id(self) -> str:
        return self.text("id")

    @property
    def setting(self) -> str:
        return setting_label(self.dataset, self.size, self.variant)

    @property
    def done(self) -> bool:
        return self.status == "done"

    @property
    def recipe(self) -> tuple[str, str]:
        """Runs with the same axes are seeds of one arm only if they also agree in this."""
        return self.text("recipe") or self.text("deviations"), self.text("protocol")

    @property
    def swept(self) -> str:
        """What a run of a sweep tries. It is empty for other runs, whose tuned values do not identify them."""
        return self.text("tuned") if self.tuning else ""

    @property
    def key(self) -> tuple[Any, ...]:
        """The run's axes, which identify it across tables. Runs are listed in the order of this key."""
        names = rank(self.dataset, DATASETS), rank(self.size, SIZES), self.variant, rank(self.rule, RULES)
        return (*names, self.teleport, self.control, self.tuning, self.swept, self.seed)


def parse_runs(runs: pd.DataFrame) -> list[Run]:
    """The rows, sorted so that no output depends on their order in the table."""
    by_identity = {}
    for index, row in enumerate(runs.to_dict("records")):
        run = Run.from_row(row)
        # Merged folders may list one run twice. We keep the finished copy.
        identity = (run.key, run.id) if run.id else (run.key, index)
        if identity not in by_identity or run.done:
            by_identity[identity] = run
    return sorted(by_identity.values(), key=lambda run: (run.key, run.id))


def json_cell(row: Mapping[str, Any], column: str) -> dict[str, Any] | None:
    if column not in row:
        return None
    try:
        return dict(json.loads(row[column]))
    except (ValueError, TypeError):
        raise TableError(
            f"The {column} cell of {row.get('id', 'a run')} is not a JSON object. Restore that cell, or empty it."
        ) from None


def _parse_tuned(cell: str) -> dict[str, str]:
    """Reads `a=1, b=[0.9, 0.95]`, the form in which the `tuned` column stores a sweep's values."""
    assignments = re.split(r", (?=[\w.-]+=)", cell) if cell else []
    return {name: value for name, _, value in (each.partition("=") for each in assignments)}


def _is_empty(cell: object) -> bool:
    return cell is None or cell is pd.NA or cell == "" or (isinstance(cell, float) and math.isnan(cell))
