"""`verify`: checks an output folder's files against each other, and can retrain its runs' first steps."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import InputError
from harness.runs.as_suite import require_plugins, stored_grid
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.verification import folder_problems, run_problems
from harness.storage import Damaged
from harness.suites.grid import Grid
from harness.suites.planned import PlannedRun, once_each
from harness.suites.selection import Selection
from harness.terminal import harmless, notice, print_json, progress

if TYPE_CHECKING:
    from harness.data.tokens import TokenFiles
    from harness.training.replay import Replay

DIFFERENT = 1

# The id of a run, or None for the folder as a whole, with what is wrong.
Problem = tuple[str | None, str]


def verify(path: Path, replay_steps: int | None, selection: Selection, as_json: bool) -> int:
    """Returns the exit code."""
    if not replay_steps and (selection.data or selection.plugins):
        raise InputError("--data and --plugin go with --replay N, as only that trains anything")
    try:
        output = Output.existing(path)
        listed = output.planned_runs()
        problems: list[Problem] = [(None, message) for message in folder_problems(output)]
    except Damaged as error:
        return _show([], [(None, str(error))], {}, as_json)

    runs = {run.path.name: run for run in output.all_runs()}
    if unlisted := runs.keys() - {planned.id for planned in listed}:
        notice([f"{len(unlisted)} run(s) are not listed, and so in no table, such as {min(unlisted)}"])
    grid = stored_grid(output, selection) if replay_steps or selection.only else None
    if grid and selection.only:
        # A finished run needs no data, and here every run counts as one.
        listed, runs = grid.expand(lambda _: 0.0).planned_runs, {}
    runs |= {planned.id: output.run(planned) for planned in listed}
    to_replay = [
        planned for planned in once_each(listed) if replay_steps and runs[planned.id].metrics.exists()
    ]
    if grid and replay_steps:
        if not to_replay:
            raise InputError(
                f"none of these runs in {output.shown} has started, so there is nothing to replay"
            )
        require_plugins(grid, output, to_replay)

    for run_id in progress(runs, "checking runs"):
        problems += [(run_id, message) for message in run_problems(runs[run_id])]
    replays: dict[str, Replay] = {}
    if grid and replay_steps:
        faulty = {run_id for run_id, _ in problems}
        sound = [planned for planned in to_replay if planned.id not in faulty]
        replays = _replay(grid, output, sound, replay_steps)
        problems += [(run_id, found.problem) for run_id, found in replays.items() if found.problem]
    return _show(list(runs.values()), problems, replays, as_json)


def _replay(
    grid: Grid, output: Output, planned_runs: Sequence[PlannedRun], steps: int
) -> dict[str, "Replay"]:
    from harness.training.replay import replay

    # All the data comes first, so that a missing data set is refused before any training.
    by_digest = {output.run(planned).data_digest(): planned for planned in planned_runs}
    tokens = {digest: _token_files(grid, output, planned, digest) for digest, planned in by_digest.items()}
    runs = [output.run(planned) for planned in planned_runs]
    return {
        run.path.name: replay(run, tokens[run.data_digest()], grid.registry, steps)
        for run in progress(runs, "replaying runs")
    }


def _token_files(grid: Grid, output: Output, planned: PlannedRun, digest: str | None) -> "TokenFiles":
    from harness.data.corpus import DATASETS
    from harness.data.tokens import TokenFiles, cached_tokens
    from harness.launch.inputs import Inputs

    dataset = planned.spec.dataset
    remedy = f"give the text that it trained on with --data {dataset}=PATH"
    files = None if dataset in grid.selection.data else cached_tokens(digest)
    if files is None:
        if dataset not in (*DATASETS, *grid.data.corpora):
            raise InputError(f"{planned.title} cannot be replayed, as {dataset} is not built in: {remedy}")
        inputs = Inputs(grid.data, output)
        inputs.prepare([planned])
        files = TokenFiles(inputs.of(planned).folder)
    if digest not in (None, files.digest):
        raise InputError(
            f"{planned.title} trained on other tokens than {files.manifest['origin']} gives: {remedy}"
        )
    files.verify()
    return files


def _show(
    runs: Sequence[RunFolder], problems: Sequence[Problem], replays: dict[str, "Replay"], as_json: bool
) -> int:
    finished = list(filter(None, (run.result() for run in runs)))
    if unchecked := sum(not result.has_checksums for result in finished):
        notice([f"{unchecked} run(s) have no checksums, so changed weights would not show"])
    if as_json:
        found: dict[str, Any] = {"problems": [{"run": run, "message": message} for run, message in problems]}
        replayed = [{"run": run_id, **asdict(replay)} for run_id, replay in replays.items()]
        print_json(found | {"runs": len(runs), "finished": len(finished), "replays": replayed})
    else:
        for run_id, message in problems:
            subject = f"{run_id}: " if run_id and run_id not in message else ""
            print(harmless(f"problem: {subject}{message}"))
        for line in _replay_summary(replays.values()):
            print(line)
        outcome = f"{len(problems)} problem(s)" if problems else "the files agree with each other"
        print(f"Checked {len(runs)} run(s), {len(finished)} of them finished: {outcome}.")
    return DIFFERENT if problems else 0


def _replay_summary(replays: Iterable["Replay"]) -> list[str]:
    groups: dict[tuple[int, float, str], list[float]] = {}
    for found in replays:
        if not found.problem:
            key = (found.steps, found.tolerance, ", ".join(found.differs_in))
            groups.setdefault(key, []).append(found.largest_difference)
    lines = []
    for (steps, tolerance, differs_in), differences in groups.items():
        how = f"to {max(differences):.2g} nats" if tolerance else "bit for bit"
        band = (
            f" Up to {tolerance:g} is allowed, as the replay differs in: {differs_in}." if tolerance else ""
        )
        lines.append(f"{len(differences)} run(s) repeat their first {steps} step(s) {how}.{band}")
    return lines
