"""Checks stored files against each other and against their checksums. It needs neither torch nor the data.

Whatever reads a log or weights gets them from here, and `verify` runs all of these checks.
"""

import csv
import hashlib
import io
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from harness.errors import InputError
from harness.runs.folder import WEIGHTS, RunFolder
from harness.runs.metrics import Metrics, token_digests
from harness.runs.output import Output
from harness.runs.records import CHECKSUM_LENGTH, Checksums, Probe, Result
from harness.runs.scores import checked_score, stored_files
from harness.runs.snapshot import BUNDLED_CODE, is_whole
from harness.storage import Damaged, file_digest, parsing, read_json
from harness.suites.planned import LABELS
from harness.terminal import warn
from paper_tables.names import LOSSES


class Contradiction(Damaged):
    """A run's result is not the one that its other files describe."""


def checksum(path: Path) -> str:
    return file_digest(path)[:CHECKSUM_LENGTH]


def checkpoint_is_whole(path: Path) -> bool:
    """A checkpoint is `step-STEP-CHECKSUM.safetensors`, so that one rename publishes it with its checksum."""
    return path.stem.endswith(f"-{checksum(path)}")


def checksums(run: RunFolder) -> dict[str, str]:
    stored = Checksums.read_or_warn(run.checksums_file, "the run's files cannot be checked against it")
    return stored.sha256 if stored else {}


def write_checksums(run: RunFolder, result: Result, keep: Mapping[str, str] | None = None) -> None:
    files = [file for file in (run.metrics, *map(run.weights, WEIGHTS)) if file.exists()]
    sums = keep or {file.name: checksum(file) for file in files}
    Checksums(sha256={**sums, run.result_file.name: result.checksum()}).write(run.checksums_file)


def _has_lost_checksums(run: RunFolder) -> bool:
    result = run.result()
    return result is not None and result.has_checksums and not checksums(run)


def checked_log(run: RunFolder) -> Metrics:
    """Raises Damaged if the log cannot be trusted, and Contradiction if the result cannot."""
    # The log is read last, as it grows before the other files do. On a network disk it can still lag behind them
    # while the run trains.
    result = run.result()
    attempts = [] if result or run.is_held() else run.attempts()
    last_step = result.step if result else attempts[-1].saved_step if attempts else 0
    log = Metrics.read(run.metrics)
    if last_step and not log.has_every_step(last_step):
        fault = "has lost lines" if run.metrics.exists() else "is missing"
        raise Damaged(f"{run.metrics} {fault}: restore it from a copy")
    if result is None:
        return log
    sums = checksums(run)
    if sums.get(run.metrics.name) not in (None, hashlib.sha256(log.content).hexdigest()[:CHECKSUM_LENGTH]):
        raise Damaged(f"{run.metrics} has changed since the run finished: restore it from a copy")
    for key, value in (log.summary() if result.status == "done" else {}).items():
        if (stored := getattr(result, key)) != value:
            raise Contradiction(f"{run.result_file} has {key} {stored}, but {run.metrics.name} gives {value}")
    if sums.get(run.result_file.name) not in (None, result.checksum()):
        raise Contradiction(f"{run.result_file} has changed since the run finished")
    return log


def checked_weights(run: RunFolder, which: str) -> Path:
    """The file of these weights. Raises Damaged if it should be there and is not, or has changed."""
    path, expected = run.weights(which), checksums(run).get(run.weights(which).name)
    remedy = "restore it from a copy, or train the run again in another --out. Its losses still stand"
    if path.exists():
        if expected and checksum(path) != expected:
            raise Damaged(f"{path} is damaged, as its checksum has changed: {remedy}")
        if _has_lost_checksums(run):
            warn(f"{run.checksums_file} is missing or damaged, so {path.name} cannot be checked")
        return path
    result = run.result()
    if result is None:
        reason = "is unfinished (--weights latest reads its newest checkpoint)"
    elif result.status != "done":
        reason = "diverged"
    elif not (reason := run.removed().get(path.name, "")):
        if result.has_checksums:
            raise Damaged(f"{path} is missing: {remedy}")
        raise InputError(f"{path} is missing, and `clean` may have removed it")
    raise InputError(f"{run.path} has no {which} weights: it {reason}")


def _check_spec(run: RunFolder) -> None:
    # A listed run whose folder was deleted is simply pending.
    if run.path.exists() and (found := run.stored_spec().id) != run.path.name:
        raise Damaged(f"{run.spec_file} has the settings of another run, {found}")


def _check_log(run: RunFolder) -> None:
    log = checked_log(run)
    if (result := run.result()) and [line["step"] for line in log.lines()] != list(range(result.step + 1)):
        raise Damaged(f"{run.metrics} does not have each step once, from 0 to {result.step}")


def _check_result(run: RunFolder) -> None:
    if (result := Result.read(run.result_file)) is None:
        if run.has_lost_result():
            raise Damaged(f"{run.result_file} is missing: `yuriibench reproduce` rebuilds it")
        return
    if result.id != run.path.name:
        raise Damaged(f"{run.result_file} is that of another run, {result.id}")
    if result.status == "done" and result.step != run.spec.train.steps:
        raise Damaged(f"{run.result_file} ends at step {result.step} of {run.spec.train.steps}")
    if _has_lost_checksums(run):
        raise Damaged(f"{run.checksums_file} is missing or damaged")


def _check_data(run: RunFolder) -> None:
    records = [*run.stored_attempts(), *filter(None, [run.result(), token_digests(run.metrics)])]
    if len(distinct := list(dict.fromkeys(filter(None, map(attrgetter("data_digest"), records))))) > 1:
        files = f"{run.attempts_file}, {run.result_file.name} and {run.metrics.name}"
        raise Damaged(f"{files} name different token files: {' and '.join(distinct)}")


def _check_weights(run: RunFolder, which: str) -> None:
    if not run.finished:
        return
    try:
        path = checked_weights(run, which)
    except Damaged:
        raise
    except InputError:  # The run diverged, or its weights were removed on purpose.
        return
    try:
        # Even without a checksum, opening the file shows whether it was cut short.
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise Damaged(f"{path} is damaged ({error})") from None


def _check_checkpoints(run: RunFolder) -> None:
    if run.is_held():  # Training replaces them while we would read them.
        return
    found, attempts = run.newest_checkpoints(), run.attempts()
    for checkpoint in found:
        if not checkpoint_is_whole(checkpoint):
            raise Damaged(f"{checkpoint} is damaged, as its checksum has changed")
    if attempts and attempts[-1].saved_step and not (run.finished or run.has_all_steps()):
        newest = f"step-{attempts[-1].saved_step:09}"
        if not any(name.startswith(newest) for name in (*(path.name for path in found), *run.removed())):
            raise Damaged(f"{run.checkpoints / newest}-*.safetensors is missing")


def _failures(*checks: Callable[[], object]) -> list[str]:
    """Each check raises Damaged at the first thing that is wrong with its files."""
    messages = []
    for check in checks:
        try:
            check()
        except InputError as error:
            messages.append(str(error))
    return list(dict.fromkeys(messages))


def folder_problems(output: Output) -> list[str]:
    """What is wrong with the files that belong to no single run."""
    snapshots = (path for path in sorted(output.path.glob("code/[!.]*")) if path.name != BUNDLED_CODE)
    return _failures(
        partial(_check_list, output),
        *(partial(command.read_sources, output.path) for command in output.listing().commands),
        *(partial(_check_snapshot, snapshot) for snapshot in snapshots),
        *(partial(checked_score, file) for file in stored_files(output)),
        partial(_check_report, output),
    )


def run_problems(run: RunFolder) -> list[str]:
    whole_run = (_check_spec, _check_log, _check_result, _check_data, _check_checkpoints)
    return _failures(
        *(partial(check, run) for check in whole_run),
        *(partial(_check_weights, run, which) for which in WEIGHTS),
        partial(Probe.read, run.probe_file),
        *(partial(checked_score, file) for file in stored_files(run)),
    )


def _listed(file: Path) -> Iterator[tuple[Any, ...]]:
    with parsing(file):
        for entry in read_json(file)["runs"]:
            yield entry["id"], *(entry[name] for name in LABELS)


def _check_list(output: Output) -> None:
    if not output.list_file.exists():
        raise Damaged(f"{output.list_file} is missing")
    listed = list(_listed(output.list_file))
    for (run_id, *_), planned in zip(listed, output.planned_runs(), strict=True):
        if planned.id != run_id:
            raise Damaged(f"{output.list_file} gives {run_id} the settings of another run, {planned.id}")
    backed_up = _listed(output.backup_file) if output.backup_file.exists() else ()
    for run_id, *labels in backed_up:
        if (run_id, *labels) not in listed:
            raise Damaged(f"{output.list_file} does not list {run_id} as {output.backup_file.name} does")


def _check_snapshot(snapshot: Path) -> None:
    if not is_whole(snapshot):
        raise Damaged(f"the code snapshot {snapshot} no longer has the digest that its name gives")


def _check_report(output: Output) -> None:
    table = output.report / "results.csv"
    if not table.exists():
        return
    runs = {run.path.name: run for run in output.all_runs()}
    try:
        if not (rows := list(csv.DictReader(io.StringIO(table.read_text(errors="replace"))))):
            raise ValueError
        for row in rows:
            result = runs[row["id"]].result() if row["id"] in runs and row["status"] == "done" else None
            for key in LOSSES:
                if result and not math.isclose(float(row[key]), loss := getattr(result, key), rel_tol=1e-9):
                    raise Damaged(f"{table} gives {row['id']} the {key} {row[key]}, and its result {loss}")
    except (csv.Error, KeyError, TypeError, ValueError):
        raise Damaged(f"{table} is damaged: `yuriibench report` writes it again") from None
