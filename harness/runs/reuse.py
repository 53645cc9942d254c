"""Moves runs in and out: finished ones from other output folders, and those of other code out of the way."""

import itertools
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness.runs.folder import RunFolder
from harness.runs.integrity import checked_log
from harness.runs.output import REPLACED, Output
from harness.storage import Damaged, replacing
from harness.suites.planned import PlannedRun
from harness.terminal import warn
from slurm.locks import Busy, locked


def reusable(
    output: Output, planned_runs: Iterable[PlannedRun], others: Sequence[Output]
) -> dict[str, RunFolder]:
    """Finds a finished copy elsewhere for each run that is not finished here, by id. The first folder wins."""
    found = {}
    for planned in planned_runs:
        if others and not output.run(planned).finished:
            copies = (other.run(planned) for other in others)
            if copy := next(filter(_is_finished_and_whole, copies), None):
                found[planned.id] = copy
    return found


def _is_finished_and_whole(run: RunFolder) -> bool:
    """The weights are too large to be read here. Their checksums come along, and every use checks them."""
    if not run.finished:
        return False
    try:
        checked_log(run)
    except Damaged as error:
        warn(f"a run is not reused, because {error}")
        return False
    return True


def _is_worth_copying(file: Path) -> bool:
    is_draft_or_checkpoint = file.name.startswith((".", "step-"))
    is_the_targets_own = file.name.startswith(("lock", "spec.json", "result.json"))
    return not (is_draft_or_checkpoint or is_the_targets_own or "wandb" in file.parts)


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as draft:
        if source.suffix == ".safetensors":
            try:
                os.link(source, draft)  # weights are large, and are never written in place
                return
            except OSError:
                pass
        shutil.copyfile(source, draft)


def adopt(source: RunFolder, target: RunFolder) -> bool:
    """Copies a finished run in. Returns False if the target is being trained right now."""
    try:
        with locked(target.lock, patience=1):
            spent = target.gpu_hours()
            for file in source.path.rglob("*"):
                relative = file.relative_to(source.path)
                if file.is_file() and _is_worth_copying(relative):
                    _copy(file, target.path / relative)
            # The result is written last, because it marks the run as finished.
            if result := source.result():
                result.model_copy(update={"gpu_hours_before_reuse": spent}).write(target.result_file)
            target.discard_checkpoints()
    except Busy:
        return False
    return True


def set_aside(run: RunFolder) -> None:
    """Moves the run to `OUT/replaced/`, which leaves it pending."""
    folder, spec = run.path.parent.with_name(REPLACED), run.spec
    folder.mkdir(exist_ok=True)
    names = (folder / f"{run.path.name}.{number}" for number in itertools.count(1))
    run.path.rename(next(name for name in names if not name.exists()))
    run.create(spec)
