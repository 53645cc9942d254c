"""`reproduce`: prepares the data, trains the runs that are not finished, evaluates, reports and checks."""

import shlex
import signal
from typing import Annotated

import typer
from typer import Option

from harness.cli import FAILED, UNFINISHED
from harness.cli.options import (
    Cluster,
    Data,
    JobCount,
    OnlyOption,
    Out,
    Plugins,
    Reuse,
    Seeds,
    Set,
    SuiteName,
    grid_of,
    output_of,
)
from harness.cli.results import show_verdicts
from harness.cli.status import explain_trouble
from harness.errors import InputError
from harness.launch.local import LocalMachine
from harness.launch.profile import ClusterProfile
from harness.launch.rounds import Launch
from harness.reporting.report import refresh_report
from harness.runs.as_suite import require_safe_to_train, source_folder
from harness.runs.output import Output
from harness.runs.status import FINISHED, statuses
from harness.terminal import hours, notice, say


def reproduce(
    suite: SuiteName = "quick",
    out: Out = None,
    only: OnlyOption = None,
    settings: Set = None,
    seeds: Seeds = None,
    data: Data = None,
    plugin: Plugins = None,
    cluster: Cluster = None,
    no_wait: Annotated[bool, Option("--no-wait", help="Return once the jobs are queued.")] = False,
    jobs: JobCount = None,
    reuse: Reuse = None,
    max_gpu_hours: Annotated[
        float | None, Option(min=0, metavar="H", help="Stop, resumably, once the folder has cost this much.")
    ] = None,
    retrain: Annotated[
        bool,
        Option("--retrain", help="Train again the runs that the installed code would compute differently."),
    ] = False,
) -> None:
    grid = grid_of(suite, only, settings, seeds, data, plugin)
    if no_wait and not cluster:
        raise InputError("--no-wait goes with --cluster: local runs end when this command does")
    target = ClusterProfile.load(cluster, jobs) if cluster else LocalMachine(jobs)
    others = [Output.existing(folder) for folder in reuse or ()]
    launch = Launch(grid, output_of(out, grid, others), target, others, max_gpu_hours, retrain)
    # A shell script starts its background jobs with SIGINT ignored, so set that handler too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        require_safe_to_train(launch.grid, launch.output)
        if no_wait:
            raise typer.Exit(_queue(launch))
        launch.run()
        raise typer.Exit(_conclude(launch))
    except KeyboardInterrupt:
        say(f"\n{launch.target.after_ctrl_c(launch.output)}")
        raise typer.Exit(UNFINISHED) from None


def _queue(launch: Launch) -> int:
    later = launch.queue()
    if later and launch.output.gpu_hours_left(launch.budget) <= 0:
        print(f"The budget is spent, so {len(later)} run(s) are not queued: raise --max-gpu-hours to go on.")
        return 0
    if later:
        waiting = f"{len(later)} more run(s) wait for a sweep, the budget or --reuse"
        notice([f"{waiting}. A job will queue them when these jobs have ended"])
    out = launch.output.shown
    print(f"Queued. See `yuriibench status {out}`; the report goes to {out}/report")
    return 0


def _comparison(launch: Launch, source: Output) -> str:
    only = [("--only", f"{axis}={','.join(values)}") for axis, values in launch.grid.selection.only.items()]
    words = ["yuriibench", "check", str(launch.output.shown), "--against", str(source.path)]
    return shlex.join([*words, *(word for option in only for word in option)])


def _conclude(launch: Launch) -> int:
    launch.output.require_in_place()
    output, expansion = launch.output, launch.expand()
    found = statuses(output, expansion.planned_runs)
    page = refresh_report(output)
    checks_fail = show_verdicts(output, found)
    explain_trouble(found)
    failures = [f"{key}: {outcome.cause} (log: {outcome.log})" for key, outcome in launch.failures.items()]
    failures += [f"{planned.title}: its whole sweep diverged" for planned in expansion.abandoned]
    for failure in failures:
        say(f"failed: {failure}")
    print(f"\nReport: {output.shown / page.relative_to(output.path)}")
    if (source := source_folder(launch.grid)) and source.path != output.path:
        print(f"Compare with the original: {_comparison(launch, source)}")
    if checks_fail or failures or any(status.state == "failed" for status in found):
        return FAILED

    if unscored := launch.missing_scores():
        say(
            f"{len(unscored)} model(s) still lack scores that the suite asks for, such as {unscored[0].name}."
        )
    if not (unscored or expansion.awaited or any(status.state not in FINISHED for status in found)):
        return 0
    if launch.budget is not None and output.gpu_hours_left(launch.budget) <= 0:
        spent = f"{hours(output.gpu_hours())} of {hours(launch.budget)} GPU-hours"
        say(f"Stopped at {spent}: raise --max-gpu-hours to go on.")
    return UNFINISHED
