"""Summarises the verdicts for the terminal and for the top of the report: sentences first, then tables.

With `titled`, as in the report, arms have their readable names.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from paper_tables.differences import DATA
from paper_tables.judging.checks import (
    JUDGED,
    Check,
    ClaimCheck,
    CurveCheck,
    GapCheck,
    LevelCheck,
    NumberCheck,
    PairingCheck,
    RegressionCheck,
    are_all,
    claim_verdict,
    compared,
    decisive,
    of_type,
    outcome,
    own_claims,
    paper_claims,
)
from paper_tables.judging.claims import WORST_FIRST
from paper_tables.judging.comparisons import ROUNDING, flags, gap_between, paired_gaps
from paper_tables.judging.study import Arm, ComparisonGroup, Study
from paper_tables.names import BASELINE, BEST, FINAL, LOSS_TITLES, METRIC_TITLES, OTHER_PROTOCOL, rule_title
from paper_tables.paper import Paper, published
from paper_tables.report.notes import is_about_the_paper, notes
from paper_tables.report.scaling import ladder, multiplier_table, scaling_sentences
from paper_tables.results import UNFINISHED, Results
from paper_tables.table import BLANK, Table, format_number, grouped, join_distinct, plural, tally

GROUPS_IN_OPENING = 4
CLAIMS_IN_HEADLINE = 3
SIGN = "A gap is the first arm's loss minus the second's, in nats per token, so negative favours the first."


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
    study, paper = Study(results), paper or published()
    # Outside the paper's protocol, its claims are worth their lines only once one of them is decided.
    is_telling = any(check.comparable or check.verdict != "inconclusive" for check in paper_claims(checks))
    tables = [
        user_claim_table(checks),
        multiplier_table(ladder(checks)),
        *(_measured_tables(study, checks) if not are_all(RegressionCheck, checks) else ()),
        gap_table(checks),
        claim_table(checks if is_about_the_paper(study, checks) and is_telling else (), paper, is_brief=True),
        _level_table(checks, paper),
        _curve_table(checks),
    ]
    code, reason = outcome(checks, study.runs, strict, results.hidden)
    return Summary(
        headline=headline(study, checks),
        tables=[table.with_footnotes("Flags") for table in tables if table.rows],
        notes=notes(study, checks, paper),
        opening=opening(study, checks),
        exit_reason=reason and f"The exit code is {code}: {reason}.",
    )


def opening(study: Study, checks: Sequence[Check], titled: bool = False) -> list[str]:
    """What was run, and which arm came out lowest in each group."""
    groups = [group for group in study.compared if group.finished]
    if not groups or are_all(RegressionCheck, checks):
        return []
    arms = [arm for group in groups for arm in group.finished]
    fewest, most = min(len(arm.done) for arm in arms), max(len(arm.done) for arm in arms)
    seeds = plural(most, "seed") if fewest == most else f"{fewest} to {most} seeds"
    where = groups[0].key.label if len(groups) == 1 else plural(len(groups), "setting")
    what = f"{plural(len({arm.label for arm in arms}), 'arm')} on {where}, with {seeds}"
    if tuning := sum(run.is_trial and run.status not in UNFINISHED for run in study.runs):
        what += f", after {plural(tuning, 'run')} of tuning"
    outcomes = [sentence for group in groups if (sentence := _lowest(group, len(groups) > 1, titled))]
    if scaling := list(scaling_sentences(checks, titled)):
        outcomes = scaling
    elif len(outcomes) > GROUPS_IN_OPENING:
        outcomes = [f"The tables give the gaps in all {len(groups)} settings."]
    finished = len({run.id or place for place, run in enumerate(study.finished)})  # Two arms may share a run.
    return [f"{plural(finished, 'run')} finished: {what}.", *outcomes]


def _lowest(group: ComparisonGroup, name_the_group: bool, titled: bool) -> str:
    """Arms are ranked by their paired gaps, since their own means may be over different seeds."""
    # A few seeds that have other settings than the rest of their arm do not speak for it.
    if not (gaps := [gap for gap in paired_gaps(group) if len(gap.arm.rerun) <= len(gap.arm.runs)]):
        return ""
    gap = min(gaps, key=lambda gap: gap.estimate.mean)
    name, loss = gap.arm.name(titled), LOSS_TITLES[gap.metric].lower()
    if len(gaps) == 1:
        text = f"The {loss} of {name}"
    elif gap.estimate.mean < 0:
        text = f"The best arm is {name}. Its {loss}"
    else:
        text = f"No arm beats the baseline, and {name} is closest. Its {loss}"
    text += f" minus that of {gap.baseline.name(titled)} is {gap.text} nats per token"
    if gap.estimate.seeds == 1:
        text += ", from one seed"
    elif gap.estimate.margin is not None and not gap.estimate.excludes_zero:
        text += ", which is within seed noise"
    if name_the_group:
        text = f"On {group.key.label}, {text[0].lower()}{text[1:]}"
    flagged = flags(gap.arm, gap.baseline, titled)
    return f"{text}. The comparison may be unfair: {flagged}." if flagged else f"{text}."


def headline(study: Study, checks: Sequence[Check]) -> str:
    sentences = [_on_curves(of_type(CurveCheck, checks)), *_on_user_claims(checks)]
    if are_all(CurveCheck, checks):
        return f"{sentences[0]} No run is finished, so no final loss is judged."
    if not are_all(RegressionCheck, checks):
        sentences.append(_against_paper(study, checks))
    sentences += _on_regressions(of_type(RegressionCheck, checks))
    if diverged := sum(run.status == "diverged" and not run.is_trial for run in study.runs):
        sentences.append(f"{plural(diverged, 'run')} diverged.")
    if any(check.fails() for check in of_type(PairingCheck, checks)):
        sentences.append("Some runs that are compared saw different batches or validation tokens.")
    if unfinished := sum(run.status in UNFINISHED for run in study.runs):
        verb = "is" if unfinished == 1 else "are"
        sentences.append(f"{unfinished} of {plural(len(study.runs), 'run')} {verb} unfinished.")
    return " ".join(filter(None, sentences))


def _on_curves(curves: Sequence[CurveCheck]) -> str:
    if any(check.fails() and not check.mark for check in curves):
        lead = "A curve has a loss that is not finite."
    elif any(check.fails() for check in curves):
        lead = "A curve strays from its reference, so check that run's optimiser, learning rates and data."
    elif any(check.judged for check in curves):
        lead = "Every curve that has a reference follows it."
    else:
        lead = "No curve could be compared with a reference."
    return f"{lead} Curves: {_count(check.verdict for check in curves)}." if curves else ""


def _worst_first(claims: Sequence[ClaimCheck]) -> list[ClaimCheck]:
    """A claim's checks stay together, and claims with one verdict stay in the suite's order."""
    by_name = grouped(claims, lambda check: check.name).values()
    in_order = sorted(by_name, key=lambda each: WORST_FIRST.index(claim_verdict(each)))
    return [check for each in in_order for check in each]


def _on_user_claims(checks: Sequence[Check]) -> Iterator[str]:
    by_name = list(grouped(_worst_first(own_claims(checks)), lambda check: check.name).items())
    if len(by_name) > CLAIMS_IN_HEADLINE:
        yield f"Of your {len(by_name)} claims: {_count(claim_verdict(each) for _, each in by_name)}."
        by_name = [claim for claim in by_name[:CLAIMS_IN_HEADLINE] if claim_verdict(claim[1]) != "holds"]
    for name, each in by_name:
        verdict = claim_verdict(each)
        text = f'Your claim "{name}" ' + ("holds" if verdict == "holds" else f"is {verdict}")
        flagged = verdict != "inconclusive" and _flags_of(each, titled=False)
        yield f"{text}, but the comparison may be unfair: {flagged}." if flagged else f"{text}."


def _against_paper(study: Study, checks: Sequence[Check]) -> str:
    if not study.finished:
        return "No run has a result yet, so nothing is judged."
    gaps, levels = compared(GapCheck, checks), compared(LevelCheck, checks)
    claims = grouped((check for check in paper_claims(checks) if check.comparable), lambda check: check.claim)
    if not (gaps or levels or claims):
        if study.results.claims:
            return ""
        if not is_about_the_paper(study, checks):
            return "The paper has no numbers for these runs. To judge them, add a [[claim]] to the suite."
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


def _on_regressions(checks: Sequence[RegressionCheck]) -> Iterator[str]:
    yield from cautions(checks)  # These come first, as "All losses match" would mislead without them.
    if losses := compared(RegressionCheck, checks):
        total, moved = len(losses), sum(check.fails() for check in losses)
        source = "the ones recorded for this release" if losses[0].recorded else "the earlier results"
        if total == 1:
            yield f"The loss {'differs from' if moved else 'matches'} {source}."
        elif moved:
            yield f"{moved} of {total} losses {'differs' if moved == 1 else 'differ'} from {source}."
        else:
            yield f"All {total} losses match {source}."
    if lost := sum(check.fails() and check.difference is None for check in checks):
        yield f"{plural(lost, 'run')} gave no loss to compare."


def cautions(checks: Sequence[Check]) -> Iterator[str]:
    """The reasons why a comparison with earlier results that passes may prove less than it seems to."""
    by_run = grouped(of_type(RegressionCheck, checks), lambda check: check.run).values()
    if new := sum(first.verdict == "no-reference" for first, *_ in by_run):
        verb = "was" if new == 1 else "were"
        yield f"{new} of {plural(len(by_run), 'run')} had no earlier result, and {verb} NOT CHECKED."
    # Equal losses on other data are a coincidence, or show that the tolerance is too wide to notice.
    matching = (losses[0] for losses in by_run if all(check.verdict == "match" for check in losses))
    if changes := [check.note for check in matching if set(DATA) & set(check.causes)]:
        runs = plural(len(changes), "run")
        yield f"The losses of {runs} match although the data differs ({join_distinct(changes, '; ')})."


def user_claim_table(checks: Sequence[Check], titled: bool = False) -> Table:
    claims = _worst_first(own_claims(checks))
    several = len({check.group for check in claims} - {None}) > 1
    rows = [
        {"Claim": check.name or "", "Setting": check.where * several} | comparison_row(part, "Gap", titled)
        for check in claims
        for part in check.parts or [check]
    ]
    caption = SIGN
    if any(part.tolerance is not None for check in claims for part in check.parts):
        caption += " ± is a 95% interval, corrected for the number of comparisons in your claims."
    return Table.of("Your claims", rows, caption, "own-claims")


def comparison_row(part: ClaimCheck, measure: str, titled: bool) -> dict[str, str]:
    gap = format_number(part.gap, part.metric, part.tolerance, signed=True)
    flagged = _flags_of([part], titled)
    return {"Comparison": part.worded(titled), measure: gap, "Verdict": part.verdict, "Flags": flagged}


def gap_table(checks: Sequence[Check], titled: bool = False) -> Table:
    gaps = compared(GapCheck, checks)
    rows = [_number_row(gap, titled) | {"Flags": flags(gap.arm, gap.baseline, titled)} for gap in gaps]
    title = f"Gaps to {rule_title(BASELINE) if titled else BASELINE}"
    return Table.of(title, rows, _gap_caption(check.margin for check in gaps), "gaps")


def _gap_caption(margins: Iterable[float | None]) -> str:
    caption = "A gap is an arm's loss minus the baseline's, in nats per token, so negative is better."
    if any(margin is not None for margin in margins):
        caption += " ± is a 95% t interval over seeds."
    return caption


def claim_table(checks: Sequence[Check], paper: Paper, titled: bool = False, is_brief: bool = False) -> Table:
    by_claim = grouped(paper_claims(checks), lambda check: check.claim)
    title, rows = "The paper's claims", []
    is_brief &= not any(check.comparable for check in paper_claims(checks))
    for claim in (claim for claim in paper.claims if claim.number in by_claim or (by_claim and not is_brief)):
        counted = decisive(by_claim.get(claim.number, []))
        verdict: str = claim_verdict(counted) if counted else "not tested"
        if counted and not counted[0].comparable:
            verdict += "*"
            title = f"The paper's claims (* {OTHER_PROTOCOL}, so the verdict is only about these runs)"
        row = {"Claim": f"{claim.number} {claim.title}", "Verdict": verdict}
        row["Comparisons"] = _direction(counted)
        # With one group, the count would only repeat the verdict.
        row["By setting"] = _count(check.verdict for check in counted) if len(counted) > 1 else BLANK
        rows.append(row | {"Flags": _flags_of(counted, titled)})
    caption = (
        "The claims compare the paper's six rules, and no others. "
        "A comparison agrees if it points the way that the claim says, however slightly. "
        "A claim holds only if every difference is too large to be seed noise."
    )
    return Table.of(title, rows, caption, "claims")


def _direction(checks: Sequence[ClaimCheck]) -> str:
    parts = [part for check in checks for part in decisive(check.parts)]
    if not parts:
        return BLANK
    if parts[0].metric == "best_step":
        return f"near step {fmean(part.measured or 0 for part in parts):,.0f}"
    return f"{sum((part.measured or 0) > 0 for part in parts)} of {len(parts)} agree"


def _flags_of(checks: Sequence[ClaimCheck], titled: bool) -> str:
    return join_distinct(flag for check in checks for flag in check.flag_list(titled))


def _level_table(checks: Sequence[Check], paper: Paper) -> Table:
    """If all rules miss the paper's loss by the same offset, that is one finding and gets one row."""
    rows, tolerance = [], paper.bands["gap"].match
    alike = grouped(compared(LevelCheck, checks), lambda each: (each.group, each.metric))
    for (_, metric), levels in alike.items():
        offsets = [level.difference or 0 for level in levels]
        worst = max((level.verdict for level in levels), key=JUDGED.index)
        is_shared = len(levels) > 1 and max(offsets) - min(offsets) <= tolerance + ROUNDING
        if metric in (BEST, FINAL) and worst != "match" and is_shared and abs(fmean(offsets)) > tolerance:
            offset = f"paper {format_number(fmean(offsets), signed=True)}"
            cells = {"Rule": f"all {len(levels)} rules", "Ours": offset, "Paper": BLANK, "Verdict": worst}
            rows.append(_number_row(levels[0]) | cells)
        else:
            rows += map(_number_row, levels)
    return Table.of("Absolute numbers", rows)


def _number_row(check: NumberCheck, titled: bool = False) -> dict[str, str]:
    signed = isinstance(check, GapCheck)
    return {
        "Setting": check.where,
        "Rule": check.arm.name(titled),
        "Metric": METRIC_TITLES[check.metric or BEST],
        "Ours": format_number(check.measured, check.metric, check.margin, signed),
        "Paper": format_number(check.expected, check.metric, signed=signed, digits=3),
        "Verdict": check.verdict,
    }


def _measured_tables(study: Study, checks: Sequence[Check]) -> Iterator[Table]:
    """Each group's losses and gaps, unless the tables that compare them with the paper's already show all."""
    levels = [] if study.results.report.baseline else compared(LevelCheck, checks)
    shown = {check.arm.id for check in levels}
    groups = [
        each for each in study.compared if any(arm.across or arm.id not in shown for arm in each.finished)
    ]
    margins = [gap.estimate.margin for group in groups for gap in paired_gaps(group)]
    for group in groups:
        rows = [
            {
                "Rule": arm.name(),
                "Seeds": str(len(arm.done)),
                f"{METRIC_TITLES[group.loss].capitalize()} loss": format_number(arm.mean(group.loss)),
                "Gap": gap_cell(group, arm, group.loss),
                "Flags": flags(arm, group.baseline_of(arm)),
            }
            for arm in group.finished
        ]
        baseline = group.baseline_name() and f", with the gap to {group.baseline_name()}"
        caption = _gap_caption(margins) if margins and group is groups[-1] else ""
        yield Table.of(f"Measured on {group.title}{baseline}", rows, caption)


def gap_cell(group: ComparisonGroup, arm: Arm, column: str) -> str:
    gap = gap_between(arm, baseline := group.baseline_of(arm), column)
    return gap.text if gap else "baseline" if baseline is arm else BLANK


def _curve_table(checks: Sequence[Check]) -> Table:
    rows = [
        {
            "Setting": check.where,
            "Rule": f"{check.run.arm.label()} {check.run.trial or ''}".strip(),
            "Seed": str(check.run.seed),
            "Step": BLANK if check.step is None else f"{check.step:,}",
            "Ours": format_number(check.measured) if math.isfinite(check.measured or 0) else "not finite",
            "Reference": format_number(check.expected),
            "Difference": format_number(check.difference, signed=True, digits=3),
            "Verdict": check.verdict,
        }
        for check in of_type(CurveCheck, checks)
    ]
    caption = "Each run is shown where it is farthest from its reference. A difference is ours minus that."
    return Table.of("Validation curves", rows, caption)


def _count(verdicts: Iterable[str]) -> str:
    """For example, `3 hold, 1 inconclusive`."""
    found = list(verdicts)
    verb = "hold" if found.count("holds") > 1 else "holds"
    return tally(verb if verdict == "holds" else verdict for verdict in found)
