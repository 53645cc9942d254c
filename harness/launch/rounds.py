"""Plans and runs the jobs of one `reproduce`, in as many rounds as that takes.

Most commands need one round. A run is left for a later one if its settings depend on a sweep, if the budget
may not cover it, or if it can be reused but the token files that it must be checked against do not exist yet.
Each round must handle a run that no earlier round did, so the rounds always end.
"""

import io
import pickle
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from harness.cost import Cost, output_bytes, runs_within
from harness.data.corpus import Corpus
from harness.errors import InputError
from harness.evaluation.plan import EvalPlan
from harness.launch.inputs import Inputs
from harness.launch.job_plan import JobPlan
from harness.launch.progress import ProgressDisplay
from harness.launch.target import Target
from harness.rules import RuleRegistry
from harness.runs.attempt_log import record_failure
from harness.runs.folder import RunFolder
from harness.runs.history import Command
from harness.runs.output import REPLACED, Output, require_one_text
from harness.runs.records import Probe
from harness.runs.reuse import adopt, reusable, set_aside
from harness.runs.snapshot import own_snapshot, plugins_in, take_snapshot
from harness.runs.status import LIVE, statuses, train_key
from harness.storage import digest_of, require_space
from harness.suites.grid import Expansion, Grid
from harness.suites.planned import PlannedRun, once_each
from harness.terminal import notice, say
from harness.training import same_code
from slurm.executor import Executor, Outcome, Task, TaskKey
from slurm.job import Job


@dataclass(frozen=True)
class Round:
    plan: JobPlan
    executor: Executor
    tasks: list[Task]
    reading: list[PlannedRun]  # the runs whose token files must be checked
    planned_at: float = field(default_factory=time.time)


class Launch:
    def __init__(
        self,
        grid: Grid,
        output: Output,
        target: Target,
        reuse: Sequence[Output] = (),
        budget: float | None = None,
        retrain: bool = False,
    ) -> None:
        self.grid, self.output, self.target, self.reuse, self.budget = grid, output, target, reuse, budget
        self.retrain, self.inputs = retrain, Inputs(grid.data, output)
        # The ids of the runs that some round has trained or reused. One command never retries a run.
        self.handled: set[str] = set()
        # The failed jobs of the other stages. A failed training job is shown by its run's status.
        self.failures: dict[TaskKey, Outcome] = {}
        # The run folders whose code has been checked, and those among them that failed and are trained again.
        self._checked: set[Path] = set()
        self._not_reused: set[Path] = set()

    def expand(self) -> Expansion:
        return self.grid.expand(self.output.final_loss)

    def run(self) -> None:
        """Waits for each round's jobs, and then plans the next round."""
        while True:
            current = self._plan_round()
            current.executor.submit(current.tasks)
            outcomes = self._wait_for(current)
            if not self._needs_another_round(current, outcomes):
                return

    def queue(self) -> list[PlannedRun]:
        """Queues one round, and a job that will queue the next. Returns the runs that were not queued."""
        current = self._plan_round()
        later = self._left_for_later()
        continuation = [self._continuation(current, later)] if later and current.tasks else []
        current.executor.submit([*current.tasks, *continuation])
        if current.tasks and (stranded := self.output.submissions.stranded()):
            raise InputError(f"{stranded}. Repeat the command later, or leave out --no-wait to wait for room")
        return later

    def missing_scores(self) -> list[TaskKey]:
        """The evaluations of finished runs that have their data, and have neither been done nor failed."""
        planned_runs = self.expand().planned_runs
        plan = self._job_plan(planned_runs)
        tasks = plan.evaluation_tasks(self.target.executor(self.output, planned_runs, plan.snapshot))
        return [task.key for task in tasks if task.key not in self.failures]

    def affordable(self, planned_runs: Sequence[PlannedRun]) -> list[PlannedRun]:
        """The runs to train next. Under a budget these are the first few, so that some runs get to finish."""
        todo = self._unhandled(planned_runs)
        if self.budget is None:
            return todo
        found = statuses(self.output, todo, {})
        costs = [
            Cost(
                self.target.speed(run.planned).gpu_hours(run.planned, run.step),
                self.target.training_request(run.planned),
            )
            for run in found
        ]
        return todo[: runs_within(self.output.gpu_hours_left(self.budget), costs)]

    @cached_property
    def _snapshot(self) -> Path:
        return take_snapshot(self.output.path / "code", self.grid.registry.sources)

    @cached_property
    def _command(self) -> Command:
        """Made in the first round, because the suite file may have changed by the time of a later one."""
        return Command.of(self.grid)

    @cached_property
    def _evaluation(self) -> EvalPlan:
        """Downloads what evaluation needs, once, before the first round's jobs."""
        downstream = self.grid.suite.downstream
        evaluation = EvalPlan.fetch(downstream, self.grid.data, self.output, self.expand().planned_runs)
        notice(evaluation.notices)
        return evaluation

    def _job_plan(self, planned_runs: Sequence[PlannedRun]) -> JobPlan:
        evaluation = self._evaluation  # first, because it can still refuse the command
        # Evaluation does not count towards the budget, but a spent budget queues no more GPU jobs of any kind.
        may_evaluate = self.output.gpu_hours_left(self.budget) > 0
        return JobPlan(
            self.output, self._snapshot, self.inputs, evaluation, self.budget, may_evaluate, planned_runs
        )

    def _plan_round(self) -> Round:
        """Refuses a bad request before it writes anything to the output folder."""
        self.output.require_no_older_jobs()
        replaced = self.output.replaced_by(self.expand().planned_runs)
        self._refuse_if_live(replaced, "with the same axes and other settings")
        proven = self._check_stored_runs()
        suite, expansion = self.grid.suite, self.expand()
        planned_runs = expansion.planned_runs
        elsewhere = self._reusable(planned_runs)
        if elsewhere:
            here = map(self.output.run, self.output.planned_runs())
            require_one_text([*here, *elsewhere.values()], "drop that --reuse, or use another --out")
        to_train = self.affordable([planned for planned in planned_runs if planned.id not in elsewhere])
        self._refuse_impossible([*to_train, *expansion.awaited])
        # Finished runs need no data, but a file that the user names must be the one that they trained on.
        reading = [
            *to_train,
            *(planned for planned in planned_runs if planned.spec.dataset in self.grid.data.corpora),
        ]
        to_tokenise = self.target.get_data(self.inputs, reading)
        self.inputs.check(reading, self.output, elsewhere.values())
        plan = self._job_plan(planned_runs)

        notice(self.output.add(planned_runs, suite.downstream.datasets, self._command))
        reused = self._reuse(once_each(planned_runs), elsewhere, to_tokenise)
        for path, probe in proven.items():
            if (run := self.output.run_with_id(path.name)).has_progress() and probe != run.probe():
                probe.write(run.probe_file)
        counts = f"{len(once_each(planned_runs))} runs, {len(to_train)} to train"
        say(f"{suite.name}: {counts}" + (f", {reused} reused" if reused else ""))
        self.handled.update(planned.id for planned in to_train)
        plan = replace(plan, to_tokenise=to_tokenise, to_train=to_train, reused=reused)
        executor = self.target.executor(self.output, to_train or planned_runs, plan.snapshot)
        self._advise_doctor(to_train, executor)
        return Round(plan, executor, plan.tasks(executor), reading)

    def _reusable(self, planned_runs: Sequence[PlannedRun]) -> dict[str, RunFolder]:
        found = reusable(self.output, planned_runs, self.reuse)
        return {run_id: run for run_id, run in found.items() if run.path not in self._not_reused}

    def _check_stored_runs(self) -> dict[Path, Probe]:
        """Refuses the runs that today's code would not compute, or with --retrain sets them aside.

        The folder's other runs count too, since its report pools them all. Returns the probes of those that pass.
        """
        asked = self.expand().planned_runs
        replaced = {planned.id for planned in self.output.replaced_by(asked)}
        listed = [planned for planned in self.output.planned_runs() if planned.id not in replaced]
        runs = [*map(self.output.run, [*listed, *asked]), *self._reusable(asked).values()]
        runs = [run for run in runs if run.path not in self._checked]
        replayed = [p for p in asked if self.inputs.knows(p) and same_code.needs_replay(self.output.run(p))]
        self.target.get_data(self.inputs, replayed)
        self.inputs.check(replayed, self.output)
        tokens = {planned.id: self.inputs.of(planned).folder for planned in replayed}
        to_train = [planned.spec for planned in self._unhandled(asked)]
        plugins = [plugin.path for plugin in self.grid.registry.plugins]
        answers = same_code.examine(runs, plugins, to_train, tokens, always=self.retrain)
        self._checked.update(self.output.run(planned).path for planned in asked)
        self._checked.update(answers)
        if objections := same_code.objections_in(answers):
            if not self.retrain:
                raise InputError(
                    f"{same_code.in_words(objections)}\nUndo the change, or add --retrain to train them again. "
                    f"That keeps their present folders in {self.output.shown / REPLACED}"
                )
            self._set_aside(objections, [*listed, *asked])
        return {path: answer for path, answer in answers.items() if isinstance(answer, Probe)}

    def _set_aside(self, paths: Collection[Path], planned_runs: Sequence[PlannedRun]) -> None:
        here = once_each(planned for planned in planned_runs if self.output.run(planned).path in paths)
        self._refuse_if_live(here, "that other code began")
        self._refuse_impossible(here)
        self._not_reused.update(paths)
        for planned in here:
            set_aside(self.output.run(planned))
        notice(
            [f"{len(here)} run(s) of other code were moved to {self.output.shown / REPLACED}"] if here else []
        )

    def _advise_doctor(self, to_train: Sequence[PlannedRun], executor: Executor) -> None:
        on_gpu = (
            run
            for run in to_train
            if run.options(executor.has_gpu("train", run.labels()))["device"] == "cuda"
        )
        if not all(map(self.target.doctor_record.covers, on_gpu)):
            notice(
                ["`yuriibench doctor` has not passed for these runs on these GPUs with this torch version"]
            )

    def _wait_for(self, current: Round) -> dict[TaskKey, Outcome]:
        with ProgressDisplay(self.output, current.plan.planned_runs) as progress:

            def tick() -> None:
                self.output.require_in_place()
                progress.update()

            outcomes = current.executor.wait([task.key for task in current.tasks], tick)
            self.output.require_in_place()
            # A worker that was killed, or whose disk was full, could not record its own failure.
            for status in statuses(self.output, current.plan.to_train):
                outcome = outcomes[train_key(status.planned)]
                if outcome.kind == "failed" and status.state != "failed":
                    [code] = (task.code for task in current.tasks if task.key == train_key(status.planned))
                    record_failure(self.output.run(status.planned), code.name, outcome.cause)
            progress.update(force=True)
        return outcomes

    def _needs_another_round(self, ended: Round, outcomes: Mapping[TaskKey, Outcome]) -> bool:
        """Also records the round's failures. No round follows one that was cancelled or spent the budget."""
        plan = ended.plan
        others = {key: outcome for key, outcome in outcomes.items() if key.stage != "train"}
        self.failures = {key: outcome for key, outcome in self.failures.items() if key not in others}
        self.failures |= {key: outcome for key, outcome in others.items() if outcome.kind == "failed"}
        if plan.to_tokenise:
            self.inputs.check(ended.reading, self.output)
        was_cancelled = any(outcome.kind == "interrupted" for outcome in others.values())
        was_stopped = any(
            run.state in ("pending", "interrupted") for run in statuses(self.output, plan.to_train)
        )
        if was_cancelled or was_stopped or not all(corpus.ready for corpus in plan.to_tokenise):
            return False
        left = self._unhandled(self.expand().planned_runs)
        return bool(self._reusable(left) or self.affordable(left))

    def _unhandled(self, planned_runs: Sequence[PlannedRun]) -> list[PlannedRun]:
        unfinished = (planned for planned in once_each(planned_runs) if not self.output.run(planned).finished)
        return [planned for planned in unfinished if planned.id not in self.handled]

    def _left_for_later(self) -> list[PlannedRun]:
        expansion = self.expand()
        return [*self._unhandled(expansion.planned_runs), *expansion.awaited]

    def _reuse(
        self,
        planned_runs: Sequence[PlannedRun],
        elsewhere: Mapping[str, RunFolder],
        to_tokenise: Sequence[Corpus],
    ) -> int:
        """Copies finished runs in. One whose token files do not exist yet waits, to be checked against them."""
        missing = {(corpus.name, corpus.data_settings) for corpus in to_tokenise}
        ready = [
            planned
            for planned in planned_runs
            if planned.id in elsewhere and (planned.spec.dataset, planned.spec.data) not in missing
        ]
        self.handled.update(planned.id for planned in ready)
        reused = sum(adopt(elsewhere[planned.id], self.output.run(planned)) for planned in ready)
        if busy := len(ready) - reused:
            notice([f"{busy} run(s) are not reused, as they are being trained here: `cancel` stops them"])
        return reused

    def _refuse_if_live(self, replaced: Sequence[PlannedRun], which: str) -> None:
        """A replaced run would keep spending GPU-hours, but `status` would no longer show it."""
        if live := [status for status in statuses(self.output, replaced) if status.state in LIVE]:
            raise InputError(
                f"{len(live)} run(s) {which} are still queued or running, such as {live[0].planned.title}: stop "
                f"them with `yuriibench cancel {self.output.shown}`, or use another --out"
            )

    def _refuse_impossible(self, planned_runs: Sequence[PlannedRun]) -> None:
        if not planned_runs:
            return
        self.target.refuse_impossible(self.grid.suite, self.output, planned_runs)
        at_once = self.target.runs_at_once(len(planned_runs))
        purpose = f"training {len(planned_runs)} runs, {at_once} at once (--jobs lowers that),"
        require_space(self.output.path, output_bytes(planned_runs, at_once), purpose)

    def _continuation(self, current: Round, later: Sequence[PlannedRun]) -> Task:
        """The job that runs after this round's, and goes on as `run` would have."""
        elsewhere = self._reusable(later)
        if to_train := [planned for planned in later if planned.id not in elsewhere]:
            # Nobody will be watching that job, and it has no network, so check and download for it now.
            self.target.refuse_impossible(self.grid.suite, self.output, to_train)
            self.target.get_data(self.inputs, to_train)
        # It needs no GPU, so it asks for what the report does. Its name lets a repeated command attach to it.
        name = digest_of([sorted(planned.id for planned in later), self.budget], 8)
        call = partial(_continue_in_job, state=_pickled((self, current)))
        after = tuple(task.key for task in current.tasks)
        return Task(TaskKey("report", f"next-round-{name}"), call, self._snapshot, after=after)


def _continue_in_job(job: Job, *, state: bytes) -> None:
    launch: Launch
    ended: Round
    launch, ended = pickle.loads(state)
    # Another command may have queued some of the runs since. If they failed or were cancelled, they stay so.
    for key, submitted in launch.output.submissions.latest().items():
        if key.stage == "train" and submitted.time > ended.planned_at:
            launch.handled.add(key.name)
    known = ended.executor.outcomes()
    outcomes = {task.key: known[task.key] for task in ended.tasks if task.key in known}
    if launch._needs_another_round(ended, outcomes):
        job.stop_if_requested()
        launch.queue()
    else:
        say("No more runs are queued: all are done, the budget is spent, or a job failed or was cancelled.")


def _pickled(state: object) -> bytes:
    """Pickles the whole launch, with its suite, profile and budget, so that later edits cannot affect the job.

    A plugin's classes cannot be pickled, so the job loads the plugins again, from its code snapshot.
    """
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.dispatch_table = {RuleRegistry: lambda _: (_rules_of_own_snapshot, ())}
    pickler.dump(state)
    return buffer.getvalue()


def _rules_of_own_snapshot() -> RuleRegistry:
    return RuleRegistry(plugins_in(own_snapshot()))
