"""The recorded losses of the `quick` runs, by platform and run id, and the check of a run against them."""

from functools import cache
from pathlib import Path
from typing import Any

from harness.runs.folder import RunFolder
from harness.runs.status import Status
from harness.storage import read_json
from paper_tables import Check

RECORD = Path(__file__).with_name("recorded.json")
LOSSES = ("best_val_loss", "final_val_loss", "final_train_loss")


def platform_of(run: RunFolder) -> str:
    """Where the run was trained, which need not be where it is checked."""
    versions = run.attempts()[-1].versions
    return f"{versions['platform']}, torch {'.'.join(versions['torch'].split('.')[:2])}"


@cache
def _record() -> dict[str, Any]:
    return read_json(RECORD)


def checks(run: RunFolder, status: Status) -> list[Check]:
    by_platform = {
        name: runs[status.planned.id]
        for name, runs in _record()["losses"].items()
        if status.planned.id in runs
    }
    result = run.result()
    if not by_platform or result is None or status.state != "done":
        return []
    if result["data_digest"] != _record()["data_digest"]:
        return []  # --data has put other text under the corpus's name
    own = platform_of(run)
    source = own if own in by_platform else next(iter(by_platform))
    tolerance = _record()["tolerance" if source == own else "tolerance_elsewhere"]
    note = f"recorded on {source}" + ("" if source == own else f"; none are for {own}, so the band is wider")
    axes = {axis: getattr(run.spec, axis) for axis in ("dataset", "size", "rule", "teleport", "seed")}
    return [
        Check(
            kind="regression",
            verdict="match" if abs(result[loss] - expected) <= tolerance else "mismatch",
            metric=loss,
            expected=expected,
            measured=result[loss],
            tolerance=tolerance,
            note=note,
            **axes,
        )
        for loss, expected in by_platform[source].items()
    ]
