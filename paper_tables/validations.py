"""Puts runs that validated at different steps on an equal footing.

The lowest of many validations is lower than the lowest of a few, even if both runs have the same weights throughout.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from paper_tables.names import BEST
from paper_tables.results import Run, json_cell

Steps = tuple[int, ...]


def shared_steps(ours: Sequence[int], theirs: Sequence[int]) -> list[int]:
    """Those of our validations that the other run made too, or would have made had it trained as long."""
    both, interval = set(theirs), min(filter(None, theirs), default=1)
    return [
        step
        for step in ours
        if step in both or step == ours[-1] or (step > theirs[-1] and step % interval == 0)
    ]


def with_shared_best(runs: Sequence[Run], curves: Mapping[str, pd.DataFrame]) -> list[Run]:
    """Fills two columns wherever the runs of a data set and size validated at different steps.

    `validation_steps` is a digest of a run's own steps. `shared_best` has its best loss on the steps that it shares
    with each such digest. They are columns so that results.csv, which has no curves, gives the same verdicts.
    """
    losses = {run_id: curve["val_loss"].dropna().loc[1:] for run_id, curve in curves.items()}
    steps: dict[str, Steps] = {run_id: tuple(loss.index) for run_id, loss in losses.items() if len(loss)}
    in_use: dict[tuple[str, str], set[Steps]] = {}
    for run in runs:
        if run.id in steps:
            in_use.setdefault((run.dataset, run.size), set()).add(steps[run.id])

    def filled(run: Run) -> Run:
        if run.id not in steps or len(others := in_use[run.dataset, run.size]) == 1:
            return run
        ours = steps[run.id]
        best = {_digest(other): losses[run.id].loc[shared_steps(ours, other)].min() for other in others}
        cells = {"validation_steps": _digest(ours), "shared_best": json.dumps(best, sort_keys=True)}
        return replace(run, cells={**run.cells, **cells})

    return list(map(filled, runs))


def validate_alike(run: Run, other: Run) -> bool:
    """Whether nothing shows that the two runs validated at different steps."""
    ours, theirs = run.text("validation_steps"), other.text("validation_steps")
    if ours and theirs:
        return ours == theirs
    return len({each.settings.get("eval.every") for each in (run, other)} - {None}) < 2


def best_against(run: Run, other: Run) -> float | None:
    """The run's best loss on the steps that both validated. It is None if that takes a curve which is lost."""
    if validate_alike(run, other):
        return run.number(BEST)
    return (json_cell(run.cells, "shared_best") or {}).get(other.text("validation_steps"))


def _digest(steps: Steps) -> str:
    """It starts with a word, so that no reader of the table takes it for a number."""
    return "steps-" + hashlib.sha256(repr(list(map(int, steps))).encode()).hexdigest()[:8]
