"""Finds out why two runs differ, and from which step."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness.data.tokens import first_different_batch, required_tokens
from harness.errors import InputError
from harness.reporting.provenance import BATCH_SETTINGS, provenance
from harness.runs.folder import RunFolder
from harness.runs.integrity import checked_log
from harness.runs.metrics import Metrics
from harness.spec import CODE_KEYS
from harness.storage import Damaged
from paper_tables.differences import causes, differences

KINDS = ("train_data", "validation_data", "code", "plugin", "hardware", "execution")


@dataclass(frozen=True)
class Parting:
    """The first loss in which two runs differ, which is NaN if it was not finite.

    Without a loss, the runs part because only one of them diverged at this step.
    """

    step: int
    loss: str = ""
    values: tuple[float, ...] = ()


@dataclass(frozen=True)
class Batches:
    """What is known of two runs' batches. `first_different` needs the token files of both."""

    words: str = ""
    first_different: int | None = None


@dataclass(frozen=True)
class Difference:
    settings: dict[str, tuple[Any, Any]]
    changed: dict[str, str]  # A phrase for each of the KINDS that differs.
    parting: Parting | None
    last_shared_step: int | None
    both_finished: bool
    batches: Batches
    problems: list[str]  # Why a log cannot be trusted. Its losses are then not compared.

    @property
    def agree(self) -> bool:
        return not (self.settings or self.changed or self.parting) and self.last_shared_step is not None


def difference(a: RunFolder, b: RunFolder, tolerance: float = 0.0) -> Difference:
    """Losses that are at most `tolerance` nats apart count as equal."""
    settings, changed = differences(a.spec.settings(), b.spec.settings()), changes(a, b)
    settings = {key: settings[key] for key in settings if key not in CODE_KEYS}  # `changes` names the plugin.
    batches = _batches(a, b) if "train_data" in changed or settings.keys() & BATCH_SETTINGS else Batches()
    logs, problems = [], []
    for run in (a, b):
        try:
            logs.append(_losses(run))
        except Damaged as error:
            problems.append(str(error))
    parting = last_shared = None
    if not problems and not (shared := logs[0].index.intersection(logs[1].index)).empty:
        last_shared = int(shared.max())
        parting = _parting(logs[0].loc[shared], logs[1].loc[shared], tolerance)
        if not parting and _diverged_at(a, last_shared) != _diverged_at(b, last_shared):
            parting = Parting(last_shared)
    return Difference(settings, changed, parting, last_shared, a.finished and b.finished, batches, problems)


def changes(a: RunFolder, b: RunFolder) -> dict[str, str]:
    """What differs apart from the settings, in the words that `check --against` has for it."""
    rows = [_row(run, columns) for run, columns in zip((a, b), provenance([a, b]), strict=True)]
    return {kind: phrase for kind, phrase in causes(*rows).items() if kind in KINDS}


def _row(run: RunFolder, columns: dict[str, Any]) -> dict[str, Any]:
    result = run.result()
    row = columns | {"rule": run.spec.rule, "batch_digest": (result and result.batch_digest) or ""}
    return {column: cell for column, cell in row.items() if cell != ""}


def _losses(run: RunFolder) -> pd.DataFrame:
    return checked_log(run).table(["train_loss", "val_loss"]).set_index("step")


def _diverged_at(run: RunFolder, step: int) -> bool:
    result = run.result()
    return result is not None and (result.status, result.step) == ("diverged", step)


def _parting(a: pd.DataFrame, b: pd.DataFrame, tolerance: float) -> Parting | None:
    apart = (a - b).abs() > tolerance
    # Every step has a train loss unless it was not finite, but the runs may validate at different steps.
    apart["train_loss"] |= a["train_loss"].isna() != b["train_loss"].isna()
    if (steps := apart.index[apart.any(axis="columns")]).empty:
        return None
    step = int(steps.min())
    loss = "train_loss" if apart["train_loss"][step] else "val_loss"
    return Parting(step, loss, (float(a[loss][step]), float(b[loss][step])))


def _batches(a: RunFolder, b: RunFolder) -> Batches:
    same = Batches("Their batches are the same at every step that both take.")
    a_digests, b_digests = _running_digests(a), _running_digests(b)
    shared = sorted(a_digests.keys() & b_digests.keys())
    differing = next((step for step in shared if a_digests[step] != b_digests[step]), None)
    if differing is None and min(a.spec.train.steps, b.spec.train.steps) in shared:
        return same
    try:
        a_files, b_files = (required_tokens(run.data_digest(), run.path.name) for run in (a, b))
    except InputError as error:
        remedy = f"The first batch that differs cannot be found, as {error}."
    else:
        step = first_different_batch(a.spec, a_files, b.spec, b_files)
        return same if step is None else Batches(f"Their batches first differ at step {step}.", step)
    if differing is None:
        return Batches(remedy)
    earliest = max((step for step in shared if step < differing), default=0) + 1
    return Batches(f"Their batches first differ between steps {earliest} and {differing}. {remedy}")


def _running_digests(run: RunFolder) -> dict[int, str]:
    """The digest of all batches up to a step, for the steps at which one was recorded."""
    digests, result = {}, run.result()
    with suppress(Damaged):  # A damaged log is reported when its losses are read.
        lines = Metrics.read(run.metrics).validations()
        digests = {line["step"]: line["batch_digest"] for line in lines if "batch_digest" in line}
    return digests | ({result.step: result.batch_digest} if result and result.batch_digest else {})
