"""A run's folder, which holds all of the run's state. `docs/formats.md` describes each file."""

import hashlib
import os
import socket
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from harness.errors import InputError, invalid
from harness.runs import metrics_log
from harness.runs.damage import read_or_warn, warn
from harness.spec import RunSpec
from harness.storage import Damaged, digest_of, file_digest, parsing, read_json, write_json
from slurm.locks import is_locked

Outcome = Literal["done", "diverged", "interrupted", "failed"]
WEIGHTS = ("best", "final")
CHECKSUM_LENGTH = 16
# Only names of exactly this form are ours, so a copy that a user keeps beside them stays.
_CHECKPOINT = f"step-{9 * '[0-9]'}-{CHECKSUM_LENGTH * '[0-9a-f]'}"
# What the result of each status must hold.
_RESULT_KEYS = {
    "done": {"step", "best_step", "best_val_loss", "final_val_loss", "final_train_loss"},
    "diverged": {"step"},
}


class Contradiction(Damaged):
    """A run's result and its log give different losses."""


@dataclass
class Attempt:
    """One start of a run. An attempt without an outcome is still under way, or was killed."""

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


@dataclass(frozen=True)
class Probe:
    """What the code that trained a run computes on a narrow model. `training/probe.py` takes it."""

    code: list[str]  # The source digests that are known to compute the same.
    training: dict[str, list[float | None]]  # By rule.
    forward: float | None


def counted_attempts(attempts: list[Attempt]) -> list[Attempt]:
    """An earlier attempt that saved no checkpoint had no effect on the result."""
    return [attempt for attempt in attempts[:-1] if attempt.saved_step > attempt.from_step] + attempts[-1:]


def checksum(path: Path) -> str:
    return file_digest(path)[:CHECKSUM_LENGTH]


def checkpoint_is_whole(path: Path) -> bool:
    """A checkpoint is `step-STEP-CHECKSUM.safetensors`, so that one rename publishes it with its checksum."""
    return path.stem.endswith(f"-{checksum(path)}")


def result_checksum(result: dict[str, Any]) -> str:
    """Reusing a run adds its cost to the result, so the cost is left out."""
    return digest_of(result | {"gpu_hours_before_reuse": None}, CHECKSUM_LENGTH)


def _by_file_name(path: Path, key: str, consequence: str) -> dict[str, str]:
    table = (read_or_warn(path, consequence) or {}).get(key)
    return table if isinstance(table, dict) else {}


class RunFolder:
    """Reading never changes the folder. A lost record gives a warning, and the next `reproduce` rebuilds it."""

    def __init__(self, path: Path, spec: RunSpec | None = None) -> None:
        self.path = path
        self.lock = path / "lock"
        self.log = path / "log.txt"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.spec_file = path / "spec.json"
        self.attempts_file = path / "attempts.json"
        self.result_file = path / "result.json"
        self.checksums_file = path / "checksums.json"
        self.removed_file = path / "removed.json"
        self.probe_file = path / "probe.json"
        self._listed_spec = spec

    @cached_property
    def spec(self) -> RunSpec:
        return self._listed_spec or self.stored_spec()

    def stored_spec(self) -> RunSpec:
        remedy = "`yuriibench reproduce` writes it again, and retrains nothing"
        try:
            with parsing(self.spec_file):
                stored = read_json(self.spec_file)["spec"]
        except (FileNotFoundError, NotADirectoryError):
            if self.attempts_file.exists():
                raise Damaged(f"{self.spec_file} is missing: {remedy}") from None
            raise InputError(
                f"{self.path} is no run folder, as it has no spec.json: runs are in OUT/runs/"
            ) from None
        except Damaged:
            raise Damaged(f"{self.spec_file} is damaged: {remedy}") from None
        try:
            return RunSpec.model_validate(stored)
        except ValidationError as error:
            raise invalid(error, str(self.spec_file)) from None

    def create(self, spec: RunSpec) -> None:
        """Writes the spec if the folder lacks it. Damaged records are set aside."""
        for file in (self.spec_file, self.attempts_file, self.result_file):
            with suppress(FileNotFoundError):
                try:
                    read_json(file)
                    # A job trains what this file says, so an edit would go into the tables under the wrong id.
                    if file == self.spec_file and self.stored_spec().id != spec.id:
                        raise Damaged(file)
                except Damaged:
                    warn(f"{file} is damaged, and was renamed to {file.stem}.damaged")
                    file.replace(file.with_suffix(".damaged"))
        if not self.spec_file.exists():
            write_json(self.spec_file, {"id": spec.id, "spec": spec.stored()})

    @property
    def held(self) -> bool:
        return is_locked(self.lock)

    @property
    def finished(self) -> bool:
        return self.result() is not None

    def stored_result(self) -> dict[str, Any] | None:
        """Like `result`, but it raises Damaged instead of warning."""
        if not self.result_file.exists():
            return None
        result = read_json(self.result_file)
        with parsing(self.result_file):
            if not _RESULT_KEYS[result["status"]] <= result.keys():
                raise ValueError
        return result

    def result(self) -> dict[str, Any] | None:
        remedy = "the run counts as unfinished until `yuriibench reproduce` rebuilds that file"
        try:
            result = self.stored_result()
        except Damaged:
            warn(f"{self.result_file} is damaged: {remedy}")
            return None
        if result is None and self.lost_result:
            warn(f"{self.result_file} is missing: {remedy}")
        return result

    @property
    def lost_result(self) -> bool:
        ended = self.trained_to_the_end or any(last.outcome == "diverged" for last in self.attempts()[-1:])
        # The process that holds the run may be writing the result right now, or may just have done so.
        return ended and not self.held and not self.result_file.exists()

    @property
    def trained_to_the_end(self) -> bool:
        """Whether all steps were made, which shows even if the result has been lost."""
        return self.weights("final").exists() or any(attempt.outcome == "done" for attempt in self.attempts())

    def write_result(self, result: dict[str, Any]) -> None:
        write_json(self.result_file, result)

    def stored_attempts(self) -> list[Attempt]:
        """Like `attempts`, but it raises Damaged instead of warning."""
        # An attempt is recorded before it opens the log, so the log is looked at first.
        has_started = self.metrics.exists()
        if not self.attempts_file.exists():
            if has_started:
                raise Damaged(f"{self.attempts_file} is missing")
            return []
        with parsing(self.attempts_file):
            return [Attempt(**attempt) for attempt in read_json(self.attempts_file)["attempts"]]

    def attempts(self) -> list[Attempt]:
        try:
            return self.stored_attempts()
        except Damaged:
            warn(self.attempts_lost)
            return []

    @property
    def attempts_lost(self) -> str:
        return (
            f"{self.attempts_file} was lost or damaged, so the run's hours, code, hardware and execution "
            "options until then are unknown"
        )

    def write_attempts(self, attempts: list[Attempt]) -> None:
        write_json(self.attempts_file, {"attempts": [asdict(attempt) for attempt in attempts]})

    @property
    def has_progress(self) -> bool:
        """Whether any training of it would be kept."""
        return self.result_file.exists() or any(self.checkpoints.glob("*.safetensors")) or self.held

    def probe(self) -> Probe | None:
        try:
            with parsing(self.probe_file):
                return Probe(**read_json(self.probe_file))
        except FileNotFoundError:
            return None
        except Damaged:
            warn(f"{self.probe_file} is damaged, so other code is checked against the run's log instead")
            return None

    def write_probe(self, probe: Probe) -> None:
        write_json(self.probe_file, asdict(probe))

    def known_code(self) -> list[str]:
        """The source digests that are known to compute this run."""
        if probe := self.probe():
            return probe.code
        sources = {attempt.code.partition("+")[0] for attempt in counted_attempts(self.attempts())}
        return list(sources) if len(sources) == 1 else []

    def gpu_hours(self) -> float:
        """What the run has cost in this output folder. A reused run's attempts were paid for elsewhere."""
        own = sum(attempt.gpu_hours for attempt in self.attempts())
        return float((self.result() or {}).get("gpu_hours_before_reuse", own))

    def _data_record(self) -> dict[str, Any]:
        """The result and the log's first line both name the token files, so either can be lost."""
        return self.result() or metrics_log.first_line(self.metrics)

    def data_digest(self) -> str | None:
        """The digest of the token files that the run was first started on."""
        recorded = next((attempt.data_digest for attempt in self.attempts() if attempt.data_digest), None)
        return recorded or self._data_record().get("data_digest")

    def split_digests(self) -> dict[str, str]:
        """The digests of the train and validation tokens. Earlier releases did not record them."""
        record = self._data_record()
        return {split: record[key] for split in ("train", "validation") if (key := f"{split}_data") in record}

    def metric_bytes(self) -> bytes:
        return self.metrics.read_bytes() if self.metrics.exists() else b""

    def metric_lines(self) -> list[dict[str, Any]]:
        """Leaves out a last line that is still being written."""
        with parsing(self.metrics):
            return metrics_log.all_lines(self.metric_bytes())

    def checked_metric_bytes(self) -> bytes:
        """The content of the log. Raises Damaged if it cannot be trusted."""
        # The log is read last, as it grows before the other files do. On a network disk it can still lag
        # behind them while the run trains.
        result = self.result()
        attempts = [] if result or self.held else self.attempts()
        last_step = result["step"] if result else attempts[-1].saved_step if attempts else 0
        content = self.metric_bytes()
        if last_step and not metrics_log.has_every_step(content, last_step):
            fault = "has lost lines" if self.metrics.exists() else "is missing"
            raise Damaged(f"{self.metrics} {fault}: restore it from a copy")
        if result is None:
            return content
        expected = self.checksums().get(self.metrics.name)
        if expected and expected != hashlib.sha256(content).hexdigest()[:CHECKSUM_LENGTH]:
            raise Damaged(f"{self.metrics} has changed since the run finished: restore it from a copy")
        with parsing(self.metrics):
            logged = metrics_log.summary(content) if result["status"] == "done" else {}
        for key, value in logged.items():
            if result.get(key) != value:
                raise Contradiction(
                    f"{self.result_file} has {key} {result.get(key)}, but {self.metrics.name} gives {value}"
                )
        return content

    def write_checksums(self, result: dict[str, Any], keep: Mapping[str, str] | None = None) -> None:
        """They have a file of their own, since the log's depends on timings and the result is reproducible."""
        files = [file for file in (self.metrics, *map(self.weights, WEIGHTS)) if file.exists()]
        sums = keep or {file.name: checksum(file) for file in files}
        write_json(self.checksums_file, {"sha256": {**sums, self.result_file.name: result_checksum(result)}})

    def checksums(self) -> dict[str, str]:
        """The checksums of a finished run's files, by file name. Earlier releases did not record them."""
        return _by_file_name(self.checksums_file, "sha256", "the run's files cannot be checked against it")

    @property
    def lost_checksums(self) -> bool:
        """The releases that record checksums are those that record the digest of each split."""
        return not self.checksums() and "train_data" in (self.result() or {})

    def weights(self, which: str) -> Path:
        """`which` is `best` or `final`."""
        return self.checkpoints / f"{which}.safetensors"

    def checked_weights(self, which: str) -> Path:
        """The file of these weights. Raises Damaged if it should be there and is not, or has changed."""
        path, expected = self.weights(which), self.checksums().get(self.weights(which).name)
        remedy = "restore it from a copy, or train the run again in another --out. Its losses still stand"
        if path.exists():
            if expected and checksum(path) != expected:
                raise Damaged(f"{path} is damaged, as its checksum has changed: {remedy}")
            if self.lost_checksums:
                warn(f"{self.checksums_file} is missing or damaged, so {path.name} cannot be checked")
            return path
        result = self.result()
        if result is None:
            reason = "is unfinished (--weights latest reads its newest checkpoint)"
        elif result["status"] != "done":
            reason = "diverged"
        elif not (reason := self.removed().get(path.name, "")):
            if expected or self.lost_checksums:
                raise Damaged(f"{path} is missing: {remedy}")
            raise InputError(f"{path} is missing, and `clean` of an earlier release may have removed it")
        raise InputError(f"{self.path} has no {which} weights: it {reason}")

    def removed(self) -> dict[str, str]:
        """The files that were removed on purpose, each with the words that say how."""
        return _by_file_name(self.removed_file, "files", "weights that were removed count as missing")

    def record_removal(self, files: Iterable[Path], how: str) -> None:
        write_json(self.removed_file, {"files": {file.name: how for file in files} | self.removed()})

    def newest_checkpoints(self) -> list[Path]:
        return sorted(self.checkpoints.glob(f"{_CHECKPOINT}.safetensors"), reverse=True)

    def discard_checkpoints(self) -> None:
        for path in [*self.newest_checkpoints(), *self.checkpoints.glob(f"{_CHECKPOINT}.damaged")]:
            path.unlink()
