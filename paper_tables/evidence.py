"""Turn a claim into contrasts: paired differences that the claim expects to be positive."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from paper_tables.intervals import binomial_error
from paper_tables.levels import obstacle
from paper_tables.names import ACCURACIES, BEST, DATASETS, METRIC_TITLES, PAPER_RULES, TRAIN
from paper_tables.paper import Claim, Pairs, Paper, Throughout
from paper_tables.study import Arm, Setting, Study

ANOTHER_SPLIT = "against its published loss, on another split"


@dataclass(frozen=True)
class Contrast:
    statement: str
    metric: str
    arms: tuple[Arm, ...]
    by_seed: dict[int, float]
    noise: float  # One seed's standard deviation at the paper's scale.
    sampling: float = 0.0  # A standard error that more seeds do not shrink.
    remark: str = ""
    decidable: bool = True


def contrasts(claim: Claim, setting: Setting, study: Study, paper: Paper) -> Iterator[Contrast]:
    """All the evidence that one setting holds on a claim."""
    yield from _orderings(claim, setting, paper)
    if claim.throughout:
        yield from _windows(claim.throughout, setting, study, paper)
    if claim.accuracy_of:
        yield from _accuracies(claim.accuracy_of, setting, paper)
    if claim.beats_references:
        yield from _references(setting, study, paper)


def interactions(claim: Claim, larger: Setting, smaller: Setting, paper: Paper) -> Iterator[Contrast]:
    """Whether each of a claim's gains is larger in one setting than in the other."""
    for here, there in product(_orderings(claim, larger, paper), _orderings(claim, smaller, paper)):
        if (here.statement, here.metric) == (there.statement, there.metric):
            gains = here.by_seed.items()
            yield replace(
                here,
                statement=f"{here.statement} by more on {DATASETS[larger.dataset]}",
                arms=here.arms + there.arms,
                by_seed={seed: gain - there.by_seed[seed] for seed, gain in gains if seed in there.by_seed},
                noise=math.hypot(here.noise, there.noise),
            )


def paper_arms(setting: Setting) -> list[Arm]:
    """Claims concern the paper's six rules, with teleportation off and no control applied."""
    return [arm for rule in PAPER_RULES for arm in setting.find(rule)]


def rule_pairs(pairs: Pairs) -> list[tuple[str, str]]:
    """Spell out the wildcards."""
    expanded = (product(*(PAPER_RULES if rule == "*" else [rule] for rule in pair)) for pair in pairs)
    return list(
        dict.fromkeys((better, worse) for each in expanded for better, worse in each if better != worse)
    )


def _arm_pairs(pairs: Pairs, setting: Setting) -> Iterator[tuple[Arm, Arm]]:
    for better, worse in rule_pairs(pairs):
        yield from ((a, b) for a, b in product(setting.find(better), setting.find(worse)) if a.pairs_with(b))


def _beats(better: Arm, worse: Arm, metric: str, paper: Paper) -> Contrast:
    # Pairing probably cancels some of the seed noise; how much is unknown, so none is counted on.
    noise = math.sqrt(2) * paper.noise.seed
    statement = f"{better.label} beats {worse.label}"
    return Contrast(statement, metric, (better, worse), worse.minus(better, metric), noise)


def _orderings(claim: Claim, setting: Setting, paper: Paper) -> Iterator[Contrast]:
    def doubtful(arm: Arm) -> bool:
        number = paper.numbers.get((setting.dataset, setting.size, arm.first.rule, BEST))
        return arm.at_paper_scale and number is not None and bool(number.doubt)

    if setting.loss == TRAIN:
        return
    for better, worse in _arm_pairs(claim.beats, setting):
        if not (claim.skips_doubtful and (doubtful(better) or doubtful(worse))):
            yield _beats(better, worse, setting.loss, paper)


def _windows(rule: Throughout, setting: Setting, study: Study, paper: Paper) -> Iterator[Contrast]:
    if not study.curves:
        return
    curves = {arm: study.curve(arm, "val_loss") for arm in paper_arms(setting)}
    for better, worse in _arm_pairs(rule.beats, setting):
        gaps = (curves[worse] - curves[better]).dropna(axis="columns", how="all").dropna()
        if gaps.empty:
            continue
        scale = gaps.index[-1] / rule.steps
        warmup = better.mean("warmup_steps")
        start = round(rule.warmup * scale if warmup is None else warmup)
        width = max(1, round(rule.window * scale))
        gaps = gaps[gaps.index > start]
        overall = _beats(better, worse, "val_loss", paper)
        means = gaps.groupby((gaps.index - start - 1) // width).mean()
        for first, by_seed in zip(start + width * means.index, means.to_numpy().tolist(), strict=True):
            yield replace(
                overall,
                statement=f"{overall.statement} throughout",
                by_seed=dict(zip(map(int, means.columns), by_seed, strict=True)),
                remark=f"weakest in steps {first + 1:,} to {first + width:,}",
            )


def _accuracies(rules: tuple[str, str], setting: Setting, paper: Paper) -> Iterator[Contrast]:
    for pair in _arm_pairs((rules,), setting):
        gain = sum(pair[1].minus(pair[0], setting.loss).values())
        better, worse = pair if gain >= 0 else pair[::-1]
        for metric, task in ACCURACIES.items():
            if not (by_seed := better.minus(worse, metric)):
                continue
            items = f"{metric.removesuffix('_acc_norm')}_items"
            errors = (
                binomial_error(arm.mean(metric) or 0, arm.mean(items) or paper.task_items[task])
                for arm in pair
            )
            statement = f"{better.label}, with the lower loss, leads {worse.label} on {METRIC_TITLES[metric]}"
            yield Contrast(statement, metric, pair, by_seed, noise=0.0, sampling=math.hypot(*errors))


def _references(setting: Setting, study: Study, paper: Paper) -> Iterator[Contrast]:
    metric, noise = setting.loss, paper.noise
    arms = [arm for arm in paper_arms(setting) if arm.values(metric)]
    if metric == TRAIN or not arms:
        return
    best = min(arms, key=lambda arm: (not arm.at_paper_scale, arm.mean(metric)))
    for reference in paper.references:
        if reference.size != setting.size:
            continue
        sampling, remark, decidable = 0.0, "on the same validation tokens", True
        if (loss := study.reference_loss(best, reference.model)) is None:
            if best.first.text("tokenizer") not in ("", "gpt2"):
                continue  # Losses over different vocabularies have no order.
            loss, remark = reference.val_loss, ANOTHER_SPLIT
            sampling = noise.block * math.sqrt(1 / noise.our_blocks + 1 / noise.reference_blocks)
            decidable = not obstacle(best, metric)
        by_seed = {seed: loss - ours for seed, ours in best.values(metric).items()}
        statement = f"{best.label} beats {reference.model}"
        yield Contrast(statement, metric, (best,), by_seed, noise.seed, sampling, remark, decidable)
