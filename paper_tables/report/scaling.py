"""What the summary and the report say of compute multipliers: a sentence for each arm, and their table."""

from collections.abc import Iterator, Sequence

from paper_tables.judging.checks import Check, MultiplierCheck, of_type
from paper_tables.judging.comparisons import flags
from paper_tables.judging.speedups import series_of, trend
from paper_tables.judging.study import Arm
from paper_tables.table import BLANK, Table, format_number, format_ratio, grouped

# With fewer points on the baseline's curve, as with the paper's two sizes, the results are about each size by itself.
LADDER_POINTS = 3
_TRENDS = {
    "none": "There is no gain from {} at either end",
    "grows": "The gain of {} grows with scale",
    "holds": "The gain of {} holds with scale",
    "shrinks": "The gain of {} shrinks with scale",
    "unknown": "These runs cannot tell how the gain of {} changes with scale",
}


def ladder(checks: Sequence[Check]) -> list[MultiplierCheck]:
    """The multipliers of a study across scales. It is empty for any other study."""
    return [check for check in of_type(MultiplierCheck, checks) if len(check.curve) >= LADDER_POINTS]


def scale_of(check: MultiplierCheck) -> str:
    return check.arm.key.group()._replace(dataset="").label


def _cell(check: MultiplierCheck) -> str:
    if check.measured:
        return format_ratio(check.measured, (check.low, check.high), 2)
    return f"over {check.low:.2f}×" if check.low else f"under {check.high:.2f}×"


def scaling_sentences(checks: Sequence[Check], titled: bool) -> Iterator[str]:
    by_series = grouped(ladder(checks), lambda check: series_of(check.arm))
    several = len({key.group() for key, _ in by_series}) > 1
    for (key, _), (first, *_) in by_series.items():
        name, series = first.arm.name(titled) + f" on {key.group().label}" * several, first.series
        if _has_versions([check.arm for check in series]) or _has_versions(first.curve):
            yield f"{name} gets no trend, as its sizes or the baseline's come from several versions of one arm."
            continue
        change = trend(series)
        ends = dict.fromkeys((change.first, change.last))
        text = f"{_TRENDS[change.verdict].format(name)}: its compute multiplier is "
        text += " and ".join(f"{_cell(end)} at {scale_of(end)}" for end in ends)
        text += ", from one seed" * (min(end.seeds for end in ends) == 1)
        if change.verdict in ("grows", "shrinks") and not any((end.low or 0) >= 1 for end in ends):
            text += ". At neither end is it surely a gain"
        top = max(series, key=lambda check: check.flops)
        if not (top.measured or top.high):
            text += f". At {scale_of(top)} its loss lies beyond the baseline's range, so train the baseline further"
        yield f"{text}."


def _has_versions(arms: Sequence[Arm]) -> bool:
    """An edit of a plugin between two sizes would pass for an effect of scale."""
    return any(arm.version for arm in arms) or len({arm.first.text("plugin") for arm in arms}) > 1


def multiplier_table(checks: Sequence[MultiplierCheck], titled: bool = False) -> Table:
    def flagged(check: MultiplierCheck) -> str:
        same_size = (each for each in check.curve if each.key[:3] == check.arm.key[:3])
        return flags(check.arm, next(same_size, None), titled)

    in_order = grouped(sorted(checks, key=lambda check: check.flops), lambda check: series_of(check.arm))
    rows = [
        {
            "Rule": check.arm.name(titled),
            "Setting": check.where,
            "FLOPs": f"{check.flops:.2e}",
            "Loss": format_number(check.arm.mean(check.metric or "")),
            "Multiplier": _cell(check),
            "In time": format_ratio(time, (check.time_low, check.time_high), 2)
            if (time := check.time_measured)
            else BLANK,
            "Flags": flagged(check),
        }
        for same in in_order.values()
        for check in same
    ]
    caption = (
        "The baseline needs this many times the arm's FLOPs to reach the arm's loss, so above 1 is a gain. That is "
        "read off the baseline's own losses at its sizes and lengths, and never beyond them. The 95% interval "
        "covers seed noise and the error of interpolating."
    )
    if any(check.seeds == 1 for check in checks):
        caption += " With one seed, that noise is assumed."
    return Table.of("Compute multipliers", rows, caption, "multipliers")
