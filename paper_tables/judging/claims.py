"""Judges the paper's claims and the user's own, with the same paired test.

A claim is split into comparisons, such as "polyak-euler beats gd-euler". Each comparison is a difference
between paired runs that the claim expects to be positive. A claim gets one check in each comparison group.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from paper_tables.arms import GroupKey, UserClaim
from paper_tables.judging.checks import ClaimCheck, Verdict, decisive
from paper_tables.judging.comparisons import Estimate, Pair, binomial_error, why_undeclared
from paper_tables.judging.study import Arm, ComparisonGroup, Study
from paper_tables.names import ACCURACIES, BEST, DATASETS, METRIC_TITLES, PAPER_RULES, TRAIN
from paper_tables.paper import Claim, Pairs, Paper, Throughout
from paper_tables.table import grouped

WORST_FIRST = ("reversed", "inconclusive", "holds")


@dataclass(frozen=True)
class Comparison:
    statement: str  # It has a place for each of the arms.
    metric: str
    arms: tuple[Arm, ...]
    by_seed: dict[int, float]  # It is empty while the runs are unfinished.
    noise: float  # The standard deviation of one seed's difference, at the paper's scale.
    sampling: float = 0.0  # The standard error from a finite test set, which more seeds do not reduce.
    remark: str = ""
    other_split: bool = False  # Whether the reference loss was measured on other validation data than ours.
    by: float = 0.0  # The claim is that the difference is larger than this.
    stands_for: int = 1  # How many comparisons it counts as in the Bonferroni correction.


def _beats(better: Arm, worse: Arm, metric: str, paper: Paper) -> Comparison:
    # Pairing probably cancels some seed noise. We do not know how much, so we treat the runs as independent.
    noise = math.sqrt(2) * paper.noise.seed
    return Comparison("{0} beats {1}", metric, (better, worse), worse.minus(better, metric), noise)


def _tested(comparison: Comparison, count: int, paper: Paper) -> ClaimCheck:
    arms = comparison.arms
    at_scale = not any(arm.why_not_comparable(comparison.metric) for arm in arms)
    excess = [difference - comparison.by for difference in comparison.by_seed.values()]
    looks = _looks(arms, comparison.by_seed, one_seed_decides=at_scale)
    difference = Estimate(excess, comparison.noise if at_scale else None, comparison.sampling, count, looks)
    undeclared = why_undeclared(zip(arms[::2], arms[1::2], strict=False))
    # If some seeds diverged, the remaining ones are a biased sample.
    biased = any(arm.diverged for arm in arms)
    # A published loss says nothing about a run that used other data or another context length.
    unrelated = comparison.other_split and not at_scale
    verdict: Verdict = "inconclusive"
    seeds_needed, can_decide = None, not (biased or unrelated or undeclared)
    if can_decide and difference.excludes_zero:
        verdict = "holds" if difference.mean > 0 else "reversed"
    elif can_decide:
        seeds_needed = replace(difference, look=looks + 1).seeds_to_decide()
    remarks = [comparison.remark, "some seeds diverged" if biased else ""]
    if undeclared:
        remarks.append(f"but {undeclared}")
    elif looks > 1 and any(arm.unfinished for arm in arms):
        remarks.append("at a stricter level while seeds are unfinished")
    elif looks > 1:
        remarks.append(f"at the stricter level of look {looks}")
    if difference.seeds > 1 and difference.margin is None:
        remarks.append("every seed gives the same difference, so its noise is unknown")
    return ClaimCheck(
        verdict=verdict,
        statement=comparison.statement,
        arms=arms,
        remark="".join(f", {remark}" for remark in remarks if remark),
        metric=comparison.metric,
        expected=comparison.by or None,
        measured=difference.mean + comparison.by,
        tolerance=None if undeclared else difference.margin,
        seeds=difference.seeds,
        comparable=at_scale and all(_trained_in_paper(arm, paper) for arm in arms),
        can_decide=can_decide,
        seeds_needed=seeds_needed,
        other_split=comparison.other_split,
    )


def _looks(arms: Sequence[Arm], seeds: Iterable[int], one_seed_decides: bool) -> int:
    """How often the comparison could have been decided, as one command after another added these seeds.

    While seeds are unfinished, the user may look after each one and stop when it suits them. So each is a look.
    """
    added = Counter(max(arm.done[seed].number("look") or 1 for arm in arms) for seed in seeds)
    if any(arm.unfinished for arm in arms):
        return added.total() + 1
    return len(added) - (added[min(added)] == 1 and not one_seed_decides)


def _trained_in_paper(arm: Arm, paper: Paper) -> bool:
    return arm.at_paper_scale and paper.trained(arm.key.dataset, arm.key.size)


def _weakest(parts: Sequence[ClaimCheck]) -> ClaimCheck:
    """The part that decides them all, with the seeds that it takes to reverse one or to have all of them hold."""
    weakest = min(parts, key=lambda part: (WORST_FIRST.index(part.verdict), part.measured or 0.0))
    undecided = [part for part in parts if part.verdict == "inconclusive" == weakest.verdict]
    if against := [part for part in undecided if (part.measured or 0) < (part.expected or 0)]:
        needed = min((part.seeds_needed for part in against if part.seeds_needed), default=None)
    else:
        known = [part.seeds_needed for part in undecided if part.seeds_needed]
        needed = max(known, default=None) if len(known) == len(undecided) else None
    return replace(weakest, seeds_needed=needed)


def user_claim_checks(study: Study, paper: Paper) -> Iterator[ClaimCheck]:
    """A claim gets a check in each group that has both its arms, and an inconclusive one if none has."""
    claims = [(claim, dict(_claimed_pairs(claim, study))) for claim in study.results.claims]
    # The Bonferroni correction covers all claims. It counts the comparisons that cannot be made yet too, so
    # that a claim is no easier to win while other runs are unfinished.
    count = sum(max(claim.comparisons, sum(map(len, pairs.values()))) for claim, pairs in claims)
    for claim, by_group in claims:
        if not by_group:
            remark = f"these runs lack {claim.better} or {claim.than}"
            yield ClaimCheck(verdict="inconclusive", name=claim.name, remark=remark)
        for group, pairs in by_group.items():
            parts = [_user_part(claim, *pair, group.loss, count, paper) for pair in pairs]
            yield replace(_weakest(parts), name=claim.name, group=group.key, parts=tuple(parts))


def _claimed_pairs(claim: UserClaim, study: Study) -> Iterator[tuple[ComparisonGroup, list[Pair]]]:
    better, than = study.names.name(claim.better), study.names.name(claim.than)
    for key, arms in study.names.claimed(claim).items():
        group = study.group(key, arms)
        others = {arm: group.counterpart(arm, than) for arm in group.arms if better.matches(arm.key)}
        if pairs := [(arm, other) for arm, other in others.items() if other and other is not arm]:
            yield group, pairs


def _user_part(claim: UserClaim, better: Arm, than: Arm, loss: str, count: int, paper: Paper) -> ClaimCheck:
    comparison = _beats(better, than, loss, paper)
    statement = comparison.statement + (f" by at least {claim.by:g}" if claim.by else "")
    if undeclared := why_undeclared([(better, than)]):
        obstacle = undeclared
    elif loss == TRAIN or not comparison.by_seed:
        obstacle = "no seed has validation losses of both to compare"
    elif not better.pairs_with(than):
        obstacle = "they saw different batches or validation tokens"
    else:
        part = _tested(replace(comparison, statement=statement, by=claim.by), count, paper)
        return replace(part, comparable=True)
    remark = f", but {obstacle}"
    return ClaimCheck(verdict="inconclusive", statement=statement, arms=(better, than), remark=remark)


def paper_claim_checks(study: Study, paper: Paper) -> Iterator[ClaimCheck]:
    """A claim gets no check in a group whose runs say nothing about it."""
    for claim in paper.claims:
        relevant = [group for group in study.groups if claim.dataset in (None, group.key.dataset)]
        for groups in grouped(relevant, lambda group: group.key.variant).values():
            if claim.best_step:
                yield from _best_step_checks(claim, claim.best_step, groups, study, paper)
            else:
                yield from _comparison_checks(claim, groups, study, paper)


def _comparison_checks(
    claim: Claim, groups: list[ComparisonGroup], study: Study, paper: Paper
) -> Iterator[ClaimCheck]:
    by_group = {group.key: list(_comparisons(claim, group, study, paper)) for group in groups}
    for one, other in product(groups, groups):
        if (one.key.dataset, other.key.dataset) == claim.more_on and one.key.size == other.key.size:
            gains = _larger_gains(by_group[one.key], by_group[other.key], DATASETS[one.key.dataset])
            by_group[one.key._replace(dataset="")] = list(gains)
    # The Bonferroni correction covers the claim's comparisons in all groups, also those that wait for their runs.
    every = (each for comparisons in by_group.values() for each in comparisons)
    count = sum(each.stands_for for each in every if each.by_seed or _is_awaited(each))
    for key, comparisons in by_group.items():
        # A statement about curves is tested in many windows of steps, and its weakest window decides it.
        made = (each for each in comparisons if each.by_seed)
        windows = grouped(made, lambda each: (each.statement, each.arms)).values()
        if parts := [_weakest([_tested(window, count, paper) for window in each]) for each in windows]:
            yield _whole_claim(claim, key, parts)


def _is_awaited(comparison: Comparison) -> bool:
    """The harness scores a run after it has finished, so an arm without any accuracy may yet get them."""
    ours = (arm for arm in comparison.arms if comparison.metric in ACCURACIES and arm.first.from_harness)
    is_unscored = any(not any(map(arm.values, ACCURACIES)) for arm in ours)
    return is_unscored or any(arm.unfinished for arm in comparison.arms)


def _whole_claim(claim: Claim, group: GroupKey, parts: list[ClaimCheck]) -> ClaimCheck:
    """If the parts cover only some of the claim, the note says so."""
    weakest, limits = _weakest(decisive(parts)), []
    wanted = set(_rule_pairs(claim.beats) if group.dataset else ())
    covered = wanted & {tuple(arm.key.rule for arm in part.arms) for part in parts}
    if covered != wanted:
        limits.append(f"{len(covered)} of {len(wanted)} pairs of rules")
    if claim.throughout and all(part.metric != "val_loss" for part in parts):
        limits.append("end of training only, as there are no curves")
        # The harness logs every run's curves. They may reverse the claim, so it must not hold for want of them.
        if weakest.verdict == "holds" and weakest.arms[0].first.from_harness:
            weakest = replace(weakest, verdict="inconclusive", can_decide=False)
    caveats = ", ".join(limits), "" if weakest.comparable else "outside the paper's protocol or settings"
    remark = weakest.remark + "".join(f"; {caveat}" for caveat in caveats if caveat)
    whole = replace(weakest, claim=claim.number, group=group, parts=tuple(parts))
    return replace(whole, remark=remark, some_pairs_only=covered != wanted)


# The comparisons that the paper's claims are made of.


def _comparisons(claim: Claim, group: ComparisonGroup, study: Study, paper: Paper) -> Iterator[Comparison]:
    def is_doubtful(arm: Arm) -> bool:
        number = paper.number(arm.key, BEST)
        return arm.at_paper_scale and number is not None and bool(number.doubt)

    for pair in _arm_pairs(claim.beats, group):
        if group.loss != TRAIN and not (claim.skips_doubtful and any(map(is_doubtful, pair))):
            yield _beats(*pair, group.loss, paper)
    if claim.throughout and study.curves:
        for pair in _arm_pairs(claim.throughout.beats, group):
            yield from _by_window(claim.throughout, *pair, study, paper)
    for pair in _arm_pairs((claim.accuracy_of,), group) if claim.accuracy_of else ():
        yield from _accuracies(pair, group.loss, paper)
    if claim.beats_references and group.loss != TRAIN:
        yield from _against_references(group, study, paper)


def _paper_arms(group: ComparisonGroup, column: str) -> list[Arm]:
    """The arms of the paper's six rules that have this number, or whose unfinished runs may yet give it."""
    return [arm for rule in PAPER_RULES for arm in group.plain(rule) if arm.values(column) or arm.unfinished]


def _rule_pairs(pairs: Pairs) -> list[tuple[str, str]]:
    """Replaces each "*" with every other rule of the paper."""

    def expanded(rule: str) -> tuple[str, ...]:
        return PAPER_RULES if rule == "*" else (rule,)

    all_pairs = (pair for better, worse in pairs for pair in product(expanded(better), expanded(worse)))
    return [(better, worse) for better, worse in dict.fromkeys(all_pairs) if better != worse]


def _arm_pairs(pairs: Pairs, group: ComparisonGroup) -> Iterator[Pair]:
    for better_rule, worse_rule in _rule_pairs(pairs):
        versions = list(product(group.plain(better_rule), group.plain(worse_rule)))
        paired = [(better, worse) for better, worse in versions if better.pairs_with(worse)]
        # An undeclared difference must leave the claim undecided, and not let it hold on the other rules.
        # Arms that share no finished seed give no difference, but may count in the correction.
        yield from paired or [(a, b) for a, b in versions if a.undeclared(b) or not a.paired_runs(b)]


def _larger_gains(larger: list[Comparison], smaller: list[Comparison], dataset: str) -> Iterator[Comparison]:
    """Whether each gain is larger on that data set than on the other."""
    for here, there in product(larger, smaller):
        ours, theirs = ([each.metric, *(arm.label for arm in each.arms)] for each in (here, there))
        if ours == theirs:
            seeds = (seed for seed in here.by_seed if seed in there.by_seed)
            by_seed = {seed: here.by_seed[seed] - there.by_seed[seed] for seed in seeds}
            statement, noise = f"{here.statement} by more on {dataset}", math.hypot(here.noise, there.noise)
            yield Comparison(statement, here.metric, here.arms + there.arms, by_seed, noise)


def _by_window(
    throughout: Throughout, better: Arm, worse: Arm, study: Study, paper: Paper
) -> Iterator[Comparison]:
    """Whether one rule has the lower mean validation loss in each window of steps after warm-up."""
    overall = replace(_beats(better, worse, "val_loss", paper), statement="{0} beats {1} throughout")
    gaps = study.curve(worse, "val_loss") - study.curve(better, "val_loss")
    if (gaps := gaps.dropna(axis="columns", how="all").dropna()).empty:
        windows = (throughout.steps - throughout.warmup) // throughout.window
        yield replace(overall, by_seed={}, stands_for=windows)
        return
    scale, warmup = gaps.index[-1] / throughout.steps, better.mean("warmup_steps")
    start = round(throughout.warmup * scale if warmup is None else warmup)
    width = max(1, round(throughout.window * scale))
    gaps = gaps[gaps.index > start]
    means = gaps.groupby((gaps.index - start - 1) // width).mean()
    for first, row in zip(start + width * means.index, means.to_numpy().tolist(), strict=True):
        by_seed = dict(zip(map(int, means.columns), row, strict=True))
        yield replace(overall, by_seed=by_seed, remark=f"weakest in steps {first + 1:,} to {first + width:,}")


def _accuracies(pair: Pair, loss: str, paper: Paper) -> Iterator[Comparison]:
    """Whether the rule with the lower loss has the higher accuracy on each benchmark."""
    better, worse = pair
    if is_swapped := sum(worse.minus(better, loss).values()) < 0:
        better, worse = worse, better
    leads = "{1}, with the lower loss, leads {0}" if is_swapped else "{0}, with the lower loss, leads {1}"
    for metric, benchmark in ACCURACIES.items():
        items = (arm.mean(benchmark.column("items")) or paper.task_items[benchmark.task] for arm in pair)
        error = math.hypot(*map(binomial_error, (arm.mean(metric) or 0 for arm in pair), items))
        by_seed = better.minus(worse, metric)
        yield Comparison(f"{leads} on {METRIC_TITLES[metric]}", metric, pair, by_seed, 0.0, error)


def _against_references(group: ComparisonGroup, study: Study, paper: Paper) -> Iterator[Comparison]:
    """Whether the best rule beats the GPT-2 checkpoint of its size. Each rule that could be best is a comparison."""
    metric, noise = group.loss, paper.noise
    if not (arms := _paper_arms(group, metric)):
        return
    best = min(arms, key=lambda arm: (not arm.values(metric), not arm.at_paper_scale, arm.mean(metric) or 0))
    for reference in (each for each in paper.references if each.size == group.key.size):
        loss = study.reference_loss(best, reference.model)
        sampling, remark, other_split = 0.0, "on the same validation tokens", loss is None
        if loss is None:
            if best.first.text("tokenizer") not in ("", "gpt2"):
                continue  # Losses over different vocabularies cannot be compared.
            loss, remark = reference.val_loss, "against its published loss, on another split"
            sampling = noise.block * math.sqrt(1 / noise.our_blocks + 1 / noise.reference_blocks)
        by_seed = {seed: loss - ours for seed, ours in best.values(metric).items()}
        statement = f"{{0}} beats {reference.model}"
        comparison = Comparison(statement, metric, (best,), by_seed, noise.seed, sampling)
        yield replace(comparison, remark=remark, other_split=other_split, stands_for=len(arms))


def _best_step_checks(
    claim: Claim, claimed: tuple[int, int], groups: list[ComparisonGroup], study: Study, paper: Paper
) -> Iterator[ClaimCheck]:
    by_group = {group.key: _paper_arms(group, "best_step") for group in groups}
    count = sum(map(len, by_group.values()))
    for key, arms in by_group.items():
        finished = (arm for arm in arms if arm.values("best_step"))
        if parts := [_best_step(arm, claimed, count, study, paper) for arm in finished]:
            yield _whole_claim(claim, key, parts)


def _best_step(arm: Arm, claimed: tuple[int, int], count: int, study: Study, paper: Paper) -> ClaimCheck:
    """The claim holds if the best step is in the claimed range.

    A curve is flat near its minimum, so the claim is reversed only by a clearly lower loss outside the range.
    """
    first, last = claimed
    step = arm.mean("best_step") or 0.0
    statement = f"{{0}} is lowest at step {step:,.0f}"
    if steps := arm.mean("steps"):
        statement += f" of {steps:,.0f}"
    verdict: Verdict = "inconclusive"
    if arm.at_paper_scale and first <= step <= last:
        train = study.curve(arm, "train_loss").mean(axis="columns")
        if train.empty and arm.first.from_harness:
            statement += ", but its curves are missing"
        elif train.empty or train.loc[last:].mean() < train.loc[first:last].mean():
            verdict = "holds"
        else:
            statement += ", but train loss has stopped falling"
    elif arm.at_paper_scale:
        validation = study.curve(arm, "val_loss")
        if not (in_range := validation.loc[first:last]).empty:
            excess = list(in_range.min() - validation.min())
            noise, looks = math.sqrt(2) * paper.noise.seed, _looks([arm], arm.done, one_seed_decides=True)
            if Estimate(excess, noise=noise, comparisons=count, look=looks).excludes_zero:
                verdict = "reversed"
    return ClaimCheck(
        verdict=verdict,
        metric="best_step",
        measured=step,
        seeds=len(arm.done),
        comparable=_trained_in_paper(arm, paper),
        statement=statement,
        arms=(arm,),
    )
