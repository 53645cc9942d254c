"""`reproduce`: prepares the data, trains the runs that are not finished, evaluates, reports and checks.

What reports is imported late, so that pandas and matplotlib load while the workers start.
"""

import math
import shlex
import signal
import sys
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Self

import typer
from typer import Option

from harness.cli import FAILED, UNFINISHED, options
from harness.cli.status import LiveDisplay, trouble
from harness.cost import output_bytes
from harness.errors import InputError
from harness.evaluation.plan import EvalPlan
from harness.launch.inputs import Inputs
from harness.launch.machines import ClusterProfile, LocalMachine
from harness.launch.reconcile import Reconciler, Request, affordable
from harness.launch.stored_runs import StoredRuns
from harness.reporting.watching import LossMonitor
from harness.runs.as_suite import require_safe_to_train
from harness.runs.attempt_log import record_failure
from harness.runs.history import Command
from harness.runs.output import Output
from harness.runs.snapshot import take_snapshot
from harness.runs.status import FINISHED, statuses, train_key
from harness.storage import require_space
from harness.suites.grid import Expansion, Grid
from harness.suites.planned import PlannedRun, once_each
from harness.terminal import hours, notice, print_lines, say
from harness.training.same_code import needs_replay
from paper_tables.arms import only_options
from slurm.executor import Outcome, TaskKey


def reproduce(
    suite: options.SuiteName = "quick",
    out: options.Out = None,
    only: options.OnlyOption = None,
    settings: options.Set = None,
    seeds: options.Seeds = None,
    data: options.Data = None,
    plugin: options.Plugins = None,
    cluster: options.Cluster = None,
    no_wait: Annotated[bool, Option("--no-wait", help="Return once the jobs are queued.")] = False,
    jobs: options.JobCount = None,
    reuse: options.Reuse = None,
    max_gpu_hours: Annotated[
        float | None, Option(min=0, metavar="H", help="Stop, resumably, once the folder has cost this much.")
    ] = None,
    retrain: Annotated[
        bool,
        Option("--retrain", help="Train again the runs that the installed code would compute differently."),
    ] = False,
) -> None:
    grid = options.grid_of(suite, only, settings, seeds, data, plugin)
    if no_wait and not cluster:
        raise InputError("--no-wait goes with --cluster: local runs end when this command does")
    # A shell script starts its background jobs with SIGINT ignored, so set that handler too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    launch = Launch(grid, out, cluster, jobs, reuse or (), max_gpu_hours, retrain)
    try:
        raise typer.Exit(launch.queue() if no_wait else launch.wait().conclude())
    except KeyboardInterrupt:
        detached = (
            f"Detached: the queued jobs go on. See `yuriibench status {launch.output.shown}`, or stop them with "
            "`cancel`. The same command attaches to them again."
        )
        say("\n" + (detached if cluster else "Stopped. The same command resumes the runs."))
        raise typer.Exit(UNFINISHED) from None


class Launch:
    """One `reproduce`, for the command line, `yuriibench.run` and the pytest fixture alike."""

    def __init__(
        self,
        grid: Grid,
        out: Path | None,
        cluster: str | None = None,
        jobs: int | None = None,
        reuse: Sequence[Path] = (),
        max_gpu_hours: float | None = None,
        retrain: bool = False,
    ) -> None:
        if (jobs is not None and jobs < 1) or not (max_gpu_hours or 0) >= 0:
            raise InputError("jobs must be 1 or more, and max_gpu_hours 0 or more")
        self.grid, self.budget = grid, None if max_gpu_hours == math.inf else max_gpu_hours
        self.machines = ClusterProfile.load(cluster, jobs) if cluster else LocalMachine(jobs)
        others, plugins = list(map(Output.existing, reuse)), [each.path for each in grid.registry.plugins]
        self.output = options.output_of(out, grid, others)
        self.stored = StoredRuns(self.output, others, plugins, retrain, grid.selection.only)
        self.inputs, self.outcomes = Inputs(grid.data, self.output), dict[TaskKey, Outcome]()
        # Tokenising is too heavy for a login node. Elsewhere it is done at once, so that bad data is refused early.
        self._get_data = self.inputs.fetch if cluster else self.inputs.prepare

    @cached_property
    def reconciler(self) -> Reconciler:
        """Downloads what the jobs need. It refuses a bad request before it changes anything in the output folder."""
        grid, output, stored = self.grid, self.output, self.stored
        require_safe_to_train(grid, output)
        output.require_no_older_jobs()
        self._check_stored_runs(grid.expand(output.final_loss).planned_runs)
        expansion = grid.expand(output.final_loss)  # The runs that will be trained again have no loss now.
        asked, elsewhere = expansion.planned_runs, stored.reusable(expansion.planned_runs)
        todo = [run for run in once_each(asked) if not output.run(run).finished and run.id not in elsewhere]
        # Finished runs need no data, but a file that the user names must be the one that they trained on.
        named = [planned for planned in asked if planned.spec.dataset in grid.data.corpora]
        corpora = self._get_data(reading := [*self._runs_ahead(todo, expansion), *named])
        self.inputs.check(reading, output, elsewhere.values())
        request = Request(
            evaluation=EvalPlan.fetch(grid.suite.downstream, grid.data, output, asked),
            command=Command.of(grid),
            code=take_snapshot(output.path / "code", grid.registry.sources).name,
            runs=None if expansion.awaited else list(map(Request.entry, asked)),
            plugins=[plugin.digest for plugin in grid.registry.plugins],
            adds_plugin_rules=bool(grid.selection.plugins),
            machines=self.machines,
            corpora=corpora,
            reuse=[other.path for other in stored.others],
            budget=self.budget,
            retrain=stored.retrain,
            last_look=max(output.listing().looks.values(), default=0),
        ).named()
        stored.apply()
        scored = grid.suite.downstream.datasets
        output.add(asked, scored, request.command, stored.others, only=stored.only)
        expand = partial(grid.expand, output.final_loss) if expansion.awaited else lambda: expansion
        return Reconciler(request, stored, expand, self._get_data)

    def _check_stored_runs(self, asked: Sequence[PlannedRun]) -> None:
        inputs, output = self.inputs, self.output
        replayed = [run for run in asked if inputs.knows(run) and needs_replay(output.run(run))]
        self._get_data(replayed)
        inputs.check(replayed, output)
        self.stored.check(asked, {run.id: inputs.of(run).folder for run in replayed}, self.grid.suite.name)

    def _runs_ahead(self, todo: list[PlannedRun], expansion: Expansion) -> list[PlannedRun]:
        """Refuses runs that could not train here, and returns those whose data is needed now."""
        machines, output, awaited = self.machines, self.output, expansion.awaited
        first = affordable(todo, output, machines, self.budget)
        # Jobs have no network and nobody watches them, so a cluster's later runs are checked and downloaded for now.
        ahead = [*(todo if first and isinstance(machines, ClusterProfile) else first), *awaited]
        if (ahead or not output.exists()) and output.report.exists():
            _require_room_for_report(output)
        if ahead:
            machines.refuse_impossible(self.grid.suite, output, ahead)
            at_once = machines.runs_at_once(len(soon := [*first, *awaited]))
            purpose = f"training {len(soon)} runs, {at_once} at once (--jobs lowers that),"
            require_space(output.path, output_bytes(soon, at_once), purpose)
        on_gpu = (run for run in first if run.options(machines.has_gpu("train", run))["device"] == "cuda")
        if not all(map(machines.doctor_record.covers, on_gpu)):
            notice("`yuriibench doctor` has not passed for these runs on these GPUs with this torch version")
        if isinstance(machines, LocalMachine):
            return first
        # A sweep may choose the data's settings.
        return ahead + [planned for planned in expansion.planned_runs if awaited and planned.is_trial]

    def queue(self) -> int:
        """Submits the jobs without waiting for them, and returns the exit code."""
        executor, shown = self.reconciler.slurm_executor(), self.output.shown
        executor.start(self.reconciler.tasks)
        if stranded := executor.queue.stranded():
            raise InputError(f"{stranded}. Repeat the command later, or leave out --no-wait to wait for room")
        later = self.reconciler.left_for_later
        if not executor.tasks:  # No job will write the report, and the claims or the list may have changed.
            from harness.reporting.report import refresh_report

            refresh_report(self.output)
        if later and self.output.gpu_hours_left(self.budget) <= 0:
            print(f"The budget is spent, so {later} run(s) are not queued: raise --max-gpu-hours to go on.")
            return 0
        if later:
            notice(
                f"{later} more run(s) wait for a sweep, the budget or --reuse. Ending jobs will queue them"
            )
        if executor.tasks:
            print(f"Queued. See `yuriibench status {shown}`; the report goes to {shown}/report")
        else:
            print(f"Nothing is left to queue. The report is in {shown}/report")
        return 0

    def wait(self) -> Self:
        output, reconciler = self.output, self.reconciler
        unready = {corpus.name for corpus in reconciler.request.corpora if not corpus.ready}
        if isinstance(self.machines, LocalMachine):
            executor = self.machines.executor(output, lambda: reconciler.ahead or reconciler.planned_runs)
        else:
            executor = reconciler.slurm_executor()
        with LiveDisplay(LossMonitor(output), sys.stderr, lambda: reconciler.planned_runs) as display:

            def tick() -> None:
                from harness.reporting.report import load_drawing

                output.require_in_place()
                display.update()
                load_drawing()

            self.outcomes = executor.run(reconciler.tasks, tick)
            output.require_in_place()
            # A worker that was killed, or whose disk was full, could not record its own failure.
            for status in statuses(output, reconciler.planned_runs):
                outcome = self.outcomes.get(train_key(status.planned))
                if outcome and outcome.kind == "failed" and status.state not in ("failed", *FINISHED):
                    record_failure(output.run(status.planned), reconciler.request.code, outcome.cause)
            display.announce()
        self.inputs.check([run for run in reconciler.planned_runs if run.spec.dataset in unready], output)
        return self

    def _failures(self) -> dict[TaskKey, str]:
        failed = ((key, one) for key, one in self.outcomes.items() if one.kind == "failed")
        return {key: f"{key}: {one.cause} (log: {one.log})" for key, one in failed}

    def require_no_failure(self) -> None:
        if failed := list(self._failures().values()):
            raise RuntimeError(f"{len(failed)} job(s) failed, such as {failed[0]}")

    def conclude(self) -> int:
        """Writes the report, prints the verdicts, and returns the exit code."""
        from harness.cli.results import show_verdicts
        from harness.reporting.report import refresh_report

        output, grid = self.output, self.grid
        expansion = grid.expand(output.final_loss)
        found, page = statuses(output, expansion.planned_runs), refresh_report(output)
        checks_fail = show_verdicts(output, found)
        print_lines(trouble(found))
        # A failed training job is shown by its run's status.
        failures = [text for key, text in self._failures().items() if key.stage != "train"]
        failures += [f"{planned.title}: its whole sweep diverged" for planned in expansion.abandoned]
        for failure in failures:
            say(f"failed: {failure}")
        if not grid.selection.only:
            _tell_of_earlier_arms(output, [*expansion.planned_runs, *expansion.awaited])
        print(f"\nReport: {output.shown / page.relative_to(output.path)}")
        if grid.folder and grid.folder != output.path:
            words = [
                "check",
                str(output.shown),
                "--against",
                str(grid.folder),
                *only_options(grid.selection.only),
            ]
            print(f"Compare with the original: yuriibench {shlex.join(words)}")
        if checks_fail or failures or any(status.state == "failed" for status in found):
            return FAILED
        finished = [status.planned for status in found if status.state in FINISHED]
        evaluations = self.reconciler.request.evaluation.evaluations(output, finished, {})
        if unscored := [one.name for one in evaluations]:
            say(f"{len(unscored)} model(s) still lack scores that the suite asks for, such as {unscored[0]}.")
        if not (unscored or expansion.awaited or len(finished) < len(found)):
            return 0
        if self.budget is not None and (spent := output.gpu_hours()) >= self.budget:
            say(
                f"Stopped at {hours(spent)} of {hours(self.budget)} GPU-hours: raise --max-gpu-hours to go on."
            )
        return UNFINISHED


def _tell_of_earlier_arms(output: Output, asked: Sequence[PlannedRun]) -> None:
    listed, arms = output.planned_runs(), {run.row_key.arm for run in asked}
    if others := {run.row_key.arm for run in listed} - arms:
        words = ["--out", "NEW", "--reuse", str(output.shown)]
        # The new folder must have the seeds that earlier commands added too, or a bad one could be shed.
        seeds = {run.spec.seed for run in listed if run.row_key.arm in arms and not run.is_trial}
        if seeds - {run.spec.seed for run in asked}:
            words += only_options({"seed": map(str, sorted(seeds))})
        afresh = f"To leave them out without retraining, add {shlex.join(words)}"
        notice(f"the report and `check` also have {len(others)} arm(s) of earlier commands. {afresh}")


def _require_room_for_report(output: Output) -> None:
    from paper_tables.report import MANIFEST, damaged_files, foreign_files

    # Without its list of files, the report of an output folder is repaired.
    is_damaged = (output.path / "runs").exists() and damaged_files(output.report) == [MANIFEST]
    if not is_damaged and (theirs := foreign_files(output.report)):
        raise InputError(
            f"{output.report / theirs[0]} is not a file of our report, which could overwrite it: move it away, or "
            "use another --out"
        )
