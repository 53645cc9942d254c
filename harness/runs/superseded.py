"""Which of a folder's listed runs a later command supersedes, beyond those whose place in the list it takes.

People edit a suite and run it again in the same folder. What the old version left behind would be judged too.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from harness.spec import RunSpec
from harness.suites.grid import TUNING_SEED
from harness.suites.planned import PlannedRun
from harness.terminal import notice
from paper_tables.differences import differences, in_words
from paper_tables.table import grouped


def seeds_of_other_settings(asked: Iterable[PlannedRun], listed: Iterable[PlannedRun]) -> list[PlannedRun]:
    """They would stay as a second version of their arm."""
    versions = {(run.row_key.arm, run.spec.arm_digest) for run in asked if not run.is_trial}
    arms = {arm for arm, _ in versions}
    seeds = (old for old in listed if not old.is_trial and old.row_key.arm in arms)
    return [old for old in seeds if (old.row_key.arm, old.spec.arm_digest) not in versions]


def trials_of_other_settings(asked: Iterable[PlannedRun], listed: Iterable[PlannedRun]) -> list[PlannedRun]:
    """A trial that the suite no longer asks for stays, as long as it can be compared with its arm's runs."""

    def are_alike(trial: PlannedRun, run: PlannedRun) -> bool:
        free = dict.fromkeys(["seed", *trial.swept_values.axes, *run.swept_values.axes])
        return trial.spec.settings() | free == run.spec.settings() | free

    # A tuned seed cannot speak for the other values, from which other settings may follow.
    arms = grouped(
        (run for run in asked if run.is_trial or not run.swept_values), lambda run: run.row_key.arm
    )
    trials = (old for old in listed if old.is_trial and old.row_key.arm in arms)
    return [old for old in trials if not any(are_alike(old, run) for run in arms[old.row_key.arm])]


def renamed(asked: Sequence[PlannedRun], listed: Sequence[PlannedRun]) -> list[PlannedRun]:
    """The runs of an arm that the suite now has under another name. `asked` must be the whole suite."""
    # Two arms may share a trial, and a trial may have a control's settings. So only seeds stand in for seeds.
    kinds = {(run.is_trial, run.spec.arm_digest) for run in asked}
    arms = {old.row_key.arm for old in listed if (old.is_trial, old.spec.arm_digest) in kinds}
    lost = (old for old in listed if not old.is_trial and (False, old.spec.arm_digest) not in kinds)
    arms -= {run.row_key.arm for run in (*asked, *lost)}
    return [old for old in listed if old.row_key.arm in arms]


def earlier_seeds(asked: Iterable[PlannedRun], specs: Iterable[RunSpec]) -> list[PlannedRun]:
    """Those of the specs that are further seeds of an arm that is asked for, as runs of that arm."""
    by_digest = grouped((spec for spec in specs if spec.seed != TUNING_SEED), lambda spec: spec.arm_digest)
    arms = {run.row_key.arm: run for run in asked if by_digest and not run.is_trial}.values()
    return [replace(run, spec=spec) for run in arms for spec in by_digest.get(run.spec.arm_digest, ())]


def why_another_id(old: PlannedRun, new: PlannedRun) -> str:
    return ", ".join(in_words(differences(old.spec.settings(), new.spec.settings())))


def tell(before: Sequence[PlannedRun], listed: Iterable[PlannedRun]) -> None:
    after = {run.row_key: run for run in listed}
    pairs = [(old, after[old.row_key]) for old in before if old.row_key in after]
    for reason, count in Counter(why_another_id(old, new) for old, new in pairs if old.id != new.id).items():
        notice(f"{count} run(s) replace earlier ones with the same axes, whose folders stay: {reason}")
    if gone := len(before) - len(pairs):
        notice(f"{gone} earlier run(s) of these arms have other settings or names, so they leave the list")
