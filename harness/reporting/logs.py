"""Reads a run's log into the few hundred rows that verdicts and figures use, so that no caller holds every step."""

from dataclasses import dataclass, field

import pandas as pd

from harness.runs.folder import RunFolder
from harness.runs.integrity import Contradiction, checked_log
from harness.runs.metrics import Line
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
        log = checked_log(run)
        if not (validations := log.validations()):
            return Log()
        with parsing(run.metrics):
            if validations_only:
                curve = pd.DataFrame(validations, columns=["step", *CURVE_COLUMNS])
                return Log(curve.astype(dict.fromkeys(CURVE_COLUMNS, float)))
            return Log(thinned(log.table(CURVE_COLUMNS)), _logged(validations))
    except Damaged as error:
        return Log(problem=str(error), contradicts_result=isinstance(error, Contradiction))


def _logged(validations: list[Line]) -> pd.DataFrame:
    rows = [
        (line["step"], name, layer, value)
        for line in validations
        for name, values in line.get("logged", {}).items()
        for layer, value in enumerate(values)
    ]
    return pd.DataFrame(rows, columns=list(LOGGED_COLUMNS)).astype(LOGGED_COLUMNS) if rows else pd.DataFrame()
