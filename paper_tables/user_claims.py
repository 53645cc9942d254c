"""Judges a user's own claims, with the same paired test as the paper's."""

from collections.abc import Iterator
from dataclasses import replace

from paper_tables.checks import Check, claim_verdict
from paper_tables.claims import beats, combined_flags, seeds_to_decide_all, strength, tested
from paper_tables.names import TRAIN
from paper_tables.pairing import why_undeclared
from paper_tables.paper import Paper
from paper_tables.results import UserClaim
from paper_tables.study import Arm, Setting, Study

Pair = tuple[Arm, Arm]


def user_claim_checks(study: Study, paper: Paper) -> Iterator[Check]:
    """A claim gets a check in each setting that has both its arms, and an inconclusive one if none has."""
    claims = [(claim, _pairs(claim, study)) for claim in study.results.claims]
    # The Bonferroni correction covers all claims. It counts the comparisons that cannot be made yet too, so
    # that a claim is no easier to win while other runs are unfinished.
    count = sum(max(claim.comparisons, sum(map(len, pairs.values()))) for claim, pairs in claims)
    for claim, by_setting in claims:
        if not by_setting:
            note = f"these runs lack {claim.better} or {claim.than}"
            yield replace(_untested(note), name=claim.name)
        for setting, pairs in by_setting.items():
            parts = [_part(claim, pair, setting.loss, count, paper) for pair in pairs]
            yield replace(
                min(parts, key=strength),
                verdict=claim_verdict(parts),
                name=claim.name,
                flags=combined_flags(pairs),
                seeds_needed=seeds_to_decide_all(parts),
                parts=tuple(parts),
                **setting.axes,
            )


def _pairs(claim: UserClaim, study: Study) -> dict[Setting, list[Pair]]:
    better, than = study.arm_name(claim.better), study.arm_name(claim.than)
    found = {}
    for setting in study.across(better.variant_axes | than.variant_axes, study.settings):
        others = {arm: setting.counterpart(arm, than) for arm in setting.named(better)}
        if pairs := [(arm, other) for arm, other in others.items() if other and other is not arm]:
            found[setting] = pairs
    return found


def _part(claim: UserClaim, pair: Pair, loss: str, count: int, paper: Paper) -> Check:
    better, than = pair
    comparison = beats(better, than, loss, paper)
    statement = f"{better.name} beats {than.name}" + (f" by at least {claim.by:g}" if claim.by else "")
    if undeclared := why_undeclared([pair]):
        return _untested(f"{statement}, but {undeclared}")
    if loss == TRAIN or not comparison.by_seed:
        return _untested(f"{statement}, but no seed has validation losses of both to compare")
    if not better.pairs_with(than):
        return _untested(f"{statement}, but they saw different batches or validation tokens")
    part = tested(replace(comparison, statement=statement, by=claim.by), count, paper)
    return replace(part, comparable=True)


def _untested(note: str) -> Check:
    return Check(kind="claim", verdict="inconclusive", comparable=True, note=note)
