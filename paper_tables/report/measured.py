"""Tables of our own runs: paired comparisons, accuracies, speed-ups and sweeps."""

import math
from collections.abc import Sequence

from paper_tables.names import ACCURACIES, BEST, FINAL, METRIC_TITLES
from paper_tables.overview import paired_gap
from paper_tables.pairing import flags
from paper_tables.report.formats import file_stem
from paper_tables.results import Run
from paper_tables.speedup import CLOCKS, Ratio, Speedup
from paper_tables.study import Setting, Study, arm_label, grouped
from paper_tables.table import BLANK, Table, format_number


def paired_table(setting: Setting, baseline: str) -> Table:
    losses = list(dict.fromkeys([setting.loss, FINAL]))
    header = ["Rule", "Seeds", *(METRIC_TITLES[loss].capitalize() for loss in losses), "Gap"]
    header += ["Parameters", "Oracle calls", "Time", "Tuned", "Flags"]
    rows = []
    for arm in setting.arms:
        baseline_arm = setting.partner(arm, baseline)
        parameters, calls = arm.mean("parameters"), arm.mean("oracle_calls")
        rows.append(
            [
                arm.label,
                f"{len(arm.done)}/{len(arm.runs)}",
                *(format_number(arm.mean(loss)) for loss in losses),
                paired_gap(arm, baseline_arm, setting.loss),
                BLANK if parameters is None else f"{parameters:,.0f}",
                BLANK if calls is None else f"{calls:g}",
                _duration(arm.mean("seconds")),
                arm.first.text("tuned"),
                flags(arm, baseline_arm),
            ]
        )
    caption = (
        f"The gap is the {METRIC_TITLES[setting.loss]} loss minus that of {baseline} on the same seed. "
        "± is a 95% t interval, with no correction for multiple comparisons. Parameters exclude position "
        "embeddings. Oracle calls are the attention and MLP calls in one block. Time counts training steps only."
    )
    name = file_stem("paired", setting.dataset, setting.size, setting.variant)
    return Table(f"Against {baseline}: {setting.title}", header, rows, caption, name).without_empty_columns()


def accuracy_table(setting: Setting) -> Table:
    rows = []
    for arm in setting.finished:
        for metric, benchmark in ACCURACIES.items():
            columns = (benchmark.column("acc"), metric)
            if any(map(arm.values, columns)):
                scores = [
                    format_number(arm.mean(column), metric, arm.mean(f"{column}_stderr"))
                    for column in columns
                ]
                items = arm.mean(benchmark.column("items"))
                flag = "" if arm.scored_on_all_of(benchmark.task) else "part of the task"
                count = BLANK if items is None else f"{items:,.0f}"
                rows.append([METRIC_TITLES[metric], arm.label, *scores, count, flag])
    return Table(
        f"Downstream accuracy, %: {setting.title}",
        ["Task", "Rule", "Plain", "Length-normalised", "Items", "Flags"],
        sorted(rows, key=lambda row: row[0]),
        "Accuracies are means over seeds, and ± is one run's standard error over the items.",
        file_stem("accuracy", setting.dataset, setting.size, setting.variant),
    ).without_empty_columns()


def speedup_table(found: Sequence[Speedup]) -> Table:
    rows = [
        [
            each.setting.label,
            each.on.label,
            paired_gap(each.on, each.off, FINAL),
            f"{each.reached}/{each.seeds}",
            *(_ratio(each.ratios.get(clock)) for clock in CLOCKS),
            flags(each.on, each.off),
        ]
        for each in found
    ]
    caption = (
        "The target is the final validation loss of the run without teleportation. The speed-up is how long that "
        "run takes to first reach it, divided by how long the teleported run takes, so above 1 is faster. "
        "Times include teleportation's overhead. Reached counts the seeds on which the teleported run reached "
        "the target; on the others, both runs are timed to its own final loss. Values are geometric means over "
        "seeds, with 95% t intervals. Controls are in parentheses."
    )
    if not all(each.setting.at_paper_scale for each in found):
        caption += " These include runs outside the YuriiFormer paper's protocol."
    header = ["Setting", "Rule", "Final loss, on − off", "Reached", "In steps", "In time", "Flags"]
    return Table("Speed-up from teleportation", header, rows, caption, "speedup").without_empty_columns()


def sweep_table(study: Study) -> Table:
    def sweep_of(run: Run) -> tuple[str, str, str]:
        return run.setting, arm_label(run.rule, run.teleport, run.control, None), " / ".join(run.tuned)

    sweeps = grouped((run for run in study.runs if run.tuning), sweep_of)
    rows = [[*sweep, *_sweep_cells(sorted(runs, key=_by_value))] for sweep, runs in sweeps.items()]
    caption = (
        "Each value's final validation loss, on a seed used only for tuning. No other table uses these runs."
    )
    header = ["Setting", "Rule", "Swept", "Value: loss", "Best", "Flags"]
    return Table("Sweeps", header, rows, caption, "sweeps").without_empty_columns()


def _sweep_cells(runs: list[Run]) -> list[str]:
    """One sweep's losses, its best value and its flag."""

    def values(run: Run) -> str:
        return " / ".join(run.tuned.values())

    def loss(run: Run) -> float:
        return run.number(FINAL) or run.number(BEST) or math.inf

    losses = [f"{values(run)}: {format_number(loss(run)) if run.done else run.status}" for run in runs]
    best = min((run for run in runs if run.done), key=loss, default=None)
    flag = ""
    if any(run.status not in ("done", "diverged") for run in runs):
        flag = "unfinished"
    elif best and _is_at_an_edge(best, runs):
        flag = "best at the edge of the sweep"
    return [", ".join(losses), values(best) if best else BLANK, flag]


def _is_at_an_edge(best: Run, runs: list[Run]) -> bool:
    for setting, value in best.tuned.items():
        tried = sorted((run.tuned[setting] for run in runs), key=_numbers_first)
        if value in (tried[0], tried[-1]):
            return True
    return False


def _by_value(run: Run) -> list[tuple[float, str]]:
    return [_numbers_first(value) for value in run.tuned.values()]


def _numbers_first(text: str) -> tuple[float, str]:
    """A sort key that orders numbers by size, and puts any other text after them."""
    try:
        return float(text), text
    except ValueError:
        return math.inf, text


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return BLANK
    return f"{ratio.mean:.3f}×" + (" [{:.3f}, {:.3f}]".format(*ratio.interval) if ratio.interval else "")


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return BLANK
    return f"{seconds:.1f} s" if seconds < 3600 else f"{seconds / 3600:.1f} h"
