"""Judges results against the paper and against the user's own claims.

A level is a rule's own loss or accuracy, as a mean over seeds. A gap is its loss minus the baseline's.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from paper_tables.checks import DIVERGED, Check, Kind, Verdict
from paper_tables.claims import claim_checks
from paper_tables.intervals import ROUNDING, binomial_error, estimate
from paper_tables.names import ACCURACIES, BASELINE, BEST, FINAL, LOSSES, TRAIN
from paper_tables.pairing import flags, pairing_checks, why_undeclared
from paper_tables.paper import Band, Number, NumberKey, Paper, load_paper
from paper_tables.results import Results
from paper_tables.study import Arm, Setting, Study, arm_axes
from paper_tables.user_claims import user_claim_checks


def judge(results: Results, paper: Paper | None = None) -> list[Check]:
    """Checks the user's claims, and then the paper's gaps, claims and levels, and the pairing.

    The paper's gaps come before its levels because they reproduce better. Unfinished runs enter no verdict.
    """
    study, paper = Study(results), paper or load_paper()
    return [
        *user_claim_checks(study, paper),
        *(check for setting in study.settings for check in _gap_checks(setting, paper)),
        *claim_checks(study, paper),
        *(check for setting in study.settings for check in _level_checks(setting, paper)),
        *_runs_without_a_result(study),
        *(check for setting in study.settings for check in pairing_checks(setting)),
    ]


def _gap_checks(setting: Setting, paper: Paper) -> Iterator[Check]:
    for arm in _arms_without_controls(setting):
        baseline = setting.partner(arm, BASELINE)
        if baseline is None or baseline is arm:
            continue
        for metric in (BEST, FINAL):
            if not (gaps := arm.minus(baseline, metric)):
                continue
            check = replace(_measurement("gap", arm, metric, gaps), flags=flags(arm, baseline) or None)
            number, baseline_number = _published(arm, metric, paper), _published(baseline, metric, paper)
            undeclared = why_undeclared([(arm, baseline)])
            if number is None or baseline_number is None:
                yield replace(check, note=undeclared or None)
                continue
            published_gap = number.model_copy(
                update={"value": round(number.value - baseline_number.value, 12)}
            )
            reason = undeclared or arm.why_not_comparable(metric) or baseline.why_not_comparable(metric)
            if not reason and not arm.pairs_with(baseline):
                reason = "saw other batches or validation tokens than the baseline"
            yield _graded(check, published_gap, paper.bands["gap"], reason)


def _level_checks(setting: Setting, paper: Paper) -> Iterator[Check]:
    for arm in _arms_without_controls(setting):
        for metric in (*LOSSES, *ACCURACIES):
            if not (values := arm.values(metric)):
                continue
            check = _measurement("level", arm, metric, values)
            if (number := _published(arm, metric, paper)) is None:
                yield check
            else:
                band = _level_band(metric, number, paper)
                yield _graded(check, number, band, arm.why_not_comparable(metric))


def _runs_without_a_result(study: Study) -> Iterator[Check]:
    for run in study.runs:
        check = partial(Check, kind="level", seed=run.seed, **arm_axes(run))
        if run.status not in ("done", "diverged"):
            yield check(verdict="missing", note=f"its status is {run.status}")
        # A sweep is expected to try some learning rates that diverge, so those runs fail nothing.
        elif run.status == "diverged" and not run.tuning:
            yield check(verdict="mismatch", note=DIVERGED)


def _arms_without_controls(setting: Setting) -> list[Arm]:
    return [arm for arm in setting.finished if not arm.first.control]


def _published(arm: Arm, metric: str, paper: Paper) -> Number | None:
    run = arm.first
    if run.teleport != "off":
        return None
    return paper.numbers.get(NumberKey(run.dataset, run.size, run.rule, metric))


def _level_band(metric: str, number: Number, paper: Paper) -> Band:
    if metric in LOSSES:
        return paper.bands["train" if metric == TRAIN else "level"]
    # The tolerances for an accuracy are given in standard errors.
    band = paper.bands["accuracy"]
    error = binomial_error(number.value, paper.task_items[ACCURACIES[metric].task])
    return band.model_copy(update={"match": band.match * error, "close": band.close * error})


def _measurement(kind: Kind, arm: Arm, metric: str, by_seed: dict[int, float]) -> Check:
    """A check that holds our number, and has not yet been compared with the paper's."""
    measured = estimate(by_seed.values())
    return Check(
        kind=kind,
        verdict="no-reference",
        metric=metric,
        measured=measured.mean,
        margin=measured.margin,
        seeds=measured.seeds,
        **arm.axes,
    )


def _graded(check: Check, number: Number, band: Band, why_not_comparable: str) -> Check:
    assert check.measured is not None
    distance = abs(check.measured - number.value) - ROUNDING
    check = replace(check, expected=number.value, mark=number.mark)
    # A run can confirm a published number that we doubt, but missing that number does not fail the run.
    if number.doubt and distance > band.match and not why_not_comparable:
        why_not_comparable = f"the published value is doubtful: {number.doubt}"
    if why_not_comparable:
        return replace(check, verdict="not-comparable", note=why_not_comparable)
    verdict: Verdict = "mismatch"
    if distance <= band.match:
        verdict = "match"
    elif distance <= band.close:
        verdict = "close"
    return replace(check, verdict=verdict, tolerance=band.match)
