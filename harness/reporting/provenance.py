"""The columns of the results table that say how a run was made, and so can explain why two runs differ."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from harness.data.tokens import SPLITS, cached_tokens
from harness.runs.folder import RunFolder
from harness.runs.records import Attempt, TokenDigests, counted_attempts
from harness.spec import ADDED_SETTINGS, RunSpec
from harness.storage import digest_of
from harness.suites.file import label


def provenance(runs: Sequence[RunFolder]) -> list[dict[str, Any]]:
    """The columns of each run. The runs are taken together because one can fill a gap in another's record."""
    digests = [run.data_digest() or "" for run in runs]
    known = _token_digests(zip(digests, runs, strict=True))
    return [
        {
            "recipe": run.spec.arm_digest,
            "settings": _settings(run.spec),
            "plugin": run.spec.rule_code,
            **_attempts(run.attempts()),
            **_data(run.spec, digest, known.get(digest, TokenDigests())),
        }
        for run, digest in zip(runs, digests, strict=True)
    ]


def _settings(spec: RunSpec) -> str:
    """An added setting is left out at its default, so that tables of different releases compare as equal."""
    left_out = (ADDED_SETTINGS | {"rule_code": spec.rule_code}).items()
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
    }


def _attempts(attempts: list[Attempt]) -> dict[str, Any]:
    counted = counted_attempts(attempts)
    return {
        "code": _distinct(attempt.source for attempt in counted),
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
