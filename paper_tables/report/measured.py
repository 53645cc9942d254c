"""Tables of our own runs: paired comparisons, costs, stored scores and speed-ups."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from paper_tables.gaps import gap_between, paired_gaps
from paper_tables.names import FINAL, LOSS_TITLES, METRIC_TITLES, Score
from paper_tables.pairing import flags
from paper_tables.report.formats import file_stem, with_best
from paper_tables.report.wording import UNIT, baseline_title, interval_sentence
from paper_tables.speedup import CLOCKS, Ratio, Speedup
from paper_tables.study import Arm, Setting, Study, grouped
from paper_tables.table import BLANK, Table, format_number, join_distinct, significant

Columns = dict[str, list[str]]  # A table's cells, by the header of their column.
BOLD = " Bold is the best mean, which may not be significantly better."


def paired_table(setting: Setting) -> Table:
    arms, loss = setting.arms, setting.loss
    columns = {
        "Rule": [arm.title for arm in arms],
        "Seeds": [f"{len(arm.done)}/{len(arm.runs)}" for arm in arms],
        METRIC_TITLES[loss].capitalize(): _means(arms, loss),
    }
    if (final := _means(arms, FINAL)) not in columns.values():
        columns["Final val"] = final
    columns |= {
        "Gap (nats)": _gaps(setting, arms, loss),
        "Params": [_rounded(arm.mean("parameters")) for arm in arms],
        "Flags": [flags(arm, setting.baseline_of(arm)) for arm in arms],
    }
    caption = f"{LOSS_TITLES[loss]} {UNIT}.{_gap_sentence(setting, loss)}"
    return _table("Losses", setting, columns, caption, "paired")


def cost_table(setting: Setting) -> Table:
    def cells(column: str, form: str, unit: float = 1) -> list[str]:
        values = (arm.mean(column) or arm.first.number(column) for arm in setting.arms)
        return [BLANK if value is None else format(value / unit, form) for value in values]

    columns = {
        "Parameters": cells("parameters", ",.0f"),
        "GFLOPs per step": cells("flops_per_step", ",.2f", 1e9),
        "Oracle calls": cells("oracle_calls", "g"),
        "Epochs": [
            significant(epochs, 3) if (epochs := arm.first.number("epochs")) else BLANK
            for arm in setting.arms
        ],
        "Time": [_duration(arm.mean("seconds")) for arm in setting.arms],
        "Tuned": [arm.first.text("tuned") for arm in setting.arms],
    }
    caption = (
        "Parameters exclude position embeddings. Oracle calls are the attention and MLP calls in one block. "
        "An epoch is as many tokens as the training data has. Time counts training steps only."
    )
    columns = {"Rule": [arm.title for arm in setting.arms]} | columns
    table = _table("Size and cost", setting, columns, caption, "costs")
    return table if len(table.header) > 1 else replace(table, rows=[])


def corpus_tables(setting: Setting, scores: Sequence[Score]) -> Iterator[Table]:
    """A paired table for each second corpus that the runs were scored on."""
    for score in scores:
        if not score.is_accuracy and (arms := [arm for arm in setting.arms if arm.values(score.column)]):
            columns = {
                "Rule": [arm.title for arm in arms],
                "Seeds": [f"{len(arm.values(score.column))}/{len(arm.runs)}" for arm in arms],
                "Loss": _means(arms, score.column),
                "Gap (nats)": _gaps(setting, arms, score.column),
                "Flags": [_score_flags(setting, arm, score) for arm in arms],
            }
            corpus = score.column.removeprefix("loss_on_")
            caption = f"Loss on {corpus} {UNIT}.{_gap_sentence(setting, score.column)}"
            yield _table(f"Loss on {corpus}", setting, columns, caption, f"loss-on-{corpus}")


def accuracy_table(setting: Setting, scores: Sequence[Score]) -> Table:
    header = ["Task", "Rule", "Plain", "Length-normalised", "Gap (points)", "Items", "Flags"]
    accuracies = (score for score in scores if score.is_accuracy)
    rows: list[list[str]] = []
    margins = []
    for plain, same_task in grouped(accuracies, lambda score: score.column.removesuffix("_norm")).items():
        score = same_task[-1]  # The length-normalised accuracy if there is one, as the paper reports that.
        arms = [arm for arm in setting.arms if any(arm.values(each.column) for each in same_task)]
        items = (arm.mean(plain.removesuffix("acc") + "items") for arm in arms)
        columns = [
            [score.title.removesuffix(", length-normalised")] * len(arms),
            [arm.title for arm in arms],
            *(_means(arms, column, highest=True) for column in (plain, f"{plain}_norm")),
            _gaps(setting, arms, score.column),
            [f"{count:,.0f}" if count else BLANK for count in items],
            [_score_flags(setting, arm, score) for arm in arms],
        ]
        rows += map(list, zip(*columns, strict=True))
        margins += [gap.estimate.margin for gap in paired_gaps(setting, score.column)]
    caption = (
        "Accuracies are means over seeds, and their ± is one run's standard error over the items." + BOLD
    )
    if margins:
        caption += (
            f" A gap is the accuracy minus that of {baseline_title(setting)} on the same seed, length-normalised "
            f"if that was scored, so positive is better.{interval_sentence(margins, 'Its ±')}"
        )
    name = file_stem("accuracy", setting.dataset, setting.size, setting.variant)
    return Table(
        f"Downstream accuracy, %: {setting.title}", header, rows, caption, name
    ).without_empty_columns()


def speedup_table(found: Sequence[Speedup], study: Study) -> Table:
    titles = {(arm.key, arm.version): arm.title for setting in study.compared for arm in setting.arms}
    rows = [
        [
            each.setting.label,
            titles[each.on.key, each.on.version],
            gap.text if (gap := gap_between(each.on, each.off, FINAL)) else BLANK,
            BLANK if each.reached is None else f"{each.reached}/{each.seeds}",
            *(_ratio(each.ratios.get(clock)) for clock in CLOCKS),
            flags(each.on, each.off),
        ]
        for each in found
    ]
    caption = (
        f"The gap is the final validation loss with teleportation minus without {UNIT}, so negative is better. "
        "The target is the final validation loss of the run without teleportation. The speed-up is how long that "
        "run takes to first reach it, divided by how long the teleported run takes, so above 1 is faster. "
        "Reached counts the seeds on which the teleported run reached the target; on the others, both runs are "
        "timed to its own final loss."
    )
    if any(each.on.first.teleport == "off" for each in found):
        caption += " A control that does not teleport is timed in the same way."
    if any(ratio.interval for each in found for ratio in each.ratios.values()):
        caption += " Speed-ups are geometric means over seeds, with 95% t intervals."
    if any("seconds" in each.ratios for each in found):
        caption += " Times include teleportation's overhead."
    if untimed := join_distinct((each.untimed for each in found), "; "):
        caption += f" A speed-up in time is left out where it would be noise: {untimed}."
    if not all(each.setting.at_paper_scale for each in found):
        caption += " These include runs outside the YuriiFormer paper's protocol."
    header = ["Setting", "Rule", "Gap (nats)", "Reached", "In steps", "In time", "Flags"]
    return Table("Speed-up from teleportation", header, rows, caption, "speedup").without_empty_columns()


def _table(title: str, setting: Setting, columns: Columns, caption: str, kind: str) -> Table:
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    name = file_stem(kind, setting.dataset, setting.size, setting.variant)
    return Table(f"{title}: {setting.title}", list(columns), rows, caption, name).without_empty_columns()


def _means(arms: Sequence[Arm], column: str, highest: bool = False) -> list[str]:
    cells = [format_number(arm.mean(column), column, arm.mean(f"{column}_stderr")) for arm in arms]
    # An arm's mean leaves out the seeds that diverged, which flatters it.
    return with_best(cells, [None if arm.diverged else arm.mean(column) for arm in arms], highest)


def _gaps(setting: Setting, arms: Sequence[Arm], column: str) -> list[str]:
    gaps = {gap.arm: gap.text for gap in paired_gaps(setting, column)}
    if not gaps:
        return [BLANK] * len(arms)
    return ["baseline" if setting.baseline_of(arm) is arm else gaps.get(arm, BLANK) for arm in arms]


def _gap_sentence(setting: Setting, column: str) -> str:
    if not (gaps := paired_gaps(setting, column)):
        return ""
    return (
        f" A gap is the loss minus that of {baseline_title(setting)} on the same seed, so negative is better."
        f"{interval_sentence(gap.estimate.margin for gap in gaps)}{BOLD}"
    )


def _score_flags(setting: Setting, arm: Arm, score: Score) -> str:
    baseline = setting.baseline_of(arm)
    found = [flags(arm, baseline)]
    if baseline and arm.differs(baseline, score.scored_on):
        found.append(f"scored on other {'items' if score.is_accuracy else 'tokens'}")
    if score.is_accuracy and not arm.scored_on_all_of(score.scored_on.rsplit("_", 2)[0]):
        found.append("part of the task")
    # Unlike the table of a second corpus, that of the accuracies has no column of seeds.
    if score.is_accuracy and 0 < (scored := len(arm.values(score.column))) < len(arm.done):
        found.append(f"scored on {scored} of {len(arm.done)} seeds")
    return join_distinct(found)


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return BLANK
    return f"{ratio.mean:.3f}×" + (" [{:.3f}, {:.3f}]".format(*ratio.interval) if ratio.interval else "")


def _rounded(parameters: float | None) -> str:
    if parameters is None:
        return BLANK
    return f"{parameters / 1e6:,.1f}M" if parameters >= 1e7 else f"{parameters / 1e3:,.1f}k"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return BLANK
    return f"{seconds:.1f} s" if seconds < 3600 else f"{seconds / 3600:.1f} h"
