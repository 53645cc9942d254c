"""A methods paragraph. It states only what the runs recorded, so a bare CSV of losses gets a short one."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations

from paper_tables.checks import Check, compared
from paper_tables.paper import Paper
from paper_tables.report.tuning import tuning_sentences
from paper_tables.report.wording import listed, titles
from paper_tables.results import Run
from paper_tables.study import PAIRED, Setting, Study, grouped
from paper_tables.table import join_distinct, plural, significant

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


def methods(study: Study, checks: Sequence[Check], paper: Paper) -> str:
    runs = study.finished
    if not runs:
        return "No run has finished, so there is nothing to describe."
    arms = [arm for setting in study.compared for arm in setting.finished]
    sentences = [f"We trained {titles(arms)}, in the framework of {paper.citation}."]
    for setting in study.compared:
        if setting.finished:
            sentences += [*_trained(setting), *tuning_sentences(setting)]
    if any("parameters" in run.cells for run in runs):
        sentences.append("Parameter counts exclude position embeddings.")
    if any(run.teleport == "on" for run in runs):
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
    if compared(checks, "gap") or compared(checks, "level"):
        sentences.append(published_caveat(paper))
    return " ".join(sentences)


def published_caveat(paper: Paper) -> str:
    caveat = (
        "The paper's numbers come from a machine-written summary and from public reproductions, "
        "and were not checked against its text"
    )
    return caveat + (f", except those corrected in {paper.corrections}." if paper.corrections else ".")


def _trained(setting: Setting) -> Iterator[str]:
    """What all of the setting's arms share, and then what each has of its own, such as its size."""
    own = {arm: _phrases(arm.first) | {"seeds": plural(len(arm.done), "seed")} for arm in setting.finished}
    first, *rest = own.values()
    shared = [phrase for key, phrase in first.items() if all(other.get(key) == phrase for other in rest)]
    yield f"For {setting.label} we used {listed(shared)}." if shared else f"We trained on {setting.label}."
    by_phrases = grouped(own, lambda arm: tuple(each for each in own[arm].values() if each not in shared))
    for phrases, arms in by_phrases.items():
        if phrases:
            yield f"{titles(arms)} had {listed(phrases)}."


def _phrases(run: Run) -> dict[str, str]:
    phrases = {}
    for column, phrase in PHRASES.items():
        if (cell := run.cells.get(column)) is not None:
            phrase = phrase.format(cell if isinstance(cell, str) else f"{cell:,.0f}")
            phrases[column] = re.sub(r"^(1 \w+)s\b", r"\1", phrase)  # "1 layers" becomes "1 layer".
    if epochs := run.number("epochs"):
        phrases["epochs"] = f"{significant(epochs, 3)} epochs"
    if tokens := run.number("validation_tokens"):
        phrases["validation_tokens"] = f"{tokens:,.0f} validation tokens"
    return phrases


def _statistics(study: Study, checks: Sequence[Check]) -> Iterator[str]:
    pairs = [pair for setting in study.compared for pair in combinations(setting.finished, 2)]
    if unpaired := [what for digest, what in PAIRED.items() if any(a.differs(b, digest) for a, b in pairs)]:
        yield f"Some compared runs saw different {' and '.join(unpaired)}."
    elif pairs and all(run.text("batch_digest") for run in study.finished):
        yield "Digests confirm that, for each seed, compared runs saw the same batches in the same order."
    if any(len(a.done.keys() & b.done.keys()) > 1 for a, b in pairs):
        yield "Differences are paired by seed, with 95% t intervals."
    with_interval = [check for check in checks if check.kind == "claim" and check.tolerance is not None]
    if any(check.name for check in with_interval):
        yield "The intervals of our claims have a Bonferroni correction for the number of their comparisons."
    if any(check.claim and check.comparable for check in with_interval):
        yield "Each of the paper's claims has a Bonferroni correction for the number of its comparisons."
    if any(len({run.text("look") for run in arm.runs}) > 1 for arm in study.arms) and with_interval:
        yield "Seeds were added in stages, and a claim's interval is wider for each look that came before."
    if diverged := sum(arm.diverged for arm in study.arms):
        yield f"Means leave out {plural(diverged, 'run')} that diverged."
