"""Made-up results in the shape that the harness gives. No number here was measured."""

from itertools import product

import numpy as np
import pandas as pd

from paper_tables import Results, judge, load_paper
from paper_tables.names import BEST, PAPER_RULES

GAINS = dict(zip(PAPER_RULES, (0.024, -0.025, -0.031, 0.0, -0.065, -0.07), strict=True))


def run(rule="gd-lie-trotter", loss=2.99, **cells):
    row = {"dataset": "openwebtext", "size": "small", "rule": rule, "seed": 0, BEST: loss} | cells
    return {"id": "-".join(str(value) for key, value in row.items() if key != BEST)} | row


def results(*rows, **tables):
    return Results(pd.DataFrame(list(rows)), **tables)


def checks_of(*rows, **tables):
    return judge(results(*rows, **tables))


def select(checks, **fields):
    return [
        check for check in checks if all(check.as_dict().get(name) == value for name, value in fields.items())
    ]


def verdicts(checks, **fields):
    return [check.verdict for check in select(checks, **fields)]


def published_rows(metrics=("best_val_loss", "final_val_loss", "final_train_loss")):
    rows = {}
    for (dataset, size, rule, metric), number in load_paper().numbers.items():
        if metric in metrics:
            rows.setdefault((dataset, size, rule), run(rule, dataset=dataset, size=size))[metric] = (
                number.value
            )
    return list(rows.values())


def with_only_claim(original, **changes):
    claim = load_paper().claims[original - 1].model_copy(update=changes)
    return load_paper().model_copy(update={"claims": (claim,)})


def curve(row, steps, val_loss, **columns):
    return pd.DataFrame({"id": row["id"], "step": steps, "val_loss": val_loss, **columns})


def grid(settings=(("sotu", "tiny"),), rules=PAPER_RULES, seeds=1, steps=200, protocol="modified", every=20):
    """Finished runs of each rule with teleportation off and on, with curves, scalars and energies."""
    rng, numbers = np.random.default_rng(0), load_paper().numbers
    rows, curves, scalars, energies = [], [], [], []
    step, layer = np.arange(steps + 1), np.arange(4)
    for (dataset, size), rule, teleport, seed in product(settings, rules, ("off", "on"), range(seeds)):
        base = numbers.get((dataset, size, "gd-lie-trotter", BEST))
        loss = (base.value if base else 1.9) + GAINS.get(rule, -0.08) + rng.normal(0, 0.002)
        smooth = loss + 7 * np.exp(-30 * step / steps) + 0.6 * (1 - step / steps) ** 2
        validated, train = step % every == 0, smooth + rng.normal(0, 0.03, steps + 1)
        calls = 3 if rule.endswith("strang") else 2
        row = run(rule, loss, dataset=dataset, size=size, teleport=teleport, seed=seed) | {
            "status": "done",
            "protocol": protocol,
            "steps": steps,
            "best_step": steps,
            "final_val_loss": smooth[-1],
            "final_train_loss": train[-1],
            "batch_digest": f"12e{seed}",
            "recipe": f"{rule}{teleport}",
            "code": "c0de",
            "hardware": "a CPU",
            "data_digest": dataset,
            "layers": 4,
            "heads": 2,
            "width": 64,
            "context": 64,
            "batch_size": 16,
            "tokenizer": "gpt2",
            "parameters": 213_000,
            "oracle_calls": calls,
            "flops_per_step": calls * 1e9,
            "seconds": steps / 10,
        }
        rows.append(row)
        on_validation = {
            "val_loss": np.where(validated, smooth, np.nan),
            "seconds": np.where(validated, step / 10, np.nan),
        }
        curves.append(curve(row, step, train_loss=train, **on_validation))
        places = (
            () if rule.startswith("gd") else ("step",) if rule.endswith("euler") else ("attention", "mlp")
        )
        for where, name in product(places, ("mu", "beta", "gamma")[rule.startswith("polyak") :]):
            values = 0.5 + 0.05 * layer + rng.normal(0, 0.02, 4)
            scalars.append(
                pd.DataFrame({"id": row["id"], "layer": layer, "name": f"{where}.{name}", "value": values})
            )
        energy = {"log_interaction": loss * layer**2, "potential": rng.normal(layer, 0.1)}
        energies.append(pd.DataFrame({"id": row["id"], "depth": layer, **energy}))
    tables = (
        pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
        for parts in (curves, scalars, energies)
    )
    return Results(pd.DataFrame(rows), *tables)
