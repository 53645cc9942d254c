"""Judges the paper's claims.

A claim is split into comparisons, such as "polyak-euler beats gd-euler". Each comparison is a difference
between paired runs that the claim expects to be positive. A claim gets one check in each setting.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from paper_tables.checks import Check, Verdict, claim_verdict, decisive
from paper_tables.intervals import binomial_error, estimate, seeds_to_decide
from paper_tables.names import ACCURACIES, BEST, DATASETS, METRIC_TITLES, PAPER_RULES, TRAIN
from paper_tables.pairing import flags, flags_by_kind, why_undeclared
from paper_tables.paper import Claim, NumberKey, Pairs, Paper, Throughout
from paper_tables.study import Arm, Setting, Study, grouped

WORST_FIRST = ("reversed", "inconclusive", "holds")


@dataclass(frozen=True)
class Comparison:
    statement: str
    metric: str
    arms: tuple[Arm, ...]
    by_seed: dict[int, float]
    noise: float  # The standard deviation of one seed's difference, at the paper's scale.
    sampling: float = 0.0  # The standard error from a finite test set, which more seeds do not reduce.
    remark: str = ""
    other_split: bool = False  # Whether the reference loss was measured on other validation data than ours.
    by: float = 0.0  # The claim is that the difference is larger than this.
    best_of: int = 1  # Among how many arms the first was picked for its result. Each counts as a comparison.

    @property
    def pairs(self) -> list[tuple[Arm, Arm]]:
        """The arms that are compared with each other. A comparison with a reference model has no pair."""
        return list(zip(self.arms[::2], self.arms[1::2], strict=False))


def claim_checks(study: Study, paper: Paper) -> Iterator[Check]:
    """A claim gets no check in a setting whose runs say nothing about it."""
    for claim in paper.claims:
        relevant = [setting for setting in study.settings if claim.dataset in (None, setting.dataset)]
        for settings in grouped(relevant, lambda setting: setting.variant).values():
            if claim.best_step:
                yield from _best_step_checks(claim, claim.best_step, settings, study, paper)
            else:
                yield from _comparison_checks(claim, settings, study, paper)


def _comparison_checks(claim: Claim, settings: list[Setting], study: Study, paper: Paper) -> Iterator[Check]:
    groups = [(setting.axes, _comparisons(claim, setting, study, paper)) for setting in settings]
    for one, other in product(settings, settings):
        if (one.dataset, other.dataset) == claim.more_on and one.size == other.size:
            groups.append((one.axes | {"dataset": None}, list(_larger_gains(claim, one, other, paper))))
    # The intervals get a Bonferroni correction for the claim's comparisons in all settings together.
    count = sum(comparison.best_of for _, comparisons in groups for comparison in comparisons)
    for axes, comparisons in groups:
        parts = []
        # A statement about curves is tested in many windows of steps, and its weakest window decides it.
        for windows in grouped(comparisons, lambda comparison: comparison.statement).values():
            tests = [tested(window, count, paper) for window in windows]
            parts.append(replace(min(tests, key=strength), seeds_needed=seeds_to_decide_all(tests)))
        if parts:
            check = _combined(claim, axes, parts, comparisons if axes["dataset"] else None)
            yield replace(check, flags=combined_flags([pair for each in comparisons for pair in each.pairs]))


def tested(comparison: Comparison, count: int, paper: Paper) -> Check:
    arms = comparison.arms
    at_scale = not any(arm.why_not_comparable(comparison.metric) for arm in arms)
    excess = [difference - comparison.by for difference in comparison.by_seed.values()]
    noise = comparison.noise if at_scale else None
    looks = _looks(arms, comparison.by_seed, one_seed_decides=at_scale)
    difference = estimate(excess, noise=noise, sampling=comparison.sampling, comparisons=count, look=looks)
    undeclared = why_undeclared(comparison.pairs)
    # If some seeds diverged, the remaining ones are a biased sample.
    biased = any(arm.diverged for arm in arms)
    # A published loss says nothing about a run that used other data or another context length.
    unrelated = comparison.other_split and not at_scale
    verdict: Verdict = "inconclusive"
    seeds_needed = None
    can_decide = not (biased or unrelated or undeclared)
    if can_decide and difference.excludes_zero:
        verdict = "holds" if difference.mean > 0 else "reversed"
    elif can_decide:
        seeds_needed = seeds_to_decide(
            excess, noise=noise, sampling=comparison.sampling, comparisons=count, look=looks + 1
        )
    remarks = [comparison.statement, comparison.remark, "some seeds diverged" if biased else ""]
    if undeclared:
        remarks.append(f"but {undeclared}")
    elif looks > 1:
        remarks.append(f"at the stricter level of look {looks}")
    if difference.seeds > 1 and difference.margin is None:
        remarks.append("every seed gives the same difference, so its noise is unknown")
    return Check(
        kind="claim",
        verdict=verdict,
        metric=comparison.metric,
        expected=comparison.by or None,
        measured=difference.mean + comparison.by,
        tolerance=None if undeclared else difference.margin,
        seeds=difference.seeds,
        comparable=at_scale and all(_trained_in_paper(arm, paper) for arm in arms),
        note=", ".join(filter(None, remarks)),
        flags=combined_flags(comparison.pairs),
        seeds_needed=seeds_needed,
        other_split=comparison.other_split,
        compares=tuple(arm.key for arm in arms) if can_decide else (),
    )


def _looks(arms: Sequence[Arm], seeds: Iterable[int], one_seed_decides: bool) -> int:
    """How often the comparison could have been decided, as one command after another added these seeds."""
    added = Counter(max(arm.done[seed].number("look") or 1 for arm in arms) for seed in seeds)
    return len(added) - (added[min(added)] == 1 and not one_seed_decides)


def combined_flags(pairs: Sequence[tuple[Arm, Arm]]) -> str | None:
    """The flags of one pair of arms in detail, or the kinds of flag that several pairs have."""
    distinct = list(dict.fromkeys(pairs))
    if len(distinct) == 1:
        return flags(*distinct[0]) or None
    return ", ".join(dict.fromkeys(kind for pair in distinct for kind in flags_by_kind(*pair))) or None


def seeds_to_decide_all(parts: Sequence[Check]) -> int | None:
    """A claim is decided once one comparison is reversed, or once all of them hold."""
    if claim_verdict(parts) != "inconclusive":
        return None
    undecided = [part for part in parts if part.verdict == "inconclusive"]
    if against := [part for part in undecided if (part.measured or 0) < (part.expected or 0)]:
        return min((part.seeds_needed for part in against if part.seeds_needed), default=None)
    needed = [part.seeds_needed for part in undecided if part.seeds_needed]
    return max(needed) if len(needed) == len(undecided) else None


def _combined(
    claim: Claim, axes: dict[str, Any], parts: list[Check], made: list[Comparison] | None = None
) -> Check:
    """The claim's check in one setting. It carries the numbers of the weakest comparison.

    If the comparisons that were `made` cover only part of the claim, the note says so.
    """
    counted = decisive(parts)
    weakest = min(counted, key=strength)
    limits, some_pairs_only = [], False
    if made is not None:
        wanted = set(_rule_pairs(claim.beats))
        covered = wanted & {tuple(arm.first.rule for arm in comparison.arms) for comparison in made}
        if some_pairs_only := covered != wanted:
            limits.append(f"{len(covered)} of {len(wanted)} pairs of rules")
        if claim.throughout and all(comparison.metric != "val_loss" for comparison in made):
            limits.append("end of training only, as there are no curves")
    caveat = "" if weakest.comparable else "outside the paper's protocol or settings"
    return replace(
        weakest,
        verdict=claim_verdict(counted),
        claim=claim.number,
        note="; ".join(filter(None, (weakest.note, ", ".join(limits), caveat))),
        seeds_needed=seeds_to_decide_all(counted),
        parts=tuple(parts),
        some_pairs_only=some_pairs_only,
        **axes,
    )


def strength(part: Check) -> tuple[int, float]:
    return WORST_FIRST.index(part.verdict), part.measured or 0.0


def _trained_in_paper(arm: Arm, paper: Paper) -> bool:
    return arm.at_paper_scale and paper.trained(arm.first.dataset, arm.first.size)


# The comparisons that a claim is made of.


def _comparisons(claim: Claim, setting: Setting, study: Study, paper: Paper) -> list[Comparison]:
    found = list(_orderings(claim, setting, paper))
    if claim.throughout:
        found += _orderings_by_window(claim.throughout, setting, study, paper)
    if claim.accuracy_of:
        found += _accuracies(claim.accuracy_of, setting, paper)
    if claim.beats_references:
        found += _against_references(setting, study, paper)
    return [comparison for comparison in found if comparison.by_seed]


def _paper_arms(setting: Setting) -> list[Arm]:
    """The claims are about the paper's six rules, with teleportation off and no control applied."""
    return [arm for rule in PAPER_RULES for arm in setting.find(rule)]


def _rule_pairs(pairs: Pairs) -> list[tuple[str, str]]:
    """Replaces each "*" with every other rule of the paper."""

    def expanded(rule: str) -> tuple[str, ...]:
        return PAPER_RULES if rule == "*" else (rule,)

    all_pairs = (pair for better, worse in pairs for pair in product(expanded(better), expanded(worse)))
    return [(better, worse) for better, worse in dict.fromkeys(all_pairs) if better != worse]


def _arm_pairs(pairs: Pairs, setting: Setting) -> Iterator[tuple[Arm, Arm]]:
    for better_rule, worse_rule in _rule_pairs(pairs):
        pairs_of_versions = list(product(setting.find(better_rule), setting.find(worse_rule)))
        paired = [(better, worse) for better, worse in pairs_of_versions if better.pairs_with(worse)]
        # An undeclared difference must leave the claim undecided, and not let it hold on the other rules.
        yield from paired or [
            (better, worse) for better, worse in pairs_of_versions if better.undeclared(worse)
        ]


def beats(better: Arm, worse: Arm, metric: str, paper: Paper) -> Comparison:
    # Pairing probably cancels some seed noise. We do not know how much, so we treat the runs as independent.
    noise = math.sqrt(2) * paper.noise.seed
    statement = f"{better.label} beats {worse.label}"
    return Comparison(statement, metric, (better, worse), worse.minus(better, metric), noise)


def _orderings(claim: Claim, setting: Setting, paper: Paper) -> Iterator[Comparison]:
    """Whether one rule reaches a lower validation loss than another."""

    def is_doubtful(arm: Arm) -> bool:
        number = paper.numbers.get(NumberKey(setting.dataset, setting.size, arm.first.rule, BEST))
        return arm.at_paper_scale and number is not None and bool(number.doubt)

    if setting.loss == TRAIN:
        return
    for better, worse in _arm_pairs(claim.beats, setting):
        if not (claim.skips_doubtful and (is_doubtful(better) or is_doubtful(worse))):
            yield beats(better, worse, setting.loss, paper)


def _larger_gains(claim: Claim, larger: Setting, smaller: Setting, paper: Paper) -> Iterator[Comparison]:
    """Whether each gain that the claim names is larger in one setting than in the other."""
    for here, there in product(_orderings(claim, larger, paper), _orderings(claim, smaller, paper)):
        same_arms = [arm.label for arm in here.arms] == [arm.label for arm in there.arms]
        seeds = [seed for seed in here.by_seed if seed in there.by_seed]
        if same_arms and here.metric == there.metric and seeds:
            yield replace(
                here,
                statement=f"{here.statement} by more on {DATASETS[larger.dataset]}",
                arms=here.arms + there.arms,
                by_seed={seed: here.by_seed[seed] - there.by_seed[seed] for seed in seeds},
                noise=math.hypot(here.noise, there.noise),
            )


def _orderings_by_window(
    throughout: Throughout, setting: Setting, study: Study, paper: Paper
) -> Iterator[Comparison]:
    """Whether one rule has the lower mean validation loss in each window of steps after warm-up."""
    if not study.curves:
        return
    curves = {arm: study.curve(arm, "val_loss") for arm in _paper_arms(setting)}
    for better, worse in _arm_pairs(throughout.beats, setting):
        gaps = (curves[worse] - curves[better]).dropna(axis="columns", how="all").dropna()
        if gaps.empty:
            continue
        scale = gaps.index[-1] / throughout.steps
        warmup = better.mean("warmup_steps")
        start = round(throughout.warmup * scale if warmup is None else warmup)
        width = max(1, round(throughout.window * scale))
        gaps = gaps[gaps.index > start]
        overall = beats(better, worse, "val_loss", paper)
        means = gaps.groupby((gaps.index - start - 1) // width).mean()
        for first, by_seed in zip(start + width * means.index, means.to_numpy().tolist(), strict=True):
            yield replace(
                overall,
                statement=f"{overall.statement} throughout",
                by_seed=dict(zip(map(int, means.columns), by_seed, strict=True)),
                remark=f"weakest in steps {first + 1:,} to {first + width:,}",
            )


def _accuracies(rules: tuple[str, str], setting: Setting, paper: Paper) -> Iterator[Comparison]:
    """Whether the rule with the lower loss has the higher accuracy on each benchmark."""
    for pair in _arm_pairs((rules,), setting):
        better, worse = pair
        if sum(worse.minus(better, setting.loss).values()) < 0:
            better, worse = worse, better
        for metric, benchmark in ACCURACIES.items():
            if not (by_seed := better.minus(worse, metric)):
                continue
            errors = []
            for arm in pair:
                items = arm.mean(benchmark.column("items")) or paper.task_items[benchmark.task]
                errors.append(binomial_error(arm.mean(metric) or 0, items))
            statement = f"{better.label}, with the lower loss, leads {worse.label} on {METRIC_TITLES[metric]}"
            yield Comparison(statement, metric, pair, by_seed, noise=0.0, sampling=math.hypot(*errors))


def _against_references(setting: Setting, study: Study, paper: Paper) -> Iterator[Comparison]:
    """Whether the best rule beats the GPT-2 checkpoint of its size."""
    metric, noise = setting.loss, paper.noise
    arms = [arm for arm in _paper_arms(setting) if arm.values(metric)]
    if metric == TRAIN or not arms:
        return
    best = min(arms, key=lambda arm: (not arm.at_paper_scale, arm.mean(metric)))
    for reference in paper.references:
        if reference.size != setting.size:
            continue
        loss = study.reference_loss(best, reference.model)
        sampling, remark, other_split = 0.0, "on the same validation tokens", loss is None
        if loss is None:
            if best.first.text("tokenizer") not in ("", "gpt2"):
                continue  # Losses over different vocabularies cannot be compared.
            loss, remark = reference.val_loss, "against its published loss, on another split"
            sampling = noise.block * math.sqrt(1 / noise.our_blocks + 1 / noise.reference_blocks)
        by_seed = {seed: loss - ours for seed, ours in best.values(metric).items()}
        statement = f"{best.label} beats {reference.model}"
        yield Comparison(
            statement, metric, (best,), by_seed, noise.seed, sampling, remark, other_split, best_of=len(arms)
        )


# A claim about the step at which the validation loss is lowest.


def _best_step_checks(
    claim: Claim, claimed: tuple[int, int], settings: list[Setting], study: Study, paper: Paper
) -> Iterator[Check]:
    arms = {setting: [arm for arm in _paper_arms(setting) if arm.values("best_step")] for setting in settings}
    count = sum(map(len, arms.values()))
    for setting in settings:
        if parts := [_best_step(arm, claimed, count, study, paper) for arm in arms[setting]]:
            yield _combined(claim, setting.axes, parts)


def _best_step(arm: Arm, claimed: tuple[int, int], count: int, study: Study, paper: Paper) -> Check:
    """The claim holds if the best step is in the claimed range.

    A curve is flat near its minimum, so the claim is reversed only by a clearly lower loss outside the range.
    """
    first, last = claimed
    step = arm.mean("best_step") or 0.0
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
    elif arm.at_paper_scale:
        validation = study.curve(arm, "val_loss")
        if not (in_range := validation.loc[first:last]).empty:
            excess = list(in_range.min() - validation.min())
            noise, looks = math.sqrt(2) * paper.noise.seed, _looks([arm], arm.done, one_seed_decides=True)
            if estimate(excess, noise=noise, comparisons=count, look=looks).excludes_zero:
                verdict = "reversed"
    return Check(
        kind="claim",
        verdict=verdict,
        metric="best_step",
        measured=step,
        seeds=len(arm.done),
        comparable=_trained_in_paper(arm, paper),
        note=note,
    )
