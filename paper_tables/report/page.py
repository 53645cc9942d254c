"""Decides which sections the report's page has and what they say, and renders it as HTML or Markdown.

The user's own results come first. Whatever these runs do not speak to is folded away at the end.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING, TypeVar

from paper_tables.judging.checks import (
    Check,
    MultiplierCheck,
    NumberCheck,
    compared,
    of_type,
    paper_claims,
)
from paper_tables.judging.speedups import speedups
from paper_tables.judging.study import ComparisonGroup, Study
from paper_tables.paper import Paper
from paper_tables.report import tables
from paper_tables.report.formats import Best, Code, markdown_text, numeric_columns
from paper_tables.report.methods import methods, published_caveat
from paper_tables.report.notes import is_about_the_paper, notes
from paper_tables.report.scaling import ladder, multiplier_table
from paper_tables.report.summary import claim_table, gap_table, headline, opening, user_claim_table
from paper_tables.table import Table

if TYPE_CHECKING:
    from paper_tables.report.canvas import RenderedFigure


# The terms that the tables use, for a reader who has only this page.
TERMS = (
    "The YuriiFormer paper reads a transformer block as one step of an optimiser. A rule's name says which "
    "optimiser (GD is gradient descent; Polyak and Nesterov add momentum) and how the block combines attention "
    "and the MLP (Euler in parallel, Lie-Trotter one after the other). GD+Lie-Trotter is the standard GPT block "
    "and the paper's baseline.",
    "A setting is a data set and a model size. An arm is the runs that differ only in their seed. A control is "
    "a change to one rule, and its name follows the rule's in parentheses.",
)

Named = TypeVar("Named", Table, "RenderedFigure")
Progress = Callable[[Sequence[ComparisonGroup]], Iterable[ComparisonGroup]]


@dataclass(frozen=True)
class Section:
    title: str
    text: Sequence[str] = ()
    tables: Sequence[Table] = ()
    figures: Sequence["RenderedFigure"] = ()
    folded: Sequence[Table] = ()  # Tables that the page shows only after a click.
    is_folded: bool = False  # Whether the whole section is shown only after a click.


@dataclass(frozen=True)
class Page:
    title: str
    opening: Sequence[str]  # A few sentences that say what was run and what came out.
    headline: str
    failed: bool
    leading: Sequence["RenderedFigure"]  # The large figures that go with those sentences.
    notes: Sequence[str]
    sections: Sequence[Section]

    @property
    def tables(self) -> list[Table]:
        return [table for section in self.sections for table in (*section.tables, *section.folded)]

    @property
    def figures(self) -> list["RenderedFigure"]:
        return [*self.leading, *(figure for section in self.sections for figure in section.figures)]

    def render(self, template: str) -> str:
        import jinja2  # `check` does not need it.

        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("paper_tables.report"),
            autoescape=jinja2.select_autoescape(["html"]),
            finalize=markdown_text if template.endswith(".md") else None,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters["code"] = Code
        environment.tests["best"] = lambda cell: isinstance(cell, Best)
        return environment.get_template(template).render(page=self, numeric_columns=numeric_columns)


def build_page(study: Study, checks: Sequence[Check], paper: Paper, progress: Progress) -> Page:
    # matplotlib is slow to import, and `check` does not need it.
    from paper_tables.report.figures import Figures

    draw, teleport = Figures(study), list(speedups(study))
    groups = [
        Section(
            group.title,
            tables=[*tables.loss_tables(group, study.scores), tables.accuracy_table(group, study.scores)],
            figures=draw.of_group(group),
            folded=[tables.cost_table(group)],
            is_folded=bool(ladder(checks)),
        )
        for group in progress(study.compared)
    ]
    has_numbers = bool(compared(NumberCheck, checks))
    against_paper = Section(
        "Against the YuriiFormer paper",
        text=[f"{paper.citation}. {published_caveat(paper)}"],
        tables=[gap_table(checks, titled=True), claim_table(checks, paper, titled=True)],
        folded=[*tables.claim_details(checks, paper), *tables.published_tables(study, checks, paper)],
        is_folded=not (has_numbers or (paper_claims(checks) and is_about_the_paper(study, checks))),
    )
    # For someone who reproduces the paper, the comparison with it is the answer.
    reproduces = has_numbers and not study.results.claims
    sections = [
        Section("Your claims", tables=[user_claim_table(checks, titled=True)]),
        *([against_paper, *groups] if reproduces else [*groups, against_paper]),
        Section("Scaling", tables=[multiplier_table(of_type(MultiplierCheck, checks), titled=True)]),
        Section("Teleportation", tables=[tables.speedup_table(teleport)], figures=draw.speedups(teleport)),
        Section(
            "Tuning",
            tables=[tables.sweep_table(study)],
            figures=draw.of_sweeps(),
            is_folded=bool(ladder(checks)),
        ),
        Section("Methods", text=[methods(study, checks, paper)]),
        Section("Provenance", tables=list(tables.provenance_tables(study)), is_folded=True),
        Section("What was assumed", tables=list(tables.assumption_tables(paper)), is_folded=True),
        Section("Terms", text=TERMS, is_folded=True),
    ]
    names: Counter[str] = Counter()
    sections = sorted((_tidied(section, names) for section in sections), key=attrgetter("is_folded"))
    figures = (figure for section in sections for figure in section.figures)
    return Page(
        title=f"Results on {study.compared[0].key.label}" if len(study.compared) == 1 else "Results",
        opening=opening(study, checks, titled=True),
        headline=headline(study, checks),
        failed=any(check.fails() for check in checks),
        # Until a rule and its baseline have finished, the first curves are the best answer that there is.
        leading=draw.scaling(ladder(checks))
        or list(filter(None, [draw.final_gaps(checks) or next(figures, None)])),
        notes=notes(study, checks, paper),
        sections=[section for section in sections if section.text or section.tables],
    )


def _tidied(section: Section, names: Counter[str]) -> Section:
    """Leaves out empty tables. The size `small-wide` and `small [wide]` give one file name, so repeats are numbered."""

    def numbered(part: Named) -> Named:
        names[key := f"{type(part)} {part.name}"] += 1
        return replace(part, name=f"{part.name}-{names[key]}") if part.name and names[key] > 1 else part

    shown, folded = ([numbered(one) for one in each if one.rows] for each in (section.tables, section.folded))
    return replace(section, tables=shown, folded=folded, figures=list(map(numbered, section.figures)))
