"""`metrics.jsonl`: one line for each step, never doubled and never missing, however often a run restarts."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.runs.metrics_log import has_every_step
from harness.storage import FORMAT, Damaged, naming
from slurm.locks import confirm


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsFile:
    def __init__(self, path: Path, length: int, step: int) -> None:
        """Cuts the file to the `length` that it had at the checkpoint of this step, which the run resumes from."""
        self.path = path
        path.touch()
        kept = path.read_bytes()[:length]
        if len(kept) < length or (step and not has_every_step(kept, step)):
            raise Damaged(
                f"{path} has lost lines since the checkpoint: restore it from a copy, or move {path.parent} "
                "out of the output folder to train the run from the start"
            )
        os.truncate(path, length)
        self.file = path.open("a", buffering=1)

    def append(self, line: Mapping[str, Any]) -> None:
        versioned = {**line, "format": FORMAT} if line["step"] == 0 else line
        confirm()
        with naming(self.path):
            self.file.write(json.dumps(finite(versioned)) + "\n")

    def sync(self) -> int:
        """Flushes the file to the disk, and returns its length."""
        with naming(self.path):
            os.fsync(self.file.fileno())
        return self.file.tell()

    def close(self) -> None:
        with naming(self.path):
            self.file.close()
