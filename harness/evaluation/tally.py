"""Sums that are taken in small pieces, so that a long evaluation can stop and go on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")

# Items or blocks between two chances to stop.
PIECE = 16


@dataclass
class Tally:
    """The sums over the first `done` items or blocks. A subclass may store or show them."""

    done: int = 0
    sums: dict[str, float] = field(default_factory=dict)

    def advanced(self, total: int) -> None:
        """Called after each piece."""

    def means(
        self, things: Sequence[T], score: Callable[[Sequence[T]], dict[str, float]]
    ) -> dict[str, float]:
        while self.done < len(things):
            piece = things[self.done : self.done + PIECE]
            self.sums = {key: self.sums.get(key, 0) + value for key, value in score(piece).items()}
            self.done += len(piece)
            self.advanced(len(things))
        return {key: value / len(things) for key, value in self.sums.items()}
