"""Says how a run was made and what its suite declares, as columns of the results table."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from harness.runs import migrate
from harness.runs.folder import RunFolder
from harness.runs.history import Command
from harness.runs.records import Attempt, TokenDigests, counted_attempts
from harness.spec import ADDED_SETTINGS, CODE_KEYS, SECTIONS, RunSpec, flatten
from harness.storage import digest_of
from harness.suites.file import NO_CONTROL, Suite, overridden
from harness.suites.planned import PlannedRun
from harness.suites.selection import choices_of, matches
from paper_tables.differences import differences
from paper_tables.results import OWN_SETTINGS
from paper_tables.table import label

# The defaults of a rule's own settings are left out, as a plugin would have to be loaded to know them.
_SECTION_DEFAULTS = flatten({name: kind().model_dump(mode="json") for name, kind in SECTIONS.items()})
_DEFAULTS = {key: value for key, value in _SECTION_DEFAULTS.items() if not key.startswith(OWN_SETTINGS)}
# With the training data, these settings decide the batches.
BATCH_SETTINGS = ("seed", "model.context", "train.batch_size")


def provenance(runs: Sequence[RunFolder]) -> list[dict[str, Any]]:
    """The columns of each run. The runs are taken together because one can fill a gap in another's record."""
    recorded = [run.token_digests().model_dump() | {"data_digest": run.data_digest() or ""} for run in runs]
    return [
        {
            "recipe": run.spec.arm_digest,
            "settings": _settings(run.spec),
            "plugin": run.spec.plugin_code,
            **_attempts(run.attempts()),
            **_data(run.spec, TokenDigests(**digests)),
        }
        for run, digests in zip(runs, migrate.with_split_digests(recorded), strict=True)
    ]


def _settings(spec: RunSpec) -> str:
    """An added setting is left out at its default, so that tables of different releases compare as equal."""
    left_out = (ADDED_SETTINGS | spec.model_dump(include=set(CODE_KEYS))).items()
    return json.dumps(dict(setting for setting in spec.settings().items() if setting not in left_out))


def _data(spec: RunSpec, digests: TokenDigests) -> dict[str, str]:
    both = digests.data_digest
    # With the validation file, these two settings decide the validation tokens.
    validation = [digests.validation_data or both, spec.model.context, spec.eval.tokens]
    return digests.model_dump() | {
        "validation_digest": both and digest_of(validation, 16),
        # Two runs that agree in this have the same batch at every step that both take.
        "batch_order": both and digest_of([both, *map(spec.settings().get, BATCH_SETTINGS)], 16),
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
    keys = [key for key in actual if "." in key and shared.get(key) != actual[key] and key not in edited]
    # Like the `settings` column, it gives no value for an added setting at its default.
    shared = dict(setting for setting in shared.items() if setting not in ADDED_SETTINGS.items())
    return json.dumps({key: shared.get(key) for key in keys})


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
    sweep, match = suite.sweep_of(point, control.name), control.match_parameters
    free = (*suite.axes, *(sweep.values if sweep else ()), *([match.key] if match else ()))
    own = suite.settings_of(point, control, options) | {key: actual.get(key) for key in free if "." in key}
    if control.match_compute:
        own = overridden(own, {"train.steps": actual["train.steps"]})
    elif "train.tokens_per_parameter" in own:  # A suite declares the budget, and the steps follow from it.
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
