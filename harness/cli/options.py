"""The arguments and options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness import storage
from harness.runs.as_suite import open_grid
from harness.runs.migrate import keep_stored_ids
from harness.runs.output import Output
from harness.suites.grid import Grid
from harness.suites.selection import Selection

SuiteName = Annotated[
    str,
    Argument(
        help="quick, laptop, published, paper, another built-in suite, a TOML file, or an output folder."
    ),
]
Folder = Annotated[Path, Argument(metavar="OUT", help="An output folder.")]
RunPath = Annotated[Path, Argument(help="A run's folder: OUT/runs/ID.")]
Out = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="The output folder.  [default: results/SUITE, or SUITE if that is an output folder]",
    ),
]
OnlyOption = Annotated[
    list[str] | None, Option(metavar="AXIS=A,B", help="Only these values of an axis. Repeatable.")
]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")]
Seeds = Annotated[int | None, Option(min=1, metavar="N", help="Use the seeds 0 to N-1.")]
Data = Annotated[
    list[str] | None,
    Option(metavar="NAME=PATH", help="A local file or folder, or hf://datasets/OWNER/NAME. Repeatable."),
]
Plugins = Annotated[
    list[Path] | None, Option(metavar="FILE", help="A file with rules of your own. Repeatable.")
]
Cluster = Annotated[str | None, Option(metavar="PROFILE", help="A SLURM profile's name or TOML file.")]
Reuse = Annotated[list[Path] | None, Option(metavar="DIR", help="Take finished runs from here. Repeatable.")]
JobCount = Annotated[int | None, Option(min=1, metavar="N", help="How many runs at once.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]
PaperFile = Annotated[
    Path | None, Option("--paper", metavar="CSV", help="Your corrections to the published numbers.")
]
Baseline = Annotated[
    str | None,
    Option(metavar="ARM", help="Measure gaps from this rule, control, RULE:CONTROL or AXIS=VALUE."),
]


def grid_of(suite: str, only: OnlyOption, settings: Set, seeds: Seeds, data: Data, plugins: Plugins) -> Grid:
    return open_grid(suite, Selection.parse(only or (), settings or (), seeds, data or (), plugins or ()))


def output_of(out: Out, grid: Grid, others: Sequence[Output] = ()) -> Output:
    """Chooses the output folder, and tells the grid which ids its runs and those of `others` already have."""
    output = Output(out or storage.results_folder() / grid.suite.results)
    for folder in (output, *others):
        keep_stored_ids(grid.registry, folder.path, folder.specs())
    return output
