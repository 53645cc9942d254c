"""Keeps the record of a run's current attempt up to date, and tells the attempt when the budget is spent."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.records import Attempt, Outcome
from harness.storage import Damaged, naming
from slurm.job import Interrupted, Job, NodeFault
from slurm.locks import Busy, locked
from slurm.secrets import redacted

LOCAL_WRITE_SECONDS = 0.5
CLUSTER_WRITE_SECONDS = 2.0
BUDGET_CAUSE = "the budget of --max-gpu-hours is spent"


class AttemptLog:
    """Only the process that holds the run's lock may make one."""

    def __init__(self, run: RunFolder, job: Job, code: str, budget: float | None = None) -> None:
        self.run, self.job, self.budget = run, job, budget
        try:
            self.earlier, notices = run.stored_attempts(), []
        except Damaged as error:
            self.earlier, notices = [], [str(error)]
        saved = self.earlier[-1].saved_step if self.earlier else 0
        self.attempt = Attempt(job.name, code, job.ranks, from_step=saved, step=saved, saved_step=saved)
        self.attempt.notices = notices
        self.attempt.stalled_seconds = job.take_stalled_seconds()
        self._began = time.monotonic()
        self._next_write = self._next_budget_check = 0.0

    def _elapsed(self) -> float:
        return time.monotonic() - self._began - self.job.suspended_seconds()

    def require_folder(self) -> None:
        """Writing on after the folder was moved would split the run between the old place and the new one."""
        if not self.run.path.is_dir():
            raise InputError(
                f"{self.run.path} was moved or deleted during training: `reproduce` with the new place as "
                "--out resumes from the last checkpoint"
            )

    def write(self) -> None:
        self.require_folder()
        self.attempt.seconds = self._elapsed()
        self.run.write_attempts([*self.earlier, self.attempt])
        self.job.beat()
        interval = CLUSTER_WRITE_SECONDS if self.job.notes else LOCAL_WRITE_SECONDS
        self._next_write = time.monotonic() + interval

    def reached(self, step: int) -> None:
        self.attempt.step = step
        if step == self.attempt.from_step + 1:
            self.attempt.startup_seconds = self._elapsed()
        if time.monotonic() >= self._next_write:
            self.write()

    def saved(self, step: int) -> None:
        self.attempt.step = self.attempt.saved_step = step
        self.attempt.saved_seconds = self._elapsed()
        self.write()
        self.job.saved_progress()

    def notice(self, text: str) -> None:
        text = redacted(text)
        print(f"warning: {text}")
        self.attempt.notices.append(text)

    def budget_is_spent(self) -> bool:
        if self.budget is None or time.monotonic() < self._next_budget_check:
            return False
        self.write()
        hours_left = Output(self.run.path.parent.parent).gpu_hours_left_for(self.run, self.budget)
        # Many jobs read the same files, so wait until a hundred jobs like this one could have spent what is left.
        seconds = 3600 * hours_left / (100 * self.job.ranks)
        self._next_budget_check = time.monotonic() + min(60, max(0.2, seconds))
        return hours_left <= 0

    def end(self, outcome: Outcome, cause: str = "") -> None:
        self.attempt.outcome, self.attempt.cause = outcome, redacted(cause)
        self.write()

    def withdraw(self, notice: str) -> None:
        """Takes an attempt that trained nothing off the record, so that the result is not put down to it."""
        self.notice(notice)
        if not self.earlier:
            self.end("done")
            return
        self.earlier[-1].notices += self.attempt.notices
        self.run.write_attempts(self.earlier)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Records the start of the attempt, and its outcome if an exception ends it."""
        self.write()
        try:
            with naming(self.run.path):
                yield
        except Exception as error:
            outcome: Outcome = "interrupted" if isinstance(error, Interrupted | NodeFault) else "failed"
            explained = isinstance(error, InputError | OSError | Interrupted | NodeFault)
            cause = " ".join((str(error) if explained else f"{type(error).__name__}: {error}").split())
            # A full disk or a moved folder must not hide the first error.
            with suppress(OSError, InputError):
                self.end(outcome, cause)
            raise


def record_failure(run: RunFolder, code: str, cause: str) -> None:
    """Records a failure on behalf of a local worker that died, or could not write, before it did so itself."""
    with suppress(Busy), locked(run.lock, patience=1):
        attempts = run.attempts()
        if not attempts or attempts[-1].outcome is not None:
            saved = attempts[-1].saved_step if attempts else 0
            attempts.append(Attempt("local", code, from_step=saved, step=saved, saved_step=saved))
        attempts[-1].outcome, attempts[-1].cause = "failed", cause
        try:
            run.write_attempts(attempts)
        except OSError as error:
            raise InputError(
                f"{run.path} failed, as {cause}, and cannot be written to: {error.strerror}"
            ) from None
