"""The papers' numbers and claims as data, and verdicts, tables and figures from a table of results."""

from paper_tables.checks import Check, exit_code
from paper_tables.errors import TableError
from paper_tables.overview import Summary, summary
from paper_tables.paper import Paper, load_paper
from paper_tables.reading import read_results
from paper_tables.regression import DEFAULT_TOLERANCE, compare
from paper_tables.report import write_report
from paper_tables.results import ReportSettings, Results, UserClaim
from paper_tables.table import Table
from paper_tables.verdicts import judge

__all__ = [
    "DEFAULT_TOLERANCE",
    "Check",
    "Paper",
    "ReportSettings",
    "Results",
    "Summary",
    "Table",
    "TableError",
    "UserClaim",
    "compare",
    "exit_code",
    "judge",
    "load_paper",
    "read_results",
    "summary",
    "write_report",
]
