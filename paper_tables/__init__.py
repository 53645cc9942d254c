"""The papers' numbers and claims as data, and verdicts, tables and figures from a table of results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paper_tables.checks import Check, exit_code
    from paper_tables.errors import TableError
    from paper_tables.overview import Summary, summary
    from paper_tables.paper import Paper, load_paper
    from paper_tables.reading import read_results, read_table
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
    "read_table",
    "summary",
    "write_report",
]
# The modules that define those names. Each comes after the ones that it imports.
_MODULES = (
    "errors",
    "table",
    "results",
    "checks",
    "reading",
    "paper",
    "regression",
    "verdicts",
    "overview",
    "report",
)


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that `plan` and `status` can name an arm without loading pandas."""
    if name in __all__:
        for module in (import_module(f"{__name__}.{each}") for each in _MODULES):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
