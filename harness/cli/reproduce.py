"""`reproduce`: prepares the data, trains the runs that are not finished, evaluates, reports and checks.

What reports is imported late, so that pandas and matplotlib load while the workers start.
"""

import math
import shlex
import signal
import sys
from collections.abc import Mapping, Sequence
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
from harness.launch.machines import ClusterProfile, LocalMachine, Machines
from harness.launch.reconcile import Reconciler, Request, affordable
from harness.launch.stored_runs import StoredRuns
from harness.reporting.watching import LossMonitor
from harness.runs.as_suite import require_safe_to_train, source_folder
from harness.runs.attempt_log import record_failure
from harness.runs.history import Command
from harness.runs.output import Output
from harness.runs.snapshot import take_snapshot
from harness.runs.status import FINISHED, statuses, train_key
from harness.storage import require_space
from harness.suites.grid import Grid
from harness.suites.planned import once_each
from harness.terminal import hours, notice, print_lines, say
from harness.training.same_code import needs_replay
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
        raise typer.Exit(_queue(launch.reconciler) if no_wait else launch.wait().conclude())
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
        others = list(map(Output.existing, reuse))
        self.output = options.output_of(out, grid, others)
        self.stored = StoredRuns(
            self.output, others, [plugin.path for plugin in grid.registry.plugins], retrain
        )
        self.inputs, self.outcomes = Inputs(grid.data, self.output), dict[TaskKey, Outcome]()

    @cached_property
    def reconciler(self) -> Reconciler:
        return _accept(self.grid, self.machines, self.stored, self.inputs, self.budget)

    def wait(self) -> Self:
        self.outcomes = _wait(self.reconciler, self.inputs)
        return self

    def conclude(self) -> int:
        """Writes the report, prints the verdicts, and returns the exit code."""
        return _conclude(self.grid, self.reconciler, self.outcomes)

    def require_no_failure(self) -> None:
        if failed := [
            f"{key}: {one.cause} (log: {one.log})"
            for key, one in self.outcomes.items()
            if one.kind == "failed"
        ]:
            raise RuntimeError(f"{len(failed)} job(s) failed, such as {failed[0]}")


def _accept(
    grid: Grid, machines: Machines, stored: StoredRuns, inputs: Inputs, budget: float | None
) -> Reconciler:
    """Downloads what the jobs need. It refuses a bad request before it changes anything in the output folder."""
    output, suite = stored.output, grid.suite
    require_safe_to_train(grid, output)
    output.require_no_older_jobs()
    asked = grid.expand(output.final_loss).planned_runs
    replayed = [planned for planned in asked if inputs.knows(planned) and needs_replay(output.run(planned))]
    # Tokenising is too heavy for a login node. Elsewhere it is done at once, so that bad data is refused early.
    get_data = inputs.fetch if isinstance(machines, ClusterProfile) else inputs.prepare
    get_data(replayed)
    inputs.check(replayed, output)
    stored.check(asked, {planned.id: inputs.of(planned).folder for planned in replayed})

    inputs.output = view = stored.view
    expansion = grid.expand(view.final_loss)
    asked, elsewhere = expansion.planned_runs, stored.reusable(expansion.planned_runs)
    unfinished = [run for run in once_each(asked) if not view.run(run).finished and run.id not in elsewhere]
    first = affordable(unfinished, view, machines, budget)
    # Jobs have no network and nobody watches them, so a cluster's later runs are checked and downloaded for now.
    ahead = [*(unfinished if first and isinstance(machines, ClusterProfile) else first), *expansion.awaited]
    if (ahead or not output.exists()) and output.report.exists():
        _require_room_for_report(output)
    if ahead:
        machines.refuse_impossible(suite, output, ahead)
        at_once = machines.runs_at_once(len(soon := [*first, *expansion.awaited]))
        purpose = f"training {len(soon)} runs, {at_once} at once (--jobs lowers that),"
        require_space(output.path, output_bytes(soon, at_once), purpose)
    if isinstance(machines, LocalMachine):
        ahead = first
    elif expansion.awaited:  # A sweep may choose the data's settings.
        ahead += [planned for planned in asked if planned.is_trial]
    # Finished runs need no data, but a file that the user names must be the one that they trained on.
    reading = [*ahead, *(planned for planned in asked if planned.spec.dataset in grid.data.corpora)]
    corpora = get_data(reading)
    inputs.check(reading, view, elsewhere.values())
    evaluation = EvalPlan.fetch(suite.downstream, grid.data, view, asked)
    notice(evaluation.notices)
    on_gpu = (run for run in first if run.options(machines.has_gpu("train", run))["device"] == "cuda")
    if not all(map(machines.doctor_record.covers, on_gpu)):
        notice(["`yuriibench doctor` has not passed for these runs on these GPUs with this torch version"])

    inputs.output = output
    request = Request(
        command=Command.of(grid),
        code=take_snapshot(output.path / "code", grid.registry.sources).name,
        runs=None if expansion.awaited else list(map(Request.entry, asked)),
        plugins=[plugin.digest for plugin in grid.registry.plugins],
        adds_plugin_rules=bool(grid.selection.plugins),
        machines=machines,
        corpora=corpora,
        evaluation=evaluation,
        reuse=[other.path for other in stored.others],
        budget=budget,
        retrain=stored.retrain,
        last_look=max(output.listing().looks.values(), default=0),
    ).named()
    stored.apply()
    notice(output.add(asked, suite.downstream.datasets, request.command, stored.others))
    expand = partial(grid.expand, output.final_loss) if expansion.awaited else lambda: expansion
    return Reconciler(request, stored, expand, get_data)


def _require_room_for_report(output: Output) -> None:
    from paper_tables.report import MANIFEST, damaged_files, foreign_files

    # Without its list of files, the report of an output folder is repaired.
    is_damaged = (output.path / "runs").exists() and damaged_files(output.report) == [MANIFEST]
    if not is_damaged and (theirs := foreign_files(output.report)):
        raise InputError(
            f"{output.report / theirs[0]} is not a file of our report, which could overwrite it: move it away, or "
            "use another --out"
        )


def _queue(reconciler: Reconciler) -> int:
    output, executor = reconciler.output, reconciler.slurm_executor()
    executor.start(reconciler.tasks)
    if stranded := executor.queue.stranded():
        raise InputError(f"{stranded}. Repeat the command later, or leave out --no-wait to wait for room")
    later = reconciler.left_for_later
    if later and output.gpu_hours_left(reconciler.request.budget) <= 0:
        print(f"The budget is spent, so {later} run(s) are not queued: raise --max-gpu-hours to go on.")
        return 0
    if later:
        notice([f"{later} more run(s) wait for a sweep, the budget or --reuse. Ending jobs will queue them"])
    print(f"Queued. See `yuriibench status {output.shown}`; the report goes to {output.shown}/report")
    return 0


def _wait(reconciler: Reconciler, inputs: Inputs) -> dict[TaskKey, Outcome]:
    output, machines = reconciler.output, reconciler.machines
    unready = {corpus.name for corpus in reconciler.request.corpora if not corpus.ready}
    if isinstance(machines, LocalMachine):
        executor = machines.executor(output, lambda: reconciler.ahead or reconciler.planned_runs)
    else:
        executor = reconciler.slurm_executor()
    with LiveDisplay(LossMonitor(output), sys.stderr, lambda: reconciler.planned_runs) as display:

        def tick() -> None:
            from harness.reporting.report import load_drawing

            output.require_in_place()
            display.update()
            load_drawing()

        outcomes = executor.run(reconciler.tasks, tick)
        output.require_in_place()
        # A worker that was killed, or whose disk was full, could not record its own failure.
        for status in statuses(output, reconciler.planned_runs):
            outcome = outcomes.get(train_key(status.planned))
            if outcome and outcome.kind == "failed" and status.state not in ("failed", *FINISHED):
                record_failure(output.run(status.planned), reconciler.request.code, outcome.cause)
        display.announce()
    inputs.check([planned for planned in reconciler.planned_runs if planned.spec.dataset in unready], output)
    return outcomes


def _comparison(grid: Grid, output: Output, source: Output) -> str:
    only = [("--only", f"{axis}={','.join(values)}") for axis, values in grid.selection.only.items()]
    words = ["yuriibench", "check", str(output.shown), "--against", str(source.path)]
    return shlex.join([*words, *(word for option in only for word in option)])


def _conclude(grid: Grid, reconciler: Reconciler, outcomes: Mapping[TaskKey, Outcome]) -> int:
    from harness.cli.results import show_verdicts
    from harness.reporting.report import refresh_report

    output, budget = reconciler.output, reconciler.request.budget
    expansion = grid.expand(output.final_loss)
    found = statuses(output, expansion.planned_runs)
    page = refresh_report(output)
    checks_fail = show_verdicts(output, found)
    print_lines(trouble(found))
    # A failed training job is shown by its run's status.
    failed = {key: one for key, one in outcomes.items() if one.kind == "failed" and key.stage != "train"}
    failures = [f"{key}: {outcome.cause} (log: {outcome.log})" for key, outcome in failed.items()]
    failures += [f"{planned.title}: its whole sweep diverged" for planned in expansion.abandoned]
    for failure in failures:
        say(f"failed: {failure}")
    print(f"\nReport: {output.shown / page.relative_to(output.path)}")
    if (source := source_folder(grid)) and source.path != output.path:
        print(f"Compare with the original: {_comparison(grid, output, source)}")
    if checks_fail or failures or any(status.state == "failed" for status in found):
        return FAILED

    finished = [status.planned for status in found if status.state in FINISHED]
    if unscored := reconciler.request.evaluation.evaluations(finished, {}):
        say(
            f"{len(unscored)} model(s) still lack scores that the suite asks for, such as {unscored[0].name}."
        )
    if not (unscored or expansion.awaited or len(finished) < len(found)):
        return 0
    if budget is not None and output.gpu_hours_left(budget) <= 0:
        say(
            f"Stopped at {hours(output.gpu_hours())} of {hours(budget)} GPU-hours: raise --max-gpu-hours to go on."
        )
    return UNFINISHED
