"""The report: one HTML page, with Markdown, LaTeX, CSV and figures beside it."""

from paper_tables.report.folder import write_report
from paper_tables.report.manifest import damaged_files

__all__ = ["damaged_files", "write_report"]
