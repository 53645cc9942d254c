"""`metrics.jsonl`: one line for each step, never doubled and never missing, however often a run restarts."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.storage import FORMAT


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsFile:
    def __init__(self, path: Path, length: int) -> None:
        """Cuts the file to the `length` that it had at the checkpoint which the run resumes from."""
        self.path = path
        path.touch()
        if path.stat().st_size < length:
            raise InputError(
                f"{path} has lost lines since the checkpoint: restore it, or delete {path.parent}"
            )
        os.truncate(path, length)
        self.file = path.open("a", buffering=1)

    def append(self, line: Mapping[str, Any]) -> None:
        versioned = {**line, "format": FORMAT} if line["step"] == 0 else line
        self.file.write(json.dumps(finite(versioned)) + "\n")

    def sync(self) -> int:
        """Flushes the file to the disk, and returns its length."""
        os.fsync(self.file.fileno())
        return self.file.tell()

    def close(self) -> None:
        self.file.close()
