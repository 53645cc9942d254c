"""Lets a command go on without a damaged file, and tells the user so."""

from functools import cache
from pathlib import Path
from typing import Any

from harness.storage import Damaged, read_json
from harness.terminal import say


@cache
def warn(text: str) -> None:
    """A command may read one file many times, so each warning is printed only once."""
    say(f"warning: {text}")


def read_or_warn(path: Path, consequence: str) -> dict[str, Any] | None:
    """Returns None if the file does not exist. A damaged file counts as absent too, with a warning."""
    try:
        return read_json(path)
    except FileNotFoundError:
        return None
    except Damaged:
        warn(f"{path} is damaged: {consequence}")
        return None
