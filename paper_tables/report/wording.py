"""Names and phrases that the report's tables and figures share."""

from collections.abc import Iterable
from dataclasses import replace

from paper_tables.names import BEST, FINAL, RULES, TRAIN, rule_title
from paper_tables.study import Arm, Setting, Study, grouped
from paper_tables.table import Table, join_distinct

UNIT = "(nats per token)"
LOSS_TITLES = {BEST: "Best validation loss", FINAL: "Final validation loss", TRAIN: "Final train loss"}
DAGGER = " †"
FLAGGED = "† The comparison may be unfair."


def listed(words: Iterable[str]) -> str:
    *rest, last = dict.fromkeys(words)
    return f"{', '.join(rest)} and {last}" if rest else last


def titles(arms: Iterable[Arm]) -> str:
    return listed(arm.title for arm in arms)


def without_teleport_in(title: str) -> str:
    """A title for a figure in which every arm has teleportation on, and so need not say so."""
    return title.replace(" +teleport", "")


def baseline_title(setting: Setting) -> str:
    arms = setting.named(setting.baseline)
    return arms[0].title if len(arms) == 1 else setting.baseline_name


def flag_sentence(flagged: Iterable[tuple[str, str]]) -> str:
    """Explains the daggers in a figure's caption, from each row's name and flags."""
    by_flags = grouped((row for row in flagged if row[1]), lambda row: row[1])
    parts = (f"{join_distinct(name for name, _ in rows)}: {flags}" for flags, rows in by_flags.items())
    return f"{DAGGER} {join_distinct(parts, '; ')}." if by_flags else ""


def interval_sentence(margins: Iterable[object], mark: str = "±") -> str:
    """Explains the intervals in a caption. One seed gives none, and then the caption must not promise any."""
    if any(margin is not None for margin in margins):
        return f" {mark} is a 95% t interval over seeds, with no correction for multiple comparisons."
    return ""


def with_readable_rules(table: Table, study: Study) -> Table:
    """A table of checks, with each arm's title in place of the label by which a check names it."""
    titles = {rule: study.results.report.names.get(rule) or rule_title(rule) for rule in RULES}
    titles |= {arm.label: arm.title for setting in study.across((), study.settings) for arm in setting.arms}
    rows = [
        [
            titles.get(cell, cell) if name == "Rule" else cell
            for name, cell in zip(table.header, row, strict=True)
        ]
        for row in table.rows
    ]
    return replace(table, rows=rows)
