"""Keeps two jobs from doing the same work at once."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness.storage import Busy, locked
from slurm.job import Job, NodeFault

# A requeued job may start before NFS has freed the lock of a node that died, which takes about 90 s.
LOCK_PATIENCE_SECONDS = {"local": 2, "cluster": 120}


@contextmanager
def alone(job: Job, lock: Path) -> Iterator[bool]:
    """Holds the lock and yields True, or yields False if another process holds it.

    A cluster job raises NodeFault instead of yielding False, so that SLURM starts it again later.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(lock, LOCK_PATIENCE_SECONDS["cluster" if job.notes else "local"]))
            acquired = True
        except Busy:
            if job.notes:
                raise NodeFault(f"another process holds {lock}") from None
            acquired = False
        yield acquired
