"""Keeps a run's record of its current attempt up to date, and watches the budget."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from harness.errors import InputError
from harness.runs.folder import Attempt, Outcome, RunFolder
from harness.runs.output import Output
from harness.storage import Busy, locked
from slurm.job import Interrupted, Job, NodeFault

LOCAL_WRITE_SECONDS = 0.5
CLUSTER_WRITE_SECONDS = 2.0
BUDGET_CAUSE = "the budget of --max-gpu-hours is spent"


class AttemptLog:
    """Only the holder of the run's lock has one."""

    def __init__(self, run: RunFolder, job: Job, code: str, budget: float | None = None) -> None:
        self.run, self.job, self.budget = run, job, budget
        self.earlier = run.attempts()
        saved = self.earlier[-1].saved_step if self.earlier else 0
        self.attempt = Attempt(job.name, code, job.ranks, from_step=saved, step=saved, saved_step=saved)
        self.attempt.stalled_seconds = job.take_stalled_seconds()
        self._began = time.monotonic()
        self._next_write = self._next_count = 0.0

    def write(self) -> None:
        self.attempt.seconds = time.monotonic() - self._began
        self.run.write_attempts([*self.earlier, self.attempt])
        self.job.beat()
        self._next_write = time.monotonic() + (
            CLUSTER_WRITE_SECONDS if self.job.notes else LOCAL_WRITE_SECONDS
        )

    def reached(self, step: int) -> None:
        self.attempt.step = step
        if step == self.attempt.from_step + 1:
            self.attempt.startup_seconds = time.monotonic() - self._began
        if time.monotonic() >= self._next_write:
            self.write()

    def saved(self, step: int) -> None:
        self.attempt.step = self.attempt.saved_step = step
        self.attempt.saved_seconds = time.monotonic() - self._began
        self.write()
        self.job.saved_progress()

    def notice(self, text: str) -> None:
        print(f"warning: {text}")
        self.attempt.notices.append(text)

    def budget_is_spent(self) -> bool:
        if self.budget is None or time.monotonic() < self._next_count:
            return False
        self.write()
        hours_left = Output(self.run.path.parent.parent).gpu_hours_left(self.budget)
        # Soon enough even if a hundred jobs like this one draw on what is left.
        self._next_count = time.monotonic() + min(60, max(0.2, 3600 * hours_left / self.job.ranks / 100))
        return hours_left <= 0

    def end(self, outcome: Outcome, cause: str = "") -> None:
        self.attempt.outcome, self.attempt.cause = outcome, cause
        self.write()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Notes how the attempt ends, if that is by an exception."""
        self.write()
        try:
            yield
        except Exception as error:
            outcome: Outcome = "interrupted" if isinstance(error, Interrupted | NodeFault) else "failed"
            explained = isinstance(error, InputError | OSError | Interrupted | NodeFault)
            cause = " ".join((str(error) if explained else f"{type(error).__name__}: {error}").split())
            with suppress(OSError):  # a full disk must not hide the first error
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
