"""A run's folder, which holds all of the run's state."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from harness.errors import InputError, validated
from harness.runs.metrics import token_digests
from harness.runs.records import (
    CHECKSUM_LENGTH,
    Attempt,
    Attempts,
    Probe,
    Removed,
    Result,
    TokenDigests,
    counted_attempts,
)
from harness.spec import RunSpec
from harness.storage import Damaged, parsing, read_json, write_json
from harness.terminal import warn
from slurm.locks import is_locked

WEIGHTS = ("best", "final")
# Only names of exactly this form are ours, so a copy that a user keeps beside them stays.
_CHECKPOINT = f"step-{9 * '[0-9]'}-{CHECKSUM_LENGTH * '[0-9a-f]'}"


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
        self.probe_file = path / "probe.json"
        self.result_file = path / "result.json"
        self.checksums_file = path / "checksums.json"
        self.removed_file = path / "removed.json"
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
        return validated(RunSpec, stored, str(self.spec_file))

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

    def is_held(self) -> bool:
        """Whether some process is training it."""
        return is_locked(self.lock)

    @property
    def finished(self) -> bool:
        with suppress(Damaged):
            return Result.read(self.result_file) is not None
        return False

    def result(self) -> Result | None:
        remedy = "the run counts as unfinished until `yuriibench reproduce` rebuilds that file"
        result = Result.read_or_warn(self.result_file, remedy)
        if result is None and self.has_lost_result():
            warn(f"{self.result_file} is missing: {remedy}")
        return result

    def has_lost_result(self) -> bool:
        ended = self.has_all_steps() or any(last.outcome == "diverged" for last in self.attempts()[-1:])
        # The process that holds the run may be writing the result right now, or may just have done so.
        return ended and not self.is_held() and not self.result_file.exists()

    def has_all_steps(self) -> bool:
        """Whether it was trained to the end, which shows even if the result has been lost."""
        return self.weights("final").exists() or any(attempt.outcome == "done" for attempt in self.attempts())

    def has_progress(self) -> bool:
        """Whether any training of it would be kept."""
        return self.result_file.exists() or any(self.checkpoints.glob("*.safetensors")) or self.is_held()

    def stored_attempts(self) -> list[Attempt]:
        """Like `attempts`, but it raises Damaged instead of warning."""
        # An attempt is recorded before it opens the log, so the log is looked at first.
        has_started = self.metrics.exists()
        with suppress(Damaged):
            if (stored := Attempts.read(self.attempts_file)) or not has_started:
                return stored.attempts if stored else []
        raise Damaged(
            f"{self.attempts_file} was lost or damaged, so the run's hours, code, hardware and execution "
            "options until then are unknown"
        )

    def attempts(self) -> list[Attempt]:
        try:
            return self.stored_attempts()
        except Damaged as error:
            warn(str(error))
            return []

    def write_attempts(self, attempts: list[Attempt]) -> None:
        Attempts(attempts=attempts).write(self.attempts_file)

    def probe(self) -> Probe | None:
        return Probe.read_or_warn(self.probe_file, "other code is checked against the run's log instead")

    def known_code(self) -> list[str]:
        """The source digests that are known to compute this run."""
        if probe := self.probe():
            return probe.code
        sources = {attempt.source for attempt in counted_attempts(self.attempts())}
        return list(sources) if len(sources) == 1 else []

    def gpu_hours(self) -> float:
        """What the run has cost in this output folder. A reused run's attempts were paid for elsewhere."""
        if (result := self.result()) and result.gpu_hours_before_reuse is not None:
            return result.gpu_hours_before_reuse
        return sum(attempt.gpu_hours for attempt in self.attempts())

    def token_digests(self) -> TokenDigests:
        """The result and the log's first line both name the token files, so either can be lost."""
        return self.result() or token_digests(self.metrics) or TokenDigests()

    def data_digest(self) -> str | None:
        """The digest of the token files that the run was first started on."""
        recorded = next((attempt.data_digest for attempt in self.attempts() if attempt.data_digest), None)
        return recorded or self.token_digests().data_digest or None

    def weights(self, which: str) -> Path:
        """`which` is `best` or `final`."""
        return self.checkpoints / f"{which}.safetensors"

    def removed(self) -> dict[str, str]:
        stored = Removed.read_or_warn(self.removed_file, "weights that were removed count as missing")
        return stored.files if stored else {}

    def record_removal(self, files: Iterable[Path], how: str) -> None:
        Removed(files={file.name: how for file in files} | self.removed()).write(self.removed_file)

    def newest_checkpoints(self) -> list[Path]:
        return sorted(self.checkpoints.glob(f"{_CHECKPOINT}.safetensors"), reverse=True)

    def discard_checkpoints(self) -> None:
        for path in [*self.newest_checkpoints(), *self.checkpoints.glob(f"{_CHECKPOINT}.damaged")]:
            path.unlink()
