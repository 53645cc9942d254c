"""A task at one number of shots: which items are asked, and after which solved examples."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from harness.errors import InputError
from harness.evaluation.catalogue import BENCHMARKS
from harness.evaluation.copies import Copy
from harness.evaluation.items import Item
from harness.storage import digest_of

# lm-evaluation-harness's default. Its draws come from Python's generator, so ours must too.
FEW_SHOT_SEED = 1234


@dataclass(frozen=True)
class Exam:
    task: str
    shots: int
    items: Sequence[Item]
    examples: Sequence[Item]

    @classmethod
    def of(cls, copy: Copy, shots: int, limit: int | None = None) -> Self:
        exam = cls(copy.task, shots, copy.items()[:limit], copy.examples() if shots else [])
        if exam.obstacle:
            raise InputError(exam.obstacle)
        return exam

    @property
    def title(self) -> str:
        return f"{self.task} {self.shots}-shot"

    @cached_property
    def digest(self) -> str:
        return digest_of([self.shots, self.items, self.examples], 16)

    @property
    def _drawn(self) -> int:
        return self.shots + BENCHMARKS[self.task].spare_examples if self.shots else 0

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be set; None if it can."""
        if len(self.examples) >= self._drawn:
            return None
        return (
            f"{self.title} draws {self._drawn} examples from the train split, and this copy has "
            f"{len(self.examples) or 'none'}: pass a folder with both splits as --data {self.task}=FOLDER"
        )

    @property
    def shortfall(self) -> str | None:
        """Why its scores cannot be compared with published ones; None if they can."""
        benchmark = BENCHMARKS[self.task]
        used = {benchmark.split: self.items} | ({"train": self.examples} if self.shots else {})
        for split, items in used.items():
            if len(items) != (whole := benchmark.hub.rows[split]):
                return (
                    f"{self.task} uses {len(items):,} of the {whole:,} items of its {split} split, so its "
                    "scores are not comparable with published ones"
                )
        return None

    def prompted(self) -> list[Item]:
        """Each item with its own examples before its query. One stream of draws serves them all, in order."""
        draws = random.Random(FEW_SHOT_SEED)
        prompted = []
        for item in self.items:
            shown = draws.sample(self.examples, self._drawn)[: self.shots]
            solved = [f"{example.query} {example.choices[example.answer]}" for example in shown]
            prompted.append(item._replace(query="\n\n".join([*solved, item.query])))
        return prompted
