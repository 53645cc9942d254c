"""Cluster profiles: what each job asks of SLURM, read from a short TOML file."""

import math
import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

# sbatch options that the submission itself must control, with the key that a user wants instead, if any.
RESERVED = {
    "array": "max_jobs",
    "cpus-per-task": "cpus",
    "nodes": "nodes",
    "ntasks": "gpus",
    "ntasks-per-node": "gpus",
    "signal": "warning_seconds",
    "time": "time_limit",
    **dict.fromkeys(("dependency", "error", "job-name", "no-requeue", "open-mode", "output")),
}


def _minutes(limit: object) -> object:
    """Reads SLURM's forms of a time: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not isinstance(limit, str):
        return limit
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit.strip())
    if not match:
        raise ValueError(f'{limit!r} is not a time: give minutes, "HH:MM:SS" or "D-HH:MM:SS"')
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(match[1] or 0) * 1440 + math.ceil(seconds / 60)


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


Lines = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Choices = Annotated[tuple[str, ...], BeforeValidator(lambda v: [str(x) for x in _listed(v)])]


class Resources(BaseModel):
    """One job's request. `docs/cluster.md` explains each key."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    partition: Lines = ()
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    nodes: PositiveInt = 1
    gpus: NonNegativeInt = 1  # on each node
    gpu_type: str | None = None
    ranks: PositiveInt | None = None  # on each node, for jobs without GPUs
    cpus: PositiveInt = 4  # for each rank
    memory_gb: PositiveFloat | None = None  # on each node
    time_limit: Annotated[PositiveInt, BeforeValidator(_minutes)] = 240
    warning_seconds: Annotated[int, Field(gt=0, lt=65536)] = 180
    stall_minutes: NonNegativeFloat = 30
    retries: NonNegativeInt = 3
    max_jobs: PositiveInt | None = None
    setup: Lines = ()
    launcher: str = ""
    python: str = sys.executable
    sbatch: dict[str, str | int | bool] = {}
    srun: Lines = ()

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.gpus and self.ranks not in (None, self.gpus):
            raise ValueError(f"each of the {self.gpus} GPUs of a node gets one rank: remove `ranks`")
        # SLURM may send the warning up to a minute early.
        if self.time_limit * 60 <= self.warning_seconds + 60:
            raise ValueError(
                f"a time_limit of {self.time_limit} min leaves no time to work before the warning that comes "
                f"{self.warning_seconds} s ahead of it: raise time_limit or lower warning_seconds"
            )
        for option in map(_option_name, self.sbatch):
            if option in RESERVED:
                remedy = f"use `{RESERVED[option]}`" if RESERVED[option] else "remove it"
                raise ValueError(f"the sbatch option `{option}` is set by the submission itself: {remedy}")
        return self

    @property
    def ranks_per_node(self) -> int:
        return self.gpus or self.ranks or 1

    @property
    def total_ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def sbatch_options(self) -> dict[str, str | int | bool]:
        return {_option_name(key): value for key, value in self.sbatch.items() if value is not False}

    def describe(self) -> str:
        workers = f"{self.gpus} GPU(s)" if self.gpus else f"{self.ranks_per_node} rank(s) without a GPU"
        where = ",".join(self.partition) or "the default partition"
        return f"{self.nodes} node(s) × {workers} × {self.cpus} CPU(s), {self.time_limit} min, on {where}"


def _option_name(key: str) -> str:
    return key.lstrip("-").replace("_", "-")


class Override(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    when: dict[str, Choices]
    sbatch: dict[str, str | int | bool] = {}

    @property
    def values(self) -> dict[str, Any]:
        return self.model_dump(exclude={"when"})

    def applies_to(self, labels: Mapping[str, str]) -> bool:
        return all(labels.get(name) in wanted for name, wanted in self.when.items())


class Profile(Resources):
    """The default request, with overrides for the tasks whose labels match."""

    override: tuple[Override, ...] = ()

    def resources(self, labels: Mapping[str, str], stage_needs: Mapping[str, Any] | None = None) -> Resources:
        """Applies, in this order: overrides that name no stage, `stage_needs`, and overrides that name one."""
        values = self.model_dump(exclude={"override"})
        matching = [override for override in self.override if override.applies_to(labels)]
        layers = [
            *(override.values for override in matching if "stage" not in override.when),
            stage_needs,
            *(override.values for override in matching if "stage" in override.when),
        ]
        for layer in filter(None, layers):
            values |= {**layer, "sbatch": values["sbatch"] | layer.get("sbatch", {})}
        return Resources.model_validate(values)
