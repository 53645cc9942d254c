"""The report's tables: of our runs, of the paper's numbers beside ours, and of what was run and assumed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from operator import methodcaller

from paper_tables.arms import NO_LABELS
from paper_tables.judging.checks import Check, LevelCheck, of_type, paper_claims
from paper_tables.judging.comparisons import flags, gap_between, paired_gaps
from paper_tables.judging.speedups import Speedup
from paper_tables.judging.study import Arm, ComparisonGroup, Study, Sweep
from paper_tables.names import (
    ACCURACIES,
    FINAL,
    LOSS_TITLES,
    LOSSES,
    METRIC_TITLES,
    RULES,
    SIZES,
    TRAIN,
    Score,
    rank,
    rule_title,
)
from paper_tables.paper import NumberKey, Paper
from paper_tables.report.formats import file_stem, with_best
from paper_tables.report.summary import SIGN, comparison_row, gap_cell
from paper_tables.table import (
    BLANK,
    Table,
    format_number,
    format_ratio,
    grouped,
    join_distinct,
    plural,
    significant,
)

UNIT = "(nats per token)"
BOLD = " Bold is the best mean, which may not be significantly better."

# Each table's file name, title, data set and metrics.
LAYOUTS: list[tuple[str, str, str, Sequence[str]]] = [
    ("tinystories", "TinyStories loss, nats per token", "tinystories", LOSSES),
    ("openwebtext", "OpenWebText loss, nats per token", "openwebtext", LOSSES),
    ("downstream", "Downstream accuracy of the OpenWebText models, %", "openwebtext", list(ACCURACIES)),
]
ACCURACY_SIGN = "A gap is the first arm's accuracy minus the second's, so positive favours the first."

RECORDED = {
    "status": "Status",
    "protocol": "Protocol",
    "deviations": "Departures from the paper",
    "changed_assumptions": "Changed assumptions",
    "code": "Code",
    "data_digest": "Digest of the token files",
    "hardware": "Hardware",
    "execution": "Execution options",
    "execution_changes": "Changed between attempts",
    "metrics_warning": "Damaged log",
    "versions": "Versions",
}
BAND_TITLES = {"level": "Validation loss", "gap": "Gap to the baseline", "train": "Train loss"}


def interval_sentence(margins: Iterable[object], mark: str = "±") -> str:
    """Explains the intervals in a caption. One seed gives none, and then the caption must not promise any."""
    if any(margin is not None for margin in margins):
        return f" {mark} is a 95% t interval over seeds, with no correction for multiple comparisons."
    return ""


def loss_tables(group: ComparisonGroup, scores: Sequence[Score]) -> Iterator[Table]:
    """A paired table of the validation loss, and one for each second corpus that the runs were scored on."""
    for corpus in (None, *(score for score in scores if not score.benchmark)):
        column = corpus.column if corpus else group.loss
        means, finals = _means(group.arms, column), _means(group.arms, FINAL)
        gaps, explanation = _gaps(group, column)
        rows = [
            {
                "Rule": arm.title,
                "Seeds": f"{len(arm.values(column) if corpus else arm.done)}/{len(arm.runs)}",
                METRIC_TITLES.get(column, "loss").capitalize(): means[arm],
                **({} if corpus or finals == means else {"Final val": finals[arm]}),
                "Gap (nats)": gaps[arm],
                "Params": BLANK if corpus else _rounded(arm.mean("parameters")),
                "Flags": _flags(group, arm, corpus),
            }
            for arm in group.arms
            if arm.values(column) or not corpus
        ]
        title = f"Loss on {corpus.title}" if corpus else LOSS_TITLES[column]
        name = file_stem(f"loss-on-{corpus.title}" if corpus else "paired", *group.key)
        yield Table.of(f"{title}: {group.title}", rows, f"{title} {UNIT}.{explanation}", name)


def cost_table(group: ComparisonGroup) -> Table:
    def cell(arm: Arm, column: str, form: str, unit: float = 1) -> str:
        value = arm.mean(column) or arm.first.number(column)
        return BLANK if value is None else format(value / unit, form)

    rows = [
        {
            "Rule": arm.title,
            "Parameters": cell(arm, "parameters", ",.0f"),
            "GFLOPs per step": cell(arm, "flops_per_step", ",.2f", 1e9),
            "Oracle calls": cell(arm, "oracle_calls", "g"),
            "Epochs": significant(epochs, 3) if (epochs := arm.first.number("epochs")) else BLANK,
            "Time": _duration(arm.mean("seconds")),
            "Tuned": arm.first.text("tuned"),
        }
        for arm in group.arms
    ]
    caption = (
        "Parameters exclude position embeddings. Oracle calls are the attention and MLP calls in one block. "
        "An epoch is as many tokens as the training data has. Time counts training steps only."
    )
    if not group.arms[0].first.from_harness:
        caption = "These are as your table gives them."
    table = Table.of(f"Size and cost: {group.title}", rows, caption, file_stem("costs", *group.key))
    return table if len(table.header) > 1 else replace(table, rows=[])


def accuracy_table(group: ComparisonGroup, scores: Sequence[Score]) -> Table:
    rows, explanation = [], ""
    # The length-normalised accuracy comes last, and is compared if there is one, as the paper reports that.
    for benchmark, score in {score.benchmark: score for score in scores if score.benchmark}.items():
        plain = _means(group.arms, benchmark.column("acc"), highest=True)
        normalised = _means(group.arms, benchmark.column("acc_norm"), highest=True)
        gaps, sentence = _gaps(group, score.column, "accuracy (length-normalised if scored)", "positive")
        explanation = max(explanation, sentence, key=len)
        rows += [
            {
                "Task": score.title,
                "Rule": arm.title,
                "Plain": plain[arm],
                "Length-normalised": normalised[arm],
                "Gap (points)": gaps[arm],
                "Items": f"{items:,.0f}" if (items := arm.mean(benchmark.column("items"))) else BLANK,
                "Flags": _flags(group, arm, score),
            }
            for arm in group.arms
            if {plain[arm], normalised[arm]} != {BLANK}
        ]
    caption = f"Accuracies are means over seeds, and their ± is one run's standard error over the items.{explanation}"
    name = file_stem("accuracy", *group.key)
    return Table.of(f"Downstream accuracy, %: {group.title}", rows, caption, name)


def _means(arms: Sequence[Arm], column: str, highest: bool = False) -> dict[Arm, str]:
    cells = [format_number(arm.mean(column), column, arm.mean(f"{column}_stderr")) for arm in arms]
    # An arm's mean leaves out the seeds that diverged, which flatters it.
    values = [None if arm.diverged else arm.mean(column) for arm in arms]
    return dict(zip(arms, with_best(cells, values, highest), strict=True))


def _gaps(
    group: ComparisonGroup, column: str, what: str = "loss", sign: str = "negative"
) -> tuple[dict[Arm, str], str]:
    """Each arm's cell, and the sentences that explain them."""
    if not (gaps := paired_gaps(group, column)):
        return dict.fromkeys(group.arms, BLANK), ""
    return {arm: gap_cell(group, arm, column) for arm in group.arms}, (
        f" A gap is the {what} minus that of {group.baseline_name(titled=True)} on the same seed, so {sign} is "
        f"better.{interval_sentence((gap.estimate.margin for gap in gaps), 'Its ±')}{BOLD}"
    )


def _flags(group: ComparisonGroup, arm: Arm, score: Score | None) -> str:
    baseline = group.baseline_of(arm)
    found = [flags(arm, baseline, titled=True)]
    if score is None:
        return found[0]
    if baseline and arm.differs(baseline, score.scored_on):
        found.append(f"scored on other {'items' if score.benchmark else 'tokens'}")
    if score.benchmark and not arm.scored_on_all_of(score.benchmark.task):
        found.append("part of the task")
    # Unlike the table of a second corpus, that of the accuracies has no column of seeds.
    if score.benchmark and 0 < (scored := len(arm.values(score.column))) < len(arm.done):
        found.append(f"scored on {scored} of {len(arm.done)} seeds")
    return join_distinct(found)


def _rounded(parameters: float | None) -> str:
    if parameters is None:
        return BLANK
    return f"{parameters / 1e6:,.1f}M" if parameters >= 1e7 else f"{parameters / 1e3:,.1f}k"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return BLANK
    return f"{seconds:.1f} s" if seconds < 3600 else f"{seconds / 3600:.1f} h"


def speedup_table(found: Sequence[Speedup]) -> Table:
    def ratio(each: Speedup, clock: str) -> str:
        return format_ratio(*each.logs[clock].as_ratio, 3) if clock in each.logs else BLANK

    rows = [
        {
            "Setting": each.on.key.group().label,
            "Rule": each.on.title,
            "Gap (nats)": gap.text if (gap := gap_between(each.on, each.off, FINAL)) else BLANK,
            "Reached": BLANK if each.reached is None else f"{each.reached}/{each.seeds}",
            "In steps": ratio(each, "step"),
            "In time": ratio(each, "seconds"),
            "Flags": flags(each.on, each.off, titled=True),
        }
        for each in found
    ]
    caption = (
        f"The gap is the final validation loss with teleportation minus without {UNIT}, so negative is better. "
        "The target is the final validation loss of the run without teleportation. The speed-up is how long that "
        "run takes to first reach it, divided by how long the teleported run takes, so above 1 is faster. "
        "Reached counts the seeds on which the teleported run reached the target; on the others, both runs are "
        "timed to its own final loss."
    )
    if any(each.on.key.teleport == "off" for each in found):
        caption += " A control that does not teleport is timed in the same way."
    if any(log.interval for each in found for log in each.logs.values()):
        caption += " Speed-ups are geometric means over seeds, with 95% t intervals."
    if any("seconds" in each.logs for each in found):
        caption += " Times include teleportation's overhead."
    if untimed := join_distinct((each.untimed for each in found), "; "):
        caption += f" A speed-up in time is left out where it would be noise: {untimed}."
    if not all(each.on.at_paper_scale and each.off.at_paper_scale for each in found):
        caption += " These include runs outside the YuriiFormer paper's protocol."
    return Table.of("Speed-up from teleportation", rows, caption, "speedup")


def sweep_table(study: Study) -> Table:
    rows = []
    for sweep in (arm for group in study.swept for arm in group.arms if isinstance(arm, Sweep)):
        values = {run.key: " / ".join(run.swept_values.values()) for run in sweep.runs}
        losses = {run.key: format_number(sweep.loss(run)) if run.done else run.status for run in sweep.runs}
        flagged = "".join(sweep.flags(sweep.best).values() if sweep.best else ())
        row = {
            "Setting": sweep.key.group().label,
            "Rule": sweep.title,
            "Swept": " / ".join(sweep.first.swept_values),
            "Value: loss": "; ".join(f"{values[key]}: {losses[key]}" for key in values),
            "Best": values[sweep.best.key] if sweep.best else BLANK,
            "Flags": "unfinished" if sweep.unfinished else flagged,
        }
        rows.append(row)
    caption = f"Each value's final validation loss {UNIT}, on a seed that no other table uses."
    return Table.of("Sweeps", rows, caption, "sweeps")


def published_tables(study: Study, checks: Sequence[Check], paper: Paper) -> Iterator[Table]:
    """The paper's three tables, even if we have no result for them. Each variant at the paper's scale gets a copy."""
    arms = [arm for arm in study.arms if (arm.key.teleport, arm.key.control) == ("off", NO_LABELS)]
    arms = [arm for arm in arms if arm.at_paper_scale or (arm.key.size in SIZES and not arm.key.variant)]
    levels = of_type(LevelCheck, checks)
    for name, title, dataset, metrics in LAYOUTS:
        by_variant = grouped((arm for arm in arms if arm.key.dataset == dataset), lambda arm: arm.key.variant)
        for variant, same in (by_variant or {NO_LABELS: []}).items():
            ids = {arm.id for arm in same}
            found = [each for each in levels if each.arm.id in ids and each.metric in metrics]
            cells = product(SIZES, metrics)
            rows = [row for cell in cells for row in _rows(dataset, *cell, same, found, paper)]
            caption = (
                "A stated number is from the paper's abstract or a summary of it, and a cited one is from a public "
                "reproduction. A difference is ours minus the paper's, in the table's unit."
            ) + interval_sentence(check.margin for check in found)
            header = ["Size", "Rule", "Metric", "Ours", "Paper", "Basis", "Difference", "Verdict"]
            if not all(check.arm.at_paper_scale for check in found):
                caption = f"Runs outside the paper's protocol are not comparable with its numbers. {caption}"
                header[3] = "Ours (other protocol)"
            heading = f"{title} [{variant}]" if variant else title
            yield Table(heading, header, rows, caption, file_stem(name, variant))
    rows = []
    for row in study.results.references.to_dict("records"):
        tokens = f"our validation tokens of {row['dataset']}"
        rows.append([row["model"], format_number(row["val_loss"]), tokens, "measured"])
    split = "nanoGPT's split of openwebtext"
    rows.sort()
    rows += ([each.model, f"{each.val_loss:.2f}", split, each.mark] for each in paper.references)
    yield Table("Reference models", ["Model", "Loss", "Scored on", "Basis"], rows, name="references")


def _rows(
    dataset: str, size: str, metric: str, arms: list[Arm], checks: list[LevelCheck], paper: Paper
) -> Iterator[list[str]]:
    checks = [check for check in checks if (check.arm.key.size, check.metric) == (size, metric)]
    cells = [format_number(check.measured, metric, check.margin) for check in checks]
    cells = with_best(cells, [check.measured for check in checks], highest=metric in ACCURACIES)
    ours = grouped(zip(checks, cells, strict=True), lambda pair: pair[0].arm.key.rule)
    for rule in sorted({*RULES, *ours}, key=lambda rule: rank(rule, RULES)):
        theirs, title = [BLANK, ""], METRIC_TITLES[metric]
        if number := paper.numbers.get(NumberKey(dataset, size, rule, metric)):
            theirs = [format_number(number.value, metric), number.mark + ", doubtful" * bool(number.doubt)]
        # A rule without any published number still gets a row, for its best loss or its accuracies.
        for check, cell in ours.get(rule, ()) if number or metric not in (FINAL, TRAIN) else ():
            difference = format_number(check.difference, metric, signed=True)
            yield [size, check.arm.title, title, cell, *theirs, difference, check.verdict]
        if number and rule not in ours:
            same = (arm for arm in arms if (arm.key.size, arm.key.rule) == (size, rule))
            states = {run.status for arm in same for run in arm.runs}
            state = "diverged" if "diverged" in states else "missing" if states - {"done"} else "not measured"
            yield [size, rule_title(rule), title, BLANK, *theirs, BLANK, state]


def claim_details(checks: Sequence[Check], paper: Paper) -> Iterator[Table]:
    for claim in paper.claims:
        same = [check for check in paper_claims(checks) if check.claim == claim.number]
        measure = "Step" if claim.best_step else "Gap (points)" if claim.accuracy_of else "Gap (nats)"
        rows = [
            {"Setting": check.where, **comparison_row(part, measure, titled=True), "Seeds": str(part.seeds)}
            | {"Protocol": "" if part.comparable else "not comparable"}
            for check in same
            for part in check.parts
        ]
        caption = "" if claim.best_step else ACCURACY_SIGN if claim.accuracy_of else SIGN
        if any(part.seeds == 1 and part.tolerance is not None for check in same for part in check.parts):
            caption += " With one seed, ± rests on the noise that we assume, not on a measured spread."
        yield Table.of(f"Claim {claim.number} ({claim.mark}): {claim.text}", rows, caption)


def provenance_tables(study: Study) -> Iterator[Table]:
    rows = []
    for column, title in RECORDED.items():
        for value, runs in grouped(study.runs, methodcaller("text", column)).items():
            where = join_distinct((run.arm.group().label for run in runs), "; ")
            where = "all" if len(runs) == len(study.runs) else where
            rows += [[title, value, str(len(runs)), where]] if value else []
    caption = "results.csv has all of this for each run."
    if restarted := sum((run.number("attempts") or 1) > 1 for run in study.runs):
        caption += f" {plural(restarted, 'run')} took more than one attempt."
    if hours := sum(run.number("gpu_hours") or 0 for run in study.runs):
        caption += f" The runs used {hours:,.1f} GPU-hours."
    yield Table("Runs", ["What", "Value", "Runs", "Where"], rows, caption)
    names = dict.fromkeys((arm.title, arm.label) for group in study.compared for arm in group.arms)
    rows = [[title, raw] for title, raw in names if title != raw]
    yield Table("Names", ["On this page", "In the JSON and the CSV files"], rows)


def assumption_tables(paper: Paper) -> Iterator[Table]:
    marks = " ".join(f"{mark.capitalize()}: {meaning}." for mark, meaning in paper.marks.items())
    facts = sorted(paper.facts, key=lambda fact: fact.mark != "assumed")
    rows = [[fact.topic, fact.text, fact.mark, fact.source] for fact in facts]
    yield Table("The default protocol, and how we know it", ["Topic", "Fact", "Basis", "Source"], rows, marks)
    rows = [[name, f"{text}."] for name, text in paper.sources.items()]
    yield Table("Sources", ["Source", "What it is"], rows)
    rows = [
        [BAND_TITLES.get(name, name.capitalize()), f"{band.match:g}", f"{band.close:g}", band.reason]
        for name, band in paper.bands.items()
    ]
    caption = (
        "To judge a claim from one seed at the paper's scale, we assume that a loss varies between seeds with "
        f"a standard deviation of {paper.noise.seed}."
    )
    yield Table("Tolerances", ["Number", "Match within", "Close within", "Why"], rows, caption)
