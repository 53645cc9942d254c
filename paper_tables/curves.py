"""Loss curves, cut down to the points that verdicts and figures need."""

import math

import numpy as np
import pandas as pd

COLUMNS = ["train_loss", "val_loss", "seconds"]
# 240 runs of 30,000 steps are 7 million rows, of which a figure can show a few hundred a run.
TRAIN_POINTS = 300


def curves_by_run(curves: pd.DataFrame, ids: set[str]) -> dict[str, pd.DataFrame]:
    """The thinned curve of each of the given runs that has one, indexed by step."""
    if curves.empty:
        return {}
    numbers = curves.reindex(columns=["step", *COLUMNS]).astype(float)
    rows_of = curves.groupby("id", observed=True).indices
    return {str(run): _thin(numbers.take(np.asarray(rows))) for run, rows in rows_of.items() if run in ids}


def _thin(curve: pd.DataFrame) -> pd.DataFrame:
    """Keep every validation and evenly spaced steps; train loss becomes the mean since the last kept row."""
    curve = curve.drop_duplicates("step", keep="last").sort_values("step")
    steps = curve["step"].to_numpy(dtype=int)
    stride = max(1, math.ceil(steps[-1] / TRAIN_POINTS))
    kept = (steps % stride == 0) | curve["val_loss"].notna().to_numpy() | (steps == steps[-1])
    train = curve["train_loss"].groupby(np.searchsorted(steps[kept], steps)).mean()
    thinned: pd.DataFrame = curve.loc[kept, COLUMNS].assign(train_loss=train.to_numpy())
    return thinned.set_index(steps[kept])
