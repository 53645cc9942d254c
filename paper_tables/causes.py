"""Names what differs between two runs, and so may be why their losses do."""

from collections.abc import Mapping
from typing import Any

from paper_tables.results import OWN_SETTINGS, Run, json_cell

Cells = Mapping[str, Any]  # A row of the results table, without its empty cells.

DATA = ("train_data", "validation_data")
# A table from before the `settings` column, or one that a user wrote, may still have these.
_SETTING_COLUMNS = (
    *("steps", "warmup_steps", "batch_size", "layers", "heads", "width", "context"),
    *("positions", "tokenizer", "optimiser"),
)
_DIGESTS = ("batch_digest", "validation_digest")


def causes(before: Cells, now: Cells) -> dict[str, str]:
    """Maps each kind of difference to a phrase. Only what both rows record can differ.

    The kinds are settings, train_data, validation_data, plugin, code, hardware and execution.
    """
    settings = _settings(before, now)
    found = {
        "settings": settings,
        **_data(before, now, same_settings=not settings),
        "plugin": _plugin(before, now),
        "code": _code(before, now),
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


def recorded_settings(row: Cells) -> dict[str, Any] | None:
    """All of a run's settings, if the harness wrote them. In a user's own table that column may hold anything."""
    return json_cell(row, "settings") if "recipe" in row else None


def undeclared(run: Run, other: Run) -> list[str]:
    """The settings in which two runs of different arms differ, although no suite says that they should."""
    if not (run.settings and other.settings):
        return []
    # A table leaves out the newer settings at their defaults, but a rule's own are absent if it has none.
    keys = [
        key
        for key in run.settings | other.settings
        if run.settings.get(key) != other.settings.get(key)
        and _has_setting(run, key)
        and _has_setting(other, key)
    ]
    if run.declared is not None and other.declared is not None:
        ours, theirs = run.settings | run.declared, other.settings | other.declared
        return [key for key in keys if ours.get(key) != theirs.get(key)]
    # Without a record of the suite, only the runs' labels can declare a difference.
    if (run.control, run.variant) != (other.control, other.variant):
        return []
    return [key for key in keys if not key.startswith(OWN_SETTINGS) and key not in {*run.tuned, *other.tuned}]


def _has_setting(run: Run, key: str) -> bool:
    if key.startswith("teleportation."):
        return run.teleport == "on"
    return key in run.settings or not key.startswith("rule.")


def _settings(before: Cells, now: Cells) -> str:
    old, new = recorded_settings(before), recorded_settings(now)
    if old is None or new is None:
        shared = [column for column in _SETTING_COLUMNS if column in before and column in now]
        old, new = ({column: row[column] for column in shared} for row in (before, now))
    return ", ".join(
        f"{key} {_shown(old, key)} → {_shown(new, key)}" for key in old | new if old.get(key) != new.get(key)
    )


def _shown(settings: Mapping[str, Any], key: str) -> str:
    value = settings.get(key)
    if value is None:
        return "unset"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _data(before: Cells, now: Cells, same_settings: bool) -> dict[str, str]:
    if all(split in row for row in (before, now) for split in DATA):
        phrases = dict(zip(DATA, ("the training data", "the validation data"), strict=True))
        return {split: phrase for split, phrase in phrases.items() if _differs(before, now, split)}
    if not _differs(before, now, "data_digest"):
        return {}
    # The first release recorded one digest for both splits, so only the batches can tell them apart.
    if "batch_digest" in before and before["batch_digest"] == now.get("batch_digest"):
        return {"validation_data": "the validation data, or training data that no batch reached"}
    if same_settings and _differs(before, now, "batch_digest"):
        return {"train_data": "the training data, and perhaps the validation data"}
    return {"train_data": "the training data or the validation data"}


def _plugin(before: Cells, now: Cells) -> str:
    """An empty cell means a built-in rule, but only in a table that records plugins."""
    if None in map(recorded_settings, (before, now)) or before.get("plugin") == now.get("plugin"):
        return ""
    old, new = (row.get("plugin", "none") for row in (before, now))
    rule = now["rule"] if "plugin" in now else before["rule"]
    return f"the plugin of {rule} ({old} → {new})"


def _code(before: Cells, now: Cells) -> str:
    phrases = (
        _listed_change("the harness's code", before, now, "code"),
        _listed_change("the software versions", before, now, "versions"),
    )
    return ", ".join(filter(None, phrases))


def _listed_change(what: str, before: Cells, now: Cells, column: str) -> str:
    """Such a cell lists items, as in `threads 1, compile false`. Only those that differ are shown."""
    if not _differs(before, now, column):
        return ""
    old, new = (str(row[column]).replace("; ", ", ").split(", ") for row in (before, now))
    removed = ", ".join(item for item in dict.fromkeys(old) if item not in new)
    added = ", ".join(item for item in dict.fromkeys(new) if item not in old)
    if not (removed or added):  # The attempts had the same items in another order.
        removed, added = before[column], now[column]
    return (
        f"{what} ({removed} → {added})"
        if removed and added
        else f"{what} (one run also had {removed or added})"
    )
