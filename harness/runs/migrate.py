"""All that is known of what earlier releases stored."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.runs.snapshot import source_digest
from harness.storage import FORMAT
from slurm.commands import SlurmError

if TYPE_CHECKING:
    from harness.runs.output import Output

# The source digests of commits 40c7f3f and f1085fa, whose runs have no probe.
RELEASED_CODE = frozenset({"5fc899fad14f", "2b40951ac585"})
RELEASED_PROBES = Path(__file__).with_name("released_probes.json")


@cache
def released_probes() -> list[tuple[dict[str, object], list[float | None]]]:
    """What those releases compute. Each probe comes with the settings of the runs that it speaks for."""
    return [(entry["when"], entry["numbers"]) for entry in json.loads(RELEASED_PROBES.read_text())]


def needs_replay(run: RunFolder) -> bool:
    """Whether only its own log can show which code computes this run."""
    if not run.has_progress or run.probe() or source_digest() in run.known_code():
        return False
    codes = {attempt.code for attempt in run.attempts()}
    return not (codes and codes <= RELEASED_CODE)


def require_no_older_jobs(output: "Output") -> None:
    """An older release's jobs refuse today's files, so nothing may be written beside them."""
    try:
        is_older = json.loads(output.list_file.read_bytes())["format"] < FORMAT
    except (OSError, ValueError, LookupError, TypeError):
        return
    if not is_older:
        return
    live = sum(run.held for run in output.all_runs())
    with suppress(SlurmError):  # Without SLURM here, the runs' locks still show the jobs that train.
        live = max(live, sum(job.live for job in output.submissions.latest().values()))
    if live:
        raise InputError(
            f"{live} job(s) of an older release are still live in {output.shown}, so nothing was changed. Let them "
            f"finish, or stop them with `yuriibench cancel {output.shown}`, and then repeat this command"
        )
