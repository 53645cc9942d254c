"""Which of a folder's listed runs a later command supersedes, beyond those whose place in the list it takes.

People edit a suite and run it again in the same folder. What the old version left behind would be judged too.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from harness.spec import RunSpec
from harness.suites.grid import TUNING_SEED
from harness.suites.planned import PlannedRun
from harness.terminal import notice
from paper_tables.arms import RunKey
from paper_tables.differences import differences, in_words
from paper_tables.table import grouped


def other_seeds(replaced: Iterable[PlannedRun], listed: Iterable[PlannedRun]) -> list[PlannedRun]:
    """They would stay as a second version of their arm."""
    former = {(old.row_key.arm, old.spec.arm_digest) for old in replaced if not old.is_trial}
    return [old for old in listed if not old.is_trial and (old.row_key.arm, old.spec.arm_digest) in former]


def trials_of_other_settings(
    asked: Iterable[PlannedRun], listed: Iterable[PlannedRun]
) -> Iterator[PlannedRun]:
    """A trial of a value that its sweep has dropped stays, as long as it can be compared with today's trials."""

    def sweep_of(trial: PlannedRun) -> object:
        return trial.row_key.arm, frozenset(trial.swept_values.axes)

    def unswept(trial: PlannedRun) -> dict[str, object]:
        return trial.spec.settings() | dict.fromkeys(trial.swept_values.axes)

    sweeps = grouped((run for run in asked if run.is_trial), sweep_of)
    for old in listed:
        if (
            old.is_trial
            and (trials := sweeps.get(sweep_of(old)))
            and unswept(old) not in map(unswept, trials)
        ):
            yield old


def renamed(asked: Sequence[PlannedRun], listed: Iterable[PlannedRun]) -> list[PlannedRun]:
    """The runs of an arm that the suite now has under another name. `asked` must be the whole suite."""
    arms, digests = {run.row_key.arm for run in asked}, {run.spec.arm_digest for run in asked}
    return [old for old in listed if old.row_key.arm not in arms and old.spec.arm_digest in digests]


def earlier_seeds(asked: Iterable[PlannedRun], specs: Iterable[RunSpec]) -> list[PlannedRun]:
    """Those of the specs that are further seeds of an arm that is asked for, as runs of that arm."""
    by_digest = grouped((spec for spec in specs if spec.seed != TUNING_SEED), lambda spec: spec.arm_digest)
    arms = {run.row_key.arm: run for run in asked if by_digest and not run.is_trial}.values()
    return [replace(run, spec=spec) for run in arms for spec in by_digest.get(run.spec.arm_digest, ())]


def why_another_id(old: PlannedRun, new: PlannedRun) -> str:
    return ", ".join(in_words(differences(old.spec.settings(), new.spec.settings())))


def tell(before: Mapping[RunKey, PlannedRun], after: Mapping[RunKey, PlannedRun]) -> None:
    pairs = ((old, after[key]) for key, old in before.items() if key in after)
    for reason, count in Counter(why_another_id(old, new) for old, new in pairs if old.id != new.id).items():
        notice(f"{count} run(s) replace earlier ones with the same axes, whose folders stay: {reason}")
    if gone := before.keys() - after.keys():
        notice(
            f"{len(gone)} earlier run(s) of these arms have other settings or names, so they leave the list"
        )
