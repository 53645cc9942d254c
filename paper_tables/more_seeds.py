"""Says what it would take to decide the inconclusive claims: how many seeds, at what cost, and with what command."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from paper_tables.checks import Check, claim_verdict, decisive
from paper_tables.intervals import MOST_SEEDS
from paper_tables.results import UNFINISHED, Run
from paper_tables.study import Study
from paper_tables.table import join_distinct

# The fewest seeds whose spread gives a usable interval: t is 12.7 for two seeds, and 4.3 for three.
FIRST_SEEDS = 3
PEEKING = (
    "Choose the number of seeds once, and accept the verdict that it gives. Adding seeds until a claim holds "
    "inflates the error rate beyond 2.5%."
)


def advice(study: Study, claims: Mapping[str, Sequence[Check]]) -> Iterator[str]:
    """`claims` has each claim's checks, under its quoted title."""
    if any(run.status in UNFINISHED for run in study.runs):
        return  # Those runs may decide the claims.
    estimated, from_one_seed, out_of_reach = {}, {}, {}
    for title, checks in claims.items():
        if claim_verdict(decisive(checks)) != "inconclusive":
            continue
        undecided = [
            check for check in decisive(checks) if check.verdict == "inconclusive" and check.compares
        ]
        if known := [check for check in undecided if check.seeds_needed]:
            estimated[title] = known
        elif noise_unknown := [check for check in undecided if check.seeds == 1 and check.tolerance is None]:
            from_one_seed[title] = noise_unknown
        elif undecided:
            out_of_reach[title] = undecided
    for title, checks in estimated.items():
        seeds = max(check.seeds_needed or 0 for check in checks)
        where = (
            f" on {join_distinct(check.setting for check in checks)}"
            if len(claims[title]) > len(checks)
            else ""
        )
        yield f"{seeds} seeds would probably decide {title}{where}.{_how(study, checks, seeds)}"
    if from_one_seed:
        checks = [check for each in from_one_seed.values() for check in each]
        yield (
            "Outside the paper's protocol, one seed cannot decide a claim, because the seed noise is unknown. "
            f"{FIRST_SEEDS} seeds would measure it, and decide any clear gap.{_how(study, checks, FIRST_SEEDS)}"
        )
    if out_of_reach:
        yield f"Even {MOST_SEEDS:,} seeds would probably not decide {join_distinct(out_of_reach)}."
    if estimated or from_one_seed:
        yield PEEKING


def _how(study: Study, checks: Sequence[Check], seeds: int) -> str:
    """The cost and the command, as far as the results record them. The cost is that of all the command's runs."""
    only = _selection(study, checks)
    arms = [arm for arm in study.arms if all(_label(arm.first, axis) in only[axis] for axis in only)]
    missing = {arm: len(set(range(seeds)) - {run.seed for run in arm.runs}) for arm in arms}
    gpu_hours, seconds = (
        sum(count * (arm.mean(column) or 0) for arm, count in missing.items())
        for column in ("gpu_hours", "seconds")
    )
    text = f" That takes {sum(missing.values()):,} more runs"
    if gpu_hours:
        text += f" and about {_rounded(gpu_hours)} GPU-hours"
    elif seconds:
        time = f"{_rounded(seconds / 60)} minutes" if seconds < 7200 else f"{_rounded(seconds / 3600)} hours"
        text += f" and about {time} of training"
    if not study.results.command:
        return f"{text}."
    options = [word for axis, values in only.items() for word in ("--only", f"{axis}={','.join(values)}")]
    return f"{text}: {study.results.command} {shlex.join([*options, '--seeds', str(seeds)])}"


def _selection(study: Study, checks: Sequence[Check]) -> dict[str, list[str]]:
    """The values of `--only` that leave out the runs which the undecided comparisons do not need."""
    parts = (part for check in checks for part in check.parts if part.verdict == "inconclusive")
    needed = {key for part in parts for key in part.compares}
    runs = [arm.first for arm in study.arms if arm.key in needed]
    only = {}
    for axis in ("dataset", "size", "rule", "teleport", "control"):
        values = list(dict.fromkeys(_label(run, axis) for run in runs))
        others = {_label(arm.first, axis) for arm in study.arms} - set(values)
        if others and not any("," in value for value in values):  # `--only` splits its values at commas.
            only[axis] = values
    return only


def _label(run: Run, axis: str) -> str:
    return run.text(axis) or "none"


def _rounded(value: float) -> str:
    """An estimate deserves two digits."""
    return f"{float(f'{value:.2g}'):,.10g}"
