"""A sweep: the runs that try several values of some settings, so that an arm can use the best ones."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from paper_tables.names import BEST, FINAL
from paper_tables.results import Run


@dataclass(frozen=True, eq=False)
class Sweep:
    runs: tuple[Run, ...]  # Sorted by the values that they try.

    @classmethod
    def of(cls, runs: Iterable[Run]) -> "Sweep":
        return cls(tuple(sorted(runs, key=lambda run: [*map(_numbers_first, run.tuned.values())])))

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def settings(self) -> list[str]:
        return list(self.first.tuned)

    def tried(self, setting: str) -> list[str]:
        """The setting's values, from the lowest to the highest."""
        return sorted({run.tuned[setting] for run in self.runs}, key=_numbers_first)

    @staticmethod
    def loss(run: Run) -> float:
        """The loss by which the best values are chosen."""
        return run.number(FINAL) or run.number(BEST) or math.inf

    @property
    def best(self) -> Run | None:
        return min((run for run in self.runs if run.done), key=self.loss, default=None)

    @property
    def unfinished(self) -> bool:
        return any(run.status not in ("done", "diverged") for run in self.runs)

    @property
    def at_edge(self) -> bool:
        """Whether a better value may lie outside the sweep."""
        return not self.unfinished and self.best is not None and bool(self.edges(self.best.tuned))

    def edges(self, chosen: Mapping[str, str]) -> list[str]:
        """The settings whose chosen value is the lowest or the highest that was tried.

        Only numbers have an order. Zero is no edge, because a setting such as weight decay cannot go lower.
        """
        found = []
        for setting, value in chosen.items():
            tried = sorted({_numbers_first(each)[0] for each in self.tried(setting)} - {math.inf})
            number = _numbers_first(value)[0]
            if len(tried) > 1 and number != 0 and number in (tried[0], tried[-1]):
                found.append(setting)
        return found


def sweep_key(run: Run) -> tuple[str, ...]:
    """The runs of a sweep share this key with the runs that use its best values."""
    return run.dataset, run.size, run.variant, run.rule, run.teleport, run.control, *run.tuned


def _numbers_first(text: str) -> tuple[float, str]:
    """A sort key that orders numbers by size, and puts any other text after them."""
    try:
        return float(text), text
    except ValueError:
        return math.inf, text
