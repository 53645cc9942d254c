"""Decides which sections the report has, and which tables and figures go into each.

The user's own results come first. Whatever these runs do not speak to is folded away at the end.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from paper_tables import overview
from paper_tables.checks import Check, compared
from paper_tables.notes import is_about_the_paper, notes
from paper_tables.paper import Paper
from paper_tables.report import measured, provenance, published, tuning
from paper_tables.report.methods import methods, published_caveat
from paper_tables.report.page import Page, RenderedFigure, Section
from paper_tables.report.wording import Readable
from paper_tables.speedup import speedups
from paper_tables.study import Setting, Study

# The terms that the tables use, for a reader who has only this page.
TERMS = (
    "The YuriiFormer paper reads a transformer block as one step of an optimiser. A rule's name says which "
    "optimiser (GD is gradient descent; Polyak and Nesterov add momentum) and how the block combines attention "
    "and the MLP (Euler in parallel, Lie-Trotter one after the other). GD+Lie-Trotter is the standard GPT block "
    "and the paper's baseline.",
    "A setting is a data set and a model size. An arm is the runs that differ only in their seed. A control is "
    "a change to one rule, and its name follows the rule's in parentheses.",
)

Progress = Callable[[Sequence[Setting]], Iterable[Setting]]


def build_page(study: Study, checks: Sequence[Check], paper: Paper, progress: Progress) -> Page:
    # matplotlib is slow to import, and `check` does not need it.
    from paper_tables.report.figures import Figures

    draw, readable, teleport_speedups = Figures(study), Readable(study), list(speedups(study))
    settings = [_of_setting(setting, study, draw.of_setting(setting)) for setting in progress(study.compared)]
    against_paper = _against_paper(study, checks, paper, draw.against_paper(checks, paper.bands))
    # For someone who reproduces the paper, the comparison with it is the answer.
    reproduces = bool(against_paper.figures) and not study.results.claims
    sections = [
        Section("Your claims", tables=[overview.user_claim_table(checks)]),
        *([against_paper, *settings] if reproduces else [*settings, against_paper]),
        Section(
            "Teleportation",
            tables=[measured.speedup_table(teleport_speedups, study)],
            figures=draw.speedups(teleport_speedups),
        ),
        Section("Tuning", tables=[tuning.sweep_table(study)], figures=draw.of_sweeps()),
        Section("Methods", text=[methods(study, checks, paper)]),
        Section(
            "Provenance",
            tables=[provenance.provenance_table(study), provenance.name_table(study)],
            is_folded=True,
        ),
        Section("What was assumed", tables=list(provenance.assumption_tables(paper)), is_folded=True),
        Section("Terms", text=TERMS, is_folded=True),
    ]
    sections = sorted((_tidied(section, readable) for section in sections), key=lambda each: each.is_folded)
    figures = (figure for section in sections for figure in section.figures)
    return Page(
        title=f"Results on {study.compared[0].label}" if len(study.compared) == 1 else "Results",
        opening=[readable.text(sentence) for sentence in overview.opening(study, checks)],
        headline=overview.headline(study, checks),
        failed=any(check.fails() for check in checks),
        # Until a rule and its baseline have finished, the first curves are the best answer that there is.
        figure=draw.final_gaps(checks) or next(figures, None),
        notes=notes(study, checks, paper),
        sections=[section for section in sections if section.text or section.tables],
    )


def _of_setting(setting: Setting, study: Study, figures: list[RenderedFigure]) -> Section:
    tables = [
        measured.paired_table(setting),
        *measured.corpus_tables(setting, study.scores),
        measured.accuracy_table(setting, study.scores),
    ]
    return Section(setting.title, tables=tables, figures=figures, folded=[measured.cost_table(setting)])


def _against_paper(
    study: Study, checks: Sequence[Check], paper: Paper, figures: list[RenderedFigure]
) -> Section:
    has_numbers = bool(compared(checks, "gap") or compared(checks, "level"))
    has_claims = any(check.claim for check in checks) and is_about_the_paper(study, checks)
    return Section(
        "Against the YuriiFormer paper",
        text=[f"{paper.citation}. {published_caveat(paper)}"],
        tables=[overview.gap_table(checks), overview.claim_table(checks, paper)],
        figures=figures,
        folded=[
            *published.claim_details(checks, paper),
            *published.published_tables(study, checks, paper),
            published.reference_table(study, paper),
        ],
        is_folded=not (has_numbers or has_claims),
    )


def _tidied(section: Section, readable: Readable) -> Section:
    """The section without its empty tables, and with readable names in the others."""
    tables, folded = (
        [readable.table(table) for table in each if table.rows] for each in (section.tables, section.folded)
    )
    return replace(section, tables=tables, folded=folded)
