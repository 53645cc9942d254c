"""A lock that holds across nodes on any shared file system, and that a dead holder never blocks for long.

The holder takes two of `filelock`'s locks. `flock` is exact, but on GPFS and on some Lustre mounts it holds within
one node only. A lease is a file that names the holder, who keeps touching it, so it spans nodes everywhere.
"""

import errno
import fcntl
import math
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from slurm.job import Job, NodeFault

RENEW_SECONDS = 5
LEASE_SECONDS = 90
# A requeued job may start before a dead node's lease has run out, or before NFS has freed its lock.
PATIENCE_SECONDS = {"local": 2, "cluster": LEASE_SECONDS + 30}
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# The leases of this process, each with its token and the time at which it was last seen to be ours.
_held: dict[Path, tuple[str, float]] = {}


class Busy(Exception):
    """Another process holds the lock."""


def _lease_of(lock: Path) -> Path:
    return lock.with_name(f"{lock.name}.lease")


def _is_leased(lock: Path, flock_is_free: bool) -> bool:
    """A holder that has stopped touching its lease has died, and so has one on this host that has no flock."""
    with suppress(FileNotFoundError):
        if time.time() - _lease_of(lock).stat().st_mtime < LEASE_SECONDS:
            from filelock import SoftFileLease

            owner = SoftFileLease(_lease_of(lock)).owner
            return not (flock_is_free and owner and owner.hostname.partition("?")[0] == socket.gethostname())
    return False


def _exit_for_losing(lease: Path) -> None:
    print(f"error: {lease} was deleted, or taken over by another process", file=sys.stderr)
    os._exit(1)


def confirm() -> None:
    """Call this before writing to what a lock guards, so that a process that wakes from a freeze does no harm."""
    for lease, (token, seen) in tuple(_held.items()):
        # A folder that was moved takes its lease along, and its writer says what has happened.
        if time.monotonic() - seen >= RENEW_SECONDS and lease.parent.exists():
            if not lease.exists() or token not in lease.read_text():
                _exit_for_losing(lease)
            _held[lease] = token, time.monotonic()


@contextmanager
def locked(lock: Path, patience: float = math.inf) -> Iterator[None]:
    """Raises Busy after `patience` seconds."""
    from filelock import FileLock, SoftFileLease, Timeout

    lock.parent.mkdir(parents=True, exist_ok=True)
    timeout, file = -1 if patience == math.inf else patience, _lease_of(lock)
    lease = SoftFileLease(
        file,
        timeout=timeout,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=RENEW_SECONDS,
        on_compromise=lambda _: _exit_for_losing(file),
    )
    with ExitStack() as stack:
        try:
            flock = FileLock(lock, timeout=timeout, fallback_to_soft=False)  # That fallback never expires.
            try:
                stack.enter_context(flock)
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
            # filelock would watch a lease for its whole duration, even one that ran out days ago.
            with suppress(FileNotFoundError):
                touched = file.stat().st_mtime_ns
                if not _is_leased(lock, flock.is_locked) and file.stat().st_mtime_ns == touched:
                    file.unlink()
            stack.enter_context(lease)
        except Timeout:
            raise Busy(lock) from None
        _held[file] = str(lease.token), time.monotonic()
        stack.callback(_held.pop, file)
        yield


def parts_seen_held(lock: Path) -> list[str]:
    """Which of the two parts keep this process out. It writes nothing, so it suits a read-only folder."""
    failure = None
    try:
        with lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        failure = error.errno
    seen = {"flock": failure == errno.EAGAIN, "lease": _is_leased(lock, failure in (None, errno.ENOENT))}
    return [part for part, is_held in seen.items() if is_held]


def is_locked(lock: Path) -> bool:
    return bool(parts_seen_held(lock))


@contextmanager
def try_lock(job: Job, lock: Path) -> Iterator[bool]:
    """Holds the lock and yields True, or yields False if another process holds it.

    A cluster job raises NodeFault instead of yielding False, so that SLURM starts it again later.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(lock, PATIENCE_SECONDS["cluster" if job.notes else "local"]))
            acquired = True
        except Busy:
            if job.notes:
                raise NodeFault(f"another process holds {lock}") from None
            acquired = False
        yield acquired
