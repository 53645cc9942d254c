"""The records that a run's folder stores, and the one way to read and write them. `docs/formats.md` has each file."""

import os
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from harness.runs import migrate
from harness.storage import Damaged, digest_of, json_bytes, parsing, read_versioned, write_bytes
from harness.terminal import warn

Outcome = Literal["done", "diverged", "interrupted", "failed"]
CHECKSUM_LENGTH = 16
# JSON has no NaN or infinity, so a number that was not finite is stored as null.
Number = float | None
# `baselines/kernels.py` has formulas for eager float32 on a CPU, others for compiled code, and plain ones for the rest.
Formulas = Literal["cpu", "plain", "compiled"]


class Record(BaseModel):
    """The content of one JSON file, always in today's format."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Returns None if the file does not exist, and raises Damaged if it is not such a record."""
        try:
            content, version = read_versioned(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        with parsing(path):
            return cls.model_validate(migrate.upgraded(path, content, version))

    @classmethod
    def read_or_warn(cls, path: Path, consequence: str) -> Self | None:
        """A damaged file counts as absent, so that one file cannot stop a whole command."""
        try:
            return cls.read(path)
        except Damaged:
            warn(f"{path} is damaged: {consequence}")
            return None

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    def as_bytes(self) -> bytes:
        return json_bytes(self.stored())

    def write(self, path: Path) -> None:
        write_bytes(path, self.as_bytes())


@dataclass
class Attempt:
    """One start of a run. An attempt without an outcome is still under way, or was killed."""

    job: str
    code: str  # The name of its snapshot.
    ranks: int = 1
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    started: float = field(default_factory=time.time)
    seconds: float = 0.0
    # The time until the end of its first step, which goes to imports, loading and compilation.
    startup_seconds: float = 0.0
    # How long the job hung before this attempt. A hung attempt cannot record that itself.
    stalled_seconds: float = 0.0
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
    trunk_of: str = ""  # The id of the run that made this attempt, if this one only started from its trunk.

    @property
    def source(self) -> str:
        """The digest of its code, without the plugins."""
        return self.code.partition("+")[0]

    @property
    def seconds_a_step(self) -> float | None:
        timed_steps = self.step - self.from_step - 1
        return (self.seconds - self.startup_seconds) / timed_steps if timed_steps > 0 else None

    @property
    def gpu_hours(self) -> float:
        """Each rank counts as one GPU even if it has none, so that a budget can be tried out anywhere."""
        return self.ranks * (self.seconds + self.stalled_seconds) / 3600


class Attempts(Record):
    attempts: list[Attempt]


def counted_attempts(attempts: list[Attempt]) -> list[Attempt]:
    """An earlier attempt that saved no checkpoint had no effect on the result."""
    return [attempt for attempt in attempts[:-1] if attempt.saved_step > attempt.from_step] + attempts[-1:]


class TokenDigests(Record):
    """The token files that a run trains on. A digest is empty if it was not recorded."""

    data_digest: str = ""
    train_data: str = ""
    validation_data: str = ""


class Result(TokenDigests):
    """It is written last, so it marks a finished run. A diverged run has a cause, and none of the measurements."""

    id: str = ""
    status: Literal["done", "diverged"]
    step: int
    cause: str = ""
    complete_data: bool = True  # Whether it trained on the whole of one of the paper's data sets.
    train_tokens: int | None = None
    validation_tokens: int | None = None
    best_step: int | None = None
    best_val_loss: Number = None
    final_val_loss: Number = None
    final_train_loss: Number = None
    batch_digest: str | None = None
    seconds: float | None = None
    scalars: list[dict[str, Number]] = []  # By layer.
    energies: list[dict[str, Number]] = []  # Before the first block, and after each one.
    gpu_hours_before_reuse: float | None = None
    has_checksums: bool = True

    @model_validator(mode="after")
    def _has_its_losses(self) -> Self:
        measured = (self.best_step, self.best_val_loss, self.final_val_loss, self.final_train_loss)
        if self.status == "done" and None in measured:
            raise ValueError("a finished run has losses")
        return self

    def checksum(self) -> str:
        """Reusing a run adds its cost to the result, so the cost is left out."""
        return digest_of(self.stored() | {"gpu_hours_before_reuse": None}, CHECKSUM_LENGTH)


class Checksums(Record):
    """They have a file of their own, since the log's depends on timings and the result is reproducible."""

    sha256: dict[str, str]  # By file name.


class Removed(Record):
    files: dict[str, str]  # The files that were removed on purpose, each with the words that say how.


class Probe(Record):
    """What the code that trained a run computes in a few steps. `training/probe.py` takes it."""

    code: list[str]  # The source digests that are known to compute the same.
    training: dict[str, list[Number]]  # By rule.
    forward: Number
    # One layer of the run's own size, late in the run, by each kind of formulas that the run has trained with.
    full_size: dict[Formulas, list[Number]] = {}
    # Whether the releases that stored no probe trained or validated this plugin's rule otherwise.
    unlike_releases: bool = False
