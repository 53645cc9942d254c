"""Summarises the verdicts for the terminal and for the top of the report: sentences first, then tables."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from paper_tables import regression
from paper_tables.checks import JUDGED, Check, claim_verdict, compared, decisive, outcome
from paper_tables.gaps import gap_between, paired_gaps
from paper_tables.intervals import ROUNDING
from paper_tables.names import BASELINE, BEST, FINAL, LOSS_TITLES, METRIC_TITLES
from paper_tables.notes import is_about_the_paper, notes
from paper_tables.pairing import flags
from paper_tables.paper import Paper, load_paper
from paper_tables.results import UNFINISHED, Results
from paper_tables.study import Arm, Setting, Study, grouped
from paper_tables.table import BLANK, SIGN, Table, format_number, join_distinct, plural

NUMBER_HEADER = ["Setting", "Rule", "Metric", "Ours", "Paper", "Verdict"]
SETTINGS_IN_OPENING = 4


@dataclass(frozen=True)
class Summary:
    """It is read in this order: opening, headline, tables, notes, exit_reason."""

    headline: str
    tables: list[Table]
    notes: list[str]
    opening: Sequence[str] = ()  # What was run and what came out.
    exit_reason: str = ""  # Why `exit_code` is not 0.


def summary(
    results: Results, checks: Sequence[Check], paper: Paper | None = None, strict: bool = False
) -> Summary:
    """`paper` should be the one that `judge` was given."""
    study, paper = Study(results), paper or load_paper()
    tables = [
        user_claim_table(checks),
        *_measured_tables(study, checks),
        gap_table(checks),
        claim_table(checks if is_about_the_paper(study, checks) else (), paper),
        _level_table(checks, paper),
    ]
    code, reason = outcome(checks, study.runs, strict)
    return Summary(
        headline=headline(study, checks),
        tables=[table.with_footnotes("Flags") for table in tables if table.rows],
        notes=notes(study, checks, paper),
        opening=opening(study, checks),
        exit_reason=reason and f"The exit code is {code}: {reason}.",
    )


# The sentences.


def opening(study: Study, checks: Sequence[Check]) -> list[str]:
    """What was run, and which arm came out lowest in each setting."""
    settings = [setting for setting in study.compared if setting.finished]
    if not settings or _only_regression(checks):
        return []
    arms = [arm for setting in settings for arm in setting.finished]
    fewest, most = min(len(arm.done) for arm in arms), max(len(arm.done) for arm in arms)
    seeds = plural(most, "seed") if fewest == most else f"{fewest} to {most} seeds"
    where = settings[0].label if len(settings) == 1 else plural(len(settings), "setting")
    what = f"{plural(len({arm.label for arm in arms}), 'arm')} on {where}, with {seeds}"
    if tuning := sum(run.tuning and run.status not in UNFINISHED for run in study.runs):
        what += f", after {plural(tuning, 'run')} of tuning"
    outcomes = [sentence for setting in settings if (sentence := _lowest(setting, len(settings) > 1))]
    if len(outcomes) > SETTINGS_IN_OPENING:
        outcomes = [f"The tables give the gaps in all {len(settings)} settings."]
    return [f"{plural(len(study.finished), 'run')} finished: {what}.", *outcomes]


def _lowest(setting: Setting, name_the_setting: bool) -> str:
    """Arms are ranked by their paired gaps, since their own means may be over different seeds."""
    if not (gaps := paired_gaps(setting)):
        return ""
    gap = min(gaps, key=lambda gap: gap.estimate.mean)
    if len(gaps) == 1:
        text = f"The {LOSS_TITLES[gap.metric].lower()} of {gap.arm.name}"
    elif gap.estimate.mean < 0:
        text = f"The best arm is {gap.arm.name}. Its {LOSS_TITLES[gap.metric].lower()}"
    else:
        text = (
            f"No arm beats the baseline, and {gap.arm.name} is closest. Its {LOSS_TITLES[gap.metric].lower()}"
        )
    text += f" minus that of {gap.baseline.name} is {gap.text} nats per token"
    if gap.estimate.seeds == 1:
        text += ", from one seed"
    elif gap.estimate.margin is not None and not gap.estimate.excludes_zero:
        text += ", which is within seed noise"
    if name_the_setting:
        text = f"On {setting.label}, {text[0].lower()}{text[1:]}"
    return f"{text}. The comparison may be unfair: {gap.flags}." if gap.flags else f"{text}."


def headline(study: Study, checks: Sequence[Check]) -> str:
    sentences = list(_on_user_claims(checks))
    if not _only_regression(checks) and (verdict := _against_paper(study, checks)):
        sentences.append(verdict)
    sentences += regression.sentences(checks)
    if diverged := sum(run.status == "diverged" and not run.tuning for run in study.runs):
        sentences.append(f"{plural(diverged, 'run')} diverged.")
    if any(check.kind == "pairing" and check.fails() for check in checks):
        sentences.append("Some runs that are compared saw different batches or validation tokens.")
    if unfinished := sum(run.status in UNFINISHED for run in study.runs):
        verb = "is" if unfinished == 1 else "are"
        sentences.append(f"{unfinished} of {plural(len(study.runs), 'run')} {verb} unfinished.")
    return " ".join(sentences)


def _on_user_claims(checks: Sequence[Check]) -> Iterator[str]:
    for name, each in grouped((check for check in checks if check.name), lambda check: check.name).items():
        verdict = claim_verdict(each)
        text = f'Your claim "{name}" ' + ("holds" if verdict == "holds" else f"is {verdict}")
        flagged = verdict != "inconclusive" and _flags_of(each)
        yield f"{text}, but the comparison may be unfair: {flagged}." if flagged else f"{text}."


def _against_paper(study: Study, checks: Sequence[Check]) -> str:
    if not study.finished:
        return "No run has a result yet, so nothing is judged."
    gaps, levels = compared(checks, "gap"), compared(checks, "level")
    claims = grouped(
        (check for check in checks if check.claim and check.comparable), lambda check: check.claim
    )
    if not (gaps or levels or claims):
        if study.results.claims:
            return ""
        if not is_about_the_paper(study, checks):
            return (
                "The paper has no numbers for these runs. To have them judged, add a [[claim]] to the suite."
            )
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


# The tables.


def user_claim_table(checks: Sequence[Check]) -> Table:
    claims = [check for check in checks if check.name]
    several_settings = len({check.setting for check in claims} - {""}) > 1
    rows = [
        [
            check.name or "",
            check.setting if several_settings else "",
            part.note or "",
            format_number(part.gap, margin=part.tolerance, signed=True),
            part.verdict,
            part.flags or "",
        ]
        for check in claims
        for part in check.parts or [check]
    ]
    caption = SIGN
    if any(part.tolerance is not None for check in claims for part in check.parts):
        caption += " ± is a 95% interval, corrected for the number of comparisons in your claims."
    header = ["Claim", "Setting", "Comparison", "Gap", "Verdict", "Flags"]
    return Table("Your claims", header, rows, caption, "own-claims").without_empty_columns()


def gap_table(checks: Sequence[Check]) -> Table:
    gaps = compared(checks, "gap")
    rows = [[*_number_row(check), check.flags or ""] for check in gaps]
    caption = _gap_caption(check.margin for check in gaps)
    return Table(
        f"Gaps to {BASELINE}", [*NUMBER_HEADER, "Flags"], rows, caption, "gaps"
    ).without_empty_columns()


def _gap_caption(margins: Iterable[float | None]) -> str:
    caption = "A gap is an arm's loss minus the baseline's, in nats per token, so negative is better."
    if any(margin is not None for margin in margins):
        caption += " ± is a 95% t interval over seeds."
    return caption


def claim_table(checks: Sequence[Check], paper: Paper) -> Table:
    by_claim = grouped((check for check in checks if check.claim), lambda check: check.claim)
    title, rows = "The paper's claims", []
    for claim in paper.claims if by_claim else ():
        name = f"{claim.number} {claim.title}"
        if claim.number not in by_claim:
            rows.append([name, "not tested", BLANK, BLANK, ""])
            continue
        counted = decisive(by_claim[claim.number])
        verdict: str = claim_verdict(counted)
        if not counted[0].comparable:
            verdict += "*"
            title = "The paper's claims (* not the paper's protocol, so the verdict is only about these runs)"
        # With one setting, the count would only repeat the verdict.
        by_setting = _count(check.verdict for check in counted) if len(counted) > 1 else BLANK
        rows.append([name, verdict, _direction(counted), by_setting, _flags_of(counted)])
    caption = (
        "The claims compare the paper's six rules, and no others. "
        "A comparison agrees if it points the way that the claim says, however slightly. "
        "A claim holds only if every difference is too large to be seed noise."
    )
    header = ["Claim", "Verdict", "Comparisons", "By setting", "Flags"]
    return Table(title, header, rows, caption, "claims").without_empty_columns()


def _flags_of(checks: Sequence[Check]) -> str:
    return join_distinct(flag for check in checks for flag in (check.flags or "").split(", "))


def _direction(checks: Sequence[Check]) -> str:
    parts = [part for check in checks for part in decisive(check.parts or [check])]
    if parts[0].metric == "best_step":
        return f"near step {fmean(part.measured or 0 for part in parts):,.0f}"
    return f"{sum((part.measured or 0) > 0 for part in parts)} of {len(parts)} agree"


def _level_table(checks: Sequence[Check], paper: Paper) -> Table:
    """If all rules miss the paper's loss by the same offset, that is one finding and gets one row."""
    rows = []
    by_metric = grouped(compared(checks, "level"), lambda check: (check.setting, check.metric))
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
    """Each setting's losses and gaps, unless the tables that compare them with the paper's already show all."""
    if _only_regression(checks):
        return
    shown = (
        set() if study.results.report.baseline else {(c.setting, c.arm) for c in compared(checks, "level")}
    )
    settings = [
        setting
        for setting in study.compared
        if any((setting.label, arm.label) not in shown for arm in setting.finished)
    ]
    margins = [gap.estimate.margin for setting in settings for gap in paired_gaps(setting)]
    for setting in settings:
        rows = [_measured_row(setting, arm) for arm in setting.finished]
        header = ["Rule", "Seeds", f"{METRIC_TITLES[setting.loss].capitalize()} loss", "Gap", "Flags"]
        title = f"Measured on {setting.title}"
        if setting.baseline_name:
            title += f", with the gap to {setting.baseline_name}"
        caption = _gap_caption(margins) if margins and setting is settings[-1] else ""
        yield Table(title, header, rows, caption).without_empty_columns()


def _measured_row(setting: Setting, arm: Arm) -> list[str]:
    baseline = setting.baseline_of(arm)
    gap = gap_between(arm, baseline, setting.loss)
    gap_cell = gap.text if gap else "baseline" if baseline is arm else BLANK
    return [
        arm.name,
        str(len(arm.done)),
        format_number(arm.mean(setting.loss)),
        gap_cell,
        flags(arm, baseline),
    ]


def _number_row(check: Check) -> list[str]:
    signed = check.kind == "gap"
    ours = format_number(check.measured, check.metric, check.margin, signed)
    theirs = format_number(check.expected, check.metric, signed=signed, digits=3)
    return [check.setting, check.arm, METRIC_TITLES[check.metric or BEST], ours, theirs, check.verdict]


def _only_regression(checks: Sequence[Check]) -> bool:
    return {check.kind for check in checks} == {"regression"}


def _count(verdicts: Iterable[str]) -> str:
    """For example, `3 hold, 1 inconclusive`."""
    return ", ".join(
        f"{count} {'hold' if verdict == 'holds' and count > 1 else verdict}"
        for verdict, count in Counter(verdicts).most_common()
    )
