"""The functions that a local worker or a SLURM job runs to tokenise, train and report.

Each is safe to call again, and imports torch or pandas only when it is called.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness.data import preparation
from harness.data.corpus import Corpus
from harness.data.tokens import TokenFiles
from harness.rules import RuleRegistry
from harness.runs import snapshot
from harness.runs.attempt_log import AttemptLog
from harness.runs.folder import RunFolder
from harness.runs.migrate import recognise_plugins
from harness.runs.output import Output
from harness.spec import ExecSettings
from slurm.job import Job
from slurm.locks import try_lock


def prepare(job: Job, *, corpus: Corpus) -> None:
    def saved(_: object) -> None:
        job.saved_progress()
        job.stop_if_requested()

    preparation.prepare(corpus, job.cpus, saved)


def train(job: Job, *, folder: str, tokens: str, options: dict[str, Any], budget: float | None) -> None:
    run, asked, code = RunFolder(Path(folder)), ExecSettings(**options), snapshot.own_snapshot()
    output = Output(run.path.parent.parent)
    with ExitStack() as stack:
        # Rank 0 decides whether there is anything to do. With one rank, it finds that out without torch.
        attempt_log = None
        if job.rank == 0:
            has_lock = stack.enter_context(try_lock(job, run.lock))
            if has_lock and not run.finished and output.gpu_hours_left_for(run, budget) > 0:
                attempt_log = AttemptLog(run, job, code.name, budget)
                stack.enter_context(attempt_log.recording())
        if attempt_log is None and job.ranks == 1:
            return
        from harness.training.attempt import attempt
        from harness.training.ranks import joined

        with joined(job, asked.device or "cpu") as ranks:
            if ranks.broadcast(attempt_log is not None):
                registry = RuleRegistry(snapshot.plugins_in(code))
                recognise_plugins(registry, output.path)
                attempt(job, ranks, run, attempt_log, TokenFiles(Path(tokens)), asked, registry)


def report(job: Job, *, out: str) -> None:
    from harness.reporting.report import refresh_report

    # A container may have no squeue, and the run folders hold everything that a report needs.
    print(refresh_report(Output(Path(out)), jobs={}))
