"""Lets `plan` and `reproduce` take an output folder as their suite. None of the folder's code is loaded."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

from harness.data.corpus import DATASETS
from harness.data.sources import Source, parse_source
from harness.errors import InputError, validated
from harness.runs import migrate
from harness.runs.output import Output
from harness.spec import ExecSettings, RunSpec
from harness.storage import Damaged
from harness.suites.downstream import Downstream
from harness.suites.file import Clause, Suite, built_in_suites, load_suite
from harness.suites.grid import Expansion, Grid, LossOf
from harness.suites.planned import PlannedRun
from harness.suites.selection import Selection, check_run_count, choices_of, chosen
from harness.terminal import notice, warn


class StoredGrid(Grid):
    """Exactly the listed runs, at their tuned values. It loads no plugin but those that --plugin names."""

    def __init__(self, suite: Suite, planned_runs: Iterable[PlannedRun], selection: Selection) -> None:
        self.folder, self._runs = Path(suite.results), list(planned_runs)
        super().__init__(suite, selection)

    def _select(self) -> None:
        runs = _with_seeds(self._runs, self.selection.seeds) if self.selection.seeds else self._runs
        if only := self.selection.only:
            runs = list(compress(runs, chosen(list(map(choices_of, runs)), only)))
        if not runs:
            raise InputError(f"{self.suite.name} lists no run")
        self._runs = list(map(self._with_options, runs))

    def expand(self, loss_of: LossOf = lambda _: None) -> Expansion:
        for planned in self._runs:
            dataset = planned.spec.dataset
            if dataset not in (*DATASETS, *self.data.corpora) and loss_of(planned) is None:
                raise InputError(
                    f"{self.suite.name} has runs to train on {dataset}, which is not built in: "
                    f"say where its text is with --data {dataset}=PATH"
                )
        return Expansion(list(self._runs))

    def _with_options(self, planned: PlannedRun) -> PlannedRun:
        options = planned.execution.model_dump()
        for key, value in self.selection.settings.items():
            if not key.startswith("exec."):
                raise InputError(
                    f"the runs of {self.suite.name} keep their settings, so --set takes only exec.* options, "
                    f"not {key}: to change that, start from the suite file"
                )
            options[key.removeprefix("exec.")] = value
        keys = [f"exec.{key}" for key in ExecSettings.model_fields]
        return replace(planned, execution=validated(ExecSettings, options, "--set", keys, prefix="exec."))


def _with_seeds(runs: list[PlannedRun], seeds: int) -> list[PlannedRun]:
    """Gives each arm the seeds 0 to N-1. A listed run stays as it is, and a new one copies the arm's last."""

    def at_seed(planned: PlannedRun, seed: int) -> PlannedRun:
        return replace(planned, spec=RunSpec.model_validate(planned.spec.model_dump() | {"seed": seed}))

    sweeps = [planned for planned in runs if planned.is_trial]
    arms = {planned.row_key.arm: planned for planned in runs if not planned.is_trial}
    check_run_count(len(sweeps) + seeds * len(arms), f"--seeds {seeds}")
    listed = {planned.row_key: planned for planned in runs}
    seeded = (at_seed(arm, seed) for seed in range(seeds) for arm in arms.values())
    return [*sweeps, *(listed.get(planned.row_key, planned) for planned in seeded)]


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
    for name, source in list(sources.items()):
        # A bundle leaves out the start of a path, and another user's folder may be closed to us.
        if isinstance(source, Path) and not (source.is_absolute() and os.path.exists(source)):  # noqa: PTH110
            notice(
                f"{output.shown} read {name} from {source}, which is not here: --data {name}=PATH gives a copy"
            )
            del sources[name]
    return sources


def _as_it_was_trained(output: Output, planned: PlannedRun) -> PlannedRun:
    """On a CPU the threads and the micro-batch decide the last bits, and any other CPU can use the same ones."""
    run = output.run(planned)
    chosen = next((attempt.execution for attempt in reversed(run.attempts()) if attempt.execution), {})
    keys = ("threads", "micro_batch_size") if chosen.get("device") == "cpu" else ()
    options = planned.execution.model_dump(exclude={"wandb_project"}) | {key: chosen.get(key) for key in keys}
    return replace(planned, execution=validated(ExecSettings, options, str(run.attempts_file)))


def require_safe_to_train(grid: Grid, output: Output) -> None:
    """With a folder as the suite, refuses runs whose plugin is not named, and links out of that folder."""
    if grid.folder is None:
        return
    planned_runs = grid.expand(output.final_loss).planned_runs
    unfinished = [planned for planned in planned_runs if not output.run(planned).finished]
    require_plugins(grid, Output(grid.folder), unfinished)
    if output.path != grid.folder:
        return
    output.refuse_links_out()
    if not unfinished:
        notice("these runs are finished here. To train them again, pass another --out")


def require_plugins(grid: Grid, source: Output, planned_runs: Sequence[PlannedRun]) -> None:
    """Refuses runs whose plugin was not named with --plugin, and says where the folder keeps its copies."""
    try:
        for planned in planned_runs:
            grid.registry.require_plugins_of(planned.spec)
    except InputError as error:
        copies = dict.fromkeys(source.listing().plugin_files(source.shown))
        hint = f", and by name in {', '.join(map(str, copies))}. Read it before you run it" if copies else ""
        raise InputError(f"{error}{hint}") from None
