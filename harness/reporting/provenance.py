"""Says how a run was made and what its suite declares, and from that why two runs differ and from which step."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness.data.tokens import SPLITS, cached_tokens, first_different_batch
from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.runs.history import Command
from harness.runs.integrity import checked_log
from harness.runs.metrics import Metrics
from harness.runs.records import Attempt, TokenDigests, counted_attempts
from harness.spec import ADDED_SETTINGS, CODE_KEYS, SECTIONS, RunSpec, flatten
from harness.storage import Damaged, digest_of
from harness.suites.file import NO_CONTROL, Suite, overridden
from harness.suites.planned import PlannedRun
from harness.suites.selection import choices_of, matches
from paper_tables.differences import causes, differences
from paper_tables.results import OWN_SETTINGS
from paper_tables.table import label

# The defaults of a rule's own settings are left out, as a plugin would have to be loaded to know them.
_SECTION_DEFAULTS = flatten({name: kind().model_dump(mode="json") for name, kind in SECTIONS.items()})
_DEFAULTS = {key: value for key, value in _SECTION_DEFAULTS.items() if not key.startswith(OWN_SETTINGS)}
# With the training data, these settings decide the batches.
_BATCH_SETTINGS = ("seed", "model.context", "train.batch_size")


def provenance(runs: Sequence[RunFolder]) -> list[dict[str, Any]]:
    """The columns of each run. The runs are taken together because one can fill a gap in another's record."""
    digests = [run.data_digest() or "" for run in runs]
    known = _token_digests(zip(digests, runs, strict=True))
    return [
        {
            "recipe": run.spec.arm_digest,
            "settings": _settings(run.spec),
            "plugin": run.spec.plugin_code,
            **_attempts(run.attempts()),
            **_data(run.spec, digest, known.get(digest, TokenDigests())),
        }
        for run, digest in zip(runs, digests, strict=True)
    ]


def _settings(spec: RunSpec) -> str:
    """An added setting is left out at its default, so that tables of different releases compare as equal."""
    left_out = (ADDED_SETTINGS | spec.model_dump(include=set(CODE_KEYS))).items()
    return json.dumps(dict(setting for setting in spec.settings().items() if setting not in left_out))


def _token_digests(runs: Iterable[tuple[str, RunFolder]]) -> dict[str, TokenDigests]:
    """By the digest of both splits. Where a run lacks that of each split, another run or the cache supplies it."""
    known: dict[str, TokenDigests] = {}
    for digest, run in runs:
        if digest and not (digest in known and known[digest].train_data):
            known[digest] = run.token_digests()
    for digest, digests in known.items():
        if not digests.train_data and (files := cached_tokens(digest)):
            train, validation = map(files.split_digest, SPLITS)
            known[digest] = TokenDigests(train_data=train, validation_data=validation)
    return known


def _data(spec: RunSpec, digest: str, splits: TokenDigests) -> dict[str, str]:
    # With the validation file, these two settings decide the validation tokens.
    validation = [splits.validation_data or digest, spec.model.context, spec.eval.tokens]
    return {
        "data_digest": digest,
        "train_data": splits.train_data,
        "validation_data": splits.validation_data,
        "validation_digest": digest_of(validation, 16) if digest else "",
        # Two runs that agree in this have the same batch at every step that both take.
        "batch_order": digest and digest_of([digest, *map(spec.settings().get, _BATCH_SETTINGS)], 16),
    }


def _attempts(attempts: list[Attempt]) -> dict[str, Any]:
    counted = counted_attempts(attempts)
    return {
        "code": _distinct(attempt.source for attempt in counted),
        "hardware": _distinct(attempt.hardware for attempt in counted),
        "execution": _distinct(_joined(attempt.execution) for attempt in counted),
        "execution_changes": _distinct(notice for attempt in attempts for notice in attempt.notices),
        "versions": _distinct(_joined(attempt.versions) for attempt in counted),
        "attempts": sum(not attempt.trunk_of for attempt in attempts),
    }


def _distinct(values: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(filter(None, values)))


def _joined(mapping: dict[str, Any]) -> str:
    return ", ".join(f"{key} {label(value)}" for key, value in mapping.items())


def declared(planned: PlannedRun, commands: Sequence[tuple[Command, Suite]]) -> str:
    """As JSON, each setting that the suites give to this run's arm alone, with the value that the others start from.

    It is empty if none of the folder's commands gives the run's settings, as in a folder that kept no commands.
    """
    actual, candidates = planned.spec.settings(), []
    for command, suite in reversed(commands):
        shared, own = _asked(planned, suite, command.settings)
        if all(own.get(key, value) == value for key, value in actual.items()):
            candidates.append((_likeness(planned, command, suite), command, shared, own))
    if not candidates:
        return ""
    # The latest command that asked for this very run says what it was meant to be compared with.
    _, command, shared, own = max(candidates, key=lambda candidate: candidate[0])
    current = next(suite for other, suite in reversed(commands) if other.suite == command.suite)
    edited = differences(own, _asked(planned, current, command.settings)[1])
    keys = [
        key for key, value in actual.items() if "." in key and shared.get(key) != value and key not in edited
    ]
    # Like the `settings` column, it gives no value for an added setting at its default.
    return json.dumps(
        {key: None if (key, shared.get(key)) in ADDED_SETTINGS.items() else shared.get(key) for key in keys}
    )


def _asked(
    planned: PlannedRun, suite: Suite, options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a suite with one command's --set asks of all arms of the run's data set and size, and of the run."""
    actual, words = planned.spec.settings(), planned.row_key.arm.words()
    variants = (each for each in suite.declared.get("variant", ()) if label(each) in words["variant"])
    point = actual | {"variant": next(variants, None)}
    control = next((c for c in suite.controls if c.name in words["control"] and c.matches(point)), NO_CONTROL)
    shared = suite.for_all_arms({}).settings_of(point, NO_CONTROL, options)
    # An axis, a sweep and match_parameters may choose any value.
    sweep = suite.sweep_of(point, control.name)
    free = (*suite.axes, *(sweep.values if sweep else ()), *([control.match.key] if control.match else ()))
    own = suite.settings_of(point, control, options) | {key: actual.get(key) for key in free if "." in key}
    if control.match_compute:
        own = overridden(own, {"train.steps": actual["train.steps"]})
    elif (
        "train.tokens_per_parameter" in own
    ):  # The steps follow from the budget, which is what a suite declares.
        own["train.steps"] = actual["train.steps"]
    return _DEFAULTS | shared, _DEFAULTS | own


def _likeness(planned: PlannedRun, command: Command, suite: Suite) -> tuple[bool, ...]:
    """Whether the command had the run's arm, chose it, and had its seed. Seeds may come from no suite at all."""
    spec, names = planned.spec, {control.name for control in suite.controls}
    return (
        all(each.axis or each.value in names for each in planned.control),
        spec.rule in command.only.get("rule", suite.axes.get("rule", ()))
        or bool(spec.rule_code and command.plugins),
        matches(choices_of(planned), {axis: words for axis, words in command.only.items() if axis != "seed"}),
        str(spec.seed) in command.only.get("seed", map(str, range(command.seeds or 0) or suite.axes["seed"])),
    )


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
    settings = differences(a.spec.settings(), b.spec.settings())
    settings = {
        key: both for key, both in settings.items() if key not in CODE_KEYS
    }  # `changes` names the plugin.
    changed = changes(a, b)
    batches = _batches(a, b) if "train_data" in changed or settings.keys() & _BATCH_SETTINGS else Batches()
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
    remedy = "To find the first batch that differs, `yuriibench prepare` the token files of both runs."
    if (a_files := cached_tokens(a.data_digest())) and (b_files := cached_tokens(b.data_digest())):
        try:
            a_files.verify()
            b_files.verify()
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
