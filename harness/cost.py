"""Estimates of GPU-hours and disk space, from the speed that `doctor` measured where there is one."""

import json
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import PositiveFloat

from baselines.rule_info import flops_per_token
from harness import storage
from harness.errors import InputError
from harness.hardware import GPUS, Gpu, identify
from harness.runs.records import Record
from harness.storage import check_format, digest_of
from harness.suites.downstream import BENCHMARKS
from harness.suites.planned import PlannedRun
from slurm.profile import Resources

# Public logs of this model's size show 47% on an A100 and 40% on H100s, whose chip the H200 and GH200 share. We know
# of none for the other GPUs.
ASSUMED_MFU = {"A100": 0.45, "H100": 0.4, "H200": 0.4, "GH200": 0.4}
OTHER_MFU = 0.25
# A Zen 5 trains `laptop`'s medium model nearly twice as fast as this, and older processors are slower.
ASSUMED_CORE_FLOPS = 50e9
# Evaluation runs in float32, and so without tensor cores. This is its assumed share of that lower peak.
ASSUMED_FLOAT32_MFU = 0.5
# GPT-2 tokens in one item with one of its four choices. ARC-Easy's were counted. HellaSwag's are assumed to be
# twice those of its ActivityNet items, which are the short ones.
TOKENS_PER_CHOICE = {"arc_easy": 32, "hellaswag": 86}
CHOICES = 4
# The assumed time that each start of a job takes for imports, loading and compilation.
START_SECONDS = 180
# A speed that `doctor` measured says nothing about a model that is over this many times as large.
LARGEST_EXTRAPOLATION = 10


@dataclass(frozen=True)
class Speed:
    """The speed of one device: as measured, or else an assumed share of a known GPU's peak."""

    gpu: Gpu | None = GPUS["h100"]
    measured_flops: float | None = None
    measured_on: str = ""
    cores: int = 0  # A run on this machine's CPU has this many.

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads what `doctor` saved, or the output of `bench --json`."""
        try:
            saved = json.loads(path.read_bytes())
            check_format(saved["format"], path)
            flops, hardware = float(saved["flops_per_second"]), str(saved["hardware"])
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path} holds no speed: save one with `yuriibench bench --json > FILE`"
            ) from None
        if not flops > 0:
            raise InputError(f"{path}: flops_per_second must be positive")
        return cls.measured(flops, hardware, path)

    @classmethod
    def measured(cls, flops: float, hardware: str, source: Path) -> Self:
        return cls(identify(hardware), flops, f"{hardware} ({source})")

    def on(self, gpu: Gpu | None) -> "Speed":
        """The speed to expect of that GPU. A measurement holds only for the GPU that it was taken on."""
        # A site's `h100` may be an H100 PCIe, for example.
        measured_a_variant = gpu and self.gpu and self.gpu.name.startswith(f"{gpu.name} ")
        return self if gpu in (None, self.gpu) or measured_a_variant else Speed(gpu)

    @property
    def basis(self) -> str:
        if self.cores:
            return f"this machine's CPU, at an assumed {ASSUMED_CORE_FLOPS / 1e9:g} GFLOP/s a core"
        if self.gpu is None or self.measured_flops:
            return f"the speed measured on {self.measured_on}"
        return f"{self.gpu.with_article} at an assumed {_assumed_mfu(self.gpu):.0%} utilisation (MFU)"

    @property
    def flops(self) -> float:
        if known := self.measured_flops or self.cores * ASSUMED_CORE_FLOPS:
            return known
        assert self.gpu is not None
        return _assumed_mfu(self.gpu) * 1e12 * self.gpu.bf16_tflops

    def gpu_hours(self, planned: PlannedRun, from_step: int = 0) -> float:
        """The cost of the remaining steps, with their validations."""
        steps = planned.spec.train.steps - from_step
        return steps * (1 + _validation_overhead(planned)) * planned.flops_per_step / self.flops / 3600

    def evaluation_gpu_hours(self, planned: PlannedRun, limit: int | None) -> float:
        """The cost of scoring the run on every downstream task, at each number of shots."""
        model, tokens = planned.spec.model, 0
        for task, benchmark in BENCHMARKS.items():
            items = benchmark.hub.rows[benchmark.split]
            lengths = (min(model.context, (shots + 1) * TOKENS_PER_CHOICE[task]) for shots in benchmark.shots)
            tokens += min(items, limit or items) * CHOICES * sum(lengths)
        # Only the few tokens of each choice go through the head.
        forward_flops = flops_per_token(model, 0, planned.footprint) / 3
        flops = ASSUMED_FLOAT32_MFU * 1e12 * self.gpu.float32_tflops if self.gpu else self.flops
        return tokens * forward_flops / flops / 3600


def _assumed_mfu(gpu: Gpu) -> float:
    return ASSUMED_MFU.get(gpu.name.split()[0], OTHER_MFU)


def _validation_overhead(planned: PlannedRun) -> float:
    """A validation is only a forward pass, so it takes a third of the work of training on as many tokens."""
    spec = planned.spec
    return spec.eval.tokens / spec.tokens_per_step / 3 / spec.eval.every


def validation_share(planned: PlannedRun) -> float:
    """The share of a run's GPU-hours that goes to validation."""
    return _validation_overhead(planned) / (1 + _validation_overhead(planned))


def requeues(wall_clock_hours: float, resources: Resources) -> int:
    """How often a run of this length reaches the time limit."""
    seconds_per_job = max(60, 60 * resources.time_limit - resources.warning_seconds - START_SECONDS)
    return max(0, math.ceil(3600 * wall_clock_hours / seconds_per_job) - 1)


class _Passed(Record):
    flops_per_second: PositiveFloat
    hardware: str
    parameters: float = math.inf  # Of the largest model.
    passed_on_gpu: str | None = None  # The fingerprint of what passed.


@dataclass(frozen=True)
class DoctorRecord:
    """What a passing `doctor` leaves in the cache for a cluster profile or a workstation."""

    name: str
    # The profile's content. A pass holds only while this and the torch version stay the same.
    setup: str = ""

    @property
    def path(self) -> Path:
        return storage.cache_folder() / "speeds" / f"{self.name}.json"

    def _fingerprint(self, planned: PlannedRun) -> str:
        is_compiled = planned.execution.compile is not False
        return digest_of([self.setup, version("torch"), is_compiled, planned.spec.train.precision])

    def _stored(self) -> _Passed | None:
        return _Passed.read_or_warn(self.path, "`yuriibench doctor` measures the speed again")

    def save(self, largest: PlannedRun, flops: float, hardware: str, on_gpu: bool) -> None:
        size, passed = largest.parameters, self._fingerprint(largest) if on_gpu else None
        stored = _Passed(flops_per_second=flops, hardware=hardware, parameters=size, passed_on_gpu=passed)
        stored.write(self.path)

    def speed(self, planned: PlannedRun) -> Speed:
        if (stored := self._stored()) and planned.parameters <= LARGEST_EXTRAPOLATION * stored.parameters:
            return Speed.measured(stored.flops_per_second, stored.hardware, self.path)
        return Speed()

    def covers(self, planned: PlannedRun) -> bool:
        """Whether `doctor` passed on a GPU with this run's precision and compilation, and a model as large."""
        if (stored := self._stored()) is None:
            return False
        return stored.passed_on_gpu == self._fingerprint(planned) and planned.parameters <= stored.parameters


def _weights(planned: PlannedRun) -> tuple[int, int]:
    """The number of weights in the blocks' matrices, and the number of all others."""
    model = planned.spec.model
    matrices = min(planned.parameters, 12 * model.layers * model.width**2)
    positions = (1 + planned.footprint.tables) * model.context * model.width * (model.positions == "learned")
    return matrices, planned.parameters + positions - matrices


def _kept_bytes(planned: PlannedRun) -> int:
    """A finished run keeps its best and final weights, its metrics, and its trunk if it has one."""
    trunk = _checkpoint_bytes(planned) if planned.spec.trunk_steps else 0
    return 2 * 4 * sum(_weights(planned)) + 120 * planned.spec.train.steps + trunk


def _checkpoint_bytes(planned: PlannedRun) -> int:
    """A checkpoint has weights, best weights and optimiser state."""
    matrices, rest = _weights(planned)
    state = {"muon": matrices + 2 * rest, "adamw": 2 * (matrices + rest), "sgd": matrices + rest}
    return 4 * (2 * (matrices + rest) + state.get(planned.spec.optim.name, state["adamw"]))


def output_bytes(planned_runs: Sequence[PlannedRun], at_once: int) -> int:
    """The most that training these runs takes in the output folder. A run keeps two checkpoints and writes a third."""
    largest = sorted(map(_checkpoint_bytes, planned_runs), reverse=True)[:at_once]
    return sum(map(_kept_bytes, planned_runs)) + 3 * sum(largest)


class Cost(NamedTuple):
    """The GPU-hours that a run has left, and the job that it will run in."""

    hours: float
    request: Resources | None = None


def billed_hours(costs: Iterable[Cost]) -> float:
    """What the site bills for the runs. A whole-node job pays for all its GPUs until its longest run ends."""
    total, groups = 0.0, defaultdict(list)
    for hours, request in costs:
        if request is None:
            total += hours
        else:
            groups[request.tasks_per_job, request.billed_ranks / request.total_ranks].append(hours)
    for (per_job, factor), of_group in groups.items():
        total += factor * sum(sorted(of_group, reverse=True)[::per_job])
    return total


def runs_covered(budget: float, costs: Sequence[Cost]) -> int:
    """How many of the runs, from the first on, the budget pays for."""
    return bisect_right(range(1, len(costs) + 1), budget, key=lambda count: billed_hours(costs[:count]))


def runs_within(budget: float, costs: Sequence[Cost]) -> int:
    """How many of the runs to start together, in their order.

    Runs that start together spend the budget together, so one too many would keep all of them from finishing.
    If not even the first one fits, it starts alone.
    """
    return max(1, runs_covered(budget, costs)) if budget > 0 else 0
