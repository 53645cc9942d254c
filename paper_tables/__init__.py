"""The papers' numbers and claims as data, and verdicts, tables and figures from a table of results.

Results flow from `reading` through `judging` to `report`. Of the modules beside those, only `results` loads pandas.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paper_tables.arms import ReportSettings as ReportSettings
    from paper_tables.arms import UserClaim as UserClaim
    from paper_tables.judging import DEFAULT_TOLERANCE as DEFAULT_TOLERANCE
    from paper_tables.judging import compare as compare
    from paper_tables.judging import judge as judge
    from paper_tables.judging.checks import Check as Check
    from paper_tables.judging.checks import exit_code as exit_code
    from paper_tables.paper import Paper as Paper
    from paper_tables.reading import load_paper as load_paper
    from paper_tables.reading import read_results as read_results
    from paper_tables.reading import read_table as read_table
    from paper_tables.report import write_report as write_report
    from paper_tables.report.summary import Summary as Summary
    from paper_tables.report.summary import summary as summary
    from paper_tables.results import Results as Results
    from paper_tables.table import Table as Table
    from paper_tables.table import TableError as TableError

_PUBLIC = {
    "arms": ("ReportSettings", "UserClaim"),
    "judging": ("DEFAULT_TOLERANCE", "compare", "judge"),
    "judging.checks": ("Check", "exit_code"),
    "paper": ("Paper",),
    "reading": ("load_paper", "read_results", "read_table"),
    "report": ("write_report",),
    "report.summary": ("Summary", "summary"),
    "results": ("Results",),
    "table": ("Table", "TableError"),
}
_MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that `plan` and `status` can name an arm without loading pandas."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
