"""`clean`: frees disk space. It keeps the results, and everything that an unfinished run needs to resume."""

import itertools
import shutil
import sys
from collections.abc import Container, Iterator
from pathlib import Path

from harness.errors import InputError
from harness.runs.folder import WEIGHTS, RunFolder
from harness.runs.output import Output
from harness.runs.scores import awaiting_scores
from harness.storage import DRAFT_SUFFIX, bytes_under, readable_size
from harness.terminal import notice, print_table

_DRAFTS = f".*{DRAFT_SUFFIX}"


def _removable(output: Output, keeping_best: Container[str]) -> Iterator[tuple[Path, list[Path]]]:
    """Yields each folder that has something to remove, with the paths to remove from it."""
    live = {key.name for key, job in output.submissions.latest().items() if job.live}
    runs = output.all_runs()
    for run in runs:
        if run.finished and not run.held and run.path.name not in live:
            kept = run.weights("best") if run.path.name in keeping_best else None
            ours = [
                *map(run.weights, WEIGHTS),
                *run.checkpoints.glob("step-*"),
                *run.checkpoints.glob(_DRAFTS),
            ]
            if files := [file for file in ours if file != kept and file.is_file()]:
                yield run.path, files
    if not live and not any(run.held for run in runs) and (output.path / "compiler").exists():
        yield output.path / "compiler", [output.path / "compiler"]


def _size(paths: list[Path]) -> int:
    return sum(bytes_under(path) if path.is_dir() else path.stat().st_size for path in paths)


def _keeping_best(output: Output, keep_best: bool, drop_unscored: bool) -> set[str]:
    """The ids of the runs whose best weights stay."""
    with_best = {run.path.name for run in output.all_runs() if run.weights("best").exists()}
    if keep_best:
        return with_best
    unscored = set() if drop_unscored else with_best & awaiting_scores(output)
    if unscored:
        lacking = f"{len(unscored)} run(s) keep their best weights, as downstream scores are still to be made"
        notice([f"{lacking}. To go without those scores, add --drop-unscored"])
    return unscored


def clean(path: Path, keep_best: bool, drop_unscored: bool, dry_run: bool, yes: bool) -> None:
    output = Output.existing(path)
    found = dict(_removable(output, _keeping_best(output, keep_best, drop_unscored)))
    if not found:
        print("Nothing to remove: weights are only removed from finished runs that no job is using.")
        return
    rows = (
        [owner.name, ", ".join(p.name for p in paths), readable_size(_size(paths))]
        for owner, paths in found.items()
    )
    print_table(["from", "remove", "size"], rows)
    total = readable_size(sum(map(_size, found.values())))
    print(
        f"\nThis frees {total}. Losses, scores and reports stay; "
        "`eval`, `sample` and `export` need the weights (see --keep-best)."
    )
    if dry_run:
        return
    if not yes:
        if not sys.stdin.isatty():
            raise InputError("nothing was removed: add --yes to confirm")
        if input("Remove them? [y/N] ").strip().lower() not in ("y", "yes"):
            return
    for owner, paths in found.items():
        if (run := RunFolder(owner)).finished:
            run.record_removal(paths, "was cleaned")
    for unneeded in itertools.chain(*found.values()):
        if unneeded.is_dir():
            shutil.rmtree(unneeded)
        else:
            unneeded.unlink(missing_ok=True)
    print(f"Freed {total}.")
