"""The two ways to tune an arm. Each is a function of the losses known so far, so it can be asked again at any time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from harness.suites.file import Lists

# One value for each of some axes or settings.
Point = dict[str, Any]
# Gives the final validation loss of a trial, which is infinite if it diverged and None while it is unfinished.
LossAt = Callable[[Point], float | None]

# A coordinate search goes at most this many values past either end of a list.
MOST_PAST_AN_END = 4
# For estimates: beside its start, a search tries each setting's two neighbours, and usually about one more value.
TRIALS_A_SETTING = 3


@dataclass(frozen=True)
class Tuning:
    trials: list[Point]
    best: Point | None  # None if every trial diverged. Until the search has ended, it is only a guess.
    has_ended: bool = True
    expected: Sequence[Point] = ()  # Stand-ins for the trials that are still to be chosen.


def combinations(lists: Lists) -> Iterator[Point]:
    return (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))


def grid_search(lists: Lists, loss_at: LossAt) -> Tuning:
    trials = list(combinations(lists))
    losses = [loss for loss in map(loss_at, trials) if loss is not None]
    if len(losses) < len(trials):
        return Tuning(trials, trials[0], has_ended=False)
    return Tuning(trials, trials[losses.index(min(losses))] if math.isfinite(min(losses)) else None)


def _are_numbers(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _extended(values: list[Any]) -> list[Any]:
    """Positive numbers go on past each end, at the ratio of its last two."""
    if len(values) < 2 or not _are_numbers(values) or min(values) <= 0:
        return values
    ends = (values[:2], values[:-3:-1])
    beyond = [end * (end / inner) ** k for end, inner in ends for k in range(1, MOST_PAST_AN_END + 1)]
    is_whole = all(isinstance(value, int) for value in values)
    return sorted({*values, *(max(1, round(x)) if is_whole else float(f"{x:.3g}") for x in beyond)})


class CoordinateSearch:
    """Changes one setting at a time for as long as that helps, until no neighbour of the best trial is better."""

    def __init__(self, lists: Lists, start: Point | None, is_valid: Callable[[Point], bool]) -> None:
        """`is_valid` refuses values past an end that their setting does not allow, such as a momentum above 1."""
        given = {key: sorted(set(each)) if _are_numbers(each) else each for key, each in lists.items()}
        self.values = {key: _extended(each) for key, each in given.items()}
        self.given, self.is_valid = given, is_valid
        self.start = {key: each[len(each) // 2] for key, each in given.items()}
        for key in self.start.keys() & (start or {}).keys():
            wanted = (start or {})[key]
            if wanted in self.values[key]:
                self.start[key] = wanted
            elif _are_numbers([wanted, *given[key]]):
                self.start[key] = min(given[key], key=lambda value: abs(value - wanted))

    def _neighbours(self, point: Point, key: str) -> list[Point]:
        place = self.values[key].index(point[key])
        near = (point | {key: value} for i, value in enumerate(self.values[key]) if abs(i - place) == 1)
        return [other for other in near if other[key] in self.given[key] or self.is_valid(other)]

    def _rank(self, point: Point, loss: float) -> tuple[float, int]:
        """Where everything diverges, lower values are the likelier cure."""
        return loss, sum(self.values[key].index(point[key]) for key in point) * math.isinf(loss)

    def estimate(self, trials: list[Point], best: Point) -> Tuning:
        near = [best, *(other for key in best for other in self._neighbours(best, key))]
        near += [far for other in near for key in best for far in self._neighbours(other, key)]
        untried = [point for point in {repr(point): point for point in near}.values() if point not in trials]
        return Tuning(trials, best, False, untried[: max(0, 1 + TRIALS_A_SETTING * len(best) - len(trials))])

    def __call__(self, loss_at: LossAt) -> Tuning:
        trials: list[Point] = []
        best, keys, settled = self.start, list(self.start), 0
        # Each move gives a lower loss, so this ends. `settled` counts the settings that need no change at `best`.
        while settled < len(keys):
            candidates = [best, *self._neighbours(best, keys[0])]
            trials += [point for point in candidates if point not in trials]
            known = ((point, loss_at(point)) for point in candidates)
            ranks = [self._rank(point, loss) for point, loss in known if loss is not None]
            if len(ranks) < len(candidates):
                return self.estimate(trials, best)
            if chosen := ranks.index(min(ranks)):
                best, settled = candidates[chosen], 0
            else:
                keys, settled = [*keys[1:], keys[0]], settled + 1
        return Tuning(trials, None if loss_at(best) == math.inf else best)
