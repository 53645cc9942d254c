"""Reads a run's log into the few hundred rows that verdicts and figures use, so that no caller holds every step."""

import io
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from harness.runs import metrics_log
from harness.runs.folder import Contradiction, RunFolder
from harness.runs.losses import whole_lines
from harness.storage import Damaged, parsing
from paper_tables.curves import Curve
from paper_tables.thinning import CURVE_COLUMNS, thinned

LOGGED_COLUMNS = {"step": int, "name": str, "layer": int, "value": float}


@dataclass(frozen=True, eq=False)
class Log:
    """A log that cannot be trusted has a `problem` and no rows."""

    curve: pd.DataFrame = field(default_factory=pd.DataFrame)
    logged: pd.DataFrame = field(default_factory=pd.DataFrame)  # The numbers that a plugin logs.
    problem: str = ""
    contradicts_result: bool = False

    @property
    def validations(self) -> Curve:
        rows = self.curve.reindex(columns=["step", "val_loss"]).dropna()
        return dict(zip(rows["step"], rows["val_loss"], strict=True))


def read_log(run: RunFolder, validations_only: bool) -> Log:
    """Parsing every step takes most of the time, and only figures need the train losses and logged numbers."""
    try:
        content = run.checked_metric_bytes()
        with parsing(run.metrics):
            if not (validations := metrics_log.validation_lines(content)):
                return Log()
            if validations_only:
                curve = pd.DataFrame(validations, columns=["step", *CURVE_COLUMNS])
                return Log(curve.astype(dict.fromkeys(CURVE_COLUMNS, float)))
            return Log(thinned(every_step(content)), _logged(validations))
    except Damaged as error:
        return Log(problem=str(error), contradicts_result=isinstance(error, Contradiction))


def every_step(content: bytes) -> pd.DataFrame:
    import pyarrow as pa
    from pyarrow import json

    schema = pa.schema({"step": pa.int64(), **dict.fromkeys(CURVE_COLUMNS, pa.float64())})
    if not (lines := whole_lines(content)):
        return pd.DataFrame(schema.empty_table().to_pandas())
    table = json.read_json(
        io.BytesIO(lines),
        json.ReadOptions(use_threads=False),  # This runs on a login node, which others share.
        json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
    )
    return pd.DataFrame(table.to_pandas())


def _logged(validations: list[dict[str, Any]]) -> pd.DataFrame:
    rows = [
        (line["step"], name, layer, value)
        for line in validations
        for name, values in line.get("logged", {}).items()
        for layer, value in enumerate(values)
    ]
    return pd.DataFrame(rows, columns=list(LOGGED_COLUMNS)).astype(LOGGED_COLUMNS) if rows else pd.DataFrame()
