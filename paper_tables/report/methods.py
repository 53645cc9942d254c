"""The methods paragraph, which an author can paste into a paper."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import combinations

from paper_tables.judging.checks import (
    Check,
    ClaimCheck,
    NumberCheck,
    compared,
    of_type,
)
from paper_tables.judging.study import AT_EDGE, NO_EFFECT, NOT_BEST, PAIRED, Arm, ComparisonGroup, Study
from paper_tables.names import RULES, split_rule
from paper_tables.paper import Paper
from paper_tables.results import OWN_SETTINGS, Run
from paper_tables.table import grouped, join_distinct, label, listed, plural, significant

# Each phrase is used if the runs recorded its column.
PHRASES = {
    "layers": "{} layers",
    "heads": "{} heads",
    "width": "width {}",
    "context": "context {}",
    "positions": "{} positions",
    "tokenizer": "the {} tokenizer",
    "optimiser": "the {} optimiser",
    "steps": "{} steps",
    "batch_size": "{} sequences per step",
    "parameters": "{} parameters",
}
# How a block differs from the paper's, by setting and value.
BLOCK_PHRASES = {
    ("model.norm", "rms"): "RMSNorm",
    ("model.activation", "relu"): "ReLU",
    ("model.activation", "relu2"): "squared ReLU",
    ("model.activation", "swiglu"): "SwiGLU",
    ("model.qk_norm", True): "QK-norm",
    ("model.tied_head", False): "an untied head",
}
# The settings that have a phrase or a sentence of their own.
WORDED = re.compile(
    r"model\.(layers|heads|width|context|positions|norm|activation|qk_norm|tied_head|loops)|data\.tokenizer"
    r"|train\.(steps|tokens_per_parameter|batch_size)|schedule\..*|optim\.(name|.*_lr|scalar_lr_factor|clip)"
    r"|(rule|teleportation)\..*"
)
TUNING_CAVEATS = {
    AT_EDGE: "the best value lay at the edge of the sweep, so a better one may exist",
    NOT_BEST: "we chose among only some of those values, and another gave a lower loss",
    NO_EFFECT: "every value gave the same loss, so the sweep tuned nothing",
}
OPTIMISERS = {"muon": "Muon", "adamw": "AdamW", "sgd": "SGD"}


def methods(study: Study, checks: Sequence[Check], paper: Paper) -> str:
    """A methods paragraph. It states only what the runs recorded, so a bare CSV of losses gets a short one."""
    runs = study.finished
    if not runs:
        return "No run has finished, so there is nothing to describe."
    arms = [arm for group in study.compared for arm in group.finished]
    sentences = [f"We trained {_titles(arms)}, in the framework of {paper.citation}."]
    for group in study.compared:
        if group.finished:
            new = [sentence for sentence in _own_settings(group) if sentence not in sentences]
            sentences += [*_trained(group), *new, *_tuned(group)]
    if any(run.from_harness for run in runs):
        sentences.append("Parameter counts exclude position embeddings.")
    if any(run.arm.teleport == "on" for run in runs):
        sentences.append(
            "Teleportation is our own implementation of the idea of Tran et al., and has no published result to match."
        )
    sentences += _statistics(study, checks)
    if modified := [run for run in runs if run.text("protocol") != "paper"]:
        who = "These runs" if len(modified) == len(runs) else f"{len(modified)} of these {len(runs)} runs"
        sentences.append(
            f"{who} depart from the paper's protocol, so their losses are not comparable with its numbers."
        )
    if changed := join_distinct((run.text("changed_assumptions") for run in runs), "; "):
        sentences.append(f"Of the settings that had to be assumed, we changed: {changed}.")
    if hardware := join_distinct((run.text("hardware") for run in runs), "; "):
        sentences.append(f"Training ran on {hardware}.")
    if compared(NumberCheck, checks):
        sentences.append(published_caveat(paper))
    return " ".join(sentences)


def published_caveat(paper: Paper) -> str:
    caveat = (
        "The paper's numbers come from a machine-written summary and from public reproductions, "
        "and were not checked against its text"
    )
    return caveat + (f", except those corrected in {paper.corrections}." if paper.corrections else ".")


def _trained(group: ComparisonGroup) -> Iterator[str]:
    """What all of the group's arms share, and then what each has of its own, such as its size."""
    own = {arm: _phrases(arm.first) | {"seeds": plural(len(arm.done), "seed")} for arm in group.finished}
    for arm in own:
        own[arm] |= {key: _setting(key, arm.first.settings[key]) for key in _unworded(arm, group)}
    first, *rest = own.values()
    shared = [phrase for key, phrase in first.items() if all(other.get(key) == phrase for other in rest)]
    where = group.key.label
    yield f"For {where} we used {listed(shared)}." if shared else f"We trained on {where}."
    by_phrases = grouped(own, lambda arm: tuple(each for each in own[arm].values() if each not in shared))
    for phrases, arms in by_phrases.items():
        if phrases:
            yield f"{_titles(arms)} had {listed(phrases)}."


def _setting(name: str, value: object) -> str:
    return f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {label(value)}"


def _unworded(arm: Arm, group: ComparisonGroup) -> Iterator[str]:
    """The settings that have no phrase, and in which the arm differs from another."""
    for key, value in arm.first.settings.items():
        if not WORDED.fullmatch(key) and any(
            other.first.settings.get(key) != value for other in group.finished
        ):
            yield key


def _own_settings(group: ComparisonGroup) -> Iterator[str]:
    """Only some arms have a rule's settings or teleportation's."""

    def worded(prefix: str, arm: Arm) -> str:
        own = ((key, value) for key, value in arm.first.settings.items() if key.startswith(prefix))
        return ", ".join(_setting(key.removeprefix(prefix), value) for key, value in own)

    for prefix, whose in zip(OWN_SETTINGS, ("the rule's", "teleportation's"), strict=True):
        for settings, arms in grouped(group.finished, partial(worded, prefix)).items():
            if settings:
                yield f"For {_titles(arms)}, {whose} settings were {settings}."


def _phrases(run: Run) -> dict[str, str]:
    phrases = {}
    for column, phrase in PHRASES.items():
        if (cell := run.cells.get(column)) is not None:
            phrase = phrase.format(cell if isinstance(cell, str) else f"{cell:,.0f}")
            phrases[column] = re.sub(r"^(1 \w+)s\b", r"\1", phrase)  # "1 layers" becomes "1 layer".
    phrases |= {key: text for (key, value), text in BLOCK_PHRASES.items() if run.settings.get(key) == value}
    if (loops := run.settings.get("model.loops", 1)) != 1:
        phrases["loops"] = f"{loops} passes through the same blocks"
    if epochs := run.number("epochs"):
        phrases["epochs"] = f"{significant(epochs, 3)} epochs"
    if tokens := run.number("validation_tokens"):
        phrases["validation_tokens"] = f"{tokens:,.0f} validation tokens"
    if clip := run.settings.get("optim.clip"):
        phrases["clip"] = f"gradients clipped at a norm of {clip:g}"
    return phrases | _rates_and_schedule(run)


def _rates_and_schedule(run: Run) -> dict[str, str]:
    settings = run.settings
    if "schedule.shape" not in settings:
        return {}
    name = settings["optim.name"]
    rates = f"a peak learning rate of {settings[f'optim.{name}_lr']:g} for {OPTIMISERS.get(name, name)}"
    if name not in ("adamw", "sgd"):
        rest = "AdamW" if name == "muon" else "any weights that it leaves to AdamW"
        rates += f" and {settings['optim.adamw_lr']:g} for {rest}"
    phrases, (template, _) = {"rates": rates}, split_rule(run.arm.rule)
    if template not in ("gd", "attention-residuals"):
        scalars = "learned scalars" if run.arm.rule in RULES else "any learned scalars"
        phrases["scalars"] = f"{settings['optim.scalar_lr_factor']:g} times the rate for {scalars}"
    decay = "a cosine decay"
    if settings["schedule.shape"] == "wsd":
        decay = f"a constant rate that decays linearly over the last {settings['schedule.decay']:.0%} of the steps"
    warmup, floor = plural(round(run.number("warmup_steps") or 0), "warm-up step"), settings["schedule.floor"]
    return phrases | {"schedule": f"{warmup} before {decay} to {floor:.0%} of the peak"}


def _tuned(group: ComparisonGroup) -> Iterator[str]:
    """Says for each arm what was tuned, over which values, and what was chosen."""
    tuned = [arm for arm in group.finished if arm.first.swept_values]
    for search, arms in grouped(tuned, _search).items():
        by_choice = grouped(arms, lambda arm: " / ".join(arm.first.swept_values.values()))
        chosen = "; ".join(f"{values} for {_titles(same)}" for values, same in by_choice.items())
        yield f"We tuned {search}, and chose {chosen}."
    for kind, caveat in TUNING_CAVEATS.items():
        if flagged := [arm for arm in tuned if kind in arm.tuning_flags]:
            yield f"For {_titles(flagged)}, {caveat}."
    if tuned and (untuned := [arm for arm in group.finished if not arm.first.swept_values]):
        yield f"We did not tune {_titles(untuned)}."


def _search(arm: Arm) -> str:
    if arm.sweep is None:
        return " and ".join(arm.first.swept_values)
    tried = {name: arm.sweep.tried(name) for name in arm.first.swept_values}
    grids = (f"{name} over {{{', '.join(values)}}}" for name, values in tried.items())
    budget = f"{plural(len(arm.sweep.runs), 'run')} for each arm on a separate seed"
    if arm.first.text("search"):
        budget = "a coordinate search for each arm on a separate seed, until no neighbouring value was better"
        return f"{' and '.join(tried)} by final validation loss, with {budget}"
    # A sweep that was extended later need not fill its grid.
    if len(arm.sweep.runs) < (combinations := math.prod(map(len, tried.values()))):
        budget += f" (of {combinations} possible combinations)"
    return f"{' and '.join(grids)} by final validation loss, with {budget}"


def _statistics(study: Study, checks: Sequence[Check]) -> Iterator[str]:
    pairs = [pair for group in study.compared for pair in combinations(group.finished, 2)]
    if unpaired := [what for digest, what in PAIRED.items() if any(a.differs(b, digest) for a, b in pairs)]:
        yield f"Some compared runs saw different {' and '.join(unpaired)}."
    elif pairs and all(run.text("batch_digest") for run in study.finished):
        yield "Digests confirm that, for each seed, compared runs saw the same batches in the same order."
    if any(len(a.done.keys() & b.done.keys()) > 1 for a, b in pairs):
        yield "Differences are paired by seed, with 95% t intervals."
    with_interval = [check for check in of_type(ClaimCheck, checks) if check.tolerance is not None]
    if any(check.name for check in with_interval):
        yield "The intervals of our claims have a Bonferroni correction for the number of their comparisons."
    if any(check.claim and check.comparable for check in with_interval):
        yield "Each of the paper's claims has a Bonferroni correction for the number of its comparisons."
    if any(len({run.text("look") for run in arm.runs}) > 1 for arm in study.arms) and with_interval:
        yield "Seeds were added in stages, and a claim's interval is wider for each look that came before."
    arms = [arm for group in study.compared for arm in group.arms]
    if lost := [arm for arm in arms if arm.diverged and not arm.done]:
        yield f"We also trained {_titles(lost)}, of which every finished run diverged."
    if diverged := sum(arm.diverged for arm in arms if arm.done):
        yield f"Means leave out {plural(diverged, 'run')} that diverged."


def _titles(arms: Iterable[Arm]) -> str:
    return listed(arm.title for arm in arms)
