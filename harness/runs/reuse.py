"""Takes finished runs from other output folders, which it only reads."""

import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.storage import Busy, locked, replacing
from harness.suites.planned import PlannedRun

_NOT_TAKEN = ("lock", "result.json")


def reusable(
    output: Output, planned_runs: Iterable[PlannedRun], others: Sequence[Output]
) -> dict[str, RunFolder]:
    """By id: a finished run elsewhere, for each run that is not finished here."""
    return {
        planned.id: other.run(planned)
        for planned in planned_runs
        for other in reversed(others)
        if other.run(planned).finished and not output.run(planned).finished
    }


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
    """False if the target is being trained right now."""
    try:
        with locked(target.lock, patience=1):
            spent = target.gpu_hours()
            files = [
                file for file in source.path.rglob("*") if file.is_file() and file.name not in _NOT_TAKEN
            ]
            for file in files:
                if (
                    not file.name.startswith((".", "step-"))
                    and "wandb" not in file.relative_to(source.path).parts
                ):
                    _copy(file, target.path / file.relative_to(source.path))
            # Last, because it is what marks the run as finished.
            target.write_result({**(source.result() or {}), "gpu_hours_before_reuse": spent})
            target.discard_checkpoints()
    except Busy:
        return False
    return True
