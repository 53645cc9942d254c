"""What was run, what was assumed, and a methods paragraph that says both."""

from collections.abc import Iterator
from itertools import combinations

from paper_tables.paper import Paper
from paper_tables.results import Run
from paper_tables.study import PAIRED, Setting, Study, grouped
from paper_tables.table import Table, join_distinct, plural

RECORDED = {
    "status": "Status",
    "protocol": "Protocol",
    "deviations": "Departures from the paper",
    "changed_assumptions": "Changed assumptions",
    "code": "Code",
    "data_digest": "Digest of the token files",
    "hardware": "Hardware",
    "execution": "Execution options",
    "execution_changes": "Changed between attempts",
    "versions": "Versions",
}
BAND_TITLES = {
    "level": "Validation loss",
    "gap": "Gap to the baseline",
    "train": "Train loss",
    "accuracy": "Accuracy",
}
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
}


def assumption_tables(paper: Paper) -> Iterator[Table]:
    marks = " ".join(f"{mark.capitalize()}: {meaning}." for mark, meaning in paper.marks.items())
    facts = sorted(paper.facts, key=lambda fact: fact.mark != "assumed")
    rows = [[fact.topic, fact.text, fact.mark, fact.source] for fact in facts]
    yield Table("The default protocol, and how we know it", ["Topic", "Fact", "Basis", "Source"], rows, marks)
    yield Table(
        "Sources", ["Source", "What it is"], [[name, f"{text}."] for name, text in paper.sources.items()]
    )
    rows = [
        [BAND_TITLES.get(name, name), f"{band.match:g}", f"{band.close:g}", band.reason]
        for name, band in paper.bands.items()
    ]
    caption = (
        "To judge a claim from one seed at the paper's scale, we assume that a loss varies between seeds with "
        f"a standard deviation of {paper.noise.seed}."
    )
    yield Table("Tolerances", ["Number", "Match within", "Close within", "Why"], rows, caption)


def provenance_table(study: Study) -> Table:
    rows = [[title, *row] for column, title in RECORDED.items() for row in _distinct(study.runs, column)]
    caption = "results.csv has all of this for each run."
    if restarted := sum((run.number("attempts") or 1) > 1 for run in study.runs):
        caption += f" {plural(restarted, 'run')} took more than one attempt."
    if hours := sum(run.number("gpu_hours") or 0 for run in study.runs):
        caption += f" The runs used {hours:,.1f} GPU-hours."
    return Table("Runs", ["What", "Value", "Runs", "Where"], rows, caption)


def methods(study: Study, paper: Paper) -> str:
    """A methods paragraph. It states only what the runs recorded, so a bare CSV of losses gets a short one."""
    runs = study.finished
    if not runs:
        return "No run has finished, so there is nothing to describe."
    sentences = [f"We trained {join_distinct(run.rule for run in runs)}, after {paper.citation}."]
    sentences += [_trained(setting) for setting in study.settings if setting.finished]
    if any(run.teleport == "on" for run in runs):
        sentences.append(
            "Teleportation is our own implementation of the idea of Tran et al., and has no published result to match."
        )
    pairs = [pair for setting in study.settings for pair in combinations(setting.finished, 2)]
    if unpaired := [what for digest, what in PAIRED.items() if any(a.differs(b, digest) for a, b in pairs)]:
        sentences.append(f"Some compared runs saw different {' and '.join(unpaired)}.")
    elif pairs and all(run.text("batch_digest") for run in runs):
        sentences.append(
            "Digests confirm that, for each seed, compared runs saw the same batches in the same order."
        )
    if any(len(arm.done) > 1 for arm in study.arms):
        sentences.append("Differences are paired by seed, with 95% t intervals.")
    sentences.append("Each claim's intervals have a Bonferroni correction for the number of its comparisons.")
    if diverged := sum(arm.diverged for arm in study.arms):
        sentences.append(f"Means leave out {plural(diverged, 'run')} that diverged.")
    if modified := [run for run in runs if run.text("protocol") != "paper"]:
        who = "These runs" if len(modified) == len(runs) else f"{len(modified)} of these {len(runs)} runs"
        sentences.append(
            f"{who} depart from the paper's protocol, so their losses are not comparable with its numbers."
        )
    if changed := join_distinct((run.text("changed_assumptions") for run in runs), "; "):
        sentences.append(f"Of the settings that had to be assumed, we changed: {changed}.")
    if hardware := join_distinct((run.text("hardware") for run in runs), "; "):
        sentences.append(f"Training ran on {hardware}.")
    sentences.append(published_caveat(paper))
    return " ".join(sentences)


def published_caveat(paper: Paper) -> str:
    caveat = (
        "The paper's numbers come from a machine-written summary and from public reproductions, "
        "and were not checked against its text"
    )
    return caveat + (f", except those corrected in {paper.corrections}." if paper.corrections else ".")


def _trained(setting: Setting) -> str:
    runs = setting.finished_runs
    details = [
        phrase.format(values) for column, phrase in PHRASES.items() if (values := _values(runs, column))
    ]
    seed_counts = [len(arm.done) for arm in setting.finished]
    fewest, most = min(seed_counts), max(seed_counts)
    seeds = plural(most, "seed") if fewest == most else f"{fewest} to {most} seeds"
    used = f"{', '.join(details)} and {seeds}" if details else seeds
    return f"For {setting.label} we used {used}."


def _values(runs: list[Run], column: str) -> str:
    cells = (run.cells[column] for run in runs if column in run.cells)
    return join_distinct((cell if isinstance(cell, str) else f"{cell:,.0f}" for cell in cells), " or ")


def _distinct(runs: list[Run], column: str) -> Iterator[list[str]]:
    """Each value of a column, with how many runs have it and where."""
    for value, having in grouped(runs, lambda run: run.text(column)).items():
        if value:
            where = join_distinct((run.setting for run in having), "; ")
            yield [value, str(len(having)), "all" if len(having) == len(runs) else where]
