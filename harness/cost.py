"""Estimates of GPU-hours and disk space, from a measured speed where there is one."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Self

from harness import places
from harness.errors import InputError
from harness.storage import check_format, write_json
from harness.suites.planned import PlannedRun

# The makers' dense bf16 peaks. The first name that a device's name contains counts.
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
}
ASSUMED_UTILISATION = 0.25


def peak_flops(hardware: str) -> float | None:
    return next((peak for name, peak in PEAK_FLOPS.items() if name in hardware), None)


@dataclass(frozen=True)
class Speed:
    """Model operations a second on one device."""

    flops: float = ASSUMED_UTILISATION * PEAK_FLOPS["H100"]
    basis: str = f"an H100 at an assumed {ASSUMED_UTILISATION:.0%} utilisation"

    @classmethod
    def read(cls, path: Path) -> Self:
        """From what `doctor` saved, or from the output of `bench --json`."""
        try:
            saved = json.loads(path.read_text())
            check_format(saved["format"], path)
            speed = cls(
                float(saved["flops_per_second"]), f"the speed measured on {saved['hardware']} ({path})"
            )
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path} holds no speed: save one with `yuriibench bench --json > FILE`"
            ) from None
        if not speed.flops > 0:
            raise InputError(f"{path}: flops_per_second must be positive")
        return speed

    @classmethod
    def known_for(cls, cluster: str | None) -> Self:
        return cls.read(_saved_for(cluster)) if cluster and _saved_for(cluster).exists() else cls()

    def gpu_hours(self, planned: PlannedRun, from_step: int = 0) -> float:
        spec = planned.spec
        steps = spec.train.steps - from_step
        # A validation is a forward pass: a third of the work of training on as many tokens.
        validation = spec.eval.tokens / spec.tokens_per_step / 3 / spec.eval.every
        return steps * (1 + validation) * planned.flops_per_step / self.flops / 3600


def _saved_for(cluster: str) -> Path:
    return places.cache() / "speeds" / f"{cluster}.json"


def save_speed(cluster: str, flops: float, hardware: str) -> Path:
    write_json(_saved_for(cluster), {"flops_per_second": flops, "hardware": hardware})
    return _saved_for(cluster)


def _weights(planned: PlannedRun) -> tuple[int, int]:
    """How many are the blocks' matrices, and how many are not."""
    model = planned.spec.model
    matrices = 12 * model.layers * model.width**2
    positions = (1 + planned.footprint.tables) * model.context * model.width * (model.positions == "learned")
    return matrices, planned.parameters + positions - matrices


def _kept_bytes(planned: PlannedRun) -> int:
    """A finished run: its best and final weights, and its metrics."""
    return 2 * 4 * sum(_weights(planned)) + 120 * planned.spec.train.steps


def _checkpoint_bytes(planned: PlannedRun) -> int:
    """Two checkpoints and a third being written, each with weights, best weights and optimiser state."""
    matrices, rest = _weights(planned)
    state = {"muon": matrices + 2 * rest, "adamw": 2 * (matrices + rest), "sgd": matrices + rest}
    return 3 * 4 * (2 * (matrices + rest) + state[planned.spec.optim.name])


def output_bytes(planned_runs: Sequence[PlannedRun], at_once: int) -> int:
    """The most that training these runs takes in the output folder."""
    return sum(map(_kept_bytes, planned_runs)) + sum(
        sorted(map(_checkpoint_bytes, planned_runs), reverse=True)[:at_once]
    )


def runs_within(budget: float, costs: Iterable[float]) -> int:
    """How many of the runs to start together, in their order.

    They draw on the budget at once, so one that does not fit would keep all from finishing. It starts only alone.
    """
    return max(1, sum(total <= budget for total in accumulate(costs))) if budget > 0 else 0
