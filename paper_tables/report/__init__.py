"""The report: one HTML page, with Markdown, LaTeX, CSV and figures beside it."""

from paper_tables.report.folder import write_report

__all__ = ["write_report"]
