"""Starting the command in the background, and waiting for what it does."""

import os
import subprocess
import time
from contextlib import contextmanager

import psutil

from tests.tiny import COMMAND, ROOT

# A rule that can be slowed down or broken from outside, without changing its numbers.
PACED_PLUGIN = ROOT / "tests" / "paced_rule.py"


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {condition.__code__}"
        time.sleep(0.05)
    return value


@contextmanager
def running(*args, env=None, log=os.devnull):
    """In a session of its own, as a shell would start it, and never left behind."""
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    with open(log, "w") as output:  # noqa: PTH123
        process = subprocess.Popen(
            [COMMAND, *map(str, args)], env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def alive(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_alive(process)]


def last_attempt(run, number=None):
    """The newest attempt once it has made a step; with `number`, only once it is at least that attempt."""
    attempts = run.attempts()
    ready = attempts and len(attempts) >= (number or 1) and attempts[-1].step > attempts[-1].from_step
    return attempts[-1] if ready else None
