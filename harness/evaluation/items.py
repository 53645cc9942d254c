"""Turns a task's rows into multiple-choice items, worded as lm-evaluation-harness words them."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from harness.data.records import records
from harness.errors import InputError


class Item(NamedTuple):
    query: str
    choices: tuple[str, ...]
    answer: int


class _BadRow(Exception):
    pass


def _field(row: Any, name: str) -> Any:
    if not isinstance(row, dict):
        raise _BadRow(f"expected a record with `{name}`, and found {repr(row)[:40]}")
    keys = [key for key in row if key.strip().lower() == name.lower()]
    if len(keys) != 1:
        problem = "several fields are" if keys else "no field is"
        raise _BadRow(f"{problem} named `{name}`; it has {', '.join(row) or 'none'}")
    return row[keys[0]]


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise _BadRow(f"`{name}` holds {repr(value)[:40]}, not a string")
    if re.search("[\ud800-\udfff]", value):
        raise _BadRow(f"`{name}` holds half of a surrogate pair, which is no character")
    return value


def _options(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list) or len(value) < 2:
        raise _BadRow(f"`{name}` holds {repr(value)[:40]}, not a list of two or more")
    return value


def _label(value: Any) -> str:
    """Some labels are digits, which other tools save as numbers."""
    return str(value).strip().upper().removesuffix(".0")


def _answer(row: Any, name: str, labels: Iterable[Any]) -> int:
    given, valid = _field(row, name), [_label(label) for label in labels]
    if valid.count(_label(given)) != 1:
        raise _BadRow(f"`{name}` is {given!r}, which does not pick one of the choices {', '.join(valid)}")
    return valid.index(_label(given))


def _without_markup(text: str) -> str:
    """Some of HellaSwag's rows keep tags such as [header]. A [title] begins a new sentence."""
    untagged = re.sub(r"\[[^\]\n]*\]", "", text.strip().replace(" [title]", ". "))
    return untagged.replace("  ", " ")


def _hellaswag(row: Any) -> Item:
    activity, scene, opening = (_text(_field(row, key), key) for key in ("activity_label", "ctx_a", "ctx_b"))
    endings = [_text(ending, "endings") for ending in _options(_field(row, "endings"), "endings")]
    return Item(
        _without_markup(f"{activity}: {scene} {opening.capitalize()}"),
        tuple(map(_without_markup, endings)),
        _answer(row, "label", range(len(endings))),
    )


def _arc(row: Any) -> Item:
    question = _field(row, "question")
    # AI2's own files nest the choices in the question, one record each; the hub's hold two lists.
    nested = isinstance(question, dict)
    choices = _field(question if nested else row, "choices")
    texts, labels = (
        _options(
            [_field(c, key) for c in choices] if isinstance(choices, list) else _field(choices, key), key
        )
        for key in ("text", "label")
    )
    if len(texts) != len(labels):
        raise _BadRow(f"`choices` has {len(texts)} texts and {len(labels)} labels")
    return Item(
        f"Question: {_text(_field(question, 'stem') if nested else question, 'question')}\nAnswer:",
        tuple(_text(text, "text") for text in texts),
        _answer(row, "answerKey", labels),
    )


_READERS: Mapping[str, Callable[[Any], Item]] = {"hellaswag": _hellaswag, "arc_easy": _arc}


def read_items(task: str, files: Iterable[Path]) -> list[Item]:
    items = []
    for where, row in (record for file in files for record in records(file)):
        try:
            items.append(_READERS[task](row))
        except _BadRow as fault:
            raise InputError(f"{where}: {fault}; mend this row of {task}") from None
    return items
