"""A lock that holds across nodes on any shared file system, and that a dead holder never blocks for long.

The holder takes three things, because each covers a gap in the others:

- `flock` on the lock file. On GPFS it holds within one node only.
- A POSIX lock on a second file, which spans nodes on GPFS. On NFS the two kinds would collide on one file.
- A lease: a file that names the holder, and that the holder keeps touching. It works where no lock spans nodes,
  as on Lustre with `localflock`.
"""

import errno
import fcntl
import glob
import os
import random
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from slurm.job import Job, NodeFault

RENEW_SECONDS = 5
LEASE_SECONDS = 90
# A requeued job may start before a dead node's lease has run out, or before NFS has freed its lock.
PATIENCE_SECONDS = {"local": 2, "cluster": LEASE_SECONDS + 30}


class Busy(Exception):
    """Another process holds the lock."""


def _is_granted(take: Callable[[IO[str], int], None], file: IO[str], mode: int = fcntl.LOCK_EX) -> bool:
    """A file system without this kind of lock grants it, which leaves the decision to the lease."""
    try:
        take(file, mode | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def _posix_file(lock: Path) -> Path:
    return lock.with_name(f"{lock.name}.posix")


def _leases(lock: Path) -> list[Path]:
    return list(lock.parent.glob(f"{glob.escape(lock.name)}.lease-*"))


def _has_died(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    with suppress(OSError):  # A process that nobody has waited for yet is dead too.
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    return False


def _is_current(lease: Path) -> bool:
    pid, _, host = lease.name.rpartition(".lease-")[2].partition("@")
    if host == socket.gethostname() and pid.isdigit() and _has_died(int(pid)):
        return False
    try:
        return time.time() - lease.stat().st_mtime < LEASE_SECONDS
    except FileNotFoundError:
        return False


class _Lease:
    def __init__(self, lock: Path, file: IO[str]) -> None:
        self.lock, self.file, self.renewed = lock, file, time.monotonic()

    def renew(self) -> None:
        """Ends this process if another one has taken over, which can happen only after a long freeze."""
        if time.monotonic() - self.renewed < RENEW_SECONDS:
            return
        try:
            os.utime(self.file.fileno(), (time.time(), time.time()))
            was_removed = os.fstat(self.file.fileno()).st_nlink == 0
        except OSError as error:
            was_removed = error.errno in (errno.ESTALE, errno.ENOENT)
        if was_removed:
            print(f"error: {self.lock} was deleted, or taken over by another process", file=sys.stderr)
            os._exit(1)
        self.renewed = time.monotonic()

    def renew_until(self, released: threading.Event) -> None:
        while not released.wait(RENEW_SECONDS):
            self.renew()


_held: set[_Lease] = set()


def confirm() -> None:
    """Call this before writing to what a lock guards, so that a process that wakes from a freeze does no harm."""
    for lease in tuple(_held):
        lease.renew()


@contextmanager
def _leased(lock: Path) -> Iterator[None]:
    """Each contender writes its lease before it looks for others, so two of them cannot both see none."""
    own = lock.with_name(f"{lock.name}.lease-{os.getpid()}@{socket.gethostname()}")
    with ExitStack() as stack:
        lease = _Lease(lock, stack.enter_context(own.open("w")))
        stack.callback(own.unlink, missing_ok=True)
        for other in set(_leases(lock)) - {own}:
            if _is_current(other):
                raise Busy(lock)
            other.unlink(missing_ok=True)
        released = threading.Event()
        renewing = threading.Thread(target=lease.renew_until, args=(released,), daemon=True)
        renewing.start()
        _held.add(lease)
        try:
            yield
        finally:
            _held.remove(lease)
            released.set()
            renewing.join()


@contextmanager
def locked(lock: Path, patience: float = float("inf")) -> Iterator[None]:
    """Raises Busy after `patience` seconds."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + patience
    while True:
        with ExitStack() as stack:
            try:
                for take, path in [(fcntl.flock, lock), (fcntl.lockf, _posix_file(lock))]:
                    if not _is_granted(take, stack.enter_context(path.open("a"))):
                        raise Busy(lock)
                stack.enter_context(_leased(lock))
            except Busy:
                if time.monotonic() > deadline:
                    raise
            else:
                yield
                return
        time.sleep(random.uniform(0.02, 0.2))  # Contenders that gave way to each other must not meet again.


def is_locked(lock: Path) -> bool:
    """It leaves the POSIX lock alone, since closing that file would free this process's own lock on it."""
    with suppress(FileNotFoundError), lock.open() as file:
        if not _is_granted(fcntl.flock, file, fcntl.LOCK_SH):
            return True
    return any(map(_is_current, _leases(lock)))


def parts_seen_held(lock: Path) -> list[str]:
    """Which of the three parts keep this process out, while a process on another host holds the lock."""
    with lock.open("a") as first, _posix_file(lock).open("a") as second:
        seen = {
            "flock": not _is_granted(fcntl.flock, first),
            "POSIX lock": not _is_granted(fcntl.lockf, second),
            "lease": any(map(_is_current, _leases(lock))),
        }
    return [part for part, is_held in seen.items() if is_held]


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
