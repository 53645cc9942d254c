"""The notes under a summary: what failed, reasons to read the verdicts with caution, and how many seeds to add."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, Self

from paper_tables.arms import ArmKey, only_options
from paper_tables.differences import causes
from paper_tables.judging import vary_in
from paper_tables.judging.checks import (
    Check,
    ClaimCheck,
    CurveCheck,
    GapCheck,
    LevelCheck,
    NumberCheck,
    RegressionCheck,
    are_all,
    claim_verdict,
    compared,
    decisive,
    of_type,
    paper_claims,
)
from paper_tables.judging.comparisons import CONFOUNDERS, MOST_SEEDS, why_undeclared
from paper_tables.judging.study import Arm, Study
from paper_tables.names import DATASETS, RULES, SIZES
from paper_tables.paper import TOLERANCE, Paper
from paper_tables.results import UNFINISHED
from paper_tables.table import MAX_LISTED, grouped, join_distinct, plural, significant

# The fewest seeds whose spread gives a usable interval: t is 12.7 for two seeds, and 4.3 for three.
FIRST_SEEDS = 3


def is_about_the_paper(study: Study, checks: Sequence[Check]) -> bool:
    """Whether the reader wants the paper's claims. One who brings a claim or a rule of their own does not."""
    if any(check.comparable for check in paper_claims(checks)):
        return True
    return not study.results.claims and all(arm.key.rule in RULES for arm in study.arms)


def notes(study: Study, checks: Sequence[Check], paper: Paper) -> list[str]:
    titles = {claim.number: f'"{claim.title}"' for claim in paper.claims}
    found = [*study.results.warnings, *paper.warnings, *_failures(checks, titles), *_on_curves(checks)]
    if are_all(RegressionCheck, checks) or are_all(CurveCheck, checks):
        return found
    with_papers = is_about_the_paper(study, checks)
    wanted = (check for check in of_type(ClaimCheck, checks) if check.name or with_papers)
    claims = grouped(wanted, lambda check: titles.get(check.claim or 0, f'"{check.name}"'))
    found += [*_on_verdicts(checks, claims), *_on_data(study), *_on_runs(study)]
    return [*found, *_advice(study, claims)]


def _failures(checks: Sequence[Check], claim_titles: dict[int, str]) -> Iterator[str]:
    """Those that no table shows in full."""
    failures = []
    for check in (check for check in checks if check.fails()):
        if isinstance(check, ClaimCheck) and check.claim:
            failures.append(f"Failed: {claim_titles.get(check.claim, '')}, {check.describe()}.")
        elif not isinstance(check, ClaimCheck | LevelCheck | GapCheck | CurveCheck):
            failures.append(f"Failed: {check.describe()}.")
    yield from failures[:MAX_LISTED]
    if len(failures) > MAX_LISTED:
        yield f"{plural(len(failures) - MAX_LISTED, 'more check')} failed."


def _on_curves(checks: Sequence[Check]) -> Iterator[str]:
    curves = of_type(CurveCheck, checks)
    yield from (f"The {check.describe()}." for check in curves if check.verdict == "not-comparable")
    if sources := join_distinct(check.note for check in curves if check.mark):
        yield (
            f"These runs were {sources}. That is one seed of a public reproduction, and not the paper's own "
            f"run. We assume that a faithful run stays within {TOLERANCE} nats of it."
        )


def _on_verdicts(checks: Sequence[Check], claims: Mapping[str, Sequence[ClaimCheck]]) -> Iterator[str]:
    if any(check.verdict != "match" for check in compared(LevelCheck, checks)):
        yield "Absolute losses depend on settings that we had to assume, so gaps are the better test of the paper."
    holding = ((title, check) for title in claims for check in claims[title] if check.verdict == "holds")
    if names := join_distinct(title for title, check in holding if check.some_pairs_only):
        yield f"These claims of the paper were tested on only some of the rules that they compare: {names}."
    if any(check.other_split for each in claims.values() for check in each):
        yield "GPT-2's loss is the published one, which was measured on another split of OpenWebText."
    if any(check.mark == "corrected" for check in of_type(NumberCheck, checks)):
        yield "Some of the paper's numbers come from your corrected table."


def _versions(study: Study) -> Iterator[str]:
    for first, *others in grouped(study.arms, lambda arm: arm.key).values():
        for other in others:
            found = ", ".join(causes(first.first.cells, other.first.cells).values())
            yield f"{first.label} and #{other.version}" + (f", which differ in {found}" if found else "")


def _on_data(study: Study) -> Iterator[str]:
    repeated, short = [], []
    for run in study.finished:
        if (epochs := run.number("epochs") or 0) > 1:
            repeated.append(f"{significant(epochs, 3)} epochs on {run.arm.group().label}")
        had, asked = run.number("validation_tokens"), run.settings.get("eval.tokens")
        # Validation takes whole sequences, so it may fall short by less than one.
        if had and asked and had + run.settings["model.context"] <= asked:
            short.append(f"{had:,.0f} of {asked:,} on {run.arm.group().label}")
    if repeated:
        yield f"Training saw its data more than once: {join_distinct(repeated, '; ')}."
    if short:
        yield f"Validation had fewer tokens than eval.tokens asks for: {join_distinct(short, '; ')}."


def _on_runs(study: Study) -> Iterator[str]:
    pairs = ((arm, group.baseline_of(arm)) for group in study.compared for arm in group.finished)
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
    lacking = join_distinct(each.key.label for each in study.compared if not each.baseline_name())
    if baseline and lacking:
        yield f"The baseline, {baseline}, is not among these runs on {lacking}, so they have no gaps."
    by_group = {group.key.label: group.finished_runs for group in study.groups if len(group.finished) > 1}
    for what in CONFOUNDERS:
        if mixed := join_distinct(name for name, runs in by_group.items() if vary_in(runs, what)):
            yield f"Compared runs differ in their {what}: {mixed}."
    undigested = (name for name, runs in by_group.items() for run in runs if not run.text("batch_digest"))
    if unverified := join_distinct(undigested):
        yield f"Without a batch_digest, we cannot verify that runs saw the same batches: {unverified}."


def _advice(study: Study, claims: Mapping[str, Sequence[ClaimCheck]]) -> Iterator[str]:
    """What it would take to decide the inconclusive claims. `claims` has each one's checks, under its title."""
    if any(run.status in UNFINISHED for run in study.runs):
        return  # Those runs may decide the claims.
    from_one_seed, out_of_reach = [], []
    shown = {arm.key for arm in study.arms}  # The cost of an arm that --only leaves out is unknown.
    for title, checks in claims.items():
        if claim_verdict(decisive(checks)) != "inconclusive":
            continue
        open_checks = (check for check in decisive(checks) if check.is_open)
        undecided = [check for check in open_checks if all(arm.key in shown for arm in check.arms)]
        arms = (arm for check in undecided for part in check.parts if part.is_open for arm in part.arms)
        if mixed := {run.key.seed for arm in arms if arm.rerun for run in (*arm.runs, *arm.rerun)}:
            seeds_option = shlex.join(only_options({"seed": map(str, sorted(mixed))}))
            remedy = f"Repeat your `reproduce` command with {seeds_option}"
            yield f"Some seeds of {title} were trained with other settings than the rest. {remedy}."
        elif estimated := {check: check.seeds_needed for check in undecided if check.seeds_needed}:
            known = {check: _MoreRuns.of(study, [check], seeds) for check, seeds in estimated.items()}
            # Each group needs its own number of seeds, so we give the command for the cheapest.
            check, *others = sorted(known, key=known.__getitem__)
            where = f" on {_where(check)}" if len(checks) > 1 else ""
            if others:
                where += f" ({', '.join(f'{other.seeds_needed} on {_where(other)}' for other in others)})"
            yield known[check].after(f"{check.seeds_needed} seeds would probably decide {title}{where}.")
        elif noise_unknown := [check for check in undecided if check.seeds == 1 and check.tolerance is None]:
            from_one_seed += noise_unknown
        # Seeds that tie, as in a rounded table, give no spread and so no estimate at all.
        elif any(check.tolerance is not None for check in undecided):
            out_of_reach.append(title)
    if from_one_seed:
        yield _MoreRuns.of(study, from_one_seed, FIRST_SEEDS).after(
            "Outside the paper's protocol, one seed cannot decide a claim, because the seed noise is unknown. "
            f"{FIRST_SEEDS} seeds would measure it, and decide any clear gap."
        )
    if out_of_reach:
        yield f"Even {MOST_SEEDS:,} seeds would probably not decide {join_distinct(out_of_reach)}."


def _where(check: Check) -> str:
    return check.where if check.group and check.group.dataset else f"both data sets at size {check.where}"


class WithCommand(str):
    """A note that ends in a command, which the report shows as code."""

    text: str
    command: str

    def __new__(cls, text: str, command: str = "") -> Self:
        note = super().__new__(cls, f"{text} {command}".rstrip())
        note.text, note.command = text, command
        return note


class _MoreRuns(NamedTuple):
    """The runs that a command would add. The costs are 0, and the command is empty, if the results lack them."""

    gpu_hours: float
    seconds: float
    runs: int
    command: str

    @classmethod
    def of(cls, study: Study, checks: Sequence[ClaimCheck], seeds: int) -> Self:
        keys = {arm.key for check in checks for part in check.parts if part.is_open for arm in part.arms}
        needed = [arm.key.words() for arm in study.arms if arm.key in keys]
        # --only splits its values at commas, and has no word for the lack of a variant.
        words = {axis: [each[axis][0] if each[axis] else "" for each in needed] for axis in ArmKey._fields}
        only = {
            axis: dict.fromkeys(each)
            for axis, each in words.items()
            if all(each) and "," not in "".join(each)
        }

        def chosen(axes: Iterable[str]) -> list[Arm]:
            return [
                arm for arm in study.arms if all(only[axis].keys() & arm.key.words()[axis] for axis in axes)
            ]

        arms = chosen(only)
        # An axis is named only if that leaves some arm out. Those with the longest words are the first to go.
        for axis in sorted(only, key=lambda axis: -len("".join(only[axis]))):
            if not study.results.hidden and chosen(only.keys() - {axis}) == arms:
                del only[axis]
        missing = {arm: len(set(range(seeds)) - {run.key.seed for run in arm.runs}) for arm in arms}

        def cost(column: str) -> float:
            """A run that was reused from another folder cost nothing, and is left out of its arm's mean."""
            paid = {arm: list(filter(None, arm.values(column).values())) for arm in arms}
            return sum(missing[arm] * fmean(paid[arm] or [0]) for arm in arms)

        gpu_hours, seconds = cost("gpu_hours"), cost("seconds")
        # The harness charges a run on a CPU for its hours as if it had one GPU.
        if all("device cpu" in arm.first.text("execution") for arm in arms):
            gpu_hours, seconds = 0, max(seconds, 3600 * gpu_hours)
        options = shlex.join([*only_options(only), "--seeds", str(seeds)])
        command = study.results.command and f"{study.results.command} {options}"
        return cls(gpu_hours, seconds, sum(missing.values()), command)

    def after(self, advice: str) -> str:
        text = f"{advice} That takes {plural(self.runs, 'more run')}"
        if self.gpu_hours:
            text += f" and about {significant(self.gpu_hours, 2)} GPU-hours"
        elif self.seconds:
            units = ((3600, "hours"), (60, "minutes"))
            length, unit = next((each for each in units if self.seconds >= 2 * each[0]), (1, "seconds"))
            text += f" and about {significant(self.seconds / length, 2)} {unit} of training"
        if "--plugin" in self.command:
            text += ". If the folder is not yours, read its plugins before you run this"
        return WithCommand(f"{text}:", self.command) if self.command else f"{text}."
