"""Reads the losses in a run's `metrics.jsonl` quickly, also while the run trains.

A full-size run has 30,000 lines, and only one in a hundred is a validation, so the others are not parsed.
"""

import io
import json
import math
import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from harness.runs.metrics_log import validation_lines
from harness.storage import parsing

# This holds the 100 steps between two validations of the paper's protocol.
TAIL_BYTES = 1 << 14


def whole_lines(content: bytes) -> bytes:
    """Leaves out a last line that is still being written."""
    return content[: content.rfind(b"\n") + 1]


@dataclass(frozen=True)
class LatestLosses:
    """A loss is None until it has been logged, and if it was not finite."""

    step: int = 0
    train_loss: float | None = None
    val_loss: float | None = None
    val_step: int | None = None


class LossLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._curve: dict[int, float] = {}
        # How many bytes `curve` has read, and the last of them.
        self._length, self._ending = 0, b""

    def latest(self) -> LatestLosses:
        """Reads back from the end of the file, as far as the last validation."""
        with self._opened() as file:
            size, wanted = file.seek(0, os.SEEK_END), TAIL_BYTES
            while True:
                start = file.seek(max(0, size - wanted))
                if start:
                    file.readline()
                lines = whole_lines(file.read())
                if validations := validation_lines(lines):
                    last, validation = json.loads(lines.splitlines()[-1]), validations[-1]
                    losses = last.get("train_loss"), validation["val_loss"]
                    return LatestLosses(last["step"], *losses, val_step=validation["step"])
                if not start:
                    return LatestLosses()
                wanted *= 8

    def val_loss_at(self, step: int) -> float | None:
        """The lines are in the order of their steps, so a binary search finds one without reading the rest."""
        with self._opened() as file:

            def line_after(offset: int) -> dict[str, Any]:
                if file.seek(offset):
                    file.readline()
                line = file.readline()
                return dict(json.loads(line)) if line.endswith(b"\n") else {"step": math.inf}

            offsets = range(file.seek(0, os.SEEK_END))
            line = line_after(bisect_left(offsets, step, key=lambda offset: line_after(offset)["step"]))
            return line.get("val_loss") if line["step"] == step else None

    def curve(self) -> dict[int, float]:
        """The finite validation losses by step. A later call reads only the lines that were added since."""
        with self._opened() as file:
            file.seek(self._length - len(self._ending))
            if (
                file.read(len(self._ending)) != self._ending
            ):  # A resumed run has cut the file to its checkpoint.
                self._curve, self._length, self._ending = {}, file.seek(0), b""
            added = whole_lines(file.read())
            losses = {line["step"]: line["val_loss"] for line in validation_lines(added)}
        self._curve |= {step: loss for step, loss in losses.items() if loss is not None}
        self._length += len(added)
        self._ending = (self._ending + added[-TAIL_BYTES:])[-TAIL_BYTES:]
        return self._curve

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        """A run that has not started has no file, and reads as an empty one."""
        with parsing(self.path), self.path.open("rb") if self.path.exists() else io.BytesIO() as file:
            yield file
