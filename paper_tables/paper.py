"""The paper as data: its numbers, claims, protocol and one cited curve, each marked with where it comes from.

This module loads no pandas, so that a run can be planned and watched with it.
"""

import csv
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from paper_tables.arms import NO_LABELS, ArmKey
from paper_tables.names import DATASETS, SIZES

Mark = Literal["stated", "cited", "assumed", "corrected"]
Pairs = tuple[tuple[str, str], ...]
FOLDER = Path(__file__).with_name("data")
# The one statement of the protocol. It has the form of a suite, and the harness trains it as the suite `paper`.
PROTOCOL = FOLDER / "paper.toml"

# We chose these settings' defaults, as neither the paper nor a reproduction gives them. A run that changes one
# is still compared with the paper.
ASSUMED = (
    "data.split_seed",
    "data.validation",
    "model.init_std",
    "model.scaled_projections",
    "optim.matrix_decay",
    "optim.muon_nesterov",
    "optim.newton_schulz_steps",
    "optim.stream_table_decay",
    "rule.gamma",
)


class NumberKey(NamedTuple):
    """Identifies one number in the paper's tables."""

    dataset: str
    size: str
    rule: str
    metric: str


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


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


class ReferenceModel(Record):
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
    references: tuple[ReferenceModel, ...]
    claims: tuple[Claim, ...]
    facts: tuple[Fact, ...]
    bands: dict[str, Band]
    noise: Noise
    task_items: dict[str, int]
    corrections: str = ""  # The name of the user's corrected table.
    warnings: tuple[str, ...] = ()  # What was left out when that table was read.

    def number(self, arm: ArmKey, metric: str) -> Number | None:
        key = NumberKey(arm.dataset, arm.size, arm.rule, metric)
        return self.numbers.get(key) if arm.teleport == "off" else None

    def trained(self, dataset: str, size: str) -> bool:
        return any((key.dataset, key.size) == (dataset, size) for key in self.numbers)


@cache
def published() -> Paper:
    numbers = {tuple(map(row.pop, NumberKey._fields)): row for row in _rows("numbers.csv")}
    # A fact quotes the protocol's numbers by their keys, as in {openwebtext_small[train.steps]}.
    settings = {f"{dataset}_{size}": protocol(dataset, size) for dataset in DATASETS for size in SIZES}
    facts = [row | {"text": row["text"].format(**settings)} for row in _rows("facts.csv")]
    return Paper.model_validate(_toml(FOLDER / "claims.toml") | {"numbers": numbers, "facts": facts})


def _rows(name: str) -> list[dict[str, Any]]:
    return list(csv.DictReader((FOLDER / name).read_text(encoding="utf-8").splitlines()))


@cache
def _toml(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8"))


@cache
def protocol(dataset: str, size: str) -> dict[str, Any]:
    """The paper's settings under the harness's keys, and what follows from them. It is empty for other runs."""
    if dataset not in DATASETS or size not in SIZES:
        return {}
    suite = _toml(PROTOCOL)
    found: dict[str, Any] = {}
    for table in (suite["settings"], *suite["override"]):
        if table.get("when", {}).items() <= {"dataset": dataset, "size": size}.items():
            for name in table.keys() - {"when"}:
                found |= {f"{name}.{key}": value for key, value in table[name].items()}
    steps, tokens_per_step = found["train.steps"], found["train.batch_size"] * found["model.context"]
    warmup_steps = round(steps * found["schedule.warmup"])
    return found | {"warmup_steps": warmup_steps, "tokens": steps * tokens_per_step}


def is_assumed(key: str, dataset: str, size: str) -> bool:
    if key == "optim.adamw_lr":
        return (dataset, size) == ("openwebtext", "small")
    return key in ASSUMED or key.startswith("teleportation.")


# Comparing a curve of validation losses with a reference shows a wrong setting early in a run.

Curve = Mapping[int, float]  # The validation loss at each step that has one.

# These three are our assumptions. The cited curve is one seed of someone else's run, so its band is three times
# the 0.05 nats by which public reproductions miss the paper's losses. A wrong optimiser or half the learning rate
# is off by 0.25 to 0.34 nats early on. An earlier run with the same seed saw the same batches, and gets less room.
TOLERANCE = 0.15
SAME_SEED_TOLERANCE = 0.05
# The first steps are not compared. The loss falls so steeply there that a harmless detail can move it far.
SKIPPED_SHARE = 0.02


@dataclass(frozen=True)
class Deviation:
    """A curve's loss and its reference's at one step."""

    step: int
    measured: float
    expected: float
    reference: "Reference"

    @property
    def difference(self) -> float:
        """A loss that is not a number counts as infinitely high."""
        return math.inf if math.isnan(self.measured) else self.measured - self.expected

    @property
    def too_large(self) -> bool:
        return round(abs(self.difference), 9) > self.reference.tolerance

    def describe(self) -> str:
        if math.isinf(self.difference):
            return f"the validation loss is not finite at step {self.step:,}"
        side = "above" if self.difference > 0 else "below"
        return (
            f"the validation loss at step {self.step:,} is {abs(self.difference):.3f} nats {side} "
            f"{self.reference.name}, and we assume that up to {self.reference.tolerance:g} is normal"
        )


@dataclass(frozen=True, eq=False)
class Reference:
    name: str
    curve: Curve
    steps: int  # The length of its schedule. A run of another length has other learning rates at each step.
    tolerance: float = TOLERANCE
    mark: str | None = None

    @property
    def first_step(self) -> int:
        return math.ceil(SKIPPED_SHARE * self.steps)

    def largest_deviation(self, curve: Curve) -> Deviation | None:
        """Looks at every step that both curves have, because a run with a wrong setting catches up later."""
        # A loss that is not finite is wrong at any step.
        if broken := [step for step, loss in curve.items() if not math.isfinite(loss)]:
            return Deviation(min(broken), math.nan, self.curve.get(min(broken), math.nan), self)
        deviations = (
            Deviation(step, loss, self.curve[step], self)
            for step, loss in curve.items()
            if step >= self.first_step and math.isfinite(self.curve.get(step, math.nan))
        )
        return max(deviations, key=lambda deviation: abs(deviation.difference), default=None)


def cited_reference(arm: ArmKey) -> Reference | None:
    """A curve is a reference for its own rule only: a rule that ends ahead can be as far behind early on."""
    cited = _toml(FOLDER / "baseline_curve.toml")
    if arm != ArmKey(cited["dataset"], cited["size"], arm.variant, cited["rule"], "off", NO_LABELS):
        return None
    name = f"the curve cited from {cited['source']}"
    return Reference(name, dict(cited["val_loss"]), cited["steps"], mark=cited["mark"])
