"""Made-up results of a user's own study: their rule, a wider baseline, sweeps, scores and a logged number."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from paper_tables import ReportSettings, Results, UserClaim
from tests.paper_tables.synthetic import curve, run

# Each arm's gap to the baseline, width, parameters, and its sweep's losses at three learning rates.
ARMS = {
    ("gd-lie-trotter", ""): (0.0, 48, 213_000, (2.05, 2.0, 2.03)),
    ("gd-lie-trotter", "wider"): (-0.005, 69, 341_000, (2.03, 1.99, None)),
    ("nesterov-lie-trotter", ""): (-0.17, 48, 340_000, (1.88, 1.83, 1.85)),
    ("mine-lie-trotter", ""): (-0.19, 48, 340_100, (1.9, 1.84, 1.8)),
}
RATES = ("0.01", "0.02", "0.04")
SHARED = {"dataset": "sotu", "size": "tiny", "protocol": "modified", "steps": 400, "layers": 4, "heads": 2}


def own_study(seeds=3, **report):
    rng, step = np.random.default_rng(0), np.arange(0, 401, 20)
    rows, curves, logged = [], [], []
    for (rule, control), (gap, width, parameters, swept) in ARMS.items():
        sizes = {"width": width, "parameters": parameters, "flops_per_step": 6e3 * parameters}
        for rate, loss in zip(RATES, swept, strict=True):
            row = run(rule, loss, control=control, tuning=True, tuned=f"optim.muon_lr={rate}", seed=1000)
            rows.append(row | SHARED | sizes)
        best = min(zip(swept, RATES, strict=True), key=lambda pair: pair[0] or np.inf)[1]
        for seed in range(seeds):
            loss = 2 + gap + 0.01 * seed + rng.normal(0, 0.001)
            losses = loss + 5 * np.exp(-step / 25) + 0.5 * (1 - step / 400) ** 2 * (1 - gap)
            row = run(rule, loss, control=control, seed=seed, tuned=f"optim.muon_lr={best}") | SHARED | sizes
            scores = {"loss_on_news": loss + 1 - gap / 2, "digest_on_news": "abc"}
            rows.append(row | scores | {"final_val_loss": loss, "batch_digest": f"b{seed}", "seconds": 30})
            curves.append(curve(row, step, losses, train_loss=losses + rng.normal(0, 0.01, len(step))))
            logged += [
                (row["id"], at, "attention_entropy", layer, 3 - at / 400 * (1 + layer / 4 - gap * layer))
                for at, layer in product(step, range(4))
            ]
    return Results(
        pd.DataFrame(rows),
        pd.concat(curves),
        logged=pd.DataFrame(logged, columns=["id", "step", "name", "layer", "value"]),
        claims=[UserClaim("mine beats Nesterov", "mine-lie-trotter", "nesterov-lie-trotter")],
        report=ReportSettings(**report),
    )


def stopped(found, step, where):
    """The same results, but the runs that the query `where` selects are still running at `step`."""
    runs = found.runs.copy()
    ids = runs.query(where)["id"]
    runs["status"] = runs.get("status", pd.Series("done", runs.index)).mask(runs["id"].isin(ids), "running")
    runs.loc[ids.index, ["best_val_loss", "final_val_loss"]] = np.nan
    curves = found.curves[~found.curves["id"].isin(ids) | (found.curves["step"] <= step)]
    return replace(found, runs=runs, curves=curves)
