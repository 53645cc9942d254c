"""Lets `plan` and `reproduce` take an output folder as their suite. None of the folder's code is loaded."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.data.sources import HubPath, Source, parse_source
from harness.errors import InputError, validated
from harness.runs import migrate
from harness.runs.output import Output
from harness.spec import ExecSettings
from harness.storage import Damaged
from harness.suites.downstream import Downstream
from harness.suites.file import Clause, Suite, built_in_suites, load_suite
from harness.suites.grid import Grid
from harness.suites.planned import PlannedRun
from harness.suites.selection import Selection
from harness.suites.stored import StoredGrid
from harness.terminal import notice, warn


def open_grid(suite: str, selection: Selection) -> Grid:
    """SUITE is a built-in suite, a suite file or an output folder."""
    if suite in built_in_suites() or not Path(suite).is_dir():
        return Grid(load_suite(suite), selection)
    return stored_grid(Output.existing(Path(suite)), selection)


def stored_grid(output: Output, selection: Selection) -> StoredGrid:
    """The folder's runs. Their default output folder is that folder itself."""
    listing = output.listing()
    commands = listing.latest_commands()
    scoring = [command.downstream for command in commands if command.downstream.datasets]
    suite = Suite(
        name=commands[-1].suite if commands else output.path.name,
        results=str(output.path),
        data=_available_data(output, selection),
        claims=tuple(listing.claims()),
        report=listing.report_settings(),
        sweeps=tuple(Clause(sweep.when, sweep.values) for command in commands for sweep in command.sweeps),
        downstream=scoring[-1] if scoring else Downstream(),
        files=tuple(_suite_files(output)),
    )
    runs = [_as_it_was_trained(output, planned) for planned in output.planned_runs()]
    grid = StoredGrid(suite, runs, selection)
    migrate.recognise_plugins(grid.registry, output.path)
    return grid


def _suite_files(output: Output) -> list[Path]:
    files = []
    for command in output.listing().latest_commands():
        try:
            command.read_sources(output.path)
        except Damaged as error:
            warn(str(error))
        else:
            files += [command.folder(output.path) / name for name in command.files]
    return files


def _available_data(output: Output, selection: Selection) -> dict[str, Source]:
    """The recorded --data, as far as this machine can reach it."""
    recorded = {name: text for command in output.listing().commands for name, text in command.data.items()}
    sources = {name: parse_source(text) for name, text in recorded.items() if name not in selection.data}
    absent = [
        name for name, source in sources.items() if not isinstance(source, HubPath) and not _is_here(source)
    ]
    notice(
        f"{output.shown} read {name} from {recorded[name]}, which is not here: --data {name}=PATH gives a copy"
        for name in absent
    )
    return {name: source for name, source in sources.items() if name not in absent}


def _is_here(path: Path) -> bool:
    """A bundle leaves out the start of a path, and another user's folder may be closed to us."""
    return path.is_absolute() and os.path.exists(path)  # noqa: PTH110


def _as_it_was_trained(output: Output, planned: PlannedRun) -> PlannedRun:
    """On a CPU the threads and the micro-batch decide the last bits, and any other CPU can use the same ones."""
    attempts = output.run(planned).attempts()
    chosen = next((attempt.execution for attempt in reversed(attempts) if attempt.execution), {})
    keys = ("threads", "micro_batch_size") if chosen.get("device") == "cpu" else ()
    options = planned.execution.model_dump(exclude={"wandb_project"}) | {key: chosen.get(key) for key in keys}
    return replace(
        planned, execution=validated(ExecSettings, options, str(output.run(planned).attempts_file))
    )


def source_folder(grid: Grid) -> Output | None:
    """The output folder that was given as the suite, if one was."""
    return Output(Path(grid.suite.results)) if isinstance(grid, StoredGrid) else None


def require_safe_to_train(grid: Grid, output: Output) -> None:
    """With a folder as the suite, refuses runs whose plugin is not named, and links out of that folder."""
    if (source := source_folder(grid)) is None:
        return
    planned_runs = grid.expand(output.final_loss).planned_runs
    unfinished = [planned for planned in planned_runs if not output.run(planned).finished]
    require_plugins(grid, source, unfinished)
    if output.path != source.path:
        return
    output.refuse_links_out()
    if not unfinished:
        notice(["these runs are finished here. To train them again, pass another --out"])


def require_plugins(grid: Grid, source: Output, planned_runs: Sequence[PlannedRun]) -> None:
    """Refuses runs whose plugin was not named with --plugin, and says where the folder keeps its copies."""
    try:
        grid.require_rules(planned_runs)
    except InputError as error:
        copies = {
            command.folder(source.shown) / name: None
            for command in source.listing().commands
            for name in command.plugins
        }
        hint = f", and by name in {', '.join(map(str, copies))}. Read it before you run it" if copies else ""
        raise InputError(f"{error}{hint}") from None
