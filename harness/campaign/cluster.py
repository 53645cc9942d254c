"""Queues tokenising → training → evaluation → report as one chain, and follows it."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from harness import jobs
from harness.campaign.progress import Progress
from harness.campaign.site import Site
from harness.campaign.work import Work
from harness.data.corpus import Corpus
from harness.runs.output import Output
from harness.storage import locked
from harness.terminal import say
from slurm.commands import SlurmError
from slurm.job import Task
from slurm.ledger import Submitted
from slurm.profile import Resources

REPORT_KEY = "report/all"
LONGEST_POLL_SECONDS = 30


class Chain:
    """What is already in the queue is attached to, not queued again."""

    def __init__(self, site: Site, work: Work, corpora: Sequence[Corpus]) -> None:
        self.site, self.work, self.ledger = site, work, work.output.ledger
        prepare = [
            Task(
                f"prepare/{c.folder.name}",
                partial(jobs.prepare, corpus=c),
                work.snapshot,
                {"dataset": c.name},
            )
            for c in corpora
        ]
        train = [work.train_task(c, bool(site.resources("train", c.labels()).gpus)) for c in work.todo]
        report = Task(REPORT_KEY, partial(jobs.report, out=str(work.output.path)), work.snapshot)
        evaluate = work.evaluation_tasks(bool(site.resources("evaluate").gpus))
        tasks = {"prepare": prepare, "train": train, "evaluate": evaluate}
        tasks["report"] = [report] if any(tasks.values()) else []
        self.stages = {
            stage: [(task, site.resources(stage, task.labels)) for task in stage_tasks]
            for stage, stage_tasks in tasks.items()
        }
        self.keys = [task.key for stage_tasks in tasks.values() for task in stage_tasks]

    def submit(self) -> None:
        with locked(self.work.output.path / "submit.lock"):
            live = {
                key: found.job.id for key, found in self.ledger.latest().items() if found.job and found.live
            }
            preparing, queued = self._queue("prepare", live)
            training, more = self._queue("train", live, after_ok=preparing)
            # `afterany`: one failed run blocks neither the others' evaluation nor the report.
            evaluating, rest = self._queue("evaluate", live, after_any=[*preparing, *training])
            if queued or more or rest or (self.keys and REPORT_KEY not in live):
                self.ledger.submit(
                    "report", self.stages["report"], after_any=[*preparing, *training, *evaluating]
                )

    def _queue(
        self, stage: str, live: Mapping[str, str], after_ok: Sequence[str] = (), after_any: Sequence[str] = ()
    ) -> tuple[list[str], int]:
        """The ids to wait for, and how many tasks were newly queued."""
        attached = [live[task.key] for task, _ in self.stages[stage] if task.key in live]
        new: list[tuple[Task, Resources]] = [pair for pair in self.stages[stage] if pair[0].key not in live]
        if attached:
            say(
                f"{stage}: attached to {len(attached)} job(s) in the queue, which keep their profile and budget"
            )
        ids = self.ledger.submit(stage, new, after_ok, after_any) if new else []
        if ids:
            say(f"{stage}: queued {len(new)} job(s) as {', '.join(ids)}")
        return [*attached, *ids], len(new)

    def wait(self) -> list[str]:
        """Returns a line for each evaluation or report that failed."""
        with Progress(self.work.output, self.work.cells) as progress:
            ended = wait_for(self.work.output, self.keys, partial(progress.update, force=True))
        others = {key: ended[key] for key in self.keys if key in ended and not key.startswith("train/")}
        return [f"{key}: {job.failure()} (log: {job.log})" for key, job in others.items() if job.failure()]


def wait_for(
    output: Output, keys: Iterable[str], show: Callable[[Mapping[str, Submitted]], None]
) -> Mapping[str, Submitted]:
    keys, began = list(keys), time.monotonic()
    while True:
        try:
            found = output.ledger.latest()
        except SlurmError as error:  # a controller that restarts has not lost the jobs
            say(f"warning: {error}; trying again")
            time.sleep(LONGEST_POLL_SECONDS)
            continue
        show(found)
        if not any(found[key].live for key in keys if key in found):
            with locked(output.path / "submit.lock"):
                output.ledger.close_if_idle()
            return found
        # Often at first, for short jobs; then seldom, as sites ask.
        time.sleep(min(LONGEST_POLL_SECONDS, 1 + (time.monotonic() - began) / 60))
