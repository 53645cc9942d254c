"""The columns of the results table that say how a run was made, and so can explain why two runs differ."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from harness.data.tokens import SPLITS, cached_tokens
from harness.runs.folder import Attempt, RunFolder, counted_attempts
from harness.spec import ADDED_SETTINGS, RunSpec
from harness.storage import digest_of
from harness.suites.file import label


def provenance(runs: Sequence[RunFolder]) -> list[dict[str, Any]]:
    """The columns of each run. The runs are taken together because one can fill a gap in another's record."""
    digests = [run.data_digest() or "" for run in runs]
    splits = _split_digests(zip(digests, runs, strict=True))
    return [
        {
            "recipe": run.spec.recipe,
            "settings": _settings(run.spec),
            "plugin": run.spec.rule_code,
            **_attempts(run.attempts()),
            **_data(run.spec, digest, splits.get(digest, {})),
        }
        for run, digest in zip(runs, digests, strict=True)
    ]


def _settings(spec: RunSpec) -> str:
    """An added setting is left out at its default, so that tables of different releases compare as equal."""
    left_out = (ADDED_SETTINGS | {"rule_code": spec.rule_code}).items()
    return json.dumps(dict(setting for setting in spec.settings().items() if setting not in left_out))


def _split_digests(runs: Iterable[tuple[str, RunFolder]]) -> dict[str, Mapping[str, str]]:
    """The digest of each split, by the digest of both together.

    The first release recorded only the latter. A newer run on the same tokens, or the cache, supplies the rest.
    """
    known: dict[str, Mapping[str, str]] = {}
    for digest, run in runs:
        if digest and not known.get(digest):
            known[digest] = run.split_digests()
    for digest, splits in known.items():
        if not splits and (files := cached_tokens(digest)):
            known[digest] = {split: files.split_digest(split) for split in SPLITS}
    return known


def _data(spec: RunSpec, digest: str, splits: Mapping[str, str]) -> dict[str, str]:
    # With the validation file, these two settings decide the validation tokens.
    validation = [splits.get("validation", digest), spec.model.context, spec.eval.tokens]
    return {
        "data_digest": digest,
        **{f"{split}_data": splits.get(split, "") for split in SPLITS},
        "validation_digest": digest_of(validation, 16) if digest else "",
    }


def _attempts(attempts: list[Attempt]) -> dict[str, Any]:
    counted = counted_attempts(attempts)
    return {
        "code": _distinct(attempt.code.partition("+")[0] for attempt in counted),
        "hardware": _distinct(attempt.hardware for attempt in counted),
        "execution": _distinct(_joined(attempt.execution) for attempt in counted),
        "execution_changes": _distinct(notice for attempt in attempts for notice in attempt.notices),
        "versions": _distinct(_joined(attempt.versions) for attempt in counted),
        "attempts": len(attempts),
    }


def _distinct(values: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(filter(None, values)))


def _joined(mapping: dict[str, Any]) -> str:
    return ", ".join(f"{key} {label(value)}" for key, value in mapping.items())
