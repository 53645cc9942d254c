"""Judges results against the user's claims, the paper, a cited curve or earlier results.

A level is a rule's own loss or accuracy, as a mean over seeds. A gap is its loss minus the baseline's.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from statistics import mode
from typing import Any

import pandas as pd

from paper_tables.arms import RunKey
from paper_tables.differences import causes
from paper_tables.judging.checks import (
    DIVERGED,
    Check,
    CurveCheck,
    GapCheck,
    LevelCheck,
    NumberCheck,
    PairingCheck,
    RegressionCheck,
    RunCheck,
    Verdict,
)
from paper_tables.judging.claims import paper_claim_checks, user_claim_checks
from paper_tables.judging.comparisons import CONFOUNDERS, ROUNDING, Estimate, binomial_error, why_undeclared
from paper_tables.judging.speedups import multiplier_checks
from paper_tables.judging.study import PAIRED, Arm, ComparisonGroup, Study, comparable_texts
from paper_tables.names import ACCURACIES, BASELINE, BEST, FINAL, LOSSES, OTHER_PROTOCOL, TRAIN
from paper_tables.paper import Band, Curve, Number, Paper, cited_reference, published
from paper_tables.results import Results, Run, parse_runs
from paper_tables.table import TableError, grouped

# On one machine with the same options, a run repeats bit for bit. So the default only needs to allow for a
# table that was rounded to four decimals. It is a hundredth of the tolerance for a match with the paper.
DEFAULT_TOLERANCE = 1e-4


def judge(results: Results, paper: Paper | None = None) -> list[Check]:
    """Checks the user's claims, and then the paper's gaps, claims and levels, and the pairing.

    The paper's gaps come before its levels because they reproduce better. Unfinished runs enter no verdict.
    """
    study, paper = Study(results), paper or published()
    return [
        *user_claim_checks(study, paper),
        *(check for group in study.groups for check in _gap_checks(group, paper)),
        *paper_claim_checks(study, paper),
        *(check for group in study.groups for check in _level_checks(group, paper)),
        *multiplier_checks(study, paper.noise.seed),
        *_runs_without_a_result(study),
        *(check for group in study.groups for check in _pairing_checks(group)),
    ]


def _gap_checks(group: ComparisonGroup, paper: Paper) -> Iterator[Check]:
    for arm in (arm for arm in group.finished if not arm.key.control):
        baseline = arm.closest(other for other in group.plain(BASELINE) if other.done)
        if baseline is None or baseline is arm:
            continue
        undeclared = why_undeclared([(arm, baseline)])
        unpaired = "saw other batches or validation tokens than the baseline" * (not arm.pairs_with(baseline))
        for metric in (BEST, FINAL):
            if not (gaps := arm.minus(baseline, metric)):
                continue
            measured = _measurement(arm, metric, gaps)
            check: NumberCheck = GapCheck(**measured, baseline=baseline, remark=undeclared)
            ours, theirs = paper.number(arm.key, metric), paper.number(baseline.key, metric)
            if ours and theirs:
                number = ours.model_copy(update={"value": round(ours.value - theirs.value, 12)})
                reason = undeclared or arm.why_not_comparable(metric) or baseline.why_not_comparable(metric)
                check = _graded(check, number, paper.bands["gap"], reason or unpaired)
            yield check


def _level_checks(group: ComparisonGroup, paper: Paper) -> Iterator[Check]:
    for arm, metric in product(group.finished, (*LOSSES, *ACCURACIES)):
        if (values := arm.values(metric)) and not arm.key.control:
            check: NumberCheck = LevelCheck(**_measurement(arm, metric, values))
            if number := paper.number(arm.key, metric):
                band = _level_band(metric, number, paper)
                check = _graded(check, number, band, arm.why_not_comparable(metric))
            yield check


def _measurement(arm: Arm, metric: str, by_seed: dict[int, float]) -> dict[str, Any]:
    """The fields of a check that holds our number, and has not yet been compared with the paper's."""
    found = Estimate(by_seed.values())
    numbers = {"measured": found.mean, "margin": found.margin, "seeds": found.seeds}
    return {"verdict": "no-reference", "group": arm.key.group(), "arm": arm, "metric": metric, **numbers}


def _level_band(metric: str, number: Number, paper: Paper) -> Band:
    if metric in LOSSES:
        return paper.bands["train" if metric == TRAIN else "level"]
    # The tolerances for an accuracy are given in standard errors.
    band = paper.bands["accuracy"]
    error = binomial_error(number.value, paper.task_items[ACCURACIES[metric].task])
    return band.model_copy(update={"match": band.match * error, "close": band.close * error})


def _graded(check: NumberCheck, number: Number, band: Band, why_not_comparable: str) -> NumberCheck:
    assert check.measured is not None
    distance = abs(check.measured - number.value) - ROUNDING
    check = replace(check, expected=number.value, mark=number.mark)
    # A run can confirm a published number that we doubt, but missing that number does not fail the run.
    if number.doubt and distance > band.match and not why_not_comparable:
        why_not_comparable = f"the published value is doubtful: {number.doubt}"
    if why_not_comparable:
        return replace(check, verdict="not-comparable", remark=why_not_comparable)
    if distance <= band.match:
        return replace(check, verdict="match", tolerance=band.match)
    return replace(check, verdict="close" if distance <= band.close else "mismatch", tolerance=band.match)


def _runs_without_a_result(study: Study) -> Iterator[Check]:
    for run in study.runs:
        if run.status not in ("done", "diverged"):
            yield RunCheck(run=run.key, verdict="missing", remark=f"its status is {run.status}")
        # A sweep is expected to try some learning rates that diverge, so those runs fail nothing.
        elif run.status == "diverged" and not run.is_trial:
            yield RunCheck(run=run.key, verdict="mismatch", remark=DIVERGED)


def _pairing_checks(group: ComparisonGroup) -> Iterator[Check]:
    """One check for each seed on which several arms recorded their batches."""
    runs = [run for run in group.finished_runs if run.text("batch_digest")]
    for seed, paired in sorted(grouped(runs, lambda run: run.key.seed).items()):
        if len({run.arm for run in paired}) < 2:
            continue
        odd = {what: _odd_ones_out(paired, digest) for digest, what in PAIRED.items()}
        notes = [f"other {what} than the rest: {arms}" for what, arms in odd.items() if arms]
        verdict: Verdict = "mismatch" if notes else "match"
        notes += [f"different {what}" for what in CONFOUNDERS if vary_in(paired, what)]
        yield PairingCheck(verdict=verdict, group=group.key, seed=seed, remark="; ".join(notes))


def _odd_ones_out(runs: list[Run], digest: str) -> str:
    """If an arm was run in several versions, it is enough that one of them pairs with the other arms."""
    runs, odd = [run for run in runs if run.text(digest)], []
    for some in (runs, *grouped(runs, lambda run: run.number("steps")).values()):
        texts = list(zip((run.arm for run in some), comparable_texts(some, digest), strict=True))
        by_arm = [{text for _, text in same} for same in grouped(texts, lambda pair: pair[0]).values()]
        if any(one.isdisjoint(other) for one, other in combinations(by_arm, 2)):
            majority = mode(text for _, text in texts)
            odd += [arm.label() for arm, text in texts if text != majority]
    return ", ".join(dict.fromkeys(odd))


def vary_in(runs: list[Run], column: str) -> bool:
    return len({run.text(column) for run in runs} - {""}) > 1


def curve_checks(results: Results) -> list[Check]:
    """Gives one check for each run of a log, at the step where it is farthest from its reference."""
    curves = results.curves.reindex(columns=["id", "step", "val_loss", "train_loss"])
    rows_of = dict(iter(curves.groupby("id")))
    return [_curve_check(run, rows_of.get(run.id, curves[:0])) for run in parse_runs(results.runs)]


def _curve_check(run: Run, points: pd.DataFrame) -> Check:
    check = partial(CurveCheck, run=run.key, metric="val_loss")
    for loss in ("val_loss", "train_loss"):
        # A sweep is expected to try some learning rates that diverge.
        if (broken := points["step"][points[loss] == math.inf].tolist()) and not run.is_trial:
            return check(verdict="mismatch", metric=loss, step=broken[0], measured=math.nan, remark=DIVERGED)
    curve: Curve = dict(points[["step", "val_loss"]].dropna().itertuples(index=False))
    reference = cited_reference(run.arm)
    if reference is None or run.is_trial:
        return check(verdict="no-reference", remark="no curve is known for this rule, data set and size")
    if run.text("protocol") != "paper":
        return check(verdict="not-comparable", remark=OTHER_PROTOCOL)
    if (deviation := reference.largest_deviation(curve)) is None:
        steps = sorted(step for step in reference.curve if step >= reference.first_step)
        note = f"it has no loss at the steps that are compared: {steps[0]}, {steps[1]}, {steps[2]} and so on"
        return check(verdict="not-comparable", remark=note)
    return check(
        verdict="mismatch" if deviation.too_large else "match",
        step=deviation.step,
        measured=deviation.measured,
        expected=deviation.expected,
        tolerance=reference.tolerance,
        mark=reference.mark,
        remark=f"compared with {reference.name}",
    )


def compare(runs: pd.DataFrame, earlier: pd.DataFrame, tolerance: float = DEFAULT_TOLERANCE) -> list[Check]:
    """Gives a check for each loss that both tables have, and one for each run that has no counterpart.

    Runs are matched by their axes. Matching by id would miss a changed default, which changes every id.
    """
    if not (math.isfinite(tolerance) and tolerance >= 0):
        raise TableError(f"The tolerance must be a finite number of nats, 0 or more, and not {tolerance}.")
    now, before = _by_key(runs, "current"), _by_key(earlier, "earlier")
    # An axis that is spelled or ordered differently changes the key, but not the id.
    new = {run.id: key for key, run in now.items() if run.from_harness and key not in before}
    before = {key if key in now else new.get(run.id, key): run for key, run in before.items()}
    keys = sorted(now | before, key=RunKey.order)
    return [check for key in keys for check in _losses(key, now.get(key), before.get(key), tolerance)]


def _by_key(table: pd.DataFrame, which: str) -> dict[RunKey, Run]:
    runs: dict[RunKey, Run] = {}
    for run in parse_runs(table):
        if run.key in runs:
            raise TableError(
                f"The {which} results have {run.arm.group().label}, {run.arm.rule}, seed {run.key.seed} twice, "
                "so it is unclear which one to compare. Keep one of the two."
            )
        runs[run.key] = run
    return runs


def _losses(key: RunKey, now: Run | None, before: Run | None, tolerance: float) -> Iterator[Check]:
    check, explanation = partial(RegressionCheck, run=key), ""
    if before and now and now.is_trial and before.status == now.status == "diverged":
        yield check(verdict="match", remark="this run of a sweep diverged, as it did before")
        return
    if before and not before.done:
        before = None
    if before and now and (changed := causes(before.cells, now.cells)):
        check = partial(check, causes=tuple(changed))
        explanation = f"changed: {', '.join(changed.values())}"
    # A run of a sweep may diverge, unless it had a result before.
    if now and now.status == "diverged" and (before or not now.is_trial):
        yield check(verdict="mismatch", remark="; ".join(filter(None, (DIVERGED, explanation))))
    elif before is None:
        yield check(verdict="no-reference", remark="no earlier result")
    elif now is None or not now.done:
        remark = f"its status is {now.status}" if now else "there is no such run"
        yield check(verdict="missing", remark=remark)
    else:
        losses = [loss for loss in LOSSES if loss in now.cells and loss in before.cells]
        if not losses:
            yield check(verdict="missing", remark="the two tables have no loss in common")
        for loss in losses:
            measured, expected = float(now.cells[loss]), float(before.cells[loss])
            within = abs(measured - expected) <= tolerance + (ROUNDING if tolerance else 0)
            numbers = partial(check, metric=loss, measured=measured, expected=expected, tolerance=tolerance)
            yield numbers(verdict="match" if within else "mismatch", remark=explanation)
