"""What the report says, in order. The templates decide only how it looks."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

from paper_tables.checks import Check
from paper_tables.notes import notes
from paper_tables.overview import claim_table, gap_table, headline
from paper_tables.paper import Paper
from paper_tables.report import measured, provenance, published
from paper_tables.report.formats import markdown_text, numeric_columns
from paper_tables.speedup import speedups
from paper_tables.study import Study
from paper_tables.table import Table


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    png: bytes
    pdf: bytes

    @property
    def data_url(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


@dataclass(frozen=True)
class Section:
    title: str
    text: Sequence[str] = ()
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    folded: Sequence[Table] = ()  # Long tables that open on a click.


@dataclass(frozen=True)
class Page:
    headline: str
    failed: bool
    notes: list[str]
    sections: list[Section]

    def render(self, template: str) -> str:
        # Late, like matplotlib: judging needs neither.
        import jinja2

        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("paper_tables.report"),
            autoescape=jinja2.select_autoescape(["html"]),
            finalize=markdown_text if template.endswith(".md") else None,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        return environment.get_template(template).render(page=self, numeric_columns=numeric_columns)


def build_page(study: Study, checks: Sequence[Check], paper: Paper, baseline: str) -> Page:
    from paper_tables.report.figures import Figures

    draw, found = Figures(study, baseline), list(speedups(study))
    sections = [
        Section(
            "Verdicts",
            tables=_filled(claim_table(checks), gap_table(checks)),
            folded=list(published.claim_details(checks, paper)),
        ),
        Section(
            "The paper's tables",
            text=[f"{paper.citation}. {provenance.published_caveat(paper)}"],
            tables=[
                *published.published_tables(study, checks, paper),
                published.reference_table(study, paper),
            ],
            pictures=draw.against_paper(checks, paper.bands),
        ),
        *(
            Section(
                setting.title,
                tables=_filled(measured.paired_table(setting, baseline), measured.accuracy_table(setting)),
                pictures=draw.of_setting(setting),
            )
            for setting in study.settings
        ),
        Section(
            "Teleportation", tables=_filled(measured.speedup_table(found)), pictures=draw.speedups(found)
        ),
        Section("Tuning", tables=_filled(measured.sweep_table(study))),
        Section("What was assumed", tables=list(provenance.assumption_tables(paper))),
        Section("Provenance", tables=_filled(provenance.provenance_table(study))),
        Section("Methods", text=[provenance.methods(study, paper)]),
    ]
    sections = [section for section in sections if section.text or section.tables or section.folded]
    return Page(
        headline(study, checks), any(check.fails() for check in checks), notes(study, checks), sections
    )


def _filled(*tables: Table) -> list[Table]:
    return [table for table in tables if table.rows]
