"""Checks that compared runs are paired, which means that they saw the same batches and validation tokens."""

from collections.abc import Iterator
from itertools import combinations
from statistics import mode

from paper_tables.checks import Check, Verdict
from paper_tables.results import Run
from paper_tables.study import PAIRED, Arm, Setting, arm_label, grouped

# A difference in these can change a loss slightly and a timing a lot. It is flagged, but fails no check.
CONFOUNDERS = ("code", "hardware")


def pairing_checks(setting: Setting) -> Iterator[Check]:
    """One check for each seed on which several arms recorded their batches."""
    runs = [run for run in setting.finished_runs if run.text("batch_digest")]
    for seed, paired in sorted(grouped(runs, lambda run: run.seed).items()):
        if len(set(map(_label, paired))) < 2:
            continue
        notes = [
            f"other {what} than the rest: {_odd_ones_out(paired, digest)}"
            for digest, what in PAIRED.items()
            if _is_broken(paired, digest)
        ]
        verdict: Verdict = "mismatch" if notes else "match"
        notes += [f"different {what}" for what in CONFOUNDERS if vary_in(paired, what)]
        yield Check(kind="pairing", verdict=verdict, seed=seed, note="; ".join(notes), **setting.axes)


def _is_broken(runs: list[Run], digest: str) -> bool:
    # If an arm was run in several versions, it is enough that one of them pairs with the other arms.
    arms = grouped((run for run in runs if run.text(digest)), _label).values()
    digests = [{run.text(digest) for run in versions} for versions in arms]
    return any(one.isdisjoint(other) for one, other in combinations(digests, 2))


def flags(arm: Arm, other: Arm | None) -> str:
    """The reasons to be careful with a comparison of two arms, for a table's Flags column."""
    found = [f"{arm.diverged} diverged"] if arm.diverged else []
    if other is not None and other is not arm and arm.done:
        names = PAIRED | {what: what for what in CONFOUNDERS}
        found += [f"other {name}" for column, name in names.items() if arm.differs(other, column)]
        if not arm.done.keys() & other.done.keys():
            found.append("no seed in common")
    return ", ".join(found)


def vary_in(runs: list[Run], column: str) -> bool:
    return len({run.text(column) for run in runs} - {""}) > 1


def _odd_ones_out(runs: list[Run], digest: str) -> str:
    majority = mode(filter(None, (run.text(digest) for run in runs)))
    return ", ".join(_label(run) for run in runs if run.text(digest) not in ("", majority))


def _label(run: Run) -> str:
    return arm_label(run.rule, run.teleport, run.control, None)
