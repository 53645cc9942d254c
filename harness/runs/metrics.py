"""`metrics.jsonl`: one line for each step, never doubled and never missing, however often a run restarts.

A full-size run has 30,000 lines, and only one in a hundred is a validation, so most readers parse only those.
"""

import io
import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Required, TypedDict

from harness.runs.records import Number, TokenDigests
from harness.storage import FORMAT, Damaged, naming, parsing
from slurm.locks import confirm

if TYPE_CHECKING:
    import pandas as pd

# This holds the 100 steps between two validations of the paper's protocol.
TAIL_BYTES = 1 << 14


class Line(TypedDict, total=False):
    """`docs/formats.md` says which lines have each field."""

    step: Required[int]
    train_loss: Number
    grad_norm: Number
    lr_factor: float
    val_loss: Number
    seconds: float
    tokens_per_second: float
    utilisation: float
    teleport: dict[str, Any]
    batch_digest: str
    logged: dict[str, list[Number]]


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Metrics:
    """The whole lines of a log, or of a part of it. Reading raises Damaged if they are not what we write."""

    def __init__(self, path: Path, content: bytes) -> None:
        self.path, self.content = path, content[: content.rfind(b"\n") + 1]

    @classmethod
    def read(cls, path: Path) -> "Metrics":
        """A run that has not started has no file, and reads as an empty one."""
        return cls(path, path.read_bytes() if path.exists() else b"")

    def _parsed(self, lines: Sequence[bytes]) -> list[Line]:
        with parsing(self.path):
            parsed: list[Line] = json.loads(b"[" + b",".join(lines) + b"]")
            if not all(isinstance(line["step"], int) for line in parsed):
                raise ValueError
        return parsed

    def lines(self) -> list[Line]:
        return self._parsed(self.content.splitlines())

    def validations(self) -> list[Line]:
        content, lines, end = self.content, [], 0
        while (found := content.find(b'"val_loss"', end)) >= 0:
            end = content.find(b"\n", found)
            lines.append(content[content.rfind(b"\n", 0, found) + 1 : end])
        return self._parsed(lines)

    def table(self, columns: Sequence[str]) -> "pd.DataFrame":
        """Every step, with these columns of numbers. pyarrow parses them far faster than `lines` does."""
        import pandas as pd
        import pyarrow as pa
        from pyarrow import json

        schema = pa.schema({"step": pa.int64(), **dict.fromkeys(columns, pa.float64())})
        if not self.content:
            return pd.DataFrame(schema.empty_table().to_pandas())
        with parsing(self.path):
            table = json.read_json(
                io.BytesIO(self.content),
                json.ReadOptions(use_threads=False),  # This runs on a login node, which others share.
                json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
            )
        return pd.DataFrame(table.to_pandas())

    def has_every_step(self, last_step: int) -> bool:
        """A crash or a bad copy can leave zeros in a file."""
        return self.content.partition(b"\0")[0].count(b"\n") > last_step

    def summary(self) -> dict[str, Any]:
        """The fields of a `Result` that follow from the log of a finished run."""
        with parsing(self.path):
            validations = self.validations()[1:]  # The untrained model of step 0 never counts as the best.
            losses: list[Any] = [line["val_loss"] for line in validations]
            best, last = validations[losses.index(min(losses))], validations[-1]
            return {
                "step": last["step"],
                "best_val_loss": best["val_loss"],
                "best_step": best["step"],
                "final_val_loss": last["val_loss"],
                "final_train_loss": last["train_loss"],
                **{key: value for key, value in last.items() if key in ("batch_digest", "seconds")},
            }


def token_digests(path: Path) -> TokenDigests | None:
    """They are in the log's first line. None if there is no such line."""
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        return TokenDigests.model_validate_json(file.readline())
    return None


@dataclass(frozen=True)
class LatestLosses:
    """A loss is None until it has been logged, and if it was not finite."""

    step: int = 0
    train_loss: Number = None
    val_loss: Number = None
    val_step: int | None = None

    def as_curve(self) -> dict[int, float]:
        return {} if self.val_step is None or self.val_loss is None else {self.val_step: self.val_loss}


class GrowingLog:
    """Reads no more than it must of a log that is still being written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._curve: dict[int, float] = {}
        self._read_at: tuple[int, int] | None = None  # The file's size and time when `curve` last read it.

    def latest(self) -> LatestLosses:
        """Reads back from the end of the file, as far as the last validation."""
        with parsing(self.path), self.path.open("rb") if self.path.exists() else io.BytesIO() as file:
            size, wanted = file.seek(0, os.SEEK_END), TAIL_BYTES
            while True:
                if start := file.seek(max(0, size - wanted)):
                    file.readline()
                tail = Metrics(self.path, file.read())
                if validations := tail.validations():
                    last, validation = tail.lines()[-1], validations[-1]
                    losses = last.get("train_loss"), validation["val_loss"]
                    return LatestLosses(last["step"], *losses, val_step=validation["step"])
                if not start:
                    return LatestLosses()
                wanted *= 8

    def curve(self) -> dict[int, float]:
        """The finite validation losses by step."""
        status = self.path.stat() if self.path.exists() else None
        if (now := status and (status.st_size, status.st_mtime_ns)) != self._read_at:
            losses = {line["step"]: line["val_loss"] for line in Metrics.read(self.path).validations()}
            self._curve = {step: loss for step, loss in losses.items() if loss is not None}
            self._read_at = now
        return self._curve


class MetricsWriter:
    def __init__(self, path: Path, length: int, step: int) -> None:
        """Cuts the file to the `length` that it had at the checkpoint of this step, which the run resumes from."""
        self.path = path
        path.touch()
        kept = Metrics(path, path.read_bytes()[:length])
        if len(kept.content) < length or (step and not kept.has_every_step(step)):
            raise Damaged(
                f"{path} has lost lines since the checkpoint: restore it from a copy, or move {path.parent} "
                "out of the output folder to train the run from the start"
            )
        os.truncate(path, length)
        self.file = path.open("a", buffering=1)

    def append(self, line: Line, digests: Mapping[str, str]) -> None:
        """With the digests, the log shows what the run trained on even if its other records are lost."""
        opening = {**digests, "format": FORMAT} if line["step"] == 0 else {}
        confirm()
        with naming(self.path):
            self.file.write(json.dumps(finite({**line, **opening})) + "\n")

    def sync(self) -> int:
        """Flushes the file to the disk, and returns its length."""
        with naming(self.path):
            os.fsync(self.file.fileno())
        return self.file.tell()

    def close(self) -> None:
        with naming(self.path):
            self.file.close()
