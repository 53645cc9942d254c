"""Checks that a comparison is fair.

Compared runs must be paired, which means that they saw the same batches and validation tokens. They should also be
of one size and tuned equally well, and a comparison is flagged if they are not.
"""

from collections.abc import Iterator
from itertools import combinations
from statistics import mode

from paper_tables.checks import Check, Verdict
from paper_tables.intervals import ROUNDING
from paper_tables.results import Run
from paper_tables.study import PAIRED, Arm, Setting, arm_label, grouped

# A difference in these can change a loss slightly and a timing a lot. It is flagged, but fails no check.
CONFOUNDERS = ("code", "hardware")
SIZE_COLUMNS = {"parameters": "parameters", "flops_per_step": "FLOPs"}
SIZE_TOLERANCE = 0.05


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
    if other is not None and other is not arm and arm.done and other.done:
        names = PAIRED | {what: what for what in CONFOUNDERS}
        found += [f"other {name}" for column, name in names.items() if arm.differs(other, column)]
        if not arm.done.keys() & other.done.keys():
            found.append("no seed in common")
        if other.diverged:
            found.append(f"{other.diverged} of {other.name} diverged")
        found += unfairness(arm, other)
    elif _is_tuned_to_an_edge(arm):
        found.append("best at the edge of its sweep")
    return ", ".join(found)


def unfairness(arm: Arm, other: Arm) -> list[str]:
    """The ways in which `arm` differs from `other` that could explain a gap between them."""
    found = []
    for column, what in SIZE_COLUMNS.items():
        ours, theirs = arm.mean(column), other.mean(column)
        if ours and theirs and abs(ours / theirs - 1) > SIZE_TOLERANCE + ROUNDING:
            found.append(f"{what} {ours / theirs - 1:+.1%}".replace("-", "−"))
    trials = _trials(arm), _trials(other)
    if None not in trials and trials[0] != trials[1]:
        found.append(f"unequal tuning ({trials[0]} runs against {trials[1]})")
    elif bool(arm.first.tuned) != bool(other.first.tuned):
        found.append("unequal tuning (only one was tuned)")
    at_edge = [each for each in (arm, other) if _is_tuned_to_an_edge(each)]
    if len(at_edge) == 2:
        found.append("both best at the edge of their sweeps")
    elif at_edge:
        whose = "" if at_edge[0] is arm else f"{other.name} "
        found.append(f"{whose}best at the edge of its sweep")
    return found


def _trials(arm: Arm) -> int | None:
    """How many runs its tuning took. That is unknown if the arm was tuned and its sweep is not among the results."""
    if arm.sweep:
        return len(arm.sweep.runs)
    return None if arm.first.tuned else 0


def _is_tuned_to_an_edge(arm: Arm) -> bool:
    return arm.sweep is not None and bool(arm.sweep.edges(arm.first.tuned))


def vary_in(runs: list[Run], column: str) -> bool:
    return len({run.text(column) for run in runs} - {""}) > 1


def _odd_ones_out(runs: list[Run], digest: str) -> str:
    majority = mode(filter(None, (run.text(digest) for run in runs)))
    return ", ".join(_label(run) for run in runs if run.text(digest) not in ("", majority))


def _label(run: Run) -> str:
    return arm_label(run.rule, run.teleport, run.control, None)
