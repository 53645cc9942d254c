"""Decides which sections the report has, and which tables and figures go into each.

The user's own results come first. Whatever these runs do not speak to is folded away at the end.
"""

from collections.abc import Sequence

from paper_tables import overview
from paper_tables.checks import Check, compared
from paper_tables.notes import is_about_the_paper, notes
from paper_tables.paper import Paper
from paper_tables.report import measured, provenance, published, tuning
from paper_tables.report.methods import methods, published_caveat
from paper_tables.report.page import Page, Section
from paper_tables.report.wording import with_readable_rules
from paper_tables.speedup import speedups
from paper_tables.study import Study
from paper_tables.table import Table, join_distinct

# The terms that the tables use, for a reader who has only this page.
TERMS = (
    "The YuriiFormer paper reads a transformer block as one step of an optimiser. A rule's name says which "
    "optimiser (GD is gradient descent; Polyak and Nesterov add momentum) and how the block combines attention "
    "and the MLP (Euler in parallel, Lie-Trotter one after the other). GD+Lie-Trotter is the standard GPT block "
    "and the paper's baseline.",
    "A setting is a data set and a model size. An arm is the runs that differ only in their seed. A control is "
    "a change to one rule, and its name follows the rule's in parentheses.",
)


def build_page(study: Study, checks: Sequence[Check], paper: Paper) -> Page:
    # matplotlib is slow to import, and `check` does not need it.
    from paper_tables.report.figures import Figures

    draw, teleport_speedups = Figures(study), list(speedups(study))
    is_comparable = bool(compared(checks, "gap") or compared(checks, "level"))
    has_claims = any(check.claim for check in checks)
    against_paper = Section(
        "Against the YuriiFormer paper",
        text=[f"{paper.citation}. {published_caveat(paper)}"],
        tables=_with_rows(
            with_readable_rules(overview.gap_table(checks), study), overview.claim_table(checks, paper)
        ),
        figures=draw.against_paper(checks, paper.bands),
        folded=[
            *published.claim_details(checks, paper),
            *published.published_tables(study, checks, paper),
            published.reference_table(study, paper),
        ],
        is_folded=not (is_comparable or (has_claims and is_about_the_paper(study, checks))),
    )
    settings = [
        Section(
            setting.title,
            tables=_with_rows(
                measured.paired_table(setting),
                *measured.corpus_tables(setting, study.scores),
                measured.accuracy_table(setting, study.scores),
            ),
            figures=draw.of_setting(setting),
            folded=_with_rows(measured.cost_table(setting)),
        )
        for setting in study.compared
    ]
    sections = [
        Section("Your claims", tables=_with_rows(overview.user_claim_table(checks))),
        # For someone who reproduces the paper, the comparison with it is the answer.
        *(
            [against_paper, *settings]
            if is_comparable and not study.results.claims
            else [*settings, against_paper]
        ),
        Section(
            "Teleportation",
            tables=_with_rows(measured.speedup_table(teleport_speedups, study)),
            figures=draw.speedups(teleport_speedups),
        ),
        Section("Tuning", tables=_with_rows(tuning.sweep_table(study)), figures=draw.of_sweeps()),
        Section("Methods", text=[methods(study, checks, paper)]),
        Section("Provenance", tables=_with_rows(provenance.provenance_table(study)), is_folded=True),
        Section("What was assumed", tables=list(provenance.assumption_tables(paper)), is_folded=True),
        Section("Terms", text=TERMS, is_folded=True),
    ]
    curves = (figure for section in sections for figure in section.figures)
    labels = join_distinct(setting.label for setting in study.compared) if len(study.compared) < 3 else ""
    return Page(
        title=f"Results on {labels}" if labels else "Results",
        opening=overview.opening(study, checks),
        headline=overview.headline(study, checks),
        failed=any(check.fails() for check in checks),
        # Until a rule and its baseline have finished, the first curves are the best answer that there is.
        figure=draw.final_gaps(checks) or next(curves, None),
        notes=notes(study, checks, paper),
        sections=sorted(
            (section for section in sections if section.text or section.tables),
            key=lambda section: section.is_folded,
        ),
    )


def _with_rows(*tables: Table) -> list[Table]:
    return [table for table in tables if table.rows]
