"""The parts that the report's page is made of, and how they are rendered as HTML or Markdown."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

from paper_tables.report.formats import markdown_text, numeric_columns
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
    folded: Sequence[Table] = ()  # Long tables, which the HTML page shows only after a click.


@dataclass(frozen=True)
class Page:
    headline: str
    failed: bool
    notes: list[str]
    introduction: str
    sections: list[Section]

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
        return environment.get_template(template).render(page=self, numeric_columns=numeric_columns)
