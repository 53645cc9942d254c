"""The sweeps, as a table and as sentences of the methods paragraph."""

import math
from collections.abc import Iterator

from paper_tables.report.wording import UNIT, titles
from paper_tables.results import Run
from paper_tables.study import Arm, Setting, Study, grouped
from paper_tables.sweeps import Sweep
from paper_tables.table import BLANK, Table, format_number, plural


def swept_settings(study: Study) -> list[Setting]:
    """Settings whose arms are sweeps, so that a sweep gets the name, colour and place of the arm that it tunes."""
    by_axes = grouped(
        study.sweeps, lambda sweep: (sweep.first.dataset, sweep.first.size, sweep.first.variant)
    )
    settings = [
        Setting(*axes, arms=tuple(Arm(sweep.runs, sweep=sweep) for sweep in sweeps), baseline=study.baseline)
        for axes, sweeps in by_axes.items()
    ]
    return list(study.across((), settings))


def sweep_table(study: Study) -> Table:
    rows = [
        [setting.label, arm.title, " / ".join(arm.sweep.settings), *_sweep_cells(arm.sweep)]
        for setting in swept_settings(study)
        for arm in setting.arms
        if arm.sweep
    ]
    caption = (
        f"Each value's final validation loss {UNIT}, on a seed used only for tuning. "
        "No other table uses these runs."
    )
    header = ["Setting", "Rule", "Swept", "Value: loss", "Best", "Flags"]
    return Table("Sweeps", header, rows, caption, "sweeps").without_empty_columns()


def _sweep_cells(sweep: Sweep) -> list[str]:
    def values(run: Run) -> str:
        return " / ".join(run.tuned.values())

    losses = (
        f"{values(run)}: {format_number(sweep.loss(run)) if run.done else run.status}" for run in sweep.runs
    )
    flag = "unfinished" if sweep.unfinished else "best at the edge of the sweep" if sweep.at_edge else ""
    return ["; ".join(losses), values(sweep.best) if sweep.best else BLANK, flag]


def tuning_sentences(setting: Setting) -> Iterator[str]:
    """Says for each arm what was tuned, over which values, and what was chosen."""
    tuned = [arm for arm in setting.finished if arm.first.tuned]
    for search, arms in grouped(tuned, _search).items():
        by_choice = grouped(arms, lambda arm: " / ".join(arm.first.tuned.values()))
        chosen = "; ".join(f"{values} for {titles(same)}" for values, same in by_choice.items())
        yield f"We tuned {search}, and chose {chosen}."
    if at_edge := [arm for arm in tuned if arm.sweep and arm.sweep.edges(arm.first.tuned)]:
        yield f"For {titles(at_edge)}, the best value lay at the edge of the sweep, so a better one may exist."
    if tuned and (untuned := [arm for arm in setting.finished if not arm.first.tuned]):
        yield f"We did not tune {titles(untuned)}."


def _search(arm: Arm) -> str:
    if arm.sweep is None:
        return " and ".join(arm.first.tuned)
    tried = {name: arm.sweep.tried(name) for name in arm.sweep.settings}
    grids = (f"{name} over {{{', '.join(values)}}}" for name, values in tried.items())
    budget = f"{plural(len(arm.sweep.runs), 'run')} for each arm on a separate seed"
    # A sweep that was extended later need not fill its grid.
    if len(arm.sweep.runs) < (combinations := math.prod(map(len, tried.values()))):
        budget += f" (of {combinations} possible combinations)"
    return f"{' and '.join(grids)} by final validation loss, with {budget}"
