"""Errors that the user sees as one message, and helpers that word them."""

import difflib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from pydantic import BaseModel, ValidationError

Model = TypeVar("Model", bound="BaseModel")
_MOST_CHOICES = 25


class InputError(Exception):
    """An input or a stored file cannot be used. The message names the cause and the remedy."""


def close_matches(name: str, valid: Iterable[str], similarity: float = 0.6) -> list[str]:
    """The valid names that `name` may be a misspelling of, the likeliest first."""
    return difflib.get_close_matches(name.lower(), list(valid), cutoff=similarity)


def suggestion(name: str, valid: Iterable[str]) -> str:
    names = list(dict.fromkeys(valid))
    # A setting's key may lack its section, as `muon_lr` does, or have the wrong one.
    in_other_section = [other for other in names if other.endswith("." + name.rpartition(".")[2])]
    if close := in_other_section or close_matches(name, names):
        return f"Did you mean {' or '.join(close)}?"
    if len(names) > _MOST_CHOICES:
        return f"The nearest are {', '.join(close_matches(name, names, 0))}."
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def unknown(kind: str, name: str, valid: Iterable[str], where: str = "", hint: str = "") -> InputError:
    place = f" in {where}" if where else ""
    return InputError(f"unknown {kind} {name!r}{place}. {suggestion(name, valid)} {hint}".rstrip())


def invalid(error: "ValidationError", where: str, keys: Iterable[str] = (), prefix: str = "") -> InputError:
    """Words pydantic's first error as one line. An unknown key gets suggestions from `keys`."""
    first: Mapping[str, Any] = error.errors()[0]
    key = prefix + ".".join(str(part) for part in first["loc"] if isinstance(part, str))
    if entry := next((part + 1 for part in first["loc"][1:2] if isinstance(part, int)), None):
        where += f", in {first['loc'][0]} number {entry}"
    if first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return unknown("key", key, keys, where)
    if first["type"] == "value_error":
        place = f"{where}: {key}" if key else where
        return InputError(f"{place}: {first['ctx']['error']}")
    if first["type"] == "missing":
        return InputError(f"{where}: {key} is missing")
    message = "it must be a table" if first["type"] in ("model_type", "dataclass_type") else first["msg"]
    return InputError(f"{where}: {key} = {first['input']!r}: {message[0].lower()}{message[1:]}")


def validated(
    kind: type[Model], values: object, where: str, keys: Iterable[str] = (), prefix: str = ""
) -> Model:
    """Builds a pydantic model from a user's values, or raises the InputError that `invalid` words."""
    from pydantic import ValidationError

    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise invalid(error, where, keys, prefix) from None
