"""The paper as data: its numbers, claims and protocol, each marked with where it comes from."""

import csv
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from paper_tables.errors import TableError
from paper_tables.names import ACCURACIES, DATASETS, LOSSES, RULES, SIZES, setting_label
from paper_tables.reading import read_table
from paper_tables.results import UNFINISHED, Run, parse_runs

Mark = Literal["stated", "cited", "assumed", "corrected"]
Pairs = tuple[tuple[str, str], ...]
DATA = files("paper_tables") / "data"


class NumberKey(NamedTuple):
    """Identifies one number in the paper's tables."""

    dataset: str
    size: str
    rule: str
    metric: str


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
    """How far a number may lie from the paper's for the verdicts `match` and `close`."""

    match: float
    close: float
    reason: str


class Noise(Record):
    seed: float
    block: float
    our_blocks: int
    reference_blocks: int


class Throughout(Record):
    """An ordering that holds in every window of steps after warm-up. The window scales with a run's length."""

    beats: Pairs
    window: int
    warmup: int
    steps: int


class Claim(Record):
    """One of the paper's claims. The fields after `dataset` say which comparisons claims.py makes for it."""

    number: int
    title: str
    text: str
    mark: Mark = "stated"
    source: str = "summary"
    dataset: str | None = None
    beats: Pairs = ()  # In each pair of rules, the first has the lower loss.
    skips_doubtful: bool = False  # Whether to leave out a rule whose published loss we doubt.
    throughout: Throughout | None = None
    more_on: tuple[str, str] | None = None  # The gains are larger on the first data set than on the second.
    accuracy_of: tuple[str, str] | None = None  # Of these rules, the one with the lower loss scores higher.
    best_step: tuple[int, int] | None = None  # The validation loss is lowest within this range of steps.
    beats_references: bool = False  # The best rule beats the reference model of its size.


class Paper(Record):
    citation: str
    marks: dict[str, str]
    sources: dict[str, str]
    numbers: dict[NumberKey, Number]
    references: tuple[Reference, ...]
    claims: tuple[Claim, ...]
    facts: tuple[Fact, ...]
    bands: dict[str, Band]
    noise: Noise
    task_items: dict[str, int]
    corrections: str = ""  # The name of the user's corrected table.
    warnings: tuple[str, ...] = ()  # What was left out when that table was read.

    def trained(self, dataset: str, size: str) -> bool:
        return any((key.dataset, key.size) == (dataset, size) for key in self.numbers)


def load_paper(corrections: Path | None = None) -> Paper:
    """The paper's numbers and claims. Numbers in `corrections`, a CSV of results, replace or add to them."""
    paper = _published()
    if corrections is None:
        return paper
    table = read_table(corrections)
    numbers = paper.numbers | _corrected_numbers(corrections, parse_runs(table.runs))
    return paper.model_copy(
        update={"numbers": numbers, "corrections": corrections.name, "warnings": table.warnings}
    )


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


def _corrected_numbers(path: Path, runs: list[Run]) -> dict[NumberKey, Number]:
    numbers = {}
    for run in runs:
        where = f"{path}: {setting_label(run.dataset, run.size)}, {run.rule}"
        has_known_axes = run.dataset in DATASETS and run.size in SIZES and run.rule in RULES
        if not has_known_axes or run.teleport == "on":
            raise TableError(f"{where} is not a cell of the paper's tables. Remove the row.")
        if run.status == "diverged":
            raise TableError(f"{where} has a loss that is not finite. Leave unknown cells empty.")
        if run.status in UNFINISHED or run.text("protocol") != "paper":
            raise TableError(f"{where} is not a finished run of the paper's protocol. Remove the row.")
        for metric in (*LOSSES, *ACCURACIES):
            key = NumberKey(run.dataset, run.size, run.rule, metric)
            if (value := run.number(metric)) is None:
                continue
            if key in numbers:
                raise TableError(f"{where} is corrected twice. Keep one row for it.")
            numbers[key] = Number(value=value, mark="corrected", source=path.name)
    return numbers
