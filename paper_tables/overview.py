"""Summarises the verdicts for the terminal and for the top of the report: a headline, tables and notes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from paper_tables.checks import JUDGED, Check, claim_verdict, decisive
from paper_tables.intervals import ROUNDING, estimate
from paper_tables.names import BASELINE, BEST, DATASETS, FINAL, METRIC_TITLES, RULES, SIZES
from paper_tables.pairing import CONFOUNDERS, vary_in
from paper_tables.paper import Paper, load_paper
from paper_tables.results import UNFINISHED, Results
from paper_tables.study import OTHER_PROTOCOL, Arm, Setting, Study, grouped
from paper_tables.table import BLANK, MAX_LISTED, Table, format_number, join_distinct, plural

SETTINGS_PER_TABLE = 2  # More would not fit a terminal of 100 columns.
NUMBER_HEADER = ["Setting", "Rule", "Metric", "Ours", "Paper", "Verdict"]


@dataclass(frozen=True)
class Summary:
    headline: str
    tables: list[Table]
    notes: list[str]


def summary(results: Results, checks: Sequence[Check], paper: Paper | None = None) -> Summary:
    """`paper` should be the one that `judge` was given."""
    study, paper = Study(results), paper or load_paper()
    tables = [
        gap_table(checks),
        *_measured_tables(study, checks),
        claim_table(checks, paper),
        _level_table(checks, paper),
    ]
    return Summary(
        headline(study, checks), [table for table in tables if table.rows], notes(study, checks, paper)
    )


# The headline.


def headline(study: Study, checks: Sequence[Check]) -> str:
    sentences = []
    if not _only_regression(checks):
        sentences.append(_against_paper(study, checks))
    sentences += _against_earlier([check for check in checks if check.kind == "regression"])
    if diverged := sum(run.status == "diverged" and not run.tuning for run in study.runs):
        sentences.append(f"{plural(diverged, 'run')} diverged.")
    if any(check.kind == "pairing" and check.fails() for check in checks):
        sentences.append("Some runs that are compared saw different batches or validation tokens.")
    if unfinished := sum(run.status in UNFINISHED for run in study.runs):
        verb = "is" if unfinished == 1 else "are"
        sentences.append(f"{unfinished} of {plural(len(study.runs), 'run')} {verb} unfinished.")
    return " ".join(sentences)


def _against_paper(study: Study, checks: Sequence[Check]) -> str:
    if not study.finished:
        return "No run has a result yet, so nothing is judged."
    gaps, levels = _compared(checks, "gap"), _compared(checks, "level")
    claims = grouped((check for check in checks if check.comparable), lambda check: check.claim)
    if not (gaps or levels or claims):
        if any(arm.at_paper_scale for arm in study.arms):
            return "Nothing is judged, because the paper has no numbers for these runs."
        return "These runs do not follow the paper's protocol, so they can neither confirm nor refute it."
    claim_verdicts = [claim_verdict(each) for each in claims.values()]
    if "reversed" in claim_verdicts or any(gap.fails() for gap in gaps):
        lead = "These runs disagree with the paper."
    elif any(level.fails() for level in levels):
        lead = "These runs miss the paper's absolute numbers"
        lead += ", but not its gaps to the baseline." if gaps else "."
    elif any(check.verdict == "close" for check in (*gaps, *levels)):
        lead = "These runs come close to the paper."
    else:
        lead = "Everything that could be judged agrees with the paper."
    counts = {
        "Gaps to the baseline": _count(gap.verdict for gap in gaps),
        "Claims": _count(claim_verdicts),
        "Absolute numbers": _count(level.verdict for level in levels),
    }
    return " ".join([lead, *(f"{name}: {count}." for name, count in counts.items() if count)])


def _against_earlier(regressions: Sequence[Check]) -> Iterator[str]:
    if losses := _compared(regressions, "regression"):
        total, moved = len(losses), sum(check.fails() for check in losses)
        source = "the ones recorded for this release" if losses[0].recorded else "the earlier results"
        if total == 1:
            yield f"The loss {'differs from' if moved else 'matches'} {source}."
        elif moved:
            yield f"{moved} of {total} losses {'differs' if moved == 1 else 'differ'} from {source}."
        else:
            yield f"All {total} losses match {source}."
    if lost := sum(check.fails() and check.difference is None for check in regressions):
        yield f"{plural(lost, 'run')} gave no loss to compare."
    if new := sum(check.verdict == "no-reference" for check in regressions):
        yield f"There is no earlier result for {plural(new, 'run')}."


# The tables.


def gap_table(checks: Sequence[Check]) -> Table:
    rows = [_number_row(check) for check in _compared(checks, "gap")]
    caption = "A gap is a rule's loss minus the baseline's. Negative is better."
    return Table(f"Gaps to {BASELINE}", NUMBER_HEADER, rows, caption, "gaps")


def claim_table(checks: Sequence[Check], paper: Paper) -> Table:
    by_claim = grouped((check for check in checks if check.kind == "claim"), lambda check: check.claim)
    title, rows = "The paper's claims", []
    for claim in paper.claims if by_claim else ():
        name = f"{claim.number} {claim.title}"
        if claim.number not in by_claim:
            rows.append([name, "not tested", BLANK, BLANK])
            continue
        counted = decisive(by_claim[claim.number])
        verdict: str = claim_verdict(counted)
        if not counted[0].comparable:
            verdict += "*"
            title = "The paper's claims (* not the paper's protocol, so the verdict is only about these runs)"
        rows.append([name, verdict, _direction(counted), _count(check.verdict for check in counted)])
    caption = (
        "A comparison agrees if it points the way that the claim says, however slightly. "
        "A claim holds only if every difference is too large to be seed noise."
    )
    return Table(title, ["Claim", "Verdict", "Comparisons", "By setting"], rows, caption, "claims")


def _direction(checks: Sequence[Check]) -> str:
    parts = [part for check in checks for part in decisive(check.parts or [check])]
    if parts[0].metric == "best_step":
        return f"near step {fmean(part.measured or 0 for part in parts):,.0f}"
    return f"{sum((part.measured or 0) > 0 for part in parts)} of {len(parts)} agree"


def _level_table(checks: Sequence[Check], paper: Paper) -> Table:
    """If all rules miss the paper's loss by the same offset, that is one finding and gets one row."""
    rows = []
    by_metric = grouped(_compared(checks, "level"), lambda check: (check.setting, check.metric))
    for (setting, metric), levels in by_metric.items():
        if metric in (BEST, FINAL) and (offset := _shared_offset(levels, paper.bands["gap"].match)):
            worst = max((level.verdict for level in levels), key=JUDGED.index)
            ours = f"paper {format_number(offset, signed=True)}"
            rows.append([setting, f"all {len(levels)} rules", METRIC_TITLES[metric], ours, BLANK, worst])
        else:
            rows += map(_number_row, levels)
    return Table("Absolute numbers", NUMBER_HEADER, rows)


def _shared_offset(levels: Sequence[Check], tolerance: float) -> float | None:
    differences = [check.difference for check in levels if check.difference is not None]
    if len(differences) < 2 or all(check.verdict == "match" for check in levels):
        return None
    offset = fmean(differences)
    is_shared = max(differences) - min(differences) <= tolerance + ROUNDING
    return offset if is_shared and abs(offset) > tolerance else None


def _measured_tables(study: Study, checks: Sequence[Check]) -> Iterator[Table]:
    """The losses that cannot be compared with the paper's, with a row for each arm and a column for each setting."""
    if _only_regression(checks):
        return
    compared = {(check.setting, check.arm) for check in _compared(checks, "level")}
    settings = [
        setting
        for setting in study.settings
        if any((setting.label, arm.label) not in compared for arm in setting.finished)
    ]
    for start in range(0, len(settings), SETTINGS_PER_TABLE):
        group = settings[start : start + SETTINGS_PER_TABLE]
        columns = [{arm.label: _loss_and_gap(setting, arm) for arm in setting.finished} for setting in group]
        labels = dict.fromkeys(arm.label for setting in group for arm in setting.arms)
        rows = [[label, *(column.get(label, BLANK) for column in columns)] for label in labels]
        losses = " or ".join(dict.fromkeys(METRIC_TITLES[setting.loss] for setting in group))
        title = f"Measured {losses} loss (gap to {BASELINE})"
        if not all(setting.at_paper_scale for setting in group):
            title += f": {OTHER_PROTOCOL}"
        yield Table(title, ["Rule", *(setting.label for setting in group)], rows)


def paired_gap(arm: Arm, baseline: Arm | None, loss: str) -> str:
    if baseline is arm:
        return "baseline"
    if baseline is None or not arm.pairs_with(baseline) or not (gaps := arm.minus(baseline, loss)):
        return BLANK
    gap = estimate(gaps.values())
    return format_number(gap.mean, margin=gap.margin, signed=True)


def _loss_and_gap(setting: Setting, arm: Arm) -> str:
    loss = format_number(arm.mean(setting.loss))
    gap = paired_gap(arm, setting.partner(arm, BASELINE), setting.loss)
    return loss if gap == BLANK else f"{loss} ({gap})"


def _number_row(check: Check) -> list[str]:
    signed = check.kind == "gap"
    ours = format_number(check.measured, check.metric, check.margin, signed)
    theirs = format_number(check.expected, check.metric, signed=signed, digits=3)
    return [check.setting, check.arm, METRIC_TITLES[check.metric or BEST], ours, theirs, check.verdict]


# The notes: failures, and reasons to read the verdicts with caution.


def notes(study: Study, checks: Sequence[Check], paper: Paper) -> list[str]:
    titles = {claim.number: f'"{claim.title}"' for claim in paper.claims}
    found = list(_failures(checks, titles))
    if any(check.kind != "regression" for check in checks):
        found += [*_notes_on_verdicts(checks, titles), *_notes_on_runs(study)]
    return found


def _failures(checks: Sequence[Check], claim_titles: dict[int, str]) -> Iterator[str]:
    def is_in_a_table(check: Check) -> bool:
        return check.kind in ("level", "gap") and check.difference is not None

    failures = [check for check in checks if check.fails() and not is_in_a_table(check)]
    for check in failures[:MAX_LISTED]:
        title = claim_titles.get(check.claim or 0)
        yield f"Failed: {title}, {check.describe()}." if title else f"Failed: {check.describe()}."
    if len(failures) > MAX_LISTED:
        yield f"{plural(len(failures) - MAX_LISTED, 'more check')} failed."


def _notes_on_verdicts(checks: Sequence[Check], claim_titles: dict[int, str]) -> Iterator[str]:
    claims = [check for check in checks if check.kind == "claim"]
    if any(check.verdict != "match" for check in _compared(checks, "level")):
        yield "Absolute losses depend on settings that we had to assume, so gaps are the better test of the paper."
    if any(check.seeds == 1 and not check.comparable for check in claims):
        yield "Outside the paper's protocol, one seed cannot decide a claim. Run several with --seeds."
    partial = [check for check in claims if check.verdict == "holds" and check.some_pairs_only]
    if names := join_distinct(
        claim_titles.get(check.claim or 0, f"claim {check.claim}") for check in partial
    ):
        yield f"These claims were tested on only some of the rules that they compare: {names}."
    if any(check.other_split for check in claims):
        yield "GPT-2's loss is the published one, which was measured on another split of OpenWebText."
    if any(check.mark == "corrected" for check in checks):
        yield "Some of the paper's numbers come from your corrected table."


def _notes_on_runs(study: Study) -> Iterator[str]:
    in_protocol = [run for run in study.finished if run.text("protocol") == "paper"]
    for column, known in {"dataset": DATASETS, "size": SIZES, "rule": RULES}.items():
        if unknown := join_distinct(run.text(column) for run in in_protocol if run.text(column) not in known):
            yield f"The paper has no {column} named {unknown}."
    if changed := join_distinct((run.text("changed_assumptions") for run in in_protocol), "; "):
        yield f"These runs change settings that the paper leaves open, and are still compared with it: {changed}."
    if versioned := join_distinct(arm.label for arm in study.arms if arm.version):
        yield f"Runs with different settings or plugin code are never pooled as seeds: {versioned}."
    compared = {
        setting.label: setting.finished_runs for setting in study.settings if len(setting.finished) > 1
    }
    for what in CONFOUNDERS:
        if mixed := join_distinct(name for name, runs in compared.items() if vary_in(runs, what)):
            yield f"Compared runs differ in their {what}: {mixed}."
    unverified = [
        name for name, runs in compared.items() if not all(run.text("batch_digest") for run in runs)
    ]
    if unverified:
        yield f"Without a batch_digest, we cannot verify that runs saw the same batches: {join_distinct(unverified)}."


def _compared(checks: Sequence[Check], kind: str) -> list[Check]:
    """The checks of one kind in which our number was compared with an expected one."""
    return [check for check in checks if check.kind == kind and check.difference is not None]


def _only_regression(checks: Sequence[Check]) -> bool:
    return {check.kind for check in checks} == {"regression"}


def _count(verdicts: Iterable[str]) -> str:
    """For example, `3 hold, 1 inconclusive`."""
    return ", ".join(
        f"{count} {'hold' if verdict == 'holds' and count > 1 else verdict}"
        for verdict, count in Counter(verdicts).most_common()
    )
