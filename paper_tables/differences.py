"""Says what differs between two runs, or between two attempts at one, and so may be why their losses do."""

import json
from collections.abc import Mapping
from typing import Any

from paper_tables.table import TableError, label

Cells = Mapping[str, Any]  # A row of the results table, without its empty cells.

DATA = ("train_data", "validation_data")
# A table from before the `settings` column, or one that a user wrote, may still have these.
_SETTING_COLUMNS = (
    *("steps", "warmup_steps", "batch_size", "layers", "heads", "width", "context"),
    *("positions", "tokenizer", "optimiser"),
)
_DIGESTS = ("batch_digest", "validation_digest")


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Maps each key whose value has changed to its two values. A value that one side lacks is None."""
    both = {key: (before.get(key), now.get(key)) for key in (*before, *now)}
    return {key: (old, new) for key, (old, new) in both.items() if old != new}


def in_words(changes: Mapping[str, tuple[Any, Any]]) -> list[str]:
    """A phrase for each of the `differences`, such as `optim.clip 1.0 → unset`."""
    return [
        f"{key} " + " → ".join("unset" if value is None else label(value) for value in values)
        for key, values in changes.items()
    ]


def record_in(row: Cells, column: str) -> dict[str, Any] | None:
    """A JSON object that the harness wrote. In a user's own table, a column of that name may hold anything."""
    return json_cell(row, column) if "recipe" in row else None


def json_cell(row: Mapping[str, Any], column: str) -> dict[str, Any] | None:
    if column not in row:
        return None
    try:
        return dict(json.loads(row[column]))
    except (ValueError, TypeError):
        raise TableError(
            f"The {column} cell of {row.get('id', 'a run')} is not a JSON object. Restore that cell, or empty it."
        ) from None


def causes(before: Cells, now: Cells) -> dict[str, str]:
    """Maps each kind of difference to a phrase. Only what both rows record can differ.

    The kinds are settings, train_data, validation_data, plugin, code, hardware and execution.
    """
    settings = _settings(before, now)
    code = (
        _listed_change("the harness's code", before, now, "code"),
        _listed_change("the software versions", before, now, "versions"),
    )
    found = {
        "settings": settings,
        **_data(before, now, same_settings=not settings),
        "plugin": _plugin(before, now),
        "code": ", ".join(filter(None, code)),
        "hardware": _listed_change("the hardware", before, now, "hardware"),
        "execution": _listed_change("the execution options", before, now, "execution"),
    }
    if not (settings or found["plugin"]) and _differs(before, now, "recipe"):
        found["settings"] = "a setting or a plugin that one of the tables does not record"
    found = {kind: phrase for kind, phrase in found.items() if phrase}
    # Equal token files give equal validation tokens, although releases compute that digest differently.
    digests = _DIGESTS[:1] if "data_digest" in before and "data_digest" in now else _DIGESTS
    return found or {digest: digest for digest in digests if _differs(before, now, digest)}


def _differs(before: Cells, now: Cells, column: str) -> bool:
    return column in before and column in now and before[column] != now[column]


def _settings(before: Cells, now: Cells) -> str:
    old, new = record_in(before, "settings"), record_in(now, "settings")
    if old is None or new is None:
        shared = [column for column in _SETTING_COLUMNS if column in before and column in now]
        old, new = ({column: row[column] for column in shared} for row in (before, now))
    return ", ".join(in_words(differences(old, new)))


def _data(before: Cells, now: Cells, same_settings: bool) -> dict[str, str]:
    if all(split in row for row in (before, now) for split in DATA):
        phrases = dict(zip(DATA, ("the training data", "the validation data"), strict=True))
        return {split: phrase for split, phrase in phrases.items() if _differs(before, now, split)}
    if not _differs(before, now, "data_digest"):
        return {}
    # Some tables have one digest for both splits, so only the batches can tell them apart.
    if "batch_digest" in before and before["batch_digest"] == now.get("batch_digest"):
        return {"validation_data": "the validation data, or training data that no batch reached"}
    if same_settings and _differs(before, now, "batch_digest"):
        return {"train_data": "the training data, and perhaps the validation data"}
    return {"train_data": "the training data or the validation data"}


def _plugin(before: Cells, now: Cells) -> str:
    """An empty cell means a built-in rule, but only in a table that records plugins."""
    old, new = (row.get("plugin", "none") for row in (before, now))
    if old == new or any(record_in(row, "settings") is None for row in (before, now)):
        return ""
    rule = now["rule"] if "plugin" in now else before["rule"]
    return f"the plugin of {rule} ({old} → {new})"


def _listed_change(what: str, before: Cells, now: Cells, column: str) -> str:
    """Such a cell lists items, as in `threads 1, compile false`. Only those that differ are shown."""
    if not _differs(before, now, column):
        return ""
    old, new = (str(row[column]).replace("; ", ", ").split(", ") for row in (before, now))
    removed = ", ".join(item for item in dict.fromkeys(old) if item not in new)
    added = ", ".join(item for item in dict.fromkeys(new) if item not in old)
    if not (removed or added):  # The attempts had the same items in another order.
        removed, added = before[column], now[column]
    change = f"{removed} → {added}" if removed and added else f"one run also had {removed or added}"
    return f"{what} ({change})"
