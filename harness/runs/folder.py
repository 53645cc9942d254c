"""A run's folder, which holds all of the run's state. `docs/formats.md` describes each file."""

import json
import os
import socket
import time
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from harness.errors import InputError, invalid
from harness.spec import RunSpec
from harness.storage import is_locked, read_json, write_json

Outcome = Literal["done", "diverged", "interrupted", "failed"]


@dataclass
class Attempt:
    """One start of a run. An attempt without an outcome is still under way, or was killed.

    Add no field: the code of a paused run refuses unknown keys, also in other runs' files (docs/formats.md).
    """

    job: str
    code: str
    ranks: int = 1
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    started: float = field(default_factory=time.time)
    seconds: float = 0.0
    startup_seconds: float = 0.0  # until the end of its first step: imports, loading and compilation
    stalled_seconds: float = (
        0.0  # how long the job hung before this attempt; a hung attempt cannot record that
    )
    from_step: int = 0
    step: int = 0
    # The newest checkpoint's step, and the value of `seconds` when it was saved.
    saved_step: int = 0
    saved_seconds: float = 0.0
    outcome: Outcome | None = None
    cause: str = ""
    data_digest: str = ""
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    execution: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    @property
    def seconds_a_step(self) -> float | None:
        timed_steps = self.step - self.from_step - 1
        return (self.seconds - self.startup_seconds) / timed_steps if timed_steps > 0 else None

    @property
    def gpu_hours(self) -> float:
        """Each rank counts as one GPU even if it has none, so that a budget can be tried out anywhere."""
        return self.ranks * (self.seconds + self.stalled_seconds) / 3600


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = path / "lock"
        self.log = path / "log.txt"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"

    @cached_property
    def spec(self) -> RunSpec:
        path = self.path / "spec.json"
        if not path.exists():
            raise InputError(f"{self.path} is no run folder, as it has no spec.json: runs are in OUT/runs/")
        try:
            return RunSpec.model_validate(read_json(path)["spec"])
        except ValidationError as error:
            raise invalid(error, str(path)) from None

    def create(self, spec: RunSpec) -> None:
        if not (self.path / "spec.json").exists():
            write_json(self.path / "spec.json", {"id": spec.id, "spec": spec.stored()})

    @property
    def finished(self) -> bool:
        return (self.path / "result.json").exists()

    def gpu_hours(self) -> float:
        """What the run has cost in this output folder. A reused run's attempts were paid for elsewhere."""
        own = sum(attempt.gpu_hours for attempt in self.attempts())
        return float((self.result() or {}).get("gpu_hours_before_reuse", own))

    def discard_checkpoints(self) -> None:
        for path in self.checkpoints.glob("step-*"):
            path.unlink()

    @property
    def held(self) -> bool:
        return is_locked(self.lock)

    def result(self) -> dict[str, Any] | None:
        return read_json(self.path / "result.json") if self.finished else None

    def write_result(self, result: dict[str, Any]) -> None:
        write_json(self.path / "result.json", result)

    def weights(self, which: str) -> Path:
        """`which` is `best` or `final`."""
        return self.checkpoints / f"{which}.safetensors"

    def attempts(self) -> list[Attempt]:
        path = self.path / "attempts.json"
        return [Attempt(**attempt) for attempt in read_json(path)["attempts"]] if path.exists() else []

    def write_attempts(self, attempts: list[Attempt]) -> None:
        write_json(self.path / "attempts.json", {"attempts": [asdict(attempt) for attempt in attempts]})

    def data_digest(self) -> str | None:
        """The digest of the token files that the run was first started on."""
        return next((attempt.data_digest for attempt in self.attempts() if attempt.data_digest), None)

    def metric_lines(self) -> list[dict[str, Any]]:
        """Leaves out a last line that is still being written."""
        whole = self.metrics.read_bytes().rpartition(b"\n")[0] if self.metrics.exists() else b""
        try:
            return list(json.loads(b"[" + whole.replace(b"\n", b",") + b"]"))
        except ValueError:
            raise InputError(
                f"{self.metrics} is damaged: restore it, or delete its run to train it again"
            ) from None
