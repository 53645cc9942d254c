"""`verify`, `cancel`, `clean`, `bundle` and `batch`: the commands that look after an output folder."""

import re
import signal
import socket
import sys
import time
import zipfile
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import psutil
import typer
from typer import Argument, Option

from harness.cli import FAILED
from harness.cli.options import Data, Folder, Json, OnlyOption, Plugins, RunPath
from harness.data.tokenizers import load_tokenizer, with_separators
from harness.data.tokens import TokenFiles, cached_tokens, required_tokens
from harness.errors import InputError
from harness.launch.inputs import Inputs
from harness.runs.as_suite import require_plugins, stored_grid
from harness.runs.bundle import bundled_files, is_bundle
from harness.runs.folder import RunFolder
from harness.runs.integrity import folder_problems, run_problems
from harness.runs.output import Output
from harness.runs.scores import awaiting_scores
from harness.storage import Damaged, readable_size, saving
from harness.suites.grid import Grid
from harness.suites.planned import PlannedRun, once_each
from harness.suites.selection import Selection
from harness.terminal import escape_controls, notice, print_json, print_lines, print_table, progress
from paper_tables.table import grouped
from slurm.local import END_NOW

if TYPE_CHECKING:
    from harness.training.replay import Replay


# The id of a run, or None for the folder as a whole, with what is wrong.
Problem = tuple[str | None, str]


def verify(
    out: Folder,
    replay_steps: Annotated[
        int | None, Option("--replay", min=1, metavar="N", help="Also retrain and compare the first N steps.")
    ] = None,
    only: OnlyOption = None,
    data: Data = None,
    plugin: Plugins = None,
    as_json: Json = False,
) -> None:
    selection = Selection.parse(only or (), data=data or (), plugins=plugin or ())
    if not replay_steps and (selection.data or selection.plugins):
        raise InputError("--data and --plugin go with --replay N, as only that trains anything")
    try:
        output = Output.existing(out)
        listed = output.planned_runs()
        problems: list[Problem] = [(None, message) for message in folder_problems(output)]
    except Damaged as error:
        raise typer.Exit(_show([], [(None, str(error))], {}, as_json)) from None

    runs = {run.path.name: run for run in output.all_runs()}
    if unlisted := runs.keys() - {planned.id for planned in listed}:
        notice(f"{len(unlisted)} run(s) are not listed, and so in no table, such as {min(unlisted)}")
    grid = stored_grid(output, selection) if replay_steps or selection.only else None
    if grid and selection.only:
        # A finished run needs no data, and here every run counts as one.
        listed, runs = grid.expand(lambda _: 0.0).planned_runs, {}
    runs |= {planned.id: output.run(planned) for planned in listed}
    started = [planned for planned in once_each(listed) if runs[planned.id].metrics.exists()]
    if grid and replay_steps:
        if not started:
            raise InputError(f"no such run in {output.shown} has started, so there is nothing to replay")
        require_plugins(grid, output, started)

    for run_id in progress(runs, "checking runs"):
        problems += [(run_id, message) for message in run_problems(runs[run_id])]
    replays: dict[str, Replay] = {}
    if grid and replay_steps:
        faulty = {run_id for run_id, _ in problems}
        sound = [planned for planned in started if planned.id not in faulty]
        replays = _replay(grid, output, sound, replay_steps)
        problems += [(run_id, found.problem) for run_id, found in replays.items() if found.problem]
    raise typer.Exit(_show(list(runs.values()), problems, replays, as_json))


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


def _token_files(grid: Grid, output: Output, planned: PlannedRun, digest: str | None) -> TokenFiles:
    dataset, inputs = planned.spec.dataset, Inputs(grid.data, output)
    remedy = f"give the text that it trained on with --data {dataset}=PATH"
    files = None if dataset in grid.selection.data else cached_tokens(digest)
    if files is None:
        if not inputs.knows(planned):
            raise InputError(f"{planned.title} cannot be replayed, as {dataset} is not built in: {remedy}")
        inputs.prepare([planned])
        files = TokenFiles(inputs.of(planned).folder)
    if digest not in (None, files.digest):
        raise InputError(
            f"{planned.title} trained on other tokens than {files.manifest.origin} gives: {remedy}"
        )
    files.verify()
    return files


def _show(
    runs: Sequence[RunFolder], problems: Sequence[Problem], replays: dict[str, "Replay"], as_json: bool
) -> int:
    finished = list(filter(None, (run.result() for run in runs)))
    if unchecked := sum(not result.has_checksums for result in finished):
        notice(f"{unchecked} run(s) have no checksums, so changed weights would not show")
    if as_json:
        found: dict[str, Any] = {"problems": [{"run": run, "message": message} for run, message in problems]}
        replayed = [{"run": run_id, **asdict(replay)} for run_id, replay in replays.items()]
        print_json(found | {"runs": len(runs), "finished": len(finished), "replays": replayed})
    else:
        for run_id, message in problems:
            subject = f"{run_id}: " if run_id and run_id not in message else ""
            print(escape_controls(f"problem: {subject}{message}"))
        print_lines(_replay_summary(replays.values()))
        outcome = f"{len(problems)} problem(s)" if problems else "the files agree with each other"
        print(f"Checked {len(runs)} run(s), {len(finished)} of them finished: {outcome}.")
    return FAILED if problems else 0


def _replay_summary(replays: Iterable["Replay"]) -> Iterator[str]:
    repeated = (found for found in replays if not found.problem)
    alike = grouped(repeated, lambda found: (found.steps, found.tolerance, ", ".join(found.differs_in)))
    for (steps, tolerance, differs_in), same in alike.items():
        how = "bit for bit."
        if tolerance:
            how = f"to {max(found.largest_difference for found in same):.2g} nats."
            how += f" Up to {tolerance:g} is allowed, as the replay differs in: {differs_in}."
        yield f"{len(same)} run(s) repeat their first {steps} step(s) {how}"


SAVE_SECONDS = 30.0
END_SECONDS = 5.0


def cancel(out: Folder) -> None:
    output = Output.existing(out)
    cancelled = output.submissions.cancel()
    held = filter(RunFolder.is_held, output.all_runs())
    local = [run for run in held if all(last.job == "local" for last in run.attempts()[-1:])]
    reachable = [run for run in local if _worker(run)]
    if hung := _still_running_after(signal.SIGTERM, reachable, SAVE_SECONDS):
        late = f"{len(hung)} run(s) did not save within {SAVE_SECONDS:g} s"
        notice(f"{late}, so they are ended now, and will resume from their last checkpoints")
    for number in (END_NOW, signal.SIGKILL):
        hung = _still_running_after(number, hung, END_SECONDS)
    stopped = len(reachable) - len(hung)
    print(f"Cancelled {cancelled} SLURM job(s) and stopped {stopped} local run(s). `reproduce` resumes them.")
    if left := [*hung, *(run for run in local if run not in reachable and run.is_held())]:
        example = f"{left[0].path.name}: {_why(left[0])}"
        raise InputError(f"{len(left)} run(s) could not be stopped, such as {example}")


def _worker(run: RunFolder) -> psutil.Process | None:
    """The recorded process, but only if it has the run's lock open. Ids are reused, and folders are copied."""
    for last in run.attempts()[-1:]:
        with suppress(psutil.Error):
            if last.host == socket.gethostname():
                process = psutil.Process(last.pid)
                if run.lock.resolve() in (Path(file.path) for file in process.open_files()):
                    return process
    return None


def _still_running_after(number: int, runs: Sequence[RunFolder], seconds: float) -> list[RunFolder]:
    for process in filter(None, map(_worker, runs)):
        with suppress(psutil.Error):
            process.send_signal(number)
            process.resume()  # A stopped process would not see the signal.
    deadline = time.monotonic() + seconds
    while (running := [run for run in runs if _worker(run)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    return running


def _why(run: RunFolder) -> str:
    if process := _worker(run):
        return f"its process {process.pid} outlasts SIGKILL, which points to a hung disk or GPU driver"
    if (attempts := run.attempts()) and (host := attempts[-1].host) != socket.gethostname():
        return f"it is being trained on {host}, so run `cancel` there"
    return "its lock is held, but not by a process of yours that trains it in this folder"


# The names of the weights and checkpoints that training writes, and of their drafts. Any other file is the user's.
_OURS = re.compile(
    r"(best|final|(trunk-\w{10}-)?step-\d{9}-[0-9a-f]{16})\.safetensors|\.(best|final|step-|trunk-).*\.draft"
)


def _removable(output: Output, keeping_best: Container[str]) -> Iterator[tuple[RunFolder, list[Path]]]:
    """Yields each run that has something to remove, with those files."""
    live = {key.name for key, job in output.submissions.latest().items() if job.live}
    for run in output.all_runs():
        if not run.finished or run.is_held() or run.path.name in live:
            continue
        kept = run.weights("best") if run.path.name in keeping_best else None
        ours = (file for file in sorted(run.checkpoints.glob("*")) if _OURS.fullmatch(file.name))
        files = [file for file in ours if file != kept and file.is_file() and not file.is_symlink()]
        if files and run.checkpoints.resolve() != run.checkpoints:
            notice(f"{run.path.name} keeps its weights, as a link leads to them: {run.checkpoints.resolve()}")
        elif files:
            yield run, files


def _freed_bytes(files: Sequence[Path]) -> int:
    """A file's space is freed only with its last hard link, and `--reuse` makes such links."""
    stats = (file.stat() for file in files)
    links = Counter((stat.st_dev, stat.st_ino, stat.st_nlink, stat.st_size) for stat in stats)
    return sum(size for (_, _, existing, size), removed in links.items() if removed == existing)


def _keeping_best(output: Output, keep_best: bool, drop_unscored: bool) -> set[str]:
    """The ids of the runs whose best weights stay."""
    with_best = {run.path.name for run in output.all_runs() if run.weights("best").exists()}
    if keep_best:
        return with_best
    unscored = set() if drop_unscored else with_best & awaiting_scores(output)
    if unscored:
        lacking = f"{len(unscored)} run(s) keep their best weights, as downstream scores are still to be made"
        notice(f"{lacking}. To go without those scores, add --drop-unscored")
    return unscored


def clean(
    out: Folder,
    keep_best: Annotated[bool, Option("--keep-best", help="Keep each run's best weights.")] = False,
    drop_unscored: Annotated[
        bool, Option("--drop-unscored", help="Also remove weights that a missing downstream score needs.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    output = Output.existing(out)
    output.require_no_older_jobs()
    found = dict(_removable(output, _keeping_best(output, keep_best, drop_unscored)))
    if not found:
        print("Nothing to remove: weights are only removed from finished runs that no job is using.")
        return
    rows = (
        [run.path.name, ", ".join(file.name for file in files), readable_size(_freed_bytes(files))]
        for run, files in found.items()
    )
    print_table(["from", "remove", "frees"], rows)
    every_file = [file for files in found.values() for file in files]
    if linked := sum(file.stat().st_nlink > 1 for file in every_file):
        notice(
            f"{linked} file(s) have other hard links, as after --reuse. Only the last link frees their space"
        )
    freed = readable_size(_freed_bytes(every_file))
    print(
        f"\nThis frees {freed}. Losses, scores and reports stay; "
        "`eval`, `sample` and `export` need the weights (see --keep-best)."
    )
    if steps := [run.spec.trunk_steps for run in found if any("trunk" in file.name for file in found[run])]:
        again = f"Without one, a longer run trains up to {max(steps):,} steps again."
        print(f"{len(steps)} of these files are trunks. {again}")
    if dry_run:
        return
    if not (yes or sys.stdin.isatty()):
        raise InputError("nothing was removed: add --yes to confirm")
    if yes or typer.confirm("Remove them?"):
        for run, files in found.items():
            run.record_removal(files, "was cleaned")
            for file in files:
                file.unlink(missing_ok=True)
        print(f"Freed {freed}.")


def bundle(
    out: Folder, archive: Annotated[Path, Argument(metavar="FILE.zip", help="Where to write.")]
) -> None:
    output = Output.existing(out)
    if archive.suffix.lower() != ".zip":
        raise InputError(f"a bundle is a zip archive, so name it {archive.name}.zip, not {archive.name}")
    if archive.exists() and not is_bundle(archive):
        raise InputError(f"{archive} holds something other than a bundle: choose another name, or remove it")
    with saving(archive) as file, zipfile.ZipFile(file, "w") as opened:
        for name, content in bundled_files(output):
            # A member made this way has a fixed date, so the same folder always gives the same bytes.
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            opened.writestr(member, content, zipfile.ZIP_DEFLATED)
    runs = output.all_runs()
    unfinished = sum(not run.finished for run in runs)
    counts = f"{len(runs)} run(s)" + (f", {unfinished} of them unfinished," if unfinished else "")
    print(f"Wrote {counts} to {archive} ({readable_size(archive.stat().st_size)}).")
    print(
        "It has no weights, job logs or report. `yuriibench report` rebuilds the report from the unpacked folder."
    )


def batch(
    folder: RunPath,
    step: Annotated[int, Option(min=1, metavar="N", help="The step, counted from 1.")],
    as_json: Json = False,
) -> None:
    run = RunFolder(folder)
    spec = run.spec
    if not 1 <= step <= spec.train.steps:
        raise InputError(f"--step must be from 1 to {spec.train.steps}, which is this run's last step")
    if (digest := run.data_digest()) is None:
        raise InputError(f"{folder} has not started, so it has not recorded which token files it trains on")
    files = required_tokens(digest, folder.name)
    batches, tokenizer = files.batches(spec), load_tokenizer(spec.data.tokenizer)
    sequences = [
        {"start": start, "tokens": tokens, "text": with_separators(tokenizer, tokens)}
        for start, tokens in zip(batches.starts(step).tolist(), batches(step).tolist(), strict=True)
    ]
    if as_json:
        print_json({"run": spec.id, "step": step, "sequences": sequences})
        return
    for number, sequence in enumerate(sequences, 1):
        print(f"--- step {step}, sequence {number} of {len(sequences)}, from token {sequence['start']:,}")
        print(escape_controls(sequence["text"]))
