"""The parts that the report's page is made of, and how they are rendered as HTML or Markdown."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

from paper_tables.report.formats import Best, markdown_text, numeric_columns
from paper_tables.table import Table


@dataclass(frozen=True)
class RenderedFigure:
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
    figures: Sequence[RenderedFigure] = ()
    folded: Sequence[Table] = ()  # Tables that the page shows only after a click.
    is_folded: bool = False  # Whether the whole section is shown only after a click.


@dataclass(frozen=True)
class Page:
    title: str
    opening: Sequence[str]  # A few sentences that say what was run and what came out.
    headline: str
    failed: bool
    figure: RenderedFigure | None  # The large figure beside those sentences.
    notes: Sequence[str]
    sections: Sequence[Section]

    @property
    def tables(self) -> list[Table]:
        return [table for section in self.sections for table in (*section.tables, *section.folded)]

    @property
    def figures(self) -> list[RenderedFigure]:
        rest = (figure for section in self.sections for figure in section.figures)
        return list(filter(None, (self.figure, *rest)))

    def render(self, template: str) -> str:
        # Imported here because `check` does not need it.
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
        environment.tests["best"] = lambda cell: isinstance(cell, Best)
        return environment.get_template(template).render(page=self, numeric_columns=numeric_columns)
