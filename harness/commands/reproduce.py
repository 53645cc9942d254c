"""`reproduce`: prepares, trains what is not finished, evaluates, reports and checks."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.commands.check import FAILED, UNFINISHED, show_verdicts
from harness.commands.status import explain_trouble
from harness.cost import Speed, output_bytes, runs_within
from harness.data.corpus import Corpus
from harness.errors import InputError
from harness.evaluation.plan import EvalPlan
from harness.launch.cluster import Chain
from harness.launch.inputs import Inputs
from harness.launch.local import ThisMachine
from harness.launch.profile import ClusterProfile, runs_at_once
from harness.launch.work import Work
from harness.reporting.report import refresh_report
from harness.runs.folder import RunFolder
from harness.runs.output import Output, require_one_text
from harness.runs.reuse import adopt, reusable
from harness.runs.snapshot import take_snapshot
from harness.runs.status import FINISHED, LIVE, statuses
from harness.storage import require_space
from harness.suites.grid import Expansion, Grid
from harness.suites.planned import PlannedRun, once_each
from harness.terminal import hours, notice, say


@dataclass(frozen=True)
class Options:
    cluster: ClusterProfile | None = None
    wait: bool = True
    jobs: int | None = None
    reuse: Sequence[Output] = ()
    budget: float | None = None


class Reproduction:
    def __init__(self, grid: Grid, out: Path, options: Options) -> None:
        self.grid, self.output, self.options = grid, Output(out), options
        self.inputs = Inputs(grid.data)
        self.machine = ThisMachine(options.jobs)
        self.evaluation: EvalPlan | None = None
        self.tried: set[str] = set()
        self.failures: list[str] = []

    def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM):  # a script's background job starts deaf to the first
            signal.signal(number, signal.default_int_handler)
        try:
            # More rounds follow a sweep, whose best value the next runs need, or a budget that has some left.
            while self._round(self._expand()) and self._affordable(self._expand().planned_runs):
                pass
            if self.options.cluster and not self.options.wait:
                return self._leave()
            return self._conclude(self._expand())
        except KeyboardInterrupt:
            where = self.output.shown
            if self.options.cluster:
                say(
                    f"\nDetached: queued jobs go on. See `yuriibench status {where}`, or stop them with `cancel`."
                )
            say("\nThe same command takes the runs up again.")
            return UNFINISHED

    @cached_property
    def snapshot(self) -> Path:
        return take_snapshot(self.output.path / "code", self.grid.registry.sources)

    def _expand(self) -> Expansion:
        return self.grid.expand(self.output.final_loss)

    def _affordable(self, planned_runs: Sequence[PlannedRun]) -> list[PlannedRun]:
        """The runs to train next. Under a budget only the first few, so that it ends in some results."""
        todo = self._unstarted(planned_runs)
        if self.options.budget is None:
            return todo
        speed = Speed.known_for(self.options.cluster.name if self.options.cluster else None)
        costs = [speed.gpu_hours(status.planned, status.step) for status in statuses(self.output, todo, {})]
        return todo[: runs_within(self.options.budget - self.output.gpu_hours(), costs)]

    def _round(self, expansion: Expansion) -> bool:
        """False if no further round may follow."""
        cluster, planned_runs = self.options.cluster, expansion.planned_runs
        self._refuse_replacing_live_runs(planned_runs)
        elsewhere = reusable(self.output, planned_runs, self.options.reuse)
        if elsewhere:
            here = map(self.output.run, self.output.planned_runs())
            require_one_text([*here, *elsewhere.values()], "drop that --reuse, or use another --out")
        todo = self._affordable([planned for planned in planned_runs if planned.id not in elsewhere])
        self._refuse_impossible([*todo, *expansion.awaited])
        # Finished runs need no data, but text that is named must be what they were trained on.
        reading = [
            *todo,
            *(planned for planned in planned_runs if planned.spec.dataset in self.grid.data.corpora),
        ]
        unprepared = self.inputs.fetch(reading) if cluster else []
        if not cluster:
            self.inputs.prepare(reading)
        self.inputs.check(reading, self.output, elsewhere.values())
        if self.evaluation is None:
            self.evaluation = EvalPlan.fetch(
                self.grid.suite.downstream, self.grid.data, self.output, planned_runs
            )
            notice(self.evaluation.notices)

        notice(self.output.add(planned_runs, self.grid.suite.downstream.datasets))
        adopted = self._adopt(once_each(planned_runs), elsewhere, unprepared)
        reused = f", {adopted} reused" if adopted else ""
        say(f"{self.grid.suite.name}: {len(once_each(planned_runs))} runs, {len(todo)} to train{reused}")
        self.tried |= {planned.id for planned in todo}
        work = Work(
            self.output, planned_runs, todo, self.inputs, self.evaluation, self.snapshot, self.options.budget
        )
        if cluster is None:
            if not self.machine.train(work):
                return False
            self.failures = self.machine.evaluate(work)
            return True
        chain = Chain(cluster, work)
        chain.submit(unprepared)
        if not self.options.wait:
            return False
        self.failures = chain.wait()
        self.inputs.check(reading, self.output)
        # Anything else was cancelled, or has spent the budget.
        ended = all(status.state in (*FINISHED, "failed") for status in statuses(self.output, todo))
        return ended and all(corpus.ready for corpus in unprepared)

    def _adopt(
        self,
        planned_runs: Sequence[PlannedRun],
        elsewhere: Mapping[str, RunFolder],
        unprepared: Sequence[Corpus],
    ) -> int:
        """A run whose token files are yet to be made waits for a later round, which can compare the two."""
        unknown = {(corpus.name, corpus.recipe) for corpus in unprepared}
        ready = [
            c for c in planned_runs if c.id in elsewhere and (c.spec.dataset, c.spec.data) not in unknown
        ]
        self.tried |= {planned.id for planned in ready}
        adopted = sum(adopt(elsewhere[planned.id], self.output.run(planned)) for planned in ready)
        if busy := len(ready) - adopted:
            notice([f"{busy} run(s) are not reused, as they are being trained here: `cancel` stops them"])
        return adopted

    def _refuse_replacing_live_runs(self, planned_runs: Sequence[PlannedRun]) -> None:
        """They would go on spending, out of the sight of `status`."""
        live = [
            one for one in statuses(self.output, self.output.replaced_by(planned_runs)) if one.state in LIVE
        ]
        if live:
            raise InputError(
                f"{len(live)} run(s) with the same axes and other settings are still queued or running, such as "
                f"{live[0].planned.title}: stop them with `yuriibench cancel {self.output.shown}`, or use another --out"
            )

    def _refuse_impossible(self, planned_runs: Sequence[PlannedRun]) -> None:
        if not planned_runs:
            return
        if cluster := self.options.cluster:
            cluster.check(planned_runs)
            cluster.rehearse_all(
                self.output, planned_runs, evaluates=bool(self.grid.suite.downstream.datasets)
            )
        else:
            self.machine.refuse_impossible(self.grid.suite.name, planned_runs)
        at_once = runs_at_once(cluster, self.options.jobs, len(planned_runs))
        purpose = f"training {len(planned_runs)} runs, {at_once} at once (--jobs lowers that),"
        require_space(self.output.path, output_bytes(planned_runs, at_once), purpose)

    def _leave(self) -> int:
        expansion = self._expand()
        if later := len(expansion.awaited) + len(self._unstarted(expansion.planned_runs)):
            waiting = f"{later} more run(s) wait for a sweep, the budget or --reuse"
            notice([f"{waiting}: repeat this command once these end"])
        print(
            f"Queued. See `yuriibench status {self.output.shown}`; the report goes to {self.output.shown}/report"
        )
        return 0

    def _unstarted(self, planned_runs: Sequence[PlannedRun]) -> list[PlannedRun]:
        return [
            c for c in once_each(planned_runs) if c.id not in self.tried and not self.output.run(c).finished
        ]

    def _conclude(self, expansion: Expansion) -> int:
        found = statuses(self.output, expansion.planned_runs)
        page = refresh_report(self.output)
        checks_fail = show_verdicts(self.output, found)
        explain_trouble(found)
        self.failures += [f"{planned.title}: its whole sweep diverged" for planned in expansion.abandoned]
        for failure in self.failures:
            say(f"failed: {failure}")
        print(f"\nReport: {self.output.shown / page.relative_to(self.output.path)}")
        if checks_fail or self.failures or any(status.state == "failed" for status in found):
            return FAILED
        if expansion.awaited or any(status.state not in FINISHED for status in found):
            if (budget := self.options.budget) is not None and (spent := self.output.gpu_hours()) >= budget:
                say(
                    f"Stopped at {hours(spent)} of {hours(budget)} GPU-hours: raise --max-gpu-hours to go on."
                )
            return UNFINISHED
        return 0
