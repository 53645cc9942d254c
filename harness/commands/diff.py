"""`diff`: says what differs between two runs or two output folders, and where their losses part."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.reporting.differences import Difference, difference
from harness.reporting.only import Only, chosen, values_of
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.suites.file import label
from harness.suites.planned import PlannedRun
from harness.terminal import print_json, print_lines, progress

DIFFERENT = 1
_LOSS_NAMES = {"train_loss": "train loss", "val_loss": "validation loss"}


def diff(a: Path, b: Path, only: Only, tolerance: float, as_json: bool) -> int:
    if not math.isfinite(tolerance):
        raise InputError(f"--tolerance must be a finite number of nats, and not {tolerance}")
    first, second = _opened(a), _opened(b)
    if isinstance(first, Output) and isinstance(second, Output):
        return 0 if _diff_outputs(first, second, only, tolerance, as_json) else DIFFERENT
    if isinstance(first, Output) or isinstance(second, Output):
        output, run = (a, b) if isinstance(first, Output) else (b, a)
        raise InputError(
            f"{output} is an output folder and {run} is a run's folder: pass two of one kind. "
            f"The runs of {output} are in {output / 'runs'}"
        )
    if only:
        raise InputError("--only chooses among the runs of two output folders, and these are two runs")
    found = difference(first, second, tolerance)
    if as_json:
        print_json(_as_json(found))
    else:
        print_lines([*_in_words(found, tolerance), f"The runs {'agree' if found.agree else 'differ'}."])
    return 0 if found.agree else DIFFERENT


def _opened(path: Path) -> Output | RunFolder:
    if not path.is_dir():
        raise InputError(f"{path} is no folder: pass two output folders, or two run folders in OUT/runs/")
    run = RunFolder(path)
    return run if run.spec_file.exists() or run.attempts_file.exists() else Output.existing(path)


def _diff_outputs(a: Output, b: Output, only: Only, tolerance: float, as_json: bool) -> bool:
    """Runs are matched by their axes, because a changed setting changes the id."""
    in_a, in_b = ({planned.place: planned for planned in output.planned_runs()} for output in (a, b))
    both = [*in_a.values(), *in_b.values()]
    wanted = chosen(list(map(values_of, both)), only)
    runs = {planned.place: planned for planned, is_wanted in zip(both, wanted, strict=True) if is_wanted}
    found = {
        place: difference(a.run(in_a[place]), b.run(in_b[place]), tolerance)
        for place in progress([place for place in runs if place in in_a and place in in_b], "comparing runs")
    }
    alone = [
        [planned for place, planned in listed.items() if place in runs and place not in found]
        for listed in (in_a, in_b)
    ]
    agree = not any(alone) and all(one.agree for one in found.values())
    if as_json:
        compared = [
            {**runs[place].axes(), "ids": [in_a[place].id, in_b[place].id], **_as_json(one)}
            for place, one in found.items()
        ]
        only_in_a, only_in_b = ([planned.id for planned in side] for side in alone)
        print_json({"agree": agree, "runs": compared, "only_in_a": only_in_a, "only_in_b": only_in_b})
    else:
        titled = {runs[place].title: one for place, one in found.items()}
        print_lines(_outputs_in_words(titled, zip((a, b), alone, strict=True), tolerance))
    return agree


def _outputs_in_words(
    found: Mapping[str, Difference], alone: Iterable[tuple[Output, list[PlannedRun]]], tolerance: float
) -> Iterator[str]:
    for title, one in found.items():
        if not one.agree:
            yield title
            yield from (f"  {line}" for line in _in_words(one, tolerance))
    summary = [f"{sum(one.agree for one in found.values())} of the {len(found)} run(s) that both have agree."]
    if unfinished := sum(one.agree and not one.both_finished for one in found.values()):
        summary.append(f"That includes {unfinished} unfinished run(s), which agree so far.")
    for output, runs in alone:
        yield from (f"Only in {output.shown}: {planned.title}" for planned in runs)
        if runs:
            summary.append(f"{len(runs)} run(s) are only in {output.shown}; --only can leave them out.")
    yield " ".join(summary)


def _in_words(found: Difference, tolerance: float) -> Iterator[str]:
    for key, values in found.settings.items():
        first, second = ("unset" if value is None else label(value) for value in values)
        yield f"Changed: {key} {first} → {second}"
    yield from (f"Changed: {phrase}" for phrase in found.changed.values())
    if found.batches.words:
        yield found.batches.words
    yield from (f"warning: {problem}" for problem in found.problems)
    if (parting := found.parting) and not parting.loss:
        yield f"They part at step {parting.step}, where only one of them diverged."
    elif parting:
        first, second = ("not finite" if math.isnan(loss) else repr(loss) for loss in parting.values)
        yield f"Their losses part at step {parting.step}: the {_LOSS_NAMES[parting.loss]} is {first} → {second}."
        if not (found.settings or found.changed):
            yield "Nothing that the runs record explains this. On a GPU, see whether exec.deterministic was off."
    elif found.last_shared_step is None:
        yield "There are no losses of both runs to compare."
    else:
        how = f"within {tolerance:g} nats" if tolerance else "identical"
        end = "" if found.both_finished else ", the last that both have reached"
        yield f"Their losses are {how} up to step {found.last_shared_step}{end}."


def _as_json(found: Difference) -> dict[str, Any]:
    return {
        "agree": found.agree,
        "settings": found.settings,
        "changed": list(found.changed),
        "first_different_step": found.parting.step if found.parting else None,
        "first_different_batch": found.batches.first_different,
        "last_shared_step": found.last_shared_step,
        "details": found.changed,
        "problems": found.problems,
    }
