"""A local worker process. It runs the tasks that arrive on standard input, and dies with its parent."""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress

from slurm.job import Interrupted, Job
from slurm.secrets import RedactingStream, redacted


def _receive(inbox: queue.SimpleQueue[tuple[bytes, str]]) -> None:
    try:
        while True:
            inbox.put(pickle.load(sys.stdin.buffer))
    finally:
        # The pipe closes however the parent ends, SIGKILL included, and on any POSIX system.
        os._exit(0)


def _attempt(call: Callable[[Job], object], job: Job) -> str:
    try:
        call(job)
    except Interrupted:
        return "interrupted"
    except Exception as error:
        with suppress(OSError):  # on a full disk, only the reply can still carry the cause
            traceback.print_exc()
        return f"failed {redacted(' '.join(str(error).split())) or type(error).__name__}"
    return "finished"


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    job = Job(cpus=int(sys.argv[1]))
    job.catch_signals()
    sys.stdout, sys.stderr = RedactingStream(1), RedactingStream(2)
    replies = os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
    inbox: queue.SimpleQueue[tuple[bytes, str]] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(inbox,), daemon=True).start()
    while True:
        call, log = inbox.get()
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.close(descriptor)
        print(_attempt(pickle.loads(call), job), file=replies)


if __name__ == "__main__":
    main()
