"""The verdicts at a glance, for the terminal and the top of the report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from paper_tables.checks import JUDGED, Check, claim_verdict, decisive
from paper_tables.intervals import estimate
from paper_tables.levels import shared_offset
from paper_tables.names import BASELINE, BEST, FINAL, METRIC_TITLES
from paper_tables.notes import notes
from paper_tables.paper import load_paper
from paper_tables.results import UNFINISHED, Results
from paper_tables.study import OTHER_PROTOCOL, Arm, Setting, Study, grouped
from paper_tables.table import BLANK, Table, counted, shown

SETTINGS_A_TABLE = 2  # More would not fit 100 columns.
NUMBER_HEADER = ["Setting", "Rule", "Metric", "Ours", "Paper", "Verdict"]


@dataclass(frozen=True)
class Summary:
    headline: str
    tables: list[Table]
    notes: list[str]


def summary(results: Results, checks: Sequence[Check]) -> Summary:
    """Gaps and claims lead, because they reproduce better than levels do."""
    study = Study(results)
    tables = [gap_table(checks), *_unjudged_tables(study, checks), claim_table(checks), level_table(checks)]
    return Summary(headline(study, checks), [table for table in tables if table.rows], notes(study, checks))


def headline(study: Study, checks: Sequence[Check]) -> str:
    sentences = []
    if not _only_regression(checks):
        sentences.append(_against_paper(study, checks))
    if regressions := [check for check in checks if check.kind == "regression"]:
        sentences.append(f"Against earlier results: {_tally(regressions)}.")
    if diverged := sum(run.status == "diverged" and not run.tuning for run in study.runs):
        sentences.append(f"{counted(diverged, 'run')} diverged.")
    if any(check.kind == "pairing" and check.fails() for check in checks):
        sentences.append("Pairing is broken: compared runs saw different batches or validation tokens.")
    if unfinished := sum(run.status in UNFINISHED for run in study.runs):
        sentences.append(f"Unfinished: {unfinished} of {counted(len(study.runs), 'run')}.")
    return " ".join(sentences)


def gap_table(checks: Sequence[Check]) -> Table:
    rows = [_number_row(check) for check in _judged(checks, "gap")]
    caption = "Each rule's loss minus the baseline's. Negative is better."
    return Table(f"Gaps to {BASELINE}", NUMBER_HEADER, rows, caption, "gaps")


def level_table(checks: Sequence[Check]) -> Table:
    """An offset that all rules share is one finding, and gets one row."""
    rows, band = [], load_paper().bands["gap"]
    for (setting, metric), levels in grouped(
        _judged(checks, "level"), lambda c: (c.setting, c.metric)
    ).items():
        if metric in (BEST, FINAL) and (offset := shared_offset(levels, band)) is not None:
            worst = max((level.verdict for level in levels), key=JUDGED.index)
            ours = f"paper {shown(offset, signed=True)}"
            rows.append([setting, f"all {len(levels)} rules", METRIC_TITLES[metric], ours, BLANK, worst])
        else:
            rows += map(_number_row, levels)
    return Table("Levels", NUMBER_HEADER, rows)


def claim_table(checks: Sequence[Check]) -> Table:
    claims = grouped((check for check in checks if check.kind == "claim"), lambda check: check.claim)
    rows = []
    for claim in load_paper().claims if claims else ():
        title = f"{claim.number} {claim.title}"
        if claim.number not in claims:
            rows.append([title, "not examined", BLANK, BLANK])
            continue
        found = decisive(claims[claim.number])
        verdict = claim_verdict(found) + ("" if found[0].comparable else "*")
        rows.append([title, verdict, _direction(found), _tally(found)])
    caption = "Observed counts the comparisons that point the claim's way, however slightly."
    title = "Claims"
    if any(row[1].endswith("*") for row in rows):
        title += " (* outside the paper's protocol: says nothing about the paper's scale)"
    return Table(title, ["Claim", "Verdict", "Observed", "By setting"], rows, caption, "claims")


def _direction(checks: Sequence[Check]) -> str:
    parts = [part for check in checks for part in decisive(check.parts or [check])]
    if parts[0].metric == "best_step":
        return f"near step {fmean(part.measured or 0 for part in parts):,.0f}"
    return f"{sum((part.measured or 0) > 0 for part in parts)} of {len(parts)} agree"


def _against_paper(study: Study, checks: Sequence[Check]) -> str:
    if not study.finished:
        return "No run has a result yet, so nothing is judged."
    gaps, levels = _judged(checks, "gap"), _judged(checks, "level")
    claims = grouped((check for check in checks if check.comparable), lambda check: check.claim)
    if not (gaps or levels or claims):
        if any(arm.at_paper_scale for arm in study.arms):
            return "Nothing is judged: the paper has no number for these runs."
        return "Not comparable with the paper: runs outside its protocol can neither confirm nor refute it."
    verdicts = [claim_verdict(each) for each in claims.values()]
    tallies = {"Gaps": _tally(gaps), "Claims": _count(verdicts), "Levels": _tally(levels)}
    if "reversed" in verdicts or any(gap.fails() for gap in gaps):
        lead = "These runs disagree with the paper."
    elif any(level.fails() for level in levels):
        lead = "These runs miss the paper's levels" + (", but not its gaps." if gaps else ".")
    elif any(check.verdict == "close" for check in (*gaps, *levels)):
        lead = "These runs come close to the paper."
    else:
        lead = "What could be judged agrees with the paper."
    return " ".join([lead, *(f"{name}: {tally}." for name, tally in tallies.items() if tally)])


def _unjudged_tables(study: Study, checks: Sequence[Check]) -> Iterator[Table]:
    """What was measured where the paper has nothing to set beside it: a row an arm, settings side by side."""
    if _only_regression(checks):
        return
    judged = {(check.setting, check.arm) for check in _judged(checks, "level")}
    settings = [s for s in study.settings if any((s.label, arm.label) not in judged for arm in s.finished)]
    for start in range(0, len(settings), SETTINGS_A_TABLE):
        group = settings[start : start + SETTINGS_A_TABLE]
        columns = [{arm.label: _loss_and_gap(setting, arm) for arm in setting.finished} for setting in group]
        labels = dict.fromkeys(arm.label for setting in group for arm in setting.arms)
        rows = [[label, *(column.get(label, BLANK) for column in columns)] for label in labels]
        losses = " or ".join(dict.fromkeys(METRIC_TITLES[setting.loss] for setting in group))
        title = f"Measured {losses} loss (gap to {BASELINE})"
        if not all(setting.at_paper_scale for setting in group):
            title += f": {OTHER_PROTOCOL}"
        yield Table(title, ["Rule", *(setting.label for setting in group)], rows)


def paired_gap(arm: Arm, rival: Arm | None, loss: str) -> str:
    if rival is arm:
        return "baseline"
    if rival is None or not arm.pairs_with(rival) or not (gaps := arm.minus(rival, loss)):
        return BLANK
    found = estimate(gaps.values())
    return shown(found.mean, margin=found.margin, signed=True)


def _loss_and_gap(setting: Setting, arm: Arm) -> str:
    loss, gap = shown(arm.mean(setting.loss)), paired_gap(arm, setting.partner(arm, BASELINE), setting.loss)
    return loss if gap == BLANK else f"{loss} ({gap})"


def _number_row(check: Check) -> list[str]:
    signed = check.kind == "gap"
    ours = shown(check.measured, check.metric, check.margin, signed)
    theirs = shown(check.expected, check.metric, signed=signed, digits=3)
    return [check.setting, check.arm, METRIC_TITLES[check.metric or BEST], ours, theirs, check.verdict]


def _judged(checks: Sequence[Check], kind: str) -> list[Check]:
    return [check for check in checks if check.kind == kind and check.difference is not None]


def _only_regression(checks: Sequence[Check]) -> bool:
    return {check.kind for check in checks} == {"regression"}


def _tally(checks: Sequence[Check]) -> str:
    return _count([check.verdict for check in checks])


def _count(verdicts: Sequence[str]) -> str:
    counts = Counter(verdicts)
    return ", ".join(
        f"{count} {'hold' if verdict == 'holds' and count > 1 else verdict}"
        for verdict, count in counts.most_common()
    )
