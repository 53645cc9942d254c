"""The notes under a summary: what failed, reasons to read the verdicts with caution, and what to do next."""

from collections.abc import Iterator, Sequence

from paper_tables.causes import causes
from paper_tables.checks import Check, compared
from paper_tables.more_seeds import advice
from paper_tables.names import DATASETS, RULES, SIZES
from paper_tables.pairing import CONFOUNDERS, vary_in, why_undeclared
from paper_tables.paper import Paper
from paper_tables.study import Study, grouped
from paper_tables.table import MAX_LISTED, join_distinct, plural, significant


def is_about_the_paper(study: Study, checks: Sequence[Check]) -> bool:
    """Whether the reader wants the paper's claims. One who brings a claim or a rule of their own does not."""
    if any(check.claim and check.comparable for check in checks):
        return True
    return not study.results.claims and all(arm.first.rule in RULES for arm in study.arms)


def notes(study: Study, checks: Sequence[Check], paper: Paper) -> list[str]:
    titles = {claim.number: f'"{claim.title}"' for claim in paper.claims}
    found = [*study.results.warnings, *paper.warnings, *_failures(checks, titles)]
    if all(check.kind == "regression" for check in checks):
        return found
    if not is_about_the_paper(study, checks):
        checks = [check for check in checks if not check.claim]
    claims = grouped(
        (check for check in checks if check.kind == "claim"),
        lambda check: titles.get(check.claim or 0, f'"{check.name}"'),
    )
    return [*found, *_notes_on_verdicts(checks, titles), *_notes_on_runs(study), *advice(study, claims)]


def _failures(checks: Sequence[Check], claim_titles: dict[int, str]) -> Iterator[str]:
    def is_in_a_table(check: Check) -> bool:
        return bool(check.name) or (check.kind in ("level", "gap") and check.difference is not None)

    failures = [check for check in checks if check.fails() and not is_in_a_table(check)]
    for check in failures[:MAX_LISTED]:
        title = claim_titles.get(check.claim or 0)
        yield f"Failed: {title}, {check.describe()}." if title else f"Failed: {check.describe()}."
    if len(failures) > MAX_LISTED:
        yield f"{plural(len(failures) - MAX_LISTED, 'more check')} failed."


def _notes_on_verdicts(checks: Sequence[Check], claim_titles: dict[int, str]) -> Iterator[str]:
    claims = [check for check in checks if check.kind == "claim"]
    if any(check.verdict != "match" for check in compared(checks, "level")):
        yield "Absolute losses depend on settings that we had to assume, so gaps are the better test of the paper."
    partial = [check for check in claims if check.verdict == "holds" and check.some_pairs_only]
    if names := join_distinct(
        claim_titles.get(check.claim or 0, f"claim {check.claim}") for check in partial
    ):
        yield f"These claims of the paper were tested on only some of the rules that they compare: {names}."
    if any(check.other_split for check in claims):
        yield "GPT-2's loss is the published one, which was measured on another split of OpenWebText."
    if any(check.mark == "corrected" for check in checks):
        yield "Some of the paper's numbers come from your corrected table."


def _versions(study: Study) -> Iterator[str]:
    for first, *others in grouped(study.arms, lambda arm: arm.key).values():
        for other in others:
            found = ", ".join(causes(first.first.cells, other.first.cells).values())
            yield f"{first.label} and #{other.version}" + (f", which differ in {found}" if found else "")


def _notes_on_data(study: Study) -> Iterator[str]:
    repeated, short = [], []
    for run in study.finished:
        if (epochs := run.number("epochs") or 0) > 1:
            repeated.append(f"{significant(epochs, 3)} epochs on {run.setting}")
        had, asked = run.number("validation_tokens"), run.settings.get("eval.tokens")
        # Validation takes whole sequences, so it may fall short by less than one.
        if had and asked and had + run.settings["model.context"] <= asked:
            short.append(f"{had:,.0f} of {asked:,} on {run.setting}")
    if repeated:
        yield f"Training saw its data more than once: {join_distinct(repeated, '; ')}."
    if short:
        yield f"Validation had fewer tokens than eval.tokens asks for: {join_distinct(short, '; ')}."


def _notes_on_runs(study: Study) -> Iterator[str]:
    yield from _notes_on_data(study)
    pairs = ((arm, setting.baseline_of(arm)) for setting in study.compared for arm in setting.finished)
    if undeclared := why_undeclared((arm, other) for arm, other in pairs if other):
        yield (
            f"Some gaps are left out, because {undeclared}. Run the whole suite again with one set of options, "
            "or declare the difference in an [[override]] first."
        )
    in_protocol = [run for run in study.finished if run.text("protocol") == "paper"]
    for column, known in {"dataset": DATASETS, "size": SIZES, "rule": RULES}.items():
        if unknown := join_distinct(run.text(column) for run in in_protocol if run.text(column) not in known):
            yield f"The paper has no {column} named {unknown}."
    if changed := join_distinct((run.text("changed_assumptions") for run in in_protocol), "; "):
        yield f"These runs change settings that the paper leaves open, and are still compared with it: {changed}."
    if versions := join_distinct(_versions(study), "; "):
        yield f"Runs with different settings or plugin code are never pooled as seeds: {versions}."
    baseline = study.results.report.baseline
    if lacking := baseline and join_distinct(each.label for each in study.compared if not each.baseline_name):
        yield f"The baseline, {baseline}, is not among these runs on {lacking}, so they have no gaps."
    by_setting = {
        setting.label: setting.finished_runs for setting in study.settings if len(setting.finished) > 1
    }
    for what in CONFOUNDERS:
        if mixed := join_distinct(name for name, runs in by_setting.items() if vary_in(runs, what)):
            yield f"Compared runs differ in their {what}: {mixed}."
    unverified = [
        name for name, runs in by_setting.items() if not all(run.text("batch_digest") for run in runs)
    ]
    if unverified:
        yield f"Without a batch_digest, we cannot verify that runs saw the same batches: {join_distinct(unverified)}."
