"""A second host is played by a process with another host name, whose kernel locks reach no other process."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from slurm import locks
from slurm.locks import Busy, is_locked, locked, parts_seen_held
from tests.tiny import ROOT

ON_ANOTHER_HOST = """
import errno, fcntl, socket, sys, time
from pathlib import Path
from slurm import locks
lock, host, flock, *_ = Path(sys.argv[1]), *sys.argv[2:]
socket.gethostname = lambda: host
def unsupported(*_):
    raise OSError(errno.ENOSYS, "this file system has no flock")
fcntl.flock = {"spans nodes": fcntl.flock, "node-local": lambda *_: None, "none": unsupported}[flock]
locks.RENEW_SECONDS = 0.1
"""
HOLD = """
with locks.locked(lock):
    print("held", flush=True)
    sys.stdin.readline()
    locks.confirm()
    print("wrote", flush=True)
"""
COUNT = """
for _ in range(20):
    with locks.locked(lock):
        count = int(lock.with_name("count").read_text())
        time.sleep(0.002)
        lock.with_name("count").write_text(str(count + 1))
"""


def start(code, lock, host="node-2", flock="node-local"):
    command = [sys.executable, "-c", ON_ANOTHER_HOST + code, lock, host, flock]
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@contextmanager
def held(lock, **where):
    with start(HOLD, lock, **where) as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            yield holder
        finally:
            holder.kill()


def age_leases(lock):
    for lease in lock.parent.glob("lock.lease"):
        os.utime(lease, (0, time.time() - locks.LEASE_SECONDS))


@pytest.mark.parametrize(
    ("flock", "parts"), [("spans nodes", ["flock", "lease"]), ("node-local", ["lease"]), ("none", ["lease"])]
)
def test_a_holder_on_another_host_keeps_us_out_whichever_locks_span_nodes(flock, parts, tmp_path):
    with held(tmp_path / "lock", flock=flock):
        assert is_locked(tmp_path / "lock")
        assert parts_seen_held(tmp_path / "lock") == parts
        with pytest.raises(Busy), locked(tmp_path / "lock", patience=0):
            pass


def test_leases_alone_lose_no_update(tmp_path):
    (tmp_path / "count").write_text("0")
    for process in [start(COUNT, tmp_path / "lock", f"node-{number}") for number in range(4)]:
        process.communicate()
    assert (tmp_path / "count").read_text() == "80"


def test_a_dead_holder_on_this_host_blocks_nothing_and_one_elsewhere_only_for_its_lease(tmp_path):
    with held(tmp_path / "lock", host=os.uname().nodename):
        pass
    with locked(tmp_path / "lock", patience=0):
        assert is_locked(tmp_path / "lock")
    with held(tmp_path / "lock"):
        pass
    assert is_locked(tmp_path / "lock")
    age_leases(tmp_path / "lock")
    assert not is_locked(tmp_path / "lock")
    with locked(tmp_path / "lock", patience=0):
        pass


def test_an_older_releases_flock_keeps_us_out(tmp_path):
    with (tmp_path / "lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert is_locked(tmp_path / "lock")
        with pytest.raises(Busy), locked(tmp_path / "lock", patience=0):
            pass


def test_a_frozen_holder_that_was_replaced_writes_nothing_more(tmp_path):
    with held(tmp_path / "lock") as holder:
        holder.send_signal(signal.SIGSTOP)
        time.sleep(0.2)
        age_leases(tmp_path / "lock")
        with locked(tmp_path / "lock", patience=0):
            holder.send_signal(signal.SIGCONT)
            assert (holder.communicate("go\n")[0], holder.returncode) == ("", 1)
