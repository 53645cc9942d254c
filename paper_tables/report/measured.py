"""Tables of our own runs: paired comparisons, accuracies, speed-ups and sweeps."""

import math
from collections.abc import Iterator, Sequence

from paper_tables.names import BENCHMARKS, BEST, FINAL, METRIC_TITLES, place
from paper_tables.overview import paired_gap
from paper_tables.pairing import flags
from paper_tables.report.formats import file_stem
from paper_tables.results import Run
from paper_tables.speedup import CLOCKS, Ratio, Speedup
from paper_tables.study import Setting, Study, arm_label, grouped
from paper_tables.table import BLANK, Table, shown


def paired_table(setting: Setting, baseline: str) -> Table:
    losses = list(dict.fromkeys([setting.loss, FINAL]))
    header = ["Rule", "Seeds", *(METRIC_TITLES[loss].capitalize() for loss in losses), "Gap"]
    header += ["Parameters", "Oracle calls", "Time", "Tuned", "Flags"]
    rows = []
    for arm in setting.arms:
        rival = setting.partner(arm, baseline)
        parameters, calls = arm.mean("parameters"), arm.mean("oracle_calls")
        rows.append(
            [
                arm.label,
                f"{len(arm.done)}/{len(arm.runs)}",
                *(shown(arm.mean(loss)) for loss in losses),
                paired_gap(arm, rival, setting.loss),
                BLANK if parameters is None else f"{parameters:,.0f}",
                BLANK if calls is None else f"{calls:g}",
                _duration(arm.mean("seconds")),
                arm.first.text("tuned"),
                flags(arm, rival),
            ]
        )
    caption = (
        f"Gap is {METRIC_TITLES[setting.loss]} loss minus that of {baseline}, paired by seed. "
        "± is a 95% t interval, not corrected for the number of rows. Parameters are non-positional, "
        "oracle calls are a block's, and time is training alone."
    )
    name = file_stem("paired", setting.dataset, setting.size, setting.variant)
    return Table(f"Against {baseline}: {setting.title}", header, rows, caption, name).without_empty_columns()


def accuracy_table(setting: Setting) -> Table:
    rows = []
    for arm in setting.finished:
        for benchmark, (task, _) in BENCHMARKS.items():
            metric = f"{benchmark}_acc_norm"
            columns = (f"{benchmark}_acc", metric)
            if any(map(arm.values, columns)):
                scores = [shown(arm.mean(column), metric, arm.mean(f"{column}_stderr")) for column in columns]
                items = arm.mean(f"{benchmark}_items")
                whole = all(arm.values(f"{task}_complete").values())
                count = BLANK if items is None else f"{items:,.0f}"
                rows.append(
                    [METRIC_TITLES[metric], arm.label, *scores, count, "" if whole else "part of the task"]
                )
    return Table(
        f"Downstream accuracy, %: {setting.title}",
        ["Task", "Rule", "Plain", "Length-normalised", "Items", "Flags"],
        sorted(rows, key=lambda row: row[0]),
        "Mean over seeds, ± one run's standard error over the items.",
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
        "Speed-up is the steps (or seconds, overhead included) that the run without teleportation takes to "
        "first reach its own final validation loss, over those that the run with it takes. Above 1 is "
        "faster. A seed that never gets there is not dropped: its pair is timed to the teleported run's "
        "final loss instead. Geometric means over seeds, with 95% t intervals. Controls are in parentheses."
    )
    if not all(each.setting.at_paper_scale for each in found):
        caption += " These include runs outside the YuriiFormer paper's protocol."
    header = ["Setting", "Rule", "Final loss, on − off", "Reached", "In steps", "In time", "Flags"]
    return Table("Speed-up from teleportation", header, rows, caption, "speedup").without_empty_columns()


def sweep_table(study: Study) -> Table:
    def arm_of(run: Run) -> tuple[str, str, str]:
        label = arm_label(run.rule, run.teleport, run.control, None)
        return place(run.dataset, run.size, run.variant), label, " / ".join(_swept(run))

    sweeps = grouped((run for run in study.runs if run.tuning), arm_of)
    rows = [[*arm, *_sweep(sorted(runs, key=_swept_order))] for arm, runs in sweeps.items()]
    caption = "Final validation loss on the tuning seed. These runs are used in no other table."
    header = ["Setting", "Rule", "Swept", "Value: loss", "Best", "Flags"]
    return Table("Sweeps", header, rows, caption, "sweeps").without_empty_columns()


def _sweep(runs: list[Run]) -> Iterator[str]:
    def values(run: Run) -> str:
        return " / ".join(_swept(run).values())

    def loss(run: Run) -> float:
        return run.number(FINAL) or run.number(BEST) or math.inf

    yield ", ".join(f"{values(run)}: {shown(loss(run)) if run.done else run.status}" for run in runs)
    best = min((run for run in runs if run.done), key=loss, default=None)
    yield BLANK if best is None else values(best)
    if any(run.status not in ("done", "diverged") for run in runs):
        yield "unfinished"
        return
    tried = zip(*map(_swept_order, runs), strict=True)
    chosen = _swept_order(best) if best else []
    at_edge = any(value in (min(each), max(each)) for value, each in zip(chosen, tried, strict=False))
    yield "best at the edge of the sweep" if at_edge else ""


def _swept(run: Run) -> dict[str, str]:
    pairs = (part.partition("=") for part in run.text("tuned").split(", "))
    return {setting: value for setting, _, value in pairs}


def _swept_order(run: Run) -> list[tuple[float, str]]:
    def by_number(text: str) -> tuple[float, str]:
        try:
            return float(text), text
        except ValueError:
            return math.inf, text

    return [by_number(value) for value in _swept(run).values()]


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return BLANK
    return f"{ratio.mean:.3f}×" + (" [{:.3f}, {:.3f}]".format(*ratio.interval) if ratio.interval else "")


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return BLANK
    return f"{seconds:.1f} s" if seconds < 3600 else f"{seconds / 3600:.1f} h"
