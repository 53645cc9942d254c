"""Decides which sections the report has, and which tables and figures go into each."""

from collections.abc import Sequence

from paper_tables.checks import Check
from paper_tables.overview import claim_table, gap_table, headline, notes
from paper_tables.paper import Paper
from paper_tables.report import measured, provenance, published
from paper_tables.report.page import Page, Section
from paper_tables.speedup import speedups
from paper_tables.study import Study
from paper_tables.table import Table

# The terms that the tables use, for a reader who has only this page.
INTRODUCTION = (
    "The paper reads a transformer block as one step of an optimiser. A rule's name says which optimiser "
    "(gd is gradient descent; polyak and nesterov add momentum) and how the block combines attention and the MLP "
    "(euler in parallel, lie-trotter one after the other). gd-lie-trotter is the standard GPT block and the "
    "paper's baseline. A setting is a data set and a model size, and losses are in nats per token."
)


def build_page(study: Study, checks: Sequence[Check], paper: Paper, baseline: str) -> Page:
    # matplotlib is slow to import, and `check` does not need it.
    from paper_tables.report.figures import Figures

    draw, teleport_speedups = Figures(study, baseline), list(speedups(study))
    sections = [
        Section(
            "Verdicts",
            tables=_with_rows(claim_table(checks, paper), gap_table(checks)),
            folded=list(published.claim_details(checks, paper)),
        ),
        Section(
            "The paper's tables",
            text=[f"{paper.citation}. {provenance.published_caveat(paper)}"],
            tables=[
                *published.published_tables(study, checks, paper),
                published.reference_table(study, paper),
            ],
            figures=draw.against_paper(checks, paper.bands),
        ),
        *(
            Section(
                setting.title,
                tables=_with_rows(measured.paired_table(setting, baseline), measured.accuracy_table(setting)),
                figures=draw.of_setting(setting),
            )
            for setting in study.settings
        ),
        Section(
            "Teleportation",
            tables=_with_rows(measured.speedup_table(teleport_speedups)),
            figures=draw.speedups(teleport_speedups),
        ),
        Section("Tuning", tables=_with_rows(measured.sweep_table(study))),
        Section("What was assumed", tables=list(provenance.assumption_tables(paper))),
        Section("Provenance", tables=_with_rows(provenance.provenance_table(study))),
        Section("Methods", text=[provenance.methods(study, paper)]),
    ]
    return Page(
        headline=headline(study, checks),
        failed=any(check.fails() for check in checks),
        notes=notes(study, checks, paper),
        introduction=INTRODUCTION,
        sections=[section for section in sections if section.text or section.tables or section.folded],
    )


def _with_rows(*tables: Table) -> list[Table]:
    return [table for table in tables if table.rows]
