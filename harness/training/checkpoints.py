"""Checkpoints: `step-STEP-CHECKSUM.safetensors`. The checksum is in the name, so one rename publishes both."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.runs.integrity import checkpoint_is_whole, checksum
from harness.storage import DRAFT_SUFFIX
from harness.training.weights import write_tensors

KEPT = 2


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.split("-")[1])


def save(run: RunFolder, step: int, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    unnamed = run.checkpoints / f".unnamed{DRAFT_SUFFIX}"
    write_tensors(unnamed, tensors, metadata)
    unnamed.replace(run.checkpoints / f"step-{step:09}-{checksum(unnamed)}.safetensors")
    for old in run.newest_checkpoints()[KEPT:]:
        old.unlink()


def newest_valid(run: RunFolder, expected_step: int, warn: Callable[[str], None]) -> Path | None:
    """Returns None only if the run never had a checkpoint. One that lost them must not quietly start again."""
    for leftover in run.checkpoints.glob(
        f".*{DRAFT_SUFFIX}"
    ):  # A process that was killed while saving leaves these.
        leftover.unlink()
    found = run.newest_checkpoints()
    valid = next(filter(checkpoint_is_whole, found), None)
    if valid is None:
        if found or expected_step:
            problem = (
                f"all its checkpoints are damaged, {found[0].name} too"
                if found
                else f"its checkpoint of step {expected_step} is gone"
            )
            raise InputError(
                f"the run cannot resume, as {problem}: restore {run.checkpoints} from a copy, or move "
                f"{run.path} out of the output folder to train it from the start"
            )
        return None
    for damaged in found[: found.index(valid)]:
        warn(f"the checkpoint {damaged.name} is damaged: resuming from {valid.name}")
        damaged.rename(damaged.with_suffix(".damaged"))
    if valid == found[0] and step_of(valid) < expected_step:
        warn(f"the checkpoint of step {expected_step} is gone: resuming from {valid.name}")
    return valid
