"""What a reader must be told beside the verdicts: failures, and reasons for caution."""

from collections.abc import Iterable, Iterator, Sequence

from paper_tables.checks import Check
from paper_tables.claims import SOME_PAIRS
from paper_tables.evidence import ANOTHER_SPLIT
from paper_tables.names import DATASETS, RULES, SIZES
from paper_tables.pairing import CONFOUNDERS, vary_in
from paper_tables.study import Study
from paper_tables.table import counted

MOST_LISTED = 10


def notes(study: Study, checks: Sequence[Check]) -> list[str]:
    found = list(_failures(checks))
    if any(check.kind != "regression" for check in checks):
        found += [*_about_verdicts(checks), *_about_runs(study)]
    return found


def listed(names: Iterable[str], separator: str = ", ") -> str:
    """The distinct names, cut short where there are too many to read."""
    distinct = [name for name in dict.fromkeys(names) if name]
    rest = len(distinct) - MOST_LISTED
    return separator.join(distinct[:MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def _failures(checks: Sequence[Check]) -> Iterator[str]:
    # A level or a gap that has numbers is in the tables already.
    in_tables = ("level", "gap")
    failures = [c for c in checks if c.fails() and not (c.kind in in_tables and c.difference is not None)]
    yield from (f"Failed: {check.describe()}." for check in failures[:MOST_LISTED])
    if len(failures) > MOST_LISTED:
        yield f"{counted(len(failures) - MOST_LISTED, 'more check')} failed."


def _about_verdicts(checks: Sequence[Check]) -> Iterator[str]:
    claims = [check for check in checks if check.kind == "claim"]
    if any(check.kind == "level" and check.difference and check.verdict != "match" for check in checks):
        yield "Levels depend on settings that had to be assumed, so gaps are the better test of the paper."
    if any(check.seeds == 1 and not check.comparable for check in claims):
        yield "One seed outside the paper's protocol shows a direction only. Run several to decide a claim."
    if partial := listed(
        str(c.claim) for c in claims if c.verdict == "holds" and SOME_PAIRS in (c.note or "")
    ):
        yield f"Claims judged on only some of their pairs of rules: {partial}."
    if any(ANOTHER_SPLIT in (check.note or "") for check in claims):
        yield "GPT-2's loss is the published one, measured on another split of OpenWebText."
    if any(check.mark == "corrected" for check in checks):
        yield "Some of the paper's numbers come from your corrected table."


def _about_runs(study: Study) -> Iterator[str]:
    assumed = [run for run in study.finished if run.text("protocol") == "paper"]
    for column, known in {"dataset": DATASETS, "size": SIZES, "rule": RULES}.items():
        if unknown := listed(run.text(column) for run in assumed if run.text(column) not in known):
            yield f"The paper has no {column} named {unknown}."
    if changed := listed((run.text("changed_assumptions") for run in assumed), "; "):
        yield f"Changed assumptions, still comparable: {changed}."
    if versioned := listed(arm.label for arm in study.arms if arm.version):
        yield f"Runs with different settings or plugin code are never pooled as seeds: {versioned}."
    compared = {
        setting.label: [run for arm in setting.arms for run in arm.done.values()]
        for setting in study.settings
        if len(setting.finished) > 1
    }
    for what in CONFOUNDERS:
        if mixed := listed(name for name, runs in compared.items() if vary_in(runs, what)):
            yield f"Compared runs differ in their {what}: {mixed}."
    if blind := listed(
        name for name, runs in compared.items() if not all(r.text("batch_digest") for r in runs)
    ):
        yield f"Without batch digests, equal batches are taken on trust: {blind}."
