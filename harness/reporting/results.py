"""Reads run folders into the tables that `paper_tables` judges and draws."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, reduce
from pathlib import Path
from typing import Any

import pandas as pd

from harness.data.tokens import TokenFiles, cached_tokens
from harness.reporting.diff import changes
from harness.reporting.provenance import declared, provenance
from harness.reporting.watching import cited_reference_for, departures
from harness.runs.integrity import Contradiction, checked_log
from harness.runs.metrics import Line
from harness.runs.output import Output
from harness.runs.records import Result
from harness.runs.scores import reference_rows, score_columns, score_problems
from harness.runs.status import FINISHED, Status, statuses
from harness.spec import RunSpec
from harness.storage import Damaged, parsing
from harness.suites.planned import PlannedRun
from harness.terminal import progress, warn
from paper_tables.arms import ReportSettings
from paper_tables.paper import Curve
from paper_tables.results import CURVE_COLUMNS, Results, thinned
from slurm.executor import TaskKey
from slurm.states import Submitted

FoundRun = tuple[Output, Status]

_MEASURED = ("best_val_loss", "final_val_loss", "final_train_loss", "batch_digest", "best_step", "seconds")

LOGGED_COLUMNS = {"step": int, "name": str, "layer": int, "value": float}


def runs_in(output: Output, jobs: Mapping[TaskKey, Submitted] | None = None) -> list[FoundRun]:
    return [(output, status) for status in statuses(output, output.planned_runs(), jobs)]


def merged_runs(outputs: Sequence[Output]) -> list[FoundRun]:
    """The runs of several folders. A run that two folders list counts once, and a finished copy is preferred."""
    found: dict[tuple[object, ...], FoundRun] = {}
    for output in outputs:
        for _, status in runs_in(output, jobs={}):
            key = (status.planned.row_key, status.planned.id)
            if key not in found or found[key][1].state not in FINISHED:
                found[key] = output, status
            elif status.state in FINISHED:
                _warn_if_copies_differ(found[key][0], output, status.planned)
    return list(found.values())


def _warn_if_copies_differ(kept: Output, other: Output, planned: PlannedRun) -> None:
    """Two runs have one id if their settings agree, but their data, code or hardware may still differ."""
    losses = kept.final_loss(planned), other.final_loss(planned)
    if losses[0] == losses[1]:
        return
    changed = ", ".join(changes(kept.run(planned), other.run(planned)).values()) or "nothing that they record"
    warn(
        f"{planned.title} ends at {losses[0]:.7g} in {kept.shown} and at {losses[1]:.7g} in {other.shown}, and the "
        f"report shows the first. Changed: {changed}"
    )


def collect(found: Sequence[FoundRun], for_figures: bool = False) -> Results:
    """The results of these runs, finished or not. Without `for_figures`, they hold only what verdicts need."""
    outputs = list({output.path: output for output, _ in found}.values())
    # Two rows can be one run, for example when a sweep picks the default learning rate.
    distinct = {status.planned.id: (output, status) for output, status in found}
    logs = {id: _read_log(*run, for_figures) for id, run in progress(distinct.items(), "reading the runs")}
    # Where merged folders disagree, the first one wins.
    listings = [output.listing() for output in reversed(outputs)]
    claims = {claim.name: claim for listing in listings for claim in listing.claims()}
    runs = pd.DataFrame(_rows(found, outputs, logs))
    references = [row for output in outputs for row in reference_rows(output)]
    report = reduce(ReportSettings.updated, (listing.report_settings() for listing in listings))
    # With these columns, `check` judges results.csv as it does the folder.
    if claims:
        runs["claims"] = json.dumps({name: asdict(claim) for name, claim in claims.items()})
    if report != ReportSettings():
        runs["report_settings"] = json.dumps(asdict(report))
    if references:
        runs["references"] = json.dumps({f"{row['model']} {row['data_digest']}": row for row in references})
    warnings = [text for id, (_, status) in distinct.items() for text in _warnings(status.planned, logs[id])]
    for output in outputs:
        problems = score_problems(output)
        for status in (status for owner, status in distinct.values() if owner is output):
            problems += score_problems(output.run(status.planned))
        warnings += [f"{_within(output, problem)}." for problem in problems]

    def stacked(name: str) -> pd.DataFrame:
        tables = [log.tables[name].assign(id=run_id) for run_id, log in logs.items() if name in log.tables]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()

    return Results(
        runs,
        curves=stacked("curves"),
        scalars=stacked("scalars"),
        energies=stacked("energies"),
        references=pd.DataFrame(references),
        logged=stacked("logged"),
        claims=list(claims.values()),
        report=report,
        command=more_seeds_command(found),
        warnings=warnings,
    )


@dataclass(frozen=True, eq=False)
class _Log:
    """One run's rows of the long tables of `Results`. A log that cannot be trusted has a `problem` instead."""

    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    problem: str = ""
    contradicts_result: bool = False


def _read_log(output: Output, status: Status, for_figures: bool) -> _Log:
    """Keeps the few hundred rows that verdicts and figures use, so that no caller holds every step."""
    run, spec = output.run(status.planned), status.planned.spec
    tables, problem = {}, ""
    try:
        log = checked_log(run)
        validations = log.validations()
        # Parsing every step takes most of the time. Of the verdicts, only the paper's claim that TinyStories
        # overfits needs the train losses.
        needs_steps = for_figures or (spec.dataset == "tinystories" and not departures(spec).deviations)
        with parsing(run.metrics):
            if validations and needs_steps:
                curve = thinned(log.table(CURVE_COLUMNS)).reset_index(names="step")
                tables = {"curves": curve, "logged": _logged(validations)}
            else:
                curve = pd.DataFrame(validations, columns=["step", *CURVE_COLUMNS])
                tables["curves"] = curve.astype(dict.fromkeys(CURVE_COLUMNS, float))
    except Contradiction as error:
        return _Log(problem=_within(output, str(error)), contradicts_result=True)
    except Damaged as error:
        problem = _within(output, str(error))
    if for_figures and status.state in FINISHED and (result := run.result()):
        scalars = [(layer, *item) for layer, values in enumerate(result.scalars) for item in values.items()]
        tables["scalars"] = pd.DataFrame(scalars, columns=["layer", "name", "value"])
        tables["energies"] = pd.DataFrame(result.energies, dtype=float).reset_index(names="depth")
    return _Log({name: table for name, table in tables.items() if not table.empty}, problem)


def _logged(validations: list[Line]) -> pd.DataFrame:
    rows = [
        (line["step"], name, layer, value)
        for line in validations
        for name, values in line.get("logged", {}).items()
        for layer, value in enumerate(values)
    ]
    return pd.DataFrame(rows, columns=list(LOGGED_COLUMNS)).astype(LOGGED_COLUMNS)


def _within(output: Output, message: str) -> str:
    """A report gets passed on, so it names no path outside its folder."""
    return message.replace(f"{output.path}/", "")


def _rows(
    found: Sequence[FoundRun], outputs: Sequence[Output], logs: Mapping[str, _Log]
) -> Iterator[dict[str, Any]]:
    suites, token_files = {output.path: output.suites() for output in outputs}, cache(cached_tokens)
    looks, earlier = {}, 0
    for output in outputs:  # The seeds that another folder adds make a later look too.
        looks[output.path] = {run_id: earlier + look for run_id, look in output.listing().looks.items()}
        earlier = max(looks[output.path].values(), default=earlier)
    runs = [output.run(status.planned) for output, status in found]
    for run, (output, status), origin in zip(runs, found, provenance(runs), strict=True):
        planned, spec, log = status.planned, status.planned.spec, logs[status.planned.id]
        # One of two records that disagree has been edited, so no table or verdict may rest on that run.
        state = "failed" if log.contradicts_result else status.state
        # A run that has finished since its status was read still counts as unfinished.
        result = run.result() if state in FINISHED else None
        changed = departures(spec, result is None or result.complete_data)
        files = None if result and result.train_tokens else token_files(origin["data_digest"] or None)
        yield {
            "id": planned.id,
            **planned.axes(),
            "status": state,
            "protocol": "modified" if changed.deviations else "paper",
            "steps": spec.train.steps,
            **{key: getattr(result, key) if state == "done" else None for key in _MEASURED},
            "warmup_steps": spec.schedule.warmup_length(spec.train.steps),
            "deviations": ", ".join(changed.deviations),
            "changed_assumptions": ", ".join(changed.changed_assumptions),
            **origin,
            **spec.model.model_dump(include={"layers", "heads", "width", "context", "positions"}),
            "batch_size": spec.train.batch_size,
            "tokenizer": spec.data.tokenizer,
            "optimiser": spec.optim.name,
            "parameters": planned.parameters,
            "tokens": spec.tokens,
            "oracle_calls": planned.footprint.attention_calls + planned.footprint.mlp_calls,
            "flops_per_step": planned.flops_per_step,
            "flops": planned.flops,
            "gpu_hours": status.gpu_hours,
            **score_columns(run),
            **_data_used(spec, result, files),
            "declared": declared(planned, suites[output.path]),
            "search": planned.search,
            "look": looks[output.path].get(planned.id, 1),
            "metrics_warning": log.problem,
        }


def _data_used(spec: RunSpec, result: Result | None, files: TokenFiles | None) -> dict[str, Any]:
    """If the result does not give the numbers of tokens, as while the run trains, its token files do."""
    train, validation = (result.train_tokens, result.validation_tokens) if result else (None, None)
    if files:
        context, train = spec.model.context, files.count("train")
        validation = min(spec.eval.tokens, files.count("validation") - 1) // context * context
    return {"epochs": spec.tokens / train if train else None, "validation_tokens": validation}


def _warnings(planned: PlannedRun, log: _Log) -> Iterator[str]:
    if log.contradicts_result:
        yield f"{planned.title} counts as failed and is not judged, because {log.problem}."
    elif log.problem:
        yield f"The curve of {planned.title} is left out, because {log.problem}."
    if "curves" in log.tables and (reference := cited_reference_for(planned)):
        curve: Curve = dict(log.tables["curves"][["step", "val_loss"]].dropna().itertuples(index=False))
        if (deviation := reference.largest_deviation(curve)) and deviation.too_large:
            yield f"In {planned.title}, {deviation.describe()}. This changes no verdict."


def more_seeds_command(found: Sequence[FoundRun], out: Path | None = None) -> str:
    """With the folder as its suite, `reproduce` trains more seeds of its runs, at their tuned values.

    The command calls the folder `out`, if that is given. No one command serves several folders.
    """
    output = found[0][0]
    if any(other.path != output.path for other, _ in found):
        return ""
    out = out or output.shown
    words = ["yuriibench", "reproduce", str(out)]
    for copy in {file.name: file for file in output.listing().plugin_files(out)}.values():
        words += ["--plugin", str(copy)]
    if any(attempt.job != "local" for _, status in found for attempt in status.attempts):
        words += ["--cluster", "PROFILE"]
    return shlex.join(words)
