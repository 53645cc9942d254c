"""Reads run folders into the tables that `paper_tables` judges and draws."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import paper_tables
from harness.errors import InputError, unknown
from harness.reporting import recorded
from harness.reporting.protocol import departures
from harness.runs.folder import Attempt, RunFolder
from harness.runs.output import Output
from harness.runs.scores import reference_rows, score_columns
from harness.runs.status import FINISHED, Status, statuses
from harness.storage import digest_of
from harness.suites.file import label
from paper_tables import Check, Paper, Results
from slurm.executor import TaskKey
from slurm.submissions import Submitted

FoundRun = tuple[Output, Status]

_MEASURED = ("best_val_loss", "final_val_loss", "final_train_loss", "batch_digest", "best_step", "seconds")


def runs_in(output: Output, jobs: Mapping[TaskKey, Submitted] | None = None) -> list[FoundRun]:
    return [(output, status) for status in statuses(output, output.planned_runs(), jobs)]


def merged_runs(outputs: Sequence[Output]) -> list[FoundRun]:
    """The runs of several folders. A run that two folders list counts once, and a finished copy is preferred."""
    found: dict[tuple[object, ...], FoundRun] = {}
    for output in outputs:
        for _, status in runs_in(output, jobs={}):
            key = (*status.planned.place, status.planned.id)
            if key not in found or found[key][1].state not in FINISHED:
                found[key] = output, status
    return list(found.values())


def selected_runs(found: Sequence[FoundRun], only: Mapping[str, list[str]]) -> list[FoundRun]:
    """The runs that have one of the wanted values for every axis or setting that `--only` names."""
    labels = [_labels(status) for _, status in found]
    for axis, wanted in only.items():
        present = list(dict.fromkeys(run[axis] for run in labels if axis in run))
        if not present:
            raise unknown("axis", axis, found[0][1].planned.labels(), "--only")
        for value in wanted:
            if value not in present:
                raise unknown(axis, value, present, "these results")
    chosen = [
        run
        for run, values in zip(found, labels, strict=True)
        if all(values.get(axis) in wanted for axis, wanted in only.items())
    ]
    if not chosen:
        raise InputError("no run has all the values of --only")
    return chosen


def _labels(status: Status) -> dict[str, str]:
    settings = {key: label(value) for key, value in status.planned.spec.settings().items()}
    return settings | status.planned.labels()


def judged(found: Sequence[FoundRun], paper: Paper | None = None) -> tuple[Results, list[Check]]:
    """Checks the runs against the paper, and against the losses recorded for this release."""
    results = collect(found)
    checks = paper_tables.judge(results, paper)
    for index, (output, status) in enumerate(found):
        checks += recorded.checks(output.run(status.planned), results.runs.iloc[[index]])
    return results, checks


def read_judged(path: Path, paper: Paper) -> tuple[Results, list[Check]]:
    """Reads and checks an output folder or a CSV file of results."""
    if path.is_dir():
        return judged(runs_in(Output.existing(path), jobs={}), paper)
    if not path.exists():
        raise InputError(f"{path} does not exist: pass an output folder or a CSV file of results")
    results = Results(paper_tables.read_results(path))
    return results, paper_tables.judge(results, paper)


def _distinct(values: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(filter(None, values)))


def _joined(mapping: dict[str, Any]) -> str:
    return ", ".join(f"{key} {label(value)}" for key, value in mapping.items())


def _provenance(attempts: list[Attempt]) -> dict[str, Any]:
    # An earlier attempt that saved no checkpoint had no effect on the result.
    counted = [attempt for attempt in attempts[:-1] if attempt.saved_step > attempt.from_step] + attempts[-1:]
    return {
        "code": _distinct(attempt.code.partition("+")[0] for attempt in counted),
        "hardware": _distinct(attempt.hardware for attempt in counted),
        "execution": _distinct(_joined(attempt.execution) for attempt in counted),
        "execution_changes": _distinct(notice for attempt in attempts for notice in attempt.notices),
        "versions": _distinct(_joined(attempt.versions) for attempt in counted),
        "attempts": len(attempts),
    }


def _row(run: RunFolder, status: Status, result: dict[str, Any]) -> dict[str, Any]:
    planned, spec = status.planned, status.planned.spec
    changed = departures(spec, result.get("complete_data", True))
    validation = (
        spec.model.context,
        spec.eval.tokens,
    )  # With the token files, these decide the validation tokens.
    return {
        "id": planned.id,
        **planned.axes(),
        "status": status.state,
        "protocol": "modified" if changed.deviations else "paper",
        "steps": spec.train.steps,
        **{key: result[key] if status.state == "done" else None for key in _MEASURED},
        "warmup_steps": spec.schedule.warmup_steps(spec.train.steps),
        "recipe": spec.recipe,
        "deviations": ", ".join(changed.deviations),
        "changed_assumptions": ", ".join(changed.changed_assumptions),
        **_provenance(status.attempts),
        "data_digest": result.get("data_digest", ""),
        "validation_digest": digest_of([result["data_digest"], *validation], 16) if result else "",
        **spec.model.model_dump(include={"layers", "heads", "width", "context", "positions"}),
        "batch_size": spec.train.batch_size,
        "tokenizer": spec.data.tokenizer,
        "optimiser": spec.optim.name,
        "parameters": planned.parameters,
        "tokens": spec.tokens,
        "oracle_calls": planned.footprint.attention_calls + planned.footprint.mlp_calls,
        "flops_per_step": planned.flops_per_step,
        "gpu_hours": status.gpu_hours,
        **score_columns(run),
    }


def _curve(run: RunFolder) -> pd.DataFrame:
    curve = pd.DataFrame(run.metric_lines(), columns=["step", "train_loss", "val_loss", "seconds"])
    return curve.astype({"step": int, "train_loss": float, "val_loss": float, "seconds": float})


def collect(found: Sequence[FoundRun]) -> Results:
    """The results of these runs. `Results.runs` has a row for each, in the same order."""
    rows, curves, scalars, energies = [], {}, {}, {}
    for output, status in found:
        run, run_id = output.run(status.planned), status.planned.id
        result = (run.result() or {}) if status.state in ("done", "diverged") else {}
        rows.append(_row(run, status, result))
        # These tables are keyed by id because two rows can be one run, for example when a sweep picks the
        # default learning rate.
        curves[run_id] = _curve(run).assign(id=run_id)
        scalars[run_id] = [
            (run_id, layer, name, value)
            for layer, values in enumerate(result.get("scalars", ()))
            for name, value in values.items()
        ]
        energies[run_id] = [
            (run_id, depth, energy["log_interaction"], energy["potential"])
            for depth, energy in enumerate(result.get("energies", ()))
        ]

    def table(by_id: dict[str, list[Any]], *columns: str) -> pd.DataFrame:
        return pd.DataFrame([row for rows in by_id.values() for row in rows], columns=["id", *columns])

    outputs = {output.path: output for output, _ in found}.values()
    return Results(
        runs=pd.DataFrame(rows),
        curves=pd.concat(curves.values(), ignore_index=True),
        scalars=table(scalars, "layer", "name", "value"),
        energies=table(energies, "depth", "log_interaction", "potential"),
        references=pd.DataFrame([row for output in outputs for row in reference_rows(output)]),
    )
