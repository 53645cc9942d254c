"""yuriibench from Python: `run` is the command `reproduce`, and `load` gives a folder's tables.

pytest imports this package in every session, so it imports everything else late.
"""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paper_tables import Results

__all__ = ["load", "run"]
AnyPath = str | PathLike[str]


def run(
    suite: AnyPath = "quick",
    *,
    out: AnyPath | None = None,
    only: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    data: Mapping[str, AnyPath] | None = None,
    plugins: Iterable[AnyPath] = (),
    cluster: AnyPath | None = None,
    jobs: int | None = None,
    reuse: Iterable[AnyPath] = (),
    max_gpu_hours: float | None = None,
    retrain: bool = False,
) -> "Results":
    """Trains what is unfinished, writes the report, prints the verdicts, and returns what `load` gives.

    The arguments are the options of `reproduce`. A value of `only` may be a list. Bad input and a run that fails
    raise an error, but a verdict or a diverged run does not.
    """
    from harness.cli.reproduce import Launch
    from harness.runs.as_suite import open_grid
    from harness.suites.selection import Selection, paths_in
    from harness.terminal import begin_command

    begin_command()
    grid = open_grid(str(suite), Selection.of(only, settings, seeds, data, plugins))
    folder, profile = Path(out).expanduser() if out else None, str(cluster) if cluster else None
    launch = Launch(grid, folder, profile, jobs, paths_in(reuse), max_gpu_hours, retrain)
    launch.wait().conclude()
    launch.require_no_failure()
    return load(launch.output.path)


def load(folder: AnyPath) -> "Results":
    """The tables of an output folder, as pandas DataFrames. docs/python.md lists their columns."""
    from harness.reporting.report import tidy_results
    from harness.runs.output import Output
    from harness.terminal import begin_command

    begin_command()
    return tidy_results(Output.existing(Path(folder).expanduser()))
