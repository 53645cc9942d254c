"""Works out which tasks a request still needs, from the request and the run folders. An executor starts those.

The command does this when it starts and while it waits, and each SLURM job does as it ends. So a repeated command,
a sweep's next stage, the budget, --reuse and a submit limit all take the same step, and no other state is kept.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from harness import jobs
from harness.cost import Cost, runs_within
from harness.data.corpus import Corpus
from harness.errors import InputError
from harness.evaluation.plan import EvalPlan
from harness.launch.machines import ClusterProfile, Machines
from harness.launch.stored_runs import StoredRuns
from harness.runs import trunks
from harness.runs.history import Command
from harness.runs.migrate import keep_stored_ids
from harness.runs.output import Output
from harness.runs.records import Record
from harness.runs.snapshot import own_snapshot
from harness.runs.status import statuses, train_key
from harness.runs.superseded import seeds_of_other_settings
from harness.storage import digest_of
from harness.suites.grid import Expansion, Grid
from harness.suites.planned import PlannedRun, once_each
from harness.suites.selection import Selection
from harness.terminal import say
from slurm import secrets
from slurm.executor import OutcomeOf, Plan, Task, TaskKey

if TYPE_CHECKING:
    from slurm.cluster import SlurmExecutor


class Request(Record):
    """All that jobs need to go on with a `reproduce`, without the network or the user's files. It has no secret."""

    name: str = ""
    command: Command
    code: str  # The name of its snapshot.
    # None if results decide on further runs. A job then expands the command's copy of the suite.
    runs: list[dict[str, Any]] | None
    plugins: list[str]  # Their digests, which name them in the snapshot.
    adds_plugin_rules: bool
    machines: Machines
    corpora: list[Corpus]  # They have been downloaded, but perhaps not yet tokenised.
    evaluation: EvalPlan
    reuse: list[Path]
    budget: float | None
    retrain: bool
    last_look: int  # The highest of the folder's `looks` before this command.

    @staticmethod
    def entry(planned: PlannedRun) -> dict[str, Any]:
        return planned.stored() | {"execution": planned.execution.model_dump(exclude_defaults=True)}

    def named(self) -> Self:
        """The name starts with the snapshot's. A repeated command gets the same, and replaces its earlier request."""
        asked = self.model_dump(mode="json", exclude={"runs", "corpora", "evaluation", "last_look"})
        return self.model_copy(update={"name": f"{self.code}-{digest_of(asked, 8)}"})

    def expansion(self, output: Output) -> Expansion:
        if self.runs is not None:
            return Expansion([PlannedRun.from_stored(entry, "the request") for entry in self.runs])
        command, suite = self.command, self.command.read_suite(output.path)
        adds_rules = suite.adds_plugin_rules or self.adds_plugin_rules
        # A grid needs only the names of the user's data sets, whose text may have been moved since.
        data = dict.fromkeys(command.data, output.path)
        selection = Selection(command.only, command.settings, command.seeds, data)
        grid = Grid(replace(suite, plugins=self.plugin_files(), adds_plugin_rules=adds_rules), selection)
        for folder in (output, *map(Output, self.reuse)):
            keep_stored_ids(grid.registry, folder.path, folder.specs())
        return grid.expand(output.final_loss)

    def plugin_files(self) -> tuple[Path, ...]:
        """Only a job calls this, and `expansion`. It loads the plugins of the snapshot that it runs from."""
        return tuple(own_snapshot() / "plugins" / f"{digest}.py" for digest in self.plugins)


def affordable(
    todo: Sequence[PlannedRun], output: Output, machines: Machines, budget: float | None
) -> list[PlannedRun]:
    """The runs to train now. Under a budget these are the first few, so that some runs get to finish."""
    if budget is None:
        return list(todo)
    starts = trunks.starts(output, statuses(output, todo, {}))
    hours = (machines.speed(planned).gpu_hours(planned, starts[planned.id].step) for planned in todo)
    costs = list(map(Cost, hours, map(machines.training_request, todo)))
    return list(todo[: runs_within(output.gpu_hours_left(budget), costs)])


def on_end(output: Output) -> list[str]:
    """The arguments of the Python that an ending job runs."""
    return ["-m", "harness.launch.reconcile", str(output.path)]


@dataclass
class Reconciler:
    request: Request
    stored: StoredRuns
    expand: Callable[[], Expansion]
    get_data: Callable[[Sequence[PlannedRun]], list[Corpus]] | None = None  # A job cannot download anything.

    def __post_init__(self) -> None:
        self.output, self.machines = self.stored.output, self.request.machines
        self.code = self.output.path / "code" / self.request.code
        self.corpora = {(corpus.name, corpus.data_settings): corpus for corpus in self.request.corpora}
        # The request's runs that the folder lists, and those among them that have a job or should get one.
        self.planned_runs: list[PlannedRun] = []
        self.to_train: list[PlannedRun] = []
        self.ahead: list[PlannedRun] = []  # Those to train, and those that wait for a sweep.
        self.left_for_later = self._reused = 0
        self._announced: set[str] | None = None
        self._wants_report = self.get_data is None  # A job would not run unless there had been work.

    def slurm_executor(self) -> "SlurmExecutor":
        from slurm.cluster import SlurmExecutor

        assert isinstance(self.machines, ClusterProfile)
        request, log, resources = self.request, self.output.submissions, self.machines.resources
        return SlurmExecutor(log, resources, request.name, request.as_bytes, on_end(self.output), say)

    def tasks(self, outcome_of: OutcomeOf) -> list[Task]:
        """The executor's plan: tokenising, then training, then evaluation, then the report."""
        self.output.require_in_place()
        self._reused = 0
        while self._advance(outcome_of):
            pass
        ids = {planned.id for planned in self.to_train}
        if self._announced is None or self._reused or ids - self._announced:
            reused = f", {self._reused} reused" if self._reused else ""
            say(f"{self.request.command.suite}: {len(self.planned_runs)} runs, {len(ids)} to train{reused}")
        self._announced = ids
        in_order = (planned for planned in self.planned_runs if planned.id in ids)
        starts = trunks.starts(self.output, found := statuses(self.output, in_order, {}))
        training = [self._train_task(status.planned, starts[status.planned.id]) for status in found]
        tokenising = self._prepare_tasks({key for task in training for key in task.needs})
        tasks = [*tokenising, *training, *self._evaluation_tasks(tokenising, outcome_of)]
        self._wants_report |= bool(tasks or self._reused)
        # On this machine the command is still there at the end, and writes the report itself.
        if self._wants_report and isinstance(self.machines, ClusterProfile):
            key, call = TaskKey("report", self.request.name), partial(jobs.report, out=str(self.output.path))
            tasks.append(Task(key, call, self.code, after=tuple(task.key for task in tasks)))
        return tasks

    def _advance(self, outcome_of: OutcomeOf) -> bool:
        """Chooses the runs to train. Returns True if it has reused or listed runs instead, which may lead to more."""
        expansion, budget = self.expand(), self.request.budget
        listed = {planned.row_key: planned.id for planned in self.output.planned_runs()}
        asked = expansion.planned_runs
        self.planned_runs = once_each(run for run in asked if listed.get(run.row_key) == run.id)
        if new := [run for run in asked if listed.get(run.row_key) != run.id]:
            new = self._still_wanted(new, asked)
        unfinished = [planned for planned in self.planned_runs if not self.output.run(planned).finished]
        if reused := self.stored.reuse(unfinished, self._tokens(unfinished)):
            self._reused += reused
            return True
        kinds = {run.id: found.kind if (found := outcome_of(train_key(run))) else None for run in unfinished}
        live = [planned for planned in unfinished if kinds[planned.id] == "live"]
        # A run that has ended is not tried again, however it ended.
        todo = [run for run in unfinished if not kinds[run.id] and run.id not in self.stored.awaited]
        # Whoever cancels a run does not expect others to start on its share of the budget, or a next stage.
        if (was_cancelled := "interrupted" in kinds.values()) and budget is not None:
            todo = []
        self.to_train = once_each(live + affordable(live + todo, self.output, self.machines, budget))
        self.ahead = [*self.to_train, *expansion.awaited]
        self.left_for_later = len(unfinished) - len(self.to_train) + len(new) + len(expansion.awaited)
        # SLURM gets a whole stage at once, because many small arrays would take turns under `max_jobs`.
        in_a_stage = isinstance(self.machines, ClusterProfile) and any(run.is_trial for run in self.to_train)
        if not new or self.request.runs or was_cancelled or in_a_stage:
            return False
        # An arm's seeds are listed together, since the list drops those that are unlike the ones it is given.
        arms = {run.row_key.arm for run in new if not run.is_trial}
        new += [
            run
            for run in asked
            if run.row_key.arm in arms and not run.is_trial and listed.get(run.row_key) == run.id
        ]
        self.stored.check(new, self._tokens(new))
        self.stored.apply()
        # All that one command lists is one look at the results, in whatever order its sweeps end.
        looks = self.output.listing().looks
        look = max([self.request.last_look + 1, *(looks.get(run.id, 0) for run in self.planned_runs)])
        self.output.add(new, reused=self.stored.others, look=look, only=self.stored.only)
        return True

    def _still_wanted(self, new: list[PlannedRun], asked: Sequence[PlannedRun]) -> list[PlannedRun]:
        """A later command may have replaced some of this request's runs or arms, and those stay replaced."""
        listing, last_look = self.output.listing(), self.request.last_look
        if listing.was_edited_since(self.request.command):  # Its sweeps no longer decide what to train.
            return []
        later = [run for run in self.output.planned_runs() if listing.looks.get(run.id, 0) > last_look]
        keys = {run.row_key for run in later}
        arms = {run.row_key.arm for run in seeds_of_other_settings(asked, later)}
        return [run for run in new if run.row_key not in keys and run.row_key.arm not in arms]

    def _tokens(self, planned_runs: Sequence[PlannedRun]) -> dict[str, Path]:
        """The token folders by run id, as far as the data has been downloaded."""
        known = ((run.id, self.corpora.get((run.spec.dataset, run.spec.data))) for run in planned_runs)
        return {id: corpus.folder for id, corpus in known if corpus}

    def _train_task(self, planned: PlannedRun, start: trunks.Start) -> Task:
        if (data := (planned.spec.dataset, planned.spec.data)) not in self.corpora:
            if self.get_data is None:
                raise InputError(f"the data of {planned.title} has not been downloaded: repeat the command")
            [self.corpora[data]] = self.get_data([planned])
        folder, corpus = str(self.output.run(planned).path), self.corpora[data]
        options, budget = planned.options(self.machines.has_gpu("train", planned)), self.request.budget
        call = partial(jobs.train, folder=folder, tokens=str(corpus.folder), options=options, budget=budget)
        needs = () if corpus.ready else (TaskKey("prepare", corpus.folder.name),)
        # If the shorter run fails, this one trains the trunk itself.
        after = (train_key(start.after),) if start.after else ()
        length = planned.flops_per_step * (planned.spec.train.steps - start.step)
        return Task(train_key(planned), call, self.code, planned.labels(), needs, after, length)

    def _prepare_tasks(self, needed: set[TaskKey]) -> list[Task]:
        """Token files also vouch for a reused run, and for finished runs whose text the user names."""
        vouching = {run.spec.dataset for run in self.planned_runs if run.id in self.stored.awaited}
        tasks = []
        for corpus in self.corpora.values():
            key, call = TaskKey("prepare", corpus.folder.name), partial(jobs.prepare, corpus=corpus)
            if key in needed or (corpus.name in {*vouching, *self.request.command.data} and not corpus.ready):
                tasks.append(Task(key, call, self.code, {"dataset": corpus.name}))
        return tasks

    def _evaluation_tasks(self, tokenising: Sequence[Task], outcome_of: OutcomeOf) -> list[Task]:
        """The jobs that make the missing scores of the finished runs, and of those that are being trained."""
        plan, tokens = self.request.evaluation, self._tokens(self.to_train)
        scored = [run for run in self.planned_runs if run.spec.dataset in plan.downstream.datasets]
        scored = [run for run in scored if run.id in tokens or self.output.run(run).finished]
        device = "cuda" if any(self.machines.has_gpu("evaluate", run) for run in scored) else "cpu"
        tasks = []
        for evaluation in plan.evaluations(self.output, scored, tokens):
            name, call = evaluation.name, partial(evaluation.call, device=device)
            # A run's scores wait for its training. A reference model's only wait for the token files.
            after = (TaskKey("train", name),) if name in tokens else tuple(task.key for task in tokenising)
            tasks.append(Task(TaskKey("evaluate", name), call, self.code, evaluation.labels, after=after))
        # Evaluation does not count towards the budget, but a spent budget queues no more GPU jobs of any kind.
        is_spent = tasks and self.output.gpu_hours_left(self.request.budget) <= 0
        return [task for task in tasks if outcome_of(task.key)] if is_spent else tasks


def _reopen(output: Output, file: Path) -> "tuple[SlurmExecutor, Plan] | None":
    """A job serves only the requests that have its own snapshot, and whose hidden values it has."""
    request = Request.read(file) if file.parent.name.startswith(f"{own_snapshot().name}-") else None
    if request is None or not secrets.are_at_hand(repr(request.machines)):
        return None
    others = list(map(Output, request.reuse))
    stored = StoredRuns(output, others, request.plugin_files(), request.retrain, request.command.only)
    reconciler = Reconciler(request, stored, partial(request.expansion, output))
    return reconciler.slurm_executor(), reconciler.tasks


if __name__ == "__main__":
    from slurm.cluster import after_job

    secrets.redact_output()
    folder = Output(Path(sys.argv[1]))
    after_job(folder.submissions, partial(_reopen, folder))
