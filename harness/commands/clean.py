"""`clean`: frees disk space. It keeps the results, and everything that an unfinished run needs to resume."""

import re
import sys
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.scores import awaiting_scores
from harness.storage import readable_size
from harness.terminal import notice, print_table

# The names of the weights and checkpoints that training writes, and of their drafts. Any other file is the user's.
_OURS = re.compile(r"(best|final|step-\d{9}-[0-9a-f]{16})\.safetensors|\.(best|final|step-).*\.draft")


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
            notice(
                [f"{run.path.name} keeps its weights, as a link leads to them: {run.checkpoints.resolve()}"]
            )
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
        notice([f"{lacking}. To go without those scores, add --drop-unscored"])
    return unscored


def clean(path: Path, keep_best: bool, drop_unscored: bool, dry_run: bool, yes: bool) -> None:
    output = Output.existing(path)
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
            [
                f"{linked} file(s) have other hard links, as after --reuse. Only the last link frees their space"
            ]
        )
    print(
        f"\nThis frees {readable_size(_freed_bytes(every_file))}. Losses, scores and reports stay; "
        "`eval`, `sample` and `export` need the weights (see --keep-best)."
    )
    if dry_run:
        return
    if not yes:
        if not sys.stdin.isatty():
            raise InputError("nothing was removed: add --yes to confirm")
        if input("Remove them? [y/N] ").strip().lower() not in ("y", "yes"):
            return
    freed = 0
    for run, files in found.items():
        run.record_removal(files, "was cleaned")
        for file in filter(Path.exists, files):
            freed += _freed_bytes([file])
            file.unlink()
    print(f"Freed {readable_size(freed)}.")
