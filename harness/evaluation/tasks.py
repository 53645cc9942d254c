"""The multiple-choice tasks: their files, their items and their few-shot prompts, all as lm-eval has them."""

import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from harness.data import hub
from harness.data.documents import format_of, named, records
from harness.data.sources import absolute, find_files, require_one_format
from harness.errors import InputError
from harness.storage import digest_of
from harness.suites.downstream import BENCHMARKS

# This is lm-eval's default seed. It draws examples with Python's generator, so we must too.
FEW_SHOT_SEED = 1234
# CSV and plain text cannot hold a list of choices.
_FORMATS = ("json", "parquet", "arrow", "saved")


class Item(NamedTuple):
    query: str
    choices: tuple[str, ...]
    answer: int


def _field(row: Any, name: str) -> Any:
    if not isinstance(row, dict):
        raise ValueError(f"expected a record with `{name}`, and found {repr(row)[:40]}")
    keys = named(name, row)
    if len(keys) != 1:
        problem = "several fields are" if keys else "no field is"
        raise ValueError(f"{problem} named `{name}`; it has {', '.join(row) or 'none'}")
    return row[keys[0]]


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"`{name}` holds {repr(value)[:40]}, not a string")
    if re.search("[\ud800-\udfff]", value):
        raise ValueError(f"`{name}` holds half of a surrogate pair, which is not a character")
    return value


def _options(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list) or len(value) < 2:
        raise ValueError(f"`{name}` holds {repr(value)[:40]}, not a list of two or more")
    return value


def _label(value: Any) -> str:
    """Some labels are digits, which other tools may have saved as integers or floats."""
    return str(value).strip().upper().removesuffix(".0")


def _answer(row: Any, name: str, labels: Iterable[Any]) -> int:
    given, valid = _field(row, name), [_label(label) for label in labels]
    if valid.count(_label(given)) != 1:
        raise ValueError(f"`{name}` is {given!r}, which does not pick one of the choices {', '.join(valid)}")
    return valid.index(_label(given))


def _without_markup(text: str) -> str:
    """Some of HellaSwag's rows keep tags such as [header]. A [title] begins a new sentence."""
    untagged = re.sub(r"\[[^\]\n]*\]", "", text.strip().replace(" [title]", ". "))
    return untagged.replace("  ", " ")


def _hellaswag(row: Any) -> Item:
    activity, scene, opening = (_text(_field(row, key), key) for key in ("activity_label", "ctx_a", "ctx_b"))
    endings = [_text(ending, "endings") for ending in _options(_field(row, "endings"), "endings")]
    return Item(
        _without_markup(f"{activity}: {scene} {opening.capitalize()}"),
        tuple(map(_without_markup, endings)),
        _answer(row, "label", range(len(endings))),
    )


def _arc(row: Any) -> Item:
    question = _field(row, "question")
    if isinstance(question, dict):  # AI2's own files nest the choices inside the question.
        choices, question = _field(question, "choices"), _field(question, "stem")
    else:
        choices = _field(row, "choices")

    def column(key: str) -> list[Any]:
        """The choices are a list of records in AI2's files, and a record of lists on the hub."""
        if isinstance(choices, list):
            return _options([_field(choice, key) for choice in choices], key)
        return _options(_field(choices, key), key)

    texts, labels = column("text"), column("label")
    if len(texts) != len(labels):
        raise ValueError(f"`choices` has {len(texts)} texts and {len(labels)} labels")
    return Item(
        f"Question: {_text(question, 'question')}\nAnswer:",
        tuple(_text(text, "text") for text in texts),
        _answer(row, "answerKey", labels),
    )


_READERS: Mapping[str, Callable[[Any], Item]] = {"hellaswag": _hellaswag, "arc_easy": _arc}


@dataclass(frozen=True)
class TaskFiles:
    """The files of one task. It holds only paths, so it is small enough to send to a job."""

    task: str
    scored: tuple[Path, ...]
    train: tuple[Path, ...] = ()

    @classmethod
    def at(cls, task: str, path: Path) -> Self:
        """A single file is the split to score. A folder may hold the training split too."""
        path, benchmark = absolute(path), BENCHMARKS[task]
        if format_of(path) in _FORMATS:
            return cls(task, (path,))
        if not path.is_dir():
            raise InputError(
                f"{path} cannot hold {task}, whose rows have lists in them: use JSON Lines (.jsonl), Parquet, "
                "or a folder saved by `datasets`"
            )
        # The hub's layout is tried first, because ARC's repository also holds ARC-Challenge.
        found = find_files(path, benchmark.hub.layout)
        unusable = [file for file in found.used() if format_of(file) not in _FORMATS]
        found.leave_out(unusable, "it holds no lists")
        splits = found.splits
        if benchmark.split not in splits:
            raise InputError(
                f"{path} holds no JSON Lines or Parquet file with `{benchmark.split}` in its name, which is the "
                f"split that {task} is scored on: rename the file, or point to it"
            )
        for split in (benchmark.split, "train"):
            require_one_format(found, split, splits.get(split, []))
        return cls(task, tuple(splits[benchmark.split]), tuple(splits.get("train", ())))

    @classmethod
    def from_hub(cls, task: str) -> Self:
        """Downloads the files unless the cache has them."""
        benchmark = BENCHMARKS[task]
        shards = partial(hub.shards, task, benchmark.hub)
        return cls(task, tuple(shards(benchmark.split)), tuple(shards("train")))

    def items(self) -> list[Item]:
        items = self._read(BENCHMARKS[self.task].split, self.scored)
        if not items:
            raise InputError(f"{self.scored[0]} is empty: it holds no item of {self.task}")
        return items

    def examples(self) -> list[Item]:
        return self._read("train", self.train)

    def _read(self, split: str, files: tuple[Path, ...]) -> list[Item]:
        items = []
        for where, row, _ in (record for file in files for record in records(file)):
            try:
                items.append(_READERS[self.task](row))
            except ValueError as fault:
                raise InputError(f"{where}: {fault}; fix this row of {self.task}") from None
        if len(items) > (full_size := BENCHMARKS[self.task].hub.rows[split]):
            raise InputError(
                f"{', '.join(map(str, files))}: {len(items):,} items are more than the {full_size:,} of "
                f"{self.task}'s {split} split: point to a copy of this task alone"
            )
        return items


@dataclass(frozen=True)
class FewShotTask:
    """A task at one number of shots: the items to score, and the solved examples to draw from."""

    name: str
    shots: int
    items: Sequence[Item]
    examples: Sequence[Item]

    @classmethod
    def load(cls, files: TaskFiles, shots: int, limit: int | None = None) -> Self:
        task = cls(files.task, shots, files.items()[:limit], files.examples() if shots else [])
        task.require_enough_examples()
        return task

    @property
    def title(self) -> str:
        return f"{self.name} {self.shots}-shot"

    @cached_property
    def digest(self) -> str:
        return digest_of([self.shots, self.items, self.examples], 16)

    @property
    def _examples_drawn(self) -> int:
        return self.shots + BENCHMARKS[self.name].spare_examples if self.shots else 0

    def require_enough_examples(self) -> None:
        if len(self.examples) < self._examples_drawn:
            raise InputError(
                f"{self.title} draws {self._examples_drawn} examples from the train split, and this copy has "
                f"{len(self.examples) or 'none'}: pass a folder with both splits as --data {self.name}=FOLDER"
            )

    @property
    def why_incomplete(self) -> str | None:
        """Why its scores cannot be compared with published ones, or None if they can."""
        benchmark = BENCHMARKS[self.name]
        used = {benchmark.split: self.items} | ({"train": self.examples} if self.shots else {})
        for split, items in used.items():
            if len(items) != (full_size := benchmark.hub.rows[split]):
                return (
                    f"{self.name} uses {len(items):,} of the {full_size:,} items of its {split} split, so its "
                    "scores are not comparable with published ones"
                )
        return None

    def prompts(self) -> list[Item]:
        """The items, each with its own examples before its query. One generator draws for all, in order."""
        generator = random.Random(FEW_SHOT_SEED)
        prompts = []
        for item in self.items:
            shown = generator.sample(self.examples, self._examples_drawn)[: self.shots]
            solved = [f"{example.query} {example.choices[example.answer]}" for example in shown]
            prompts.append(item._replace(query="\n\n".join([*solved, item.query])))
        return prompts
