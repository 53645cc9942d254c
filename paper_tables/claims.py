"""Judge the paper's claims: one check for each claim in each setting, made of single comparisons."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from paper_tables.checks import Check, Verdict, claim_verdict, decisive
from paper_tables.evidence import Contrast, contrasts, interactions, paper_arms, rule_pairs
from paper_tables.intervals import estimate
from paper_tables.levels import obstacle
from paper_tables.paper import Claim, Paper
from paper_tables.study import Arm, Setting, Study, grouped

SOME_PAIRS = "pairs of rules"
WORST_FIRST = ("reversed", "inconclusive", "holds")


def claim_checks(study: Study, paper: Paper) -> Iterator[Check]:
    """A claim on which the runs hold no evidence gets no check."""
    for claim in paper.claims:
        concerned = [setting for setting in study.settings if claim.dataset in (None, setting.dataset)]
        for settings in grouped(concerned, lambda setting: setting.variant).values():
            if claim.best_step:
                yield from _best_step_checks(claim, claim.best_step, settings, study, paper)
            else:
                yield from _contrast_checks(claim, settings, study, paper)


def _contrast_checks(claim: Claim, settings: list[Setting], study: Study, paper: Paper) -> Iterator[Check]:
    evidence = [(setting.axes, contrasts(claim, setting, study, paper)) for setting in settings]
    for one, other in product(settings, settings):
        if (one.dataset, other.dataset) == claim.more_on and one.size == other.size:
            evidence.append((one.axes | {"dataset": None}, interactions(claim, one, other, paper)))
    found = [(axes, [contrast for contrast in each if contrast.by_seed]) for axes, each in evidence]
    # The family that the intervals are corrected for: one claim's comparisons in all settings.
    family = sum(len(each) for _, each in found)
    for axes, each in found:
        # A statement about curves is tested in many windows, and is as strong as its weakest.
        statements = grouped(each, lambda contrast: contrast.statement).values()
        parts = [
            min((_tested(one, family, paper) for one in windows), key=_strength) for windows in statements
        ]
        if parts:
            yield _combined(claim, axes, parts, _coverage(claim, each) if axes["dataset"] else "")


def _tested(contrast: Contrast, family: int, paper: Paper) -> Check:
    at_scale = not any(obstacle(arm, contrast.metric) for arm in contrast.arms)
    noise = contrast.noise if at_scale else None
    found = estimate(contrast.by_seed.values(), noise=noise, sampling=contrast.sampling, comparisons=family)
    # The seeds that survive are the luckier ones.
    survivors_only = any(arm.diverged for arm in contrast.arms)
    verdict: Verdict = "inconclusive"
    if found.excludes_zero and contrast.decidable and not survivors_only:
        verdict = "holds" if found.mean > 0 else "reversed"
    remarks = (contrast.statement, contrast.remark, survivors_only and "some seeds diverged")
    return Check(
        kind="claim",
        verdict=verdict,
        metric=contrast.metric,
        measured=found.mean,
        tolerance=found.margin,
        seeds=found.seeds,
        comparable=at_scale and all(_in_paper(arm, paper) for arm in contrast.arms),
        note=", ".join(remark for remark in remarks if remark),
    )


def _in_paper(arm: Arm, paper: Paper) -> bool:
    return arm.at_paper_scale and paper.trained(arm.first.dataset, arm.first.size)


def _strength(part: Check) -> tuple[int, float]:
    return WORST_FIRST.index(part.verdict), part.measured or 0.0


def _combined(claim: Claim, axes: dict[str, Any], parts: list[Check], coverage: str = "") -> Check:
    """The claim's check carries the numbers of its weakest comparison."""
    counted = decisive(parts)
    weakest = min(counted, key=_strength)
    caveat = "" if weakest.comparable else "outside the paper's protocol or settings"
    note = "; ".join(filter(None, (weakest.note, coverage, caveat)))
    return replace(
        weakest, verdict=claim_verdict(counted), claim=claim.number, note=note, parts=tuple(parts), **axes
    )


def _coverage(claim: Claim, found: list[Contrast]) -> str:
    """Say where a verdict rests on less than the whole claim."""
    wanted = set(rule_pairs(claim.beats))
    made = wanted & {tuple(arm.first.rule for arm in contrast.arms) for contrast in found}
    limits = [f"{len(made)} of {len(wanted)} {SOME_PAIRS}"] if made != wanted else []
    if claim.throughout and all(contrast.metric != "val_loss" for contrast in found):
        limits.append("end of training only, for want of curves")
    return ", ".join(limits)


def _best_step_checks(
    claim: Claim, band: tuple[int, int], settings: list[Setting], study: Study, paper: Paper
) -> Iterator[Check]:
    arms = {setting: [arm for arm in paper_arms(setting) if arm.values("best_step")] for setting in settings}
    family = sum(map(len, arms.values()))
    for setting, each in arms.items():
        if parts := [_best_step(arm, band, family, study, paper) for arm in each]:
            yield _combined(claim, setting.axes, parts)


def _best_step(arm: Arm, band: tuple[int, int], family: int, study: Study, paper: Paper) -> Check:
    """Holds inside the band. A minimum is flat, so only a clearly lower loss outside reverses it."""
    (first, last), step = band, arm.mean("best_step") or 0.0
    note = f"{arm.label} is lowest at step {step:,.0f}"
    if steps := arm.mean("steps"):
        note += f" of {steps:,.0f}"
    verdict: Verdict = "inconclusive"
    if arm.at_paper_scale and first <= step <= last:
        train = study.curve(arm, "train_loss").mean(axis="columns")
        if train.empty or train.loc[last:].mean() < train.loc[first:last].mean():
            verdict = "holds"
        else:
            note += ", but train loss has stopped falling"
    elif arm.at_paper_scale and not (validation := study.curve(arm, "val_loss")).loc[first:last].empty:
        excess = validation.loc[first:last].min() - validation.min()
        found = estimate(list(excess), noise=math.sqrt(2) * paper.noise.seed, comparisons=family)
        if found.excludes_zero:
            verdict = "reversed"
    return Check(
        kind="claim",
        verdict=verdict,
        metric="best_step",
        measured=step,
        seeds=len(arm.done),
        comparable=_in_paper(arm, paper),
        note=note,
    )
