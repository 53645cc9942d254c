"""Reads run folders into the tables that `paper_tables` judges and draws."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, reduce
from pathlib import Path
from typing import Any

import pandas as pd

import paper_tables
from harness.data.tokens import TokenFiles, cached_tokens
from harness.reporting import recorded
from harness.reporting.declared import Declarations
from harness.reporting.differences import changes
from harness.reporting.logs import Log, read_log
from harness.reporting.only import Only, chosen, shown, values_of
from harness.reporting.protocol import departures
from harness.reporting.provenance import provenance
from harness.reporting.watching import cited_reference_for
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.records import Result
from harness.runs.scores import reference_rows, score_columns, score_problems
from harness.runs.status import FINISHED, Status, statuses
from harness.spec import ADDED_SETTINGS, RunSpec
from harness.suites.planned import PlannedRun
from harness.suites.reporting import ReportSettings
from harness.terminal import progress, warn
from harness.training.same_code import require_one_code
from paper_tables import Check, Paper, Results, UserClaim
from slurm.executor import TaskKey
from slurm.states import Submitted

FoundRun = tuple[Output, Status]

_MEASURED = ("best_val_loss", "final_val_loss", "final_train_loss", "batch_digest", "best_step", "seconds")


def runs_in(output: Output, jobs: Mapping[TaskKey, Submitted] | None = None) -> list[FoundRun]:
    return [(output, status) for status in statuses(output, output.planned_runs(), jobs)]


def merged_runs(outputs: Sequence[Output]) -> list[FoundRun]:
    """The runs of several folders. A run that two folders list counts once, and a finished copy is preferred."""
    found: dict[tuple[object, ...], FoundRun] = {}
    for output in outputs:
        for _, status in runs_in(output, jobs={}):
            key = (*status.planned.row_key, status.planned.id)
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


def selection(found: Sequence[FoundRun], only: Only) -> list[bool]:
    """Whether each run has one of the wanted values for every axis or setting that `--only` names."""
    return chosen([values_of(status.planned) for _, status in found], only)


def judged(
    found: Sequence[FoundRun],
    paper: Paper | None = None,
    *,
    wanted: Sequence[bool] = (),
    baseline: str | None = None,
    for_figures: bool = False,
) -> tuple[Results, list[Check]]:
    """Checks the runs against the paper, the folders' claims, and the losses recorded for this release.

    All runs are judged, and `wanted` only says which of them to show.
    """
    require_one_code([output.run(status.planned) for output, status in found if status.state in FINISHED])
    results = collect(found, for_figures)
    checks = paper_tables.judge(results, paper)
    for index, (output, status) in enumerate(found):
        if recorded.has_record(status.planned.id):
            checks += recorded.checks(output.run(status.planned), results.runs.iloc[[index]])
    return shown(results, checks, wanted, baseline)


def _runs_table(found: Sequence[FoundRun], outputs: Sequence[Output]) -> pd.DataFrame:
    """A row for each run, in the same order."""
    declarations = {output.path: Declarations(output) for output in outputs}
    looks, earlier = {}, 0
    for output in outputs:  # The seeds that another folder adds make a later look too.
        looks[output.path] = {run_id: earlier + look for run_id, look in output.listing().looks.items()}
        earlier = max(looks[output.path].values(), default=earlier)
    runs = [output.run(status.planned) for output, status in found]
    token_files, rows = cache(cached_tokens), []
    for run, (output, status), origin in zip(runs, found, provenance(runs), strict=True):
        result = _result(run, status)
        files = None if result and result.train_tokens else token_files(origin["data_digest"] or None)
        rows.append(
            _row(run, status, result, origin)
            | _data_used(run.spec, result, files)
            | {
                "declared": _declared_cell(declarations[output.path].of(status.planned)),
                "look": looks[output.path].get(status.planned.id, 1),
            }
        )
    return pd.DataFrame(rows)


def _data_used(spec: RunSpec, result: Result | None, files: TokenFiles | None) -> dict[str, Any]:
    """If the result does not give the numbers of tokens, as while the run trains, its token files do."""
    train, validation = (result.train_tokens, result.validation_tokens) if result else (None, None)
    if files:
        context, train = spec.model.context, files.count("train")
        validation = min(spec.eval.tokens, files.count("validation") - 1) // context * context
    return {"epochs": spec.tokens / train if train else None, "validation_tokens": validation}


def _declared_cell(declared: Mapping[str, Any] | None) -> str:
    """Like the `settings` column, it gives no value for an added setting at its default."""
    if declared is None:
        return ""
    added = ADDED_SETTINGS.items()
    return json.dumps({key: None if (key, value) in added else value for key, value in declared.items()})


def collect(found: Sequence[FoundRun], for_figures: bool = False) -> Results:
    """The results of these runs, finished or not. Without `for_figures`, they hold only what verdicts need."""
    # Two rows can be one run, for example when a sweep picks the default learning rate.
    distinct = {status.planned.id: (output, status) for output, status in found}
    logs, scalars, energies = {}, [], []
    for run_id, (output, status) in progress(distinct.items(), "reading the runs"):
        run = output.run(status.planned)
        log = read_log(run, validations_only=not (for_figures or _verdict_needs_train_losses(status)))
        # A report gets passed on, so it names no path outside its folder.
        logs[run_id] = replace(log, problem=log.problem.replace(f"{output.path}/", ""))
        result = _result(run, status) if for_figures and not log.contradicts_result else None
        scalars += [
            (run_id, layer, name, value)
            for layer, values in enumerate(result.scalars if result else ())
            for name, value in values.items()
        ]
        energies += [
            (run_id, depth, energy["log_interaction"], energy["potential"])
            for depth, energy in enumerate(result.energies if result else ())
        ]

    # One of two records that disagree has been edited, so no table or verdict may rest on that run.
    trusted = [
        (output, replace(one, state="failed") if logs[one.planned.id].contradicts_result else one)
        for output, one in found
    ]
    outputs = list({output.path: output for output, _ in found}.values())
    # Where merged folders disagree, the first one wins.
    listings = [output.listing() for output in reversed(outputs)]
    claims = {
        claim.name: UserClaim(**claim.model_dump(), comparisons=listing.comparisons(claim))
        for listing in listings
        for claim in listing.claims()
    }
    settings = reduce(ReportSettings.updated, (listing.report_settings() for listing in listings))
    runs = _runs_table(trusted, outputs)
    runs["metrics_warning"] = [logs[one.planned.id].problem for _, one in found]
    if claims:  # With them, `check` judges results.csv as it does the folder.
        runs["claims"] = json.dumps({name: asdict(claim) for name, claim in claims.items()})
    warnings = [text for run_id, (_, one) in distinct.items() for text in _warnings(one, logs[run_id])]
    for output in outputs:
        problems = score_problems(output)
        problems += [
            text for o, one in distinct.values() if o is output for text in score_problems(o.run(one.planned))
        ]
        warnings += [f"{problem.replace(f'{output.path}/', '')}." for problem in problems]
    return Results(
        runs=runs,
        curves=_stacked({run_id: log.curve for run_id, log in logs.items()}),
        scalars=pd.DataFrame(scalars, columns=["id", "layer", "name", "value"]),
        energies=pd.DataFrame(energies, columns=["id", "depth", "log_interaction", "potential"]),
        references=pd.DataFrame([row for output in outputs for row in reference_rows(output)]),
        logged=_stacked({run_id: log.logged for run_id, log in logs.items()}),
        claims=list(claims.values()),
        report=paper_tables.ReportSettings(**settings.model_dump(exclude_defaults=True)),
        command=more_seeds_command(found),
        warnings=warnings,
    )


def _verdict_needs_train_losses(status: Status) -> bool:
    """The paper claims that on TinyStories the train loss keeps falling after the validation loss has stopped."""
    spec = status.planned.spec
    return spec.dataset == "tinystories" and not departures(spec).deviations


def _result(run: RunFolder, status: Status) -> Result | None:
    """A run that has finished since its status was read still counts as unfinished."""
    return run.result() if status.state in FINISHED else None


def _row(run: RunFolder, status: Status, result: Result | None, origin: Mapping[str, Any]) -> dict[str, Any]:
    planned, spec = status.planned, status.planned.spec
    changed = departures(spec, result is None or result.complete_data)
    return {
        "id": planned.id,
        **planned.axes(),
        "status": status.state,
        "protocol": "modified" if changed.deviations else "paper",
        "steps": spec.train.steps,
        **{key: getattr(result, key) if status.state == "done" else None for key in _MEASURED},
        "warmup_steps": spec.schedule.warmup_steps(spec.train.steps),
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
        "gpu_hours": status.gpu_hours,
        **score_columns(run),
    }


def _stacked(by_id: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    tables = [table.assign(id=run_id) for run_id, table in by_id.items() if not table.empty]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def _warnings(status: Status, log: Log) -> Iterator[str]:
    planned = status.planned
    if log.contradicts_result:
        yield f"{planned.title} counts as failed and is not judged, because {log.problem}."
    elif log.problem:
        yield f"The curve of {planned.title} is left out, because {log.problem}."
    reference = cited_reference_for(planned)
    if reference and (deviation := reference.largest_deviation(log.validations)) and deviation.too_large:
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
    plugins = {
        name: command.folder(out) / name for command in output.listing().commands for name in command.plugins
    }
    for copy in plugins.values():
        words += ["--plugin", str(copy)]
    if any(attempt.job != "local" for _, status in found for attempt in status.attempts):
        words += ["--cluster", "PROFILE"]
    return shlex.join(words)
