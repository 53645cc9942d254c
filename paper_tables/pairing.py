"""Verify that runs which are compared differ only in what is being compared."""

from collections.abc import Iterator
from itertools import combinations
from statistics import mode

from paper_tables.checks import Check, Verdict
from paper_tables.results import Run
from paper_tables.study import Arm, Setting, arm_label, grouped

# These may move a loss a little and a time a lot. They are flagged, but fail nothing.
CONFOUNDERS = ("code", "hardware")


def pairing_checks(setting: Setting) -> Iterator[Check]:
    """One check for each seed on which several arms recorded their batches."""
    runs = [run for arm in setting.arms for run in arm.done.values() if run.text("batch_digest")]
    for seed, paired in sorted(grouped(runs, lambda run: run.seed).items()):
        # An arm that was run in several versions needs only one that the others can pair with.
        digests = [{run.text("batch_digest") for run in same} for same in grouped(paired, _label).values()]
        if len(digests) < 2:
            continue
        broken = any(one.isdisjoint(other) for one, other in combinations(digests, 2))
        notes = [f"other batches than the rest: {_odd_ones_out(paired)}"] if broken else []
        notes += [f"different {what}" for what in CONFOUNDERS if vary_in(paired, what)]
        verdict: Verdict = "mismatch" if broken else "match"
        yield Check(kind="pairing", verdict=verdict, seed=seed, note="; ".join(notes), **setting.axes)


def flags(arm: Arm, other: Arm | None) -> str:
    """What a reader must know before trusting the comparison of two arms."""
    found = [f"{arm.diverged} diverged"] if arm.diverged else []
    if other is not None and other is not arm and arm.done:
        names = {"batch_digest": "batches"} | {what: what for what in CONFOUNDERS}
        found += [f"other {name}" for column, name in names.items() if arm.differs(other, column)]
        if not arm.done.keys() & other.done.keys():
            found.append("no seed in common")
    return ", ".join(found)


def vary_in(runs: list[Run], column: str) -> bool:
    return len({run.text(column) for run in runs} - {""}) > 1


def _odd_ones_out(runs: list[Run]) -> str:
    majority = mode(run.text("batch_digest") for run in runs)
    return ", ".join(_label(run) for run in runs if run.text("batch_digest") != majority)


def _label(run: Run) -> str:
    return arm_label(run.rule, run.teleport, run.control, None)
