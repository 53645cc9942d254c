"""Names and phrases that the report's tables and figures share."""

import re
from collections.abc import Iterable
from dataclasses import replace

from paper_tables.names import RULES, rule_title
from paper_tables.study import Arm, Setting, Study, grouped
from paper_tables.table import Table, join_distinct

UNIT = "(nats per token)"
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
    return f"{DAGGER}\N{NO-BREAK SPACE}{join_distinct(parts, '; ')}." if by_flags else ""


def interval_sentence(margins: Iterable[object], mark: str = "±") -> str:
    """Explains the intervals in a caption. One seed gives none, and then the caption must not promise any."""
    if any(margin is not None for margin in margins):
        return f" {mark} is a 95% t interval over seeds, with no correction for multiple comparisons."
    return ""


class Readable:
    """Puts the titles of arms in place of the labels by which checks and the terminal name them."""

    def __init__(self, study: Study) -> None:
        names = study.results.report.names
        arms = [arm for setting in study.across((), study.settings) for arm in setting.arms]
        rules = {*RULES, *(arm.first.rule for arm in arms)}
        # A rule that is one plain word is never replaced, as the word may also occur in a sentence.
        self._rules = {
            rule: names.get(rule) or rule_title(rule) for rule in rules if rule_title(rule) != rule
        }
        self._rules |= {name: name for name in names.values() if name}
        self._arms = {arm.label: arm.title for arm in arms}
        longest_first = sorted(self._rules, key=len, reverse=True)
        self._pattern = re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, longest_first))})(?![\w-])")

    def text(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._rules[found[0]], text)

    def table(self, table: Table) -> Table:
        def cell(column: str, text: str) -> str:
            if column == "Rule" and text in self._arms:
                return self._arms[text]
            return self.text(text) if column in ("Rule", "Comparison", "Flags") else text

        rows = [list(map(cell, table.header, row)) for row in table.rows]
        return replace(table, title=self.text(table.title), rows=rows)
