"""Judge single numbers: each arm's level, and its gap to the baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from paper_tables.checks import Check, Kind, Verdict
from paper_tables.intervals import ROUNDING, binomial_error, estimate
from paper_tables.names import ACCURACIES, BASELINE, BEST, FINAL, LOSSES, TRAIN
from paper_tables.paper import Band, Number, Paper
from paper_tables.study import OTHER_PROTOCOL, Arm, Setting


def level_checks(setting: Setting, paper: Paper) -> Iterator[Check]:
    for arm in _judged_arms(setting):
        for metric in (*LOSSES, *ACCURACIES):
            if values := arm.values(metric):
                check = _measurement("level", arm, metric, values)
                if (number := _published(arm, metric, paper)) is None:
                    yield check
                else:
                    yield _graded(check, number, _level_band(metric, number, paper), obstacle(arm, metric))


def gap_checks(setting: Setting, paper: Paper) -> Iterator[Check]:
    for arm in _judged_arms(setting):
        baseline = setting.partner(arm, BASELINE)
        if baseline is None or baseline is arm:
            continue
        for metric in (BEST, FINAL):
            if not (gaps := arm.minus(baseline, metric)):
                continue
            check = _measurement("gap", arm, metric, gaps)
            ours, theirs = _published(arm, metric, paper), _published(baseline, metric, paper)
            if ours is None or theirs is None:
                yield check
                continue
            gap = ours.model_copy(update={"value": round(ours.value - theirs.value, 12)})
            unpaired = (
                "" if arm.pairs_with(baseline) else "saw other batches or validation tokens than the baseline"
            )
            hindrance = obstacle(arm, metric) or obstacle(baseline, metric) or unpaired
            yield _graded(check, gap, paper.bands["gap"], hindrance)


def obstacle(arm: Arm, metric: str) -> str:
    """Why an arm's number cannot be set against the paper's, or nothing if it can."""
    if not arm.at_paper_scale:
        return OTHER_PROTOCOL
    if metric in ACCURACIES and not all(arm.values(f"{ACCURACIES[metric]}_complete").values()):
        return "scored on part of the task"
    return ""


def shared_offset(levels: Sequence[Check], band: Band) -> float | None:
    """The one offset that explains why several rules' levels miss the paper's, if there is one."""
    differences = [check.difference for check in levels if check.difference is not None]
    if len(differences) < 2 or all(check.verdict == "match" for check in levels):
        return None
    offset = fmean(differences)
    alike = max(differences) - min(differences) <= band.match + ROUNDING
    return offset if alike and abs(offset) > band.match else None


def _judged_arms(setting: Setting) -> list[Arm]:
    return [arm for arm in setting.finished if not arm.first.control]


def _published(arm: Arm, metric: str, paper: Paper) -> Number | None:
    run = arm.first
    return paper.numbers.get((run.dataset, run.size, run.rule, metric)) if run.teleport == "off" else None


def _level_band(metric: str, number: Number, paper: Paper) -> Band:
    if metric in LOSSES:
        return paper.bands["train" if metric == TRAIN else "level"]
    band = paper.bands["accuracy"]
    error = binomial_error(number.value, paper.task_items[ACCURACIES[metric]])
    return band.model_copy(update={"match": band.match * error, "close": band.close * error})


def _measurement(kind: Kind, arm: Arm, metric: str, by_seed: dict[int, float]) -> Check:
    found = estimate(by_seed.values())
    return Check(
        kind=kind,
        verdict="no-reference",
        metric=metric,
        measured=found.mean,
        margin=found.margin,
        seeds=found.seeds,
        **arm.axes,
    )


def _graded(check: Check, number: Number, band: Band, hindrance: str) -> Check:
    assert check.measured is not None
    distance = abs(check.measured - number.value) - ROUNDING
    verdict: Verdict = (
        "match" if distance <= band.match else "close" if distance <= band.close else "mismatch"
    )
    # A doubtful number can be confirmed, but cannot convict a run.
    if number.doubt and verdict != "match" and not hindrance:
        hindrance = f"the published value is doubtful: {number.doubt}"
    if hindrance:
        return replace(
            check, verdict="not-comparable", expected=number.value, mark=number.mark, note=hindrance
        )
    return replace(check, verdict=verdict, expected=number.value, mark=number.mark, tolerance=band.match)
