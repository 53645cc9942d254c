"""Queues tokenising → training → evaluation → report as one chain, and follows it."""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from harness import jobs
from harness.data.corpus import Corpus
from harness.launch.profile import ClusterProfile
from harness.launch.progress import ProgressDisplay
from harness.launch.work import Work
from harness.runs.output import Output
from harness.storage import locked
from harness.terminal import say
from slurm.commands import SlurmError
from slurm.job import Task
from slurm.submissions import Submitted

REPORT_KEY = "report/all"
LONGEST_POLL_SECONDS = 30


class Chain:
    """What is already in the queue is attached to, not queued again."""

    def __init__(self, cluster: ClusterProfile, work: Work) -> None:
        self.cluster, self.work, self.submissions = cluster, work, work.output.submissions
        self.live: dict[str, str] = {}  # job ids, by task key
        self.keys: list[str] = []
        self.queued: set[str] = set()

    def submit(self, unprepared: Sequence[Corpus]) -> None:
        work = self.work
        with locked(work.output.path / "submit.lock"):
            self.live = {
                key: found.job.id
                for key, found in self.submissions.latest().items()
                if found.job and found.live
            }
            preparing = {
                corpus.folder: self._queue("prepare", [self._prepare_task(corpus)]) for corpus in unprepared
            }
            train = [
                replace(
                    work.train_task(planned, bool(self.cluster.resources("train", planned.labels()).gpus)),
                    needs=tuple(preparing.get(work.inputs.of(planned).folder, ())),
                )
                for planned in work.todo
            ]
            earlier = [*itertools.chain(*preparing.values()), *self._queue("train", train)]
            # A job from an earlier submission does not wait for what was queued just now.
            for key in self.queued:
                self.live.pop(key.replace("train/", "evaluate/", 1), None)
            earlier += self._queue(
                "evaluate", work.evaluation_tasks(bool(self.cluster.resources("evaluate").gpus)), earlier
            )
            if self.queued:
                self.live.pop(REPORT_KEY, None)
            if earlier:
                report = Task(REPORT_KEY, partial(jobs.report, out=str(work.output.path)), work.snapshot)
                self._queue("report", [report], earlier)

    def _prepare_task(self, corpus: Corpus) -> Task:
        call = partial(jobs.prepare, corpus=corpus)
        return Task(f"prepare/{corpus.folder.name}", call, self.work.snapshot, {"dataset": corpus.name})

    def _queue(self, stage: str, tasks: Sequence[Task], after_any: Sequence[str] = ()) -> list[str]:
        """Returns the ids to wait for. `after_any` may fail: that blocks neither evaluation nor the report."""
        self.keys += [task.key for task in tasks]
        attached = [self.live[task.key] for task in tasks if task.key in self.live]
        if attached:
            say(
                f"{stage}: attached to {len(attached)} job(s) in the queue, which keep their profile and budget"
            )
        new = [
            (task, self.cluster.resources(stage, task.labels)) for task in tasks if task.key not in self.live
        ]
        ids = self.submissions.submit(stage, new, after_any) if new else []
        if ids:
            say(f"{stage}: queued {len(new)} job(s) as {', '.join(ids)}")
        self.queued |= {task.key for task, _ in new}
        return [*attached, *ids]

    def wait(self) -> list[str]:
        """Returns a line for each evaluation or report that failed."""
        with ProgressDisplay(self.work.output, self.work.planned_runs) as progress:
            ended = wait_for(self.work.output, self.keys, partial(progress.update, force=True))
        others = {key: ended[key] for key in self.keys if key in ended and not key.startswith("train/")}
        return [f"{key}: {job.failure()} (log: {job.log})" for key, job in others.items() if job.failure()]


def wait_for(
    output: Output, keys: Iterable[str], show: Callable[[Mapping[str, Submitted]], None]
) -> Mapping[str, Submitted]:
    keys, began = list(keys), time.monotonic()
    while True:
        try:
            found = output.submissions.latest()
        except SlurmError as error:  # a controller that restarts has not lost the jobs
            say(f"warning: {error}; trying again")
            time.sleep(LONGEST_POLL_SECONDS)
            continue
        show(found)
        if not any(found[key].live for key in keys if key in found):
            with locked(output.path / "submit.lock"):
                output.submissions.close_if_idle()
            return found
        # Often at first, for short jobs; then seldom, as sites ask.
        time.sleep(min(LONGEST_POLL_SECONDS, 1 + (time.monotonic() - began) / 60))
