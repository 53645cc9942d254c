"""The paper as data: its numbers, claims and protocol, each marked with how we know it."""

import csv
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from paper_tables.errors import TableError
from paper_tables.names import ACCURACIES, DATASETS, LOSSES, RULES, SIZES, place
from paper_tables.reading import read_results
from paper_tables.results import parse_runs

Mark = Literal["stated", "cited", "assumed", "corrected"]
Cell = tuple[str, str, str, str]  # dataset, size, rule, metric
Pairs = tuple[tuple[str, str], ...]
DATA = files("paper_tables") / "data"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Number(Record):
    value: float
    mark: Mark
    source: str
    doubt: str = ""


class Fact(Record):
    topic: str
    text: str
    mark: Mark
    source: str


class Reference(Record):
    model: str
    size: str = ""
    val_loss: float
    mark: Mark
    source: str


class Band(Record):
    match: float
    close: float
    reason: str


class Noise(Record):
    seed: float
    block: float
    our_blocks: int
    reference_blocks: int


class Throughout(Record):
    """An ordering that holds in every window after warm-up. Runs of another length scale the window."""

    beats: Pairs
    window: int
    warmup: int
    steps: int


class Claim(Record):
    """Each field after `dataset` that is set adds one kind of evidence; see evidence.py."""

    number: int
    title: str
    text: str
    mark: Mark = "stated"
    source: str = "summary"
    dataset: str | None = None
    beats: Pairs = ()
    skips_doubtful: bool = False
    throughout: Throughout | None = None
    more_on: tuple[str, str] | None = None
    accuracy_of: tuple[str, str] | None = None
    best_step: tuple[int, int] | None = None
    beats_references: bool = False


class Paper(Record):
    citation: str
    marks: dict[str, str]
    sources: dict[str, str]
    numbers: dict[Cell, Number]
    references: tuple[Reference, ...]
    claims: tuple[Claim, ...]
    facts: tuple[Fact, ...]
    bands: dict[str, Band]
    noise: Noise
    task_items: dict[str, int]
    corrections: str = ""  # The name of the user's corrected table.

    def trained(self, dataset: str, size: str) -> bool:
        return any(cell[:2] == (dataset, size) for cell in self.numbers)


def load_paper(corrections: Path | None = None) -> Paper:
    """The published record. Cells of `corrections`, a CSV like any table of results, replace or add to it."""
    paper = _published()
    if corrections is None:
        return paper
    numbers = paper.numbers | _corrected_numbers(corrections)
    return paper.model_copy(update={"numbers": numbers, "corrections": corrections.name})


@cache
def _published() -> Paper:
    numbers = {
        (row.pop("dataset"), row.pop("size"), row.pop("rule"), row.pop("metric")): row
        for row in _rows("numbers.csv")
    }
    record = tomllib.loads((DATA / "paper.toml").read_text(encoding="utf-8"))
    return Paper.model_validate(record | {"numbers": numbers, "facts": _rows("facts.csv")})


def _rows(name: str) -> list[dict[str, Any]]:
    return list(csv.DictReader((DATA / name).read_text(encoding="utf-8").splitlines()))


def _corrected_numbers(path: Path) -> dict[Cell, Number]:
    numbers = {}
    for run in parse_runs(read_results(path)):
        where = f"{path}: {place(run.dataset, run.size)}, {run.rule}"
        if (
            run.dataset not in DATASETS
            or run.size not in SIZES
            or run.rule not in RULES
            or run.teleport == "on"
        ):
            raise TableError(f"{where} is not a cell of the paper's tables. Remove the row.")
        if run.status == "diverged":
            raise TableError(f"{where} has a loss that is not finite. Leave unknown cells empty.")
        for metric in (*LOSSES, *ACCURACIES):
            cell = (run.dataset, run.size, run.rule, metric)
            if (value := run.number(metric)) is None:
                continue
            if cell in numbers:
                raise TableError(f"{where} is corrected twice. Keep one row for it.")
            numbers[cell] = Number(value=value, mark="corrected", source=path.name)
    return numbers
