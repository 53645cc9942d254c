"""The command line. It only declares the options. Each command imports its modules when called, so --help is fast."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from harness.errors import InputError
from harness.terminal import say

if TYPE_CHECKING:
    from harness.runs.output import Output
    from harness.suites.grid import Grid

BAD_INPUT = 2

app = typer.Typer(
    help="Reproduce YuriiFormer and attention teleportation, on this machine or on SLURM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Suite = Annotated[
    str,
    Argument(
        help="quick, laptop, published, paper, another built-in suite, a TOML file, or an output folder."
    ),
]
Folder = Annotated[Path, Argument(metavar="OUT", help="An output folder.")]
Run = Annotated[Path, Argument(help="A run's folder: OUT/runs/ID.")]
Out = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="The output folder.  [default: results/SUITE, or SUITE if that is an output folder]",
    ),
]
Only = Annotated[
    list[str] | None, Option(metavar="AXIS=A,B", help="Only these values of an axis. Repeatable.")
]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")]
Seeds = Annotated[int | None, Option(min=1, metavar="N", help="Use the seeds 0 to N-1.")]
Data = Annotated[
    list[str] | None,
    Option(metavar="NAME=PATH", help="A local file or folder, or hf://datasets/OWNER/NAME. Repeatable."),
]
Plugin = Annotated[
    list[Path] | None, Option(metavar="FILE", help="A file with rules of your own. Repeatable.")
]
Cluster = Annotated[str | None, Option(metavar="PROFILE", help="A SLURM profile's name or TOML file.")]
Reuse = Annotated[list[Path] | None, Option(metavar="DIR", help="Take finished runs from here. Repeatable.")]
Jobs = Annotated[int | None, Option(min=1, metavar="N", help="How many runs at once.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]
Paper = Annotated[Path | None, Option(metavar="CSV", help="Your corrections to the published numbers.")]
Baseline = Annotated[
    str | None,
    Option(metavar="ARM", help="Measure gaps from this rule, control, RULE:CONTROL or AXIS=VALUE."),
]
Weights = Annotated[
    str, Option(metavar="best|final|latest", help="Which weights. `latest` also reads an unfinished run.")
]


def _grid(suite: str, only: Only, settings: Set, seeds: Seeds, data: Data, plugins: Plugin) -> "Grid":
    from harness.runs.as_suite import open_grid
    from harness.suites.selection import Selection

    return open_grid(suite, Selection.parse(only or (), settings or (), seeds, data or (), plugins or ()))


def _out(out: Path | None, grid: "Grid", others: Sequence["Output"] = ()) -> Path:
    """Chooses the output folder, and tells the grid which ids its runs and those of `others` already have."""
    from harness import places
    from harness.runs.migrate import keep_stored_ids
    from harness.runs.output import Output

    path = out or places.results() / grid.suite.results
    for output in (Output(path), *others):
        keep_stored_ids(grid.registry, output.path, output.specs())
    return path


@app.command()
def reproduce(
    suite: Suite = "quick",
    out: Out = None,
    only: Only = None,
    settings: Set = None,
    seeds: Seeds = None,
    data: Data = None,
    plugin: Plugin = None,
    cluster: Cluster = None,
    no_wait: Annotated[bool, Option("--no-wait", help="Return once the jobs are queued.")] = False,
    jobs: Jobs = None,
    reuse: Reuse = None,
    max_gpu_hours: Annotated[
        float | None, Option(min=0, metavar="H", help="Stop, resumably, once the folder has cost this much.")
    ] = None,
    retrain: Annotated[
        bool,
        Option("--retrain", help="Train again the runs that the installed code would compute differently."),
    ] = False,
) -> None:
    """Prepare, train what is unfinished, evaluate, report and check. Always safe to run again."""
    from harness.launch.local import LocalMachine
    from harness.launch.profile import ClusterProfile
    from harness.runs.output import Output

    grid = _grid(suite, only, settings, seeds, data, plugin)
    if no_wait and not cluster:
        raise InputError("--no-wait goes with --cluster: local runs end when this command does")
    target = ClusterProfile.load(cluster, jobs) if cluster else LocalMachine(jobs)
    others = [Output.existing(folder) for folder in reuse or ()]

    from harness.commands.reproduce import reproduce
    from harness.launch.rounds import Launch

    launch = Launch(grid, Output(_out(out, grid, others)), target, others, max_gpu_hours, retrain)
    raise typer.Exit(reproduce(launch, wait=not no_wait))


@app.command()
def plan(
    suite: Suite = "quick",
    out: Out = None,
    only: Only = None,
    settings: Set = None,
    seeds: Seeds = None,
    data: Data = None,
    plugin: Plugin = None,
    cluster: Cluster = None,
    jobs: Jobs = None,
    reuse: Reuse = None,
    speed: Annotated[Path | None, Option(metavar="FILE", help="Saved output of `bench --json`.")] = None,
    gpu: Annotated[
        str | None, Option(metavar="NAME", help="Price this GPU.  [default: the profile's gpu_type, or h100]")
    ] = None,
    max_gpu_hours: Annotated[
        float | None, Option(min=0, metavar="H", help="Say which runs this budget covers.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the runs, with their size, hours and disk. Writes and downloads nothing."""
    from harness.commands.plan import Pricing, plan
    from harness.launch.profile import ClusterProfile
    from harness.runs.output import Output

    grid = _grid(suite, only, settings, seeds, data, plugin)
    others = [Output.existing(folder) for folder in reuse or ()]
    pricing = Pricing.from_options(ClusterProfile.load(cluster, jobs) if cluster else None, jobs, speed, gpu)
    plan(grid, _out(out, grid, others), pricing, others, max_gpu_hours, as_json)


@app.command()
def prepare(
    suite: Suite = "quick",
    out: Out = None,
    only: Only = None,
    settings: Set = None,
    data: Data = None,
    plugin: Plugin = None,
    download_only: Annotated[bool, Option("--download-only", help="Leave tokenising to a job.")] = False,
    jobs: Annotated[int | None, Option(min=1, metavar="N", help="Threads.  [default: all cores]")] = None,
) -> None:
    """Download and tokenise only."""
    from harness.commands.prepare import prepare

    grid = _grid(suite, only, settings, None, data, plugin)
    prepare(grid, _out(out, grid), download_only, jobs)


@app.command()
def status(
    out: Folder,
    watch: Annotated[bool, Option("--watch", help="Keep it up to date until the runs end.")] = False,
    against: Annotated[
        Path | None, Option(metavar="OUT", help="Warn of curves that stray from this folder's.")
    ] = None,
    baseline: Baseline = None,
    as_json: Json = False,
) -> None:
    """Show progress, the latest losses, hours, and the cause of each failure."""
    from harness.commands.status import status

    status(out, as_json, watch, against, baseline)


@app.command()
def cancel(out: Folder) -> None:
    """Stop this folder's jobs, and no others. `reproduce` resumes them."""
    from harness.commands.cancel import cancel

    cancel(out)


@app.command()
def report(
    folders: Annotated[list[Path], Argument(metavar="OUT...", help="Output folders to merge.")],
    only: Only = None,
    baseline: Baseline = None,
    paper: Paper = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: report/ in the first folder]")] = None,
) -> None:
    """Rebuild the report. Unfinished runs are drawn, and left out of every verdict."""
    from harness.commands.report import report
    from harness.suites.selection import parse_only

    report(folders, parse_only(only or ()), baseline, paper, out)


@app.command()
def check(
    results: Annotated[Path, Argument(metavar="OUT_OR_CSV")],
    against: Annotated[
        Path | None, Option(metavar="OUT_OR_CSV", help="Earlier results to compare with.")
    ] = None,
    tolerance: Annotated[float | None, Option(min=0, metavar="T", help="For --against, in nats.")] = None,
    paper: Paper = None,
    only: Only = None,
    baseline: Baseline = None,
    own: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="A rule, data set or size in a CSV that is yours, and no typo. Repeatable."
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="OURS=THEIRS", help="Name a CSV's column, as in val_loss=eval_loss. Repeatable."),
    ] = None,
    label: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Give every row of a CSV a value, as in size=small. Repeatable."),
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on `close` too.")] = False,
    as_json: Json = False,
) -> None:
    """Give verdicts against the paper. Exits 1 if one fails, 3 if runs are unfinished or none was judged."""
    from harness.commands.check import CheckOptions, check
    from harness.suites.selection import parse_only

    options = CheckOptions(
        against=against,
        tolerance=tolerance,
        paper=paper,
        only=parse_only(only or ()),
        baseline=baseline,
        own_names=own or (),
        columns=column or (),
        labels=label or (),
        strict=strict,
        as_json=as_json,
    )
    raise typer.Exit(check(results, options))


@app.command()
def diff(
    a: Annotated[Path, Argument(metavar="A", help="A run's folder, or an output folder.")],
    b: Annotated[Path, Argument(metavar="B", help="Another of the same kind.")],
    only: Only = None,
    tolerance: Annotated[
        float, Option(min=0, metavar="T", help="Losses this many nats apart count as equal.")
    ] = 0.0,
    as_json: Json = False,
) -> None:
    """Name what differs between two runs, and the step at which their losses part. Exits 1 if they differ."""
    from harness.commands.diff import diff
    from harness.suites.selection import parse_only

    raise typer.Exit(diff(a, b, parse_only(only or ()), tolerance, as_json))


@app.command()
def batch(
    run: Run,
    step: Annotated[int, Option(min=1, metavar="N", help="The step, counted from 1.")],
    as_json: Json = False,
) -> None:
    """Print the text that a run trains on at one step."""
    from harness.commands.batch import batch

    batch(run, step, as_json)


@app.command()
def verify(
    out: Folder,
    replay: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Also retrain each run's first N steps, and compare them."),
    ] = None,
    only: Only = None,
    data: Data = None,
    plugin: Plugin = None,
    as_json: Json = False,
) -> None:
    """Check the results against the logs, checksums and ids. Exits 1 on a difference."""
    from harness.commands.verify import verify
    from harness.suites.selection import Selection

    selection = Selection.parse(only or (), data=data or (), plugins=plugin or ())
    raise typer.Exit(verify(out, replay, selection, as_json))


@app.command()
def bundle(
    out: Folder, archive: Annotated[Path, Argument(metavar="FILE.zip", help="Where to write.")]
) -> None:
    """Write a small archive of the runs' records, without weights, paths or host names."""
    from harness.commands.bundle import bundle

    bundle(out, archive)


@app.command("eval")
def evaluate(
    model: Annotated[str, Argument(help="A run's folder, an output folder, gpt2 or gpt2-medium.")],
    task: Annotated[str, Option("--task", metavar="TASK", help="loss, hellaswag or arc_easy.")],
    shots: Annotated[int, Option(min=0, metavar="N", help="Solved examples before each item.")] = 0,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Only the first N items or blocks.")] = None,
    data: Data = None,
    text_column: Annotated[
        str, Option(metavar="NAME", help="The column that holds the text to score.")
    ] = "text",
    weights: Weights = "best",
    plugin: Plugin = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Score GPT-2 for this folder's report.")] = None,
    as_json: Json = False,
) -> None:
    """Score a run, all the runs of an output folder, or GPT-2, on text or on a downstream task."""
    from harness.commands import models
    from harness.suites.selection import parse_data

    sources = parse_data(data or ())
    models.evaluate(
        model,
        task,
        shots=shots,
        limit=limit,
        data=sources,
        text_column=text_column,
        weights=weights,
        plugins=plugin or (),
        out=out,
        as_json=as_json,
    )


@app.command()
def sample(
    run: Run,
    prompt: Annotated[str, Option(help="Text to continue.")] = "",
    tokens: Annotated[int, Option(min=1, help="How many to generate.")] = 200,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, Option(min=1, help="Draw from the K likeliest only.")] = None,
    seed: int = 0,
    weights: Weights = "best",
    plugin: Plugin = None,
) -> None:
    """Print text from a run."""
    from harness.commands import models

    models.sample(
        run,
        prompt=prompt,
        tokens=tokens,
        temperature=temperature,
        top_k=top_k,
        seed=seed,
        weights=weights,
        plugins=plugin or (),
    )


@app.command()
def export(
    run: Run,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where to write.")] = None,
    weights: Weights = "best",
    plugin: Plugin = None,
) -> None:
    """Write a run's weights for other tools."""
    from harness.commands import models

    models.export(run, out=out, weights=weights, plugins=plugin or ())


@app.command()
def doctor(
    suite: Annotated[str | None, Argument(help="[default: published with GPUs, quick without]")] = None,
    cluster: Cluster = None,
    out: Out = None,
    only: Only = None,
    settings: Set = None,
    plugin: Plugin = None,
    as_json: Json = False,
) -> None:
    """Check gradients, speed and resuming at the suite's largest size, on a cluster or on this machine."""
    from harness import places
    from harness.commands.doctor import doctor
    from harness.launch.local import LocalMachine
    from harness.launch.profile import ClusterProfile

    target = ClusterProfile.load(cluster) if cluster else LocalMachine(jobs=1)
    if suite is None:
        has_gpus = target.profile.gpus if isinstance(target, ClusterProfile) else target.gpus
        suite = "published" if has_gpus else "quick"
    grid = _grid(suite, only, settings, None, None, plugin)
    raise typer.Exit(doctor(target, grid, out or places.results() / "doctor", as_json))


@app.command()
def clean(
    out: Folder,
    keep_best: Annotated[bool, Option("--keep-best", help="Keep each run's best weights.")] = False,
    drop_unscored: Annotated[
        bool, Option("--drop-unscored", help="Also remove weights that a missing downstream score needs.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Remove the weights and checkpoints of finished runs. This never causes retraining."""
    from harness.commands.clean import clean

    clean(out, keep_best, drop_unscored, dry_run, yes)


@app.command()
def bench(
    only: Annotated[
        list[str] | None, Option(metavar="PART", help="steps, memory, teleport, tokens or startup.")
    ] = None,
    repeats: Annotated[int, Option(min=1, metavar="N", help="Timed steps of the slowest contender.")] = 9,
    as_json: Json = False,
) -> None:
    """Time training steps beside `transformers`' GPT-2, and tokenising beside tiktoken."""
    from harness.commands.bench import bench

    bench(only or (), repeats, as_json)


def _is_explained(error: Exception) -> bool:
    """Whether the message is all that a user needs. Classes are matched by name, so that none is imported."""
    names = {kind.__name__ for kind in type(error).__mro__}
    return isinstance(error, InputError | OSError) or bool(names & {"TableError", "SlurmError"})


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # tables hold − and ±, which an ASCII locale lacks
    try:
        app(prog_name="yuriibench")
    except Exception as error:
        if not _is_explained(error):
            raise
        say(f"error: {error}")
        sys.exit(BAD_INPUT)
