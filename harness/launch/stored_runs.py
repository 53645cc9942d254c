"""Reuses the finished runs of other folders, and refuses or sets aside the runs that other code trained."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.data.tokens import TokenFiles
from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.runs.integrity import checked_log
from harness.runs.output import REPLACED, Output, require_one_text
from harness.runs.records import Probe
from harness.runs.status import LIVE, statuses
from harness.storage import Damaged, copy_file, link_or_copy
from harness.suites.planned import PlannedRun, once_each
from harness.suites.selection import Only
from harness.terminal import notice, warn
from harness.training import same_code
from harness.training.same_code import Objection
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


def adopt(source: RunFolder, target: RunFolder) -> bool:
    """Copies a finished run in. Returns False if the target is being trained right now."""
    try:
        with locked(target.lock, patience=1):
            spent = target.gpu_hours()
            for file in source.path.rglob("*"):
                relative = file.relative_to(source.path)
                if file.is_file() and _is_worth_copying(relative):
                    copy = link_or_copy if file.suffix == ".safetensors" else copy_file
                    copy(file, target.path / relative)
            # The result is written last, because it marks the run as finished.
            if result := source.result():
                result.model_copy(update={"gpu_hours_before_reuse": spent}).write(target.result_file)
            target.discard_checkpoints()
    except Busy:
        return False
    return True


@dataclass
class StoredRuns:
    """`check` only reads, and `apply` then changes the folder. So a command that is refused has moved nothing."""

    output: Output
    others: Sequence[Output]
    plugins: Sequence[Path]
    retrain: bool
    only: Only

    def __post_init__(self) -> None:
        # The answer is None for a run that needs no check.
        self._answers: dict[Path, Probe | Objection | None] = {}
        self._outdated: list[PlannedRun] = []  # `apply` moves these away.
        self._in_training: set[str] = set()
        self.awaited: set[str] = set()  # The ids of the runs that `reuse` last found elsewhere.

    def reusable(self, planned_runs: Iterable[PlannedRun]) -> dict[str, RunFolder]:
        found = reusable(self.output, planned_runs, self.others).items()
        return {id: run for id, run in found if not isinstance(self._answers.get(run.path), Objection)}

    def check(self, asked: Sequence[PlannedRun], tokens: Mapping[str, Path], suite: str = "") -> None:
        """Refuses the runs that today's code would not compute, unless they are to be trained again.

        The folder's other runs count too, since its report pools them all. `tokens` is for `same_code.examine`,
        and `suite` for `Output.list_with`.
        """
        output, here = self.output, once_each(self.output.list_with(asked, self.only, suite))
        ids = {planned.id for planned in here}
        replaced = [old for old in output.planned_runs() if old.id not in ids]
        self._refuse_if_live(replaced, "with the same axes and other settings")
        runs = [*map(output.run, here), *self.reusable(asked).values()]
        if not (runs := [run for run in runs if run.path not in self._answers]):
            return
        to_train = [planned.spec for planned in asked if not output.run(planned).finished]
        answers = same_code.examine(runs, self.plugins, to_train, tokens, always=self.retrain)
        objections = same_code.objections_in(answers)
        if objections and not self.retrain:
            raise InputError(
                f"{same_code.in_words(objections)}\nUndo the change, or add --retrain to train them again. "
                f"That keeps their present folders in {output.shown / REPLACED}"
            )
        self._answers |= dict.fromkeys(run.path for run in runs) | answers
        self._outdated += [planned for planned in here if output.run(planned).path in objections]
        self._refuse_if_live(self._outdated, "that other code began")
        output.to_replace = {planned.id for planned in self._outdated}
        if elsewhere := self.reusable(asked):
            listed = map(output.run, output.planned_runs())
            require_one_text([*listed, *elsewhere.values()], "drop that --reuse, or use another --out")

    def _refuse_if_live(self, replaced: Sequence[PlannedRun], which: str) -> None:
        """A replaced run would keep spending GPU-hours, but `status` would no longer show it."""
        if live := [status for status in statuses(self.output, replaced) if status.state in LIVE]:
            raise InputError(
                f"{len(live)} run(s) {which} are still queued or running, such as {live[0].planned.title}: stop "
                f"them with `yuriibench cancel {self.output.shown}`, or use another --out"
            )

    def apply(self) -> None:
        """Moves the runs of other code to `OUT/replaced/`, which leaves them pending, and stores the new probes."""
        folder, self.output.to_replace = self.output.path / REPLACED, set()
        for planned in self._outdated:
            folder.mkdir(exist_ok=True)
            names = (folder / f"{planned.id}.{number}" for number in itertools.count(1))
            self.output.run(planned).path.rename(next(name for name in names if not name.exists()))
            self.output.run(planned).create(planned.spec)
        if moved := len(self._outdated):
            notice(f"{moved} run(s) of other code were moved to {self.output.shown / REPLACED}")
        self._outdated = []
        for run in [RunFolder(path) for path in self._answers if path.parent.parent == self.output.path]:
            self._store_probe(run, run)

    def _store_probe(self, checked: RunFolder, run: RunFolder) -> None:
        if isinstance(probe := self._answers.get(checked.path), Probe) and probe != run.probe():
            probe.write(run.probe_file)
            self._answers[checked.path] = None

    def reuse(self, unfinished: Sequence[PlannedRun], tokens: Mapping[str, Path]) -> int:
        """Copies finished runs in, and returns how many. `tokens` has the token folders to check them against, by id.

        A run waits while its token files do not exist yet.
        """
        if found := self.reusable(unfinished):
            self.check([planned for planned in unfinished if planned.id in found], tokens)
            self.apply()
            found = self.reusable(unfinished)
        self.awaited, groups = set(found), defaultdict(list)
        for planned in (run for run in unfinished if run.id in found and run.id not in self._in_training):
            groups[tokens.get(planned.id)].append(planned)
        copied = 0
        for folder, group in groups.items():
            if folder and not (folder / "manifest.json").exists():
                continue
            if folder:
                copies = [found[run.id] for run in group]
                self.output.require_same_tokens(group[0].spec, TokenFiles(folder), copies)
            for planned in group:
                if adopt(found[planned.id], self.output.run(planned)):
                    self._store_probe(found[planned.id], self.output.run(planned))
                    copied += 1
                else:
                    self._in_training.add(planned.id)
                    warn(f"{planned.title} is not reused, as it is being trained here: `cancel` stops it")
        return copied
