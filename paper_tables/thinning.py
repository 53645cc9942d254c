"""Thins a run's curve to the rows that verdicts and figures need."""

import math
from typing import Any

import numpy as np
import pandas as pd

CURVE_COLUMNS = ["train_loss", "val_loss", "seconds"]
# 240 runs of 30,000 steps are 7 million rows, and a figure can show only a few hundred points of each run.
TRAIN_POINTS = 300


def curves_by_run(curves: pd.DataFrame, ids: set[str]) -> dict[str, pd.DataFrame]:
    """The downsampled curve of each of these runs that has one, indexed by step."""
    if curves.empty or not ids:
        return {}
    numbers = curves.reindex(columns=["step", *CURVE_COLUMNS]).to_numpy(dtype=float)
    rows_of = curves.groupby("id", observed=True).indices
    return {str(run): _downsample(numbers[np.asarray(rows)]) for run, rows in rows_of.items() if run in ids}


def thinned(curve: pd.DataFrame) -> pd.DataFrame:
    """One run's curve with only the rows that a `Study` keeps, so that a reader need not hold every step."""
    numbers = curve.reindex(columns=["step", *CURVE_COLUMNS])
    return numbers if curve.empty else _downsample(numbers.to_numpy(dtype=float)).reset_index(names="step")


def _downsample(numbers: "np.ndarray[Any, Any]") -> pd.DataFrame:
    """Keeps every validation and evenly spaced steps. The train loss becomes the mean since the previous row."""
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
