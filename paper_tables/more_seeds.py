"""Says what it would take to decide the inconclusive claims: how many seeds, at what cost, and with what command."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from paper_tables.checks import Check, claim_verdict, decisive
from paper_tables.intervals import MOST_SEEDS
from paper_tables.results import UNFINISHED, Run
from paper_tables.study import Arm, Study
from paper_tables.table import join_distinct, plural, significant

# The fewest seeds whose spread gives a usable interval: t is 12.7 for two seeds, and 4.3 for three.
FIRST_SEEDS = 3


@dataclass(frozen=True)
class MoreRuns:
    """The runs that a command would add. The costs are 0, and the command is empty, if the results lack them."""

    count: int
    gpu_hours: float
    seconds: float
    command: str

    @property
    def cost(self) -> tuple[float, float, int]:
        return self.gpu_hours, self.seconds, self.count

    def __str__(self) -> str:
        text = f"That takes {plural(self.count, 'more run')}"
        if self.gpu_hours:
            text += f" and about {significant(self.gpu_hours, 2)} GPU-hours"
        elif self.seconds:
            units = ((3600, "hours"), (60, "minutes"))
            length, unit = next((each for each in units if self.seconds >= 2 * each[0]), (1, "seconds"))
            text += f" and about {significant(self.seconds / length, 2)} {unit} of training"
        if "--plugin" in self.command:
            text += ". If the folder is not yours, read its plugins before you run this"
        return f"{text}: {self.command}" if self.command else f"{text}."


def advice(study: Study, claims: Mapping[str, Sequence[Check]]) -> Iterator[str]:
    """`claims` has each claim's checks, under its quoted title."""
    if any(run.status in UNFINISHED for run in study.runs):
        return  # Those runs may decide the claims.
    estimated, from_one_seed, out_of_reach = {}, {}, []
    shown = {arm.key for arm in study.arms}  # The cost of an arm that --only leaves out is unknown.
    for title, checks in claims.items():
        if claim_verdict(decisive(checks)) != "inconclusive":
            continue
        undecided = [
            check
            for check in decisive(checks)
            if check.verdict == "inconclusive" and check.compares and shown.issuperset(check.compares)
        ]
        if known := [check for check in undecided if check.seeds_needed]:
            estimated[title] = known
        elif noise_unknown := [check for check in undecided if check.seeds == 1 and check.tolerance is None]:
            from_one_seed[title] = noise_unknown
        # Seeds that tie, as in a rounded table, give no spread and so no estimate at all.
        elif any(check.tolerance is not None for check in undecided):
            out_of_reach.append(title)
    for title, checks in estimated.items():
        # Each setting needs its own number of seeds, so we give the command for the cheapest.
        check, *others = sorted(
            checks, key=lambda check: _more_runs(study, [check], check.seeds_needed or 0).cost
        )
        where = f" on {_where(check)}" if len(claims[title]) > 1 else ""
        if others:
            where += f" ({', '.join(f'{other.seeds_needed} on {_where(other)}' for other in others)})"
        more = _more_runs(study, [check], check.seeds_needed or 0)
        yield f"{check.seeds_needed} seeds would probably decide {title}{where}. {more}"
    if from_one_seed:
        checks = [check for each in from_one_seed.values() for check in each]
        yield (
            "Outside the paper's protocol, one seed cannot decide a claim, because the seed noise is unknown. "
            f"{FIRST_SEEDS} seeds would measure it, and decide any clear gap. {_more_runs(study, checks, FIRST_SEEDS)}"
        )
    if out_of_reach:
        yield f"Even {MOST_SEEDS:,} seeds would probably not decide {join_distinct(out_of_reach)}."


def _where(check: Check) -> str:
    return check.setting if check.dataset else f"both data sets at size {check.setting}"


def _more_runs(study: Study, checks: Sequence[Check], seeds: int) -> MoreRuns:
    only = _selection(study, checks)
    arms = [arm for arm in study.arms if all(_label(arm.first, axis) in only[axis] for axis in only)]
    missing = {arm: len(set(range(seeds)) - {run.seed for run in arm.runs}) for arm in arms}
    options = [word for axis, values in only.items() for word in ("--only", f"{axis}={','.join(values)}")]
    command = study.results.command
    if command:
        command += f" {shlex.join([*options, '--seeds', str(seeds)])}"
    gpu_hours, seconds = (
        sum(count * _cost(arm, column) for arm, count in missing.items())
        for column in ("gpu_hours", "seconds")
    )
    # The harness charges a run on a CPU for its hours as if it had one GPU.
    if all("device cpu" in arm.first.text("execution") for arm in arms):
        gpu_hours, seconds = 0, max(seconds, 3600 * gpu_hours)
    return MoreRuns(sum(missing.values()), gpu_hours, seconds, command)


def _cost(arm: Arm, column: str) -> float:
    """The cost of one more seed. A run that was reused from another folder cost nothing, and is left out."""
    return fmean([cost for cost in arm.values(column).values() if cost] or [0])


def _selection(study: Study, checks: Sequence[Check]) -> dict[str, list[str]]:
    """The values of `--only` for the runs that the undecided comparisons need.

    Even an axis with one value is named, as these results may be only a part of the folder.
    """
    parts = (part for check in checks for part in check.parts if part.verdict == "inconclusive")
    needed = {key for part in parts for key in part.compares}
    runs = [arm.first for arm in study.arms if arm.key in needed]
    only = {}
    for axis in ("dataset", "size", "variant", "rule", "teleport", "control"):
        values = list(dict.fromkeys(_label(run, axis) for run in runs))
        # `--only` splits its values at commas, and has no word for the lack of a variant.
        if all(value and "," not in value for value in values):
            only[axis] = values
    return only


def _label(run: Run, axis: str) -> str:
    return run.text(axis) or ("none" if axis == "control" else "")
