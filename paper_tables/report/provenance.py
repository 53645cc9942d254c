"""Tables of what was run, and of what was assumed."""

from collections.abc import Iterator

from paper_tables.paper import Paper
from paper_tables.results import Run
from paper_tables.study import Study, grouped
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
    "metrics_warning": "Damaged log",
    "versions": "Versions",
}
BAND_TITLES = {
    "level": "Validation loss",
    "gap": "Gap to the baseline",
    "train": "Train loss",
    "accuracy": "Accuracy",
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


def name_table(study: Study) -> Table:
    arms = (arm for setting in study.compared for arm in setting.arms if arm.title != arm.label)
    rows = [list(names) for names in dict.fromkeys((arm.title, arm.label) for arm in arms)]
    return Table("Names", ["On this page", "In the terminal and the CSV files"], rows)


def _distinct(runs: list[Run], column: str) -> Iterator[list[str]]:
    """Each value of a column, with how many runs have it and where."""
    for value, having in grouped(runs, lambda run: run.text(column)).items():
        if value:
            where = join_distinct((run.setting for run in having), "; ")
            yield [value, str(len(having)), "all" if len(having) == len(runs) else where]
