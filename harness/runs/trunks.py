"""Lets runs that differ only in their length train their common steps once.

Under `wsd` with a fixed warm-up, such runs are equal up to the shorter one's decay. Each keeps its checkpoint of that
step, its trunk. A longer run starts as a copy of the shorter one up to there, and then resumes like any other.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.records import Attempt, counted_attempts
from harness.runs.status import Status
from harness.spec import RunSpec
from harness.storage import link_or_copy
from harness.suites.planned import PlannedRun

_TRUNKS = f"checkpoints/trunk-*-step-{9 * '[0-9]'}-*.safetensors"


def _prefix(spec: RunSpec) -> str:
    return f"trunk-{spec.trunk_digest}-"


def keep(run: RunFolder, checkpoint: Path) -> None:
    link_or_copy(checkpoint, checkpoint.with_name(_prefix(run.spec) + checkpoint.name))


class Trunk(NamedTuple):
    step: int
    file: Path

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.file.parent.parent)

    @property
    def checkpoint_name(self) -> str:
        return self.file.name.split("-", 2)[2]

    def attempts(self) -> list[Attempt]:
        """Those that trained its steps, as the record of a run that starts from it has them. They cost it nothing."""
        unpaid = {"seconds": 0.0, "saved_seconds": 0.0, "startup_seconds": 0.0, "stalled_seconds": 0.0}
        return [
            replace(
                old,
                **unpaid,  # type: ignore[arg-type]
                step=old.from_step,
                saved_step=min(old.saved_step, self.step),
                outcome="interrupted",
                cause="",
                trunk_of=old.trunk_of or self.run.path.name,
            )
            for old in counted_attempts(self.run.attempts())
            if old.from_step < self.step
        ]


def _usable(files: Iterable[Path], spec: RunSpec) -> list[Trunk]:
    """The longest comes first."""
    named = (file for file in files if file.name.startswith(_prefix(spec)))
    trunks = (Trunk(int(file.name.split("-")[3]), file) for file in named)
    return sorted((trunk for trunk in trunks if trunk.step <= spec.trunk_steps), reverse=True)


def _files(output: Output, runs: str = "*") -> Iterator[Path]:
    """Runs that are no longer listed count too, as when --set has made the same arm longer."""
    return output.path.glob(f"runs/{runs}/{_TRUNKS}")


def stored_for(output: Output, spec: RunSpec) -> list[Trunk]:
    return _usable(_files(output, spec.id.rpartition("_")[0] + "_*"), spec) if spec.trunk_steps else []


class Start(NamedTuple):
    step: int
    after: PlannedRun | None = None  # The run that has yet to make the trunk.


def starts(
    output: Output, unfinished: Iterable[Status], reused: Iterable[RunFolder] = ()
) -> dict[str, Start]:
    """By id, the step from which each run will train, if they are trained in this order."""
    found, stored, earlier = {}, None, defaultdict[str, list[Start]](list)
    for status in unfinished:
        spec, options = status.planned.spec, [Start(status.step)]
        if spec.trunk_steps and not status.step:
            if stored is None:
                stored = defaultdict(list)
                for file in chain(_files(output), *(run.path.glob(_TRUNKS) for run in reused)):
                    stored[file.name.split("-")[1]].append(file)
            options += [Start(trunk.step) for trunk in _usable(stored[spec.trunk_digest], spec)]
            options += [start for start in earlier[spec.trunk_digest] if start.step <= spec.trunk_steps]
        found[spec.id] = max(options, key=lambda start: start.step)
        if spec.trunk_steps > found[spec.id].step:
            earlier[spec.trunk_digest].append(Start(spec.trunk_steps, status.planned))
    return found
