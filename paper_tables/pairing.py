"""Checks that a comparison is fair.

Compared runs must be paired, which means that they saw the same batches and validation tokens. They should also be
of one size and tuned equally well, and a comparison is flagged if they are not.
"""

from collections.abc import Iterable, Iterator
from itertools import combinations
from statistics import mode

from paper_tables.checks import Check, Verdict
from paper_tables.intervals import ROUNDING
from paper_tables.names import arm_label
from paper_tables.results import Run
from paper_tables.study import PAIRED, Arm, Setting, grouped
from paper_tables.validations import validate_alike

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


def why_undeclared(pairs: Iterable[tuple[Arm, Arm]]) -> str:
    """Why these pairs of arms get no verdict. It is empty if they differ only as the suite declares."""
    keys = ", ".join(dict.fromkeys(key for arm, other in pairs for key in arm.undeclared(other)))
    return keys and f"the arms differ in {keys}, which the suite does not declare"


def flags(arm: Arm, other: Arm | None) -> str:
    """The reasons to be careful with a comparison of two arms, for a table's Flags column."""
    return ", ".join(flags_by_kind(arm, other).values())


def flags_by_kind(arm: Arm, other: Arm | None) -> dict[str, str]:
    """Maps a general phrase for each flag, which can stand for many comparisons, to the flag itself."""
    found, arms = {}, {"": arm}  # A flag about the other arm starts with its name.
    if other is not None and other is not arm and arm.done and other.done:
        found = _differences(arm, other)
        arms[f"{other.name}: "] = other
    if diverged := [f"{whose}{each.diverged} diverged" for whose, each in arms.items() if each.diverged]:
        found = {"some seeds diverged": ", ".join(diverged)} | found
    if at_edge := [
        whose for whose, each in arms.items() if each.sweep and each.sweep.edges(each.first.tuned)
    ]:
        one = f"{at_edge[0]}best at the edge of its sweep"
        found["best at the edge of a sweep"] = (
            one if len(at_edge) == 1 else "both best at the edge of their sweeps"
        )
    return found


def _differences(arm: Arm, other: Arm) -> dict[str, str]:
    """The ways in which `arm` differs from `other` that could explain a gap between them."""
    names = PAIRED | {what: what for what in CONFOUNDERS} | {"steps": "number of steps"}
    plain = [f"other {name}" for column, name in names.items() if arm.differs(other, column)]
    plain += [f"undeclared {key}" for key in arm.undeclared(other)]
    if not all(validate_alike(*pair) for pair in arm.paired_runs(other)):
        plain.append("other validation steps")
    if not arm.paired_runs(other):
        plain.append("no seed in common")
    found = {flag: flag for flag in plain}
    for column, what in SIZE_COLUMNS.items():
        ours, theirs = arm.mean(column), other.mean(column)
        # The larger is measured against the smaller, so that the order of the two arms does not matter.
        if ours and theirs and max(ours, theirs) / min(ours, theirs) - 1 > SIZE_TOLERANCE + ROUNDING:
            found[f"unequal {what}"] = f"{what} {ours / theirs - 1:+.1%}".replace("-", "−")
    trials = _trials(arm), _trials(other)
    if None not in trials and trials[0] != trials[1]:
        found["unequal tuning"] = f"unequal tuning ({trials[0]} against {trials[1]} runs)"
    elif bool(arm.first.tuned) != bool(other.first.tuned):
        found["unequal tuning"] = "unequal tuning (only one was tuned)"
    return found


def _trials(arm: Arm) -> int | None:
    """How many runs its tuning took. That is unknown if the arm was tuned and its sweep is not among the results."""
    if arm.sweep:
        return len(arm.sweep.runs)
    return None if arm.first.tuned else 0


def vary_in(runs: list[Run], column: str) -> bool:
    return len({run.text(column) for run in runs} - {""}) > 1


def _odd_ones_out(runs: list[Run], digest: str) -> str:
    majority = mode(filter(None, (run.text(digest) for run in runs)))
    return ", ".join(_label(run) for run in runs if run.text(digest) not in ("", majority))


def _label(run: Run) -> str:
    return arm_label(run.rule, run.teleport, run.control, None)
