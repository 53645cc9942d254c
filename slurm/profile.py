"""Cluster profiles: what each job asks of SLURM, read from a short TOML file."""

import math
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from slurm import secrets

# sbatch options that the submission itself must control, with the key that a user wants instead, if any.
RESERVED = {
    "array": "max_jobs",
    "cpus-per-gpu": "cpus",
    "cpus-per-task": "cpus",
    "no-requeue": "requeue = false",
    "nodes": "nodes",
    "ntasks": "gpus",
    "ntasks-per-node": "gpus",
    "signal": "warning_seconds",
    "time": "time_limit",
    **dict.fromkeys(("dependency", "error", "job-name", "open-mode", "output")),
}
GPU_COUNTS = frozenset({"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task"})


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


def shell_word(value: str) -> str:
    """Quotes a value so that the job's shell expands `~`, `$NAME`, `${…}` and `$(…)` in it, and nothing else."""
    value = re.sub(r"^~(?=/|$)", "$HOME", value)
    if "$" not in value:
        return shlex.quote(value)
    # Within double quotes these need a backslash. The user's own `\$` has one already.
    special = r'\\(?!\$)|["`]|(?<!\\)\$(?![A-Za-z_{(])|(?<=\$)\$'
    return '"' + re.sub(special, r"\\\g<0>", value) + '"'


Count = Annotated[int, Field(ge=0)]
Lines = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Choices = Annotated[tuple[str, ...], BeforeValidator(lambda v: [str(x) for x in _listed(v)])]


class Resources(BaseModel):
    """One job's request. `docs/cluster.md` explains each key."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    cluster: str = ""
    partition: Lines = ()
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    nodes: PositiveInt = 1
    gpus: Count = 1  # on each node
    gpu_type: str | None = None
    gpu_request: Literal["gres", "gpus-per-node", "gpus", "gpus-per-task", "none"] = "gres"
    node_gpus: Count = 0  # where a job with GPUs gets a whole node, how many that node has
    ranks: PositiveInt | None = None  # on each node, for jobs without GPUs
    cpus: PositiveInt = 4  # for each rank
    memory_gb: PositiveFloat | None = None  # on each node
    memory_request: Literal["mem", "mem-per-gpu", "mem-per-cpu"] = "mem"
    time_limit: Annotated[PositiveInt, BeforeValidator(_minutes)] = 240
    warning_seconds: Annotated[int, Field(gt=0, lt=65536)] = 180
    stall_minutes: float = Field(default=30, ge=0)
    retries: Count = 3
    requeue: bool = True
    max_jobs: PositiveInt | None = None
    # A job queues its successor before it ends, which takes room for two.
    submit_limit: Annotated[int, Field(ge=2)] | None = None
    poll_seconds: PositiveFloat = 60
    environment: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = {}
    # The submitter's variables that jobs need. This is no key of a profile's file.
    inherited: dict[str, str] = {}
    setup: Lines = ()
    launcher: str = ""
    python: str = sys.executable
    sbatch: dict[str, str | int | bool] = {}
    srun: Lines = ()

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.gpus and self.ranks not in (None, self.gpus):
            raise ValueError(f"each of the {self.gpus} GPUs of a node gets one rank: remove `ranks`")
        if 0 < self.node_gpus < self.gpus:
            raise ValueError(
                f"a run cannot have {self.gpus} GPUs on a node with node_gpus = {self.node_gpus}"
            )
        if self.cluster == "all":
            raise ValueError("jobs on `all` clusters could not be found again: name the clusters")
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
        options = {"sbatch": [f"--{name}={value}" for name, value in self.sbatch.items()], "srun": self.srun}
        for key, words in options.items():
            if secrets.redacted(text := " ".join(words)) != text:
                raise ValueError(f"other users can read `{key}` options: move the secret to `environment`")
        return self

    @property
    def ranks_per_node(self) -> int:
        return self.gpus or self.ranks or 1

    @property
    def total_ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def job_gpus(self) -> int:
        """How many GPUs the job asks for on each node."""
        return (self.node_gpus or self.gpus) if self.gpus else 0

    @property
    def billed_ranks(self) -> int:
        """What an hour of the job costs. A rank without a GPU counts as one, as it does for a budget."""
        return self.nodes * (self.job_gpus or self.ranks_per_node)

    @property
    def tasks_per_job(self) -> int:
        return self.job_gpus // self.gpus if self.gpus and self.nodes == 1 else 1

    def jobs_for(self, tasks: int) -> int:
        return math.ceil(tasks / self.tasks_per_job)

    @property
    def sbatch_options(self) -> dict[str, str | int | bool]:
        return {_option_name(key): value for key, value in self.sbatch.items() if value is not False}

    @property
    def srun_arguments(self) -> list[str]:
        return [word for argument in self.srun for word in shlex.split(argument)]

    def gpu_option(self, per_node: int) -> dict[str, str]:
        """The option that asks for this many GPUs on each node, in the form that the site wants."""
        if not per_node or self.gpu_request == "none":
            return {}
        count = {"gpus": per_node * self.nodes, "gpus-per-task": 1}.get(self.gpu_request, per_node)
        parts = ["gpu" if self.gpu_request == "gres" else None, self.gpu_type, str(count)]
        option: dict[str, str] = {self.gpu_request: ":".join(filter(None, parts))}
        # A total alone may be spread unevenly over the nodes.
        if self.gpu_request == "gpus" and self.nodes > 1:
            option["gpus-per-node"] = ":".join(filter(None, [self.gpu_type, str(per_node)]))
        return option

    def without_gpu_options(self) -> Self:
        """Sites refuse options such as --mem-per-gpu in a job that has no GPU."""
        sbatch = {name: value for name, value in self.sbatch_options.items() if not _is_about_gpus(name)}
        if others := [part for part in _gres_parts(self.sbatch_options) if not part.startswith("gpu")]:
            sbatch["gres"] = ",".join(others)
        return self.model_copy(update={"sbatch": sbatch}).without_srun_options(_is_about_gpus)

    def without_srun_options(self, is_unwanted: Callable[[str], bool]) -> Self:
        srun, is_kept = [], True
        for word in self.srun_arguments:
            if word.startswith("-"):  # Any other word is the value of the option before it.
                is_kept = not is_unwanted(_option_name(word.partition("=")[0]))
            if is_kept:
                srun.append(shlex.quote(word))
        return self.model_copy(update={"srun": tuple(srun)})

    def describe(self) -> str:
        workers = f"{self.job_gpus} GPU(s)" if self.gpus else f"{self.ranks_per_node} rank(s) without a GPU"
        where = ",".join(self.partition) or "the default partition"
        packed = f", for up to {self.tasks_per_job} tasks" if self.tasks_per_job > 1 else ""
        return f"{self.nodes} node(s) × {workers} × {self.cpus} CPU(s), {self.time_limit} min, on {where}{packed}"


def _option_name(key: str) -> str:
    name = key.lstrip("-").replace("_", "-")
    return {"G": "gpus", "M": "clusters", "cluster": "clusters"}.get(name, name)


def _is_about_gpus(option: str) -> bool:
    return "gpu" in option or option.startswith(("gres", "tres-", "G"))


def _gres_parts(options: Mapping[str, object]) -> list[str]:
    return [part for part in str(options.get("gres", "")).split(",") if part]


def asks_for_gpus(options: Mapping[str, object]) -> bool:
    return bool(GPU_COUNTS & set(options)) or any(part.startswith("gpu") for part in _gres_parts(options))


def _options_as_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Turns sbatch options that say what a key of ours says into that key, so that each stage can adapt it."""
    options = {_option_name(key): value for key, value in values["sbatch"].items()}
    keys: dict[str, Any] = {}
    if cluster := options.pop("clusters", None):
        keys["cluster"] = str(cluster)
    if "requeue" in options:
        keys["requeue"] = options.pop("requeue")
    per_node = values["node_gpus"] or values["gpus"]
    counts = {
        "gres": per_node,
        "gpus-per-node": per_node,
        "gpus-per-task": 1,
        "gpus": per_node * values["nodes"],
    }
    for name, count in counts.items():
        parts = str(options.get(name, "")).split(",")
        pattern = re.compile(rf"{'gpu:' if name == 'gres' else ''}(?:([^:]+):)?{count}")
        if values["gpus"] and (same := next(filter(None, map(pattern.fullmatch, parts)), None)):
            keys |= {"gpu_request": name, "gpu_type": same[1] or values["gpu_type"]}
            options[name] = ",".join(part for part in parts if part != same[0]) or False
    return values | keys | {"sbatch": options}


def _without_secrets(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A profile's or an override's keys, with placeholders for the shell text that might hold a secret."""
    found = dict(keys)
    for table, quote in (("inherited", shlex.quote), ("environment", shell_word)):
        if table in keys:
            found[table] = {
                name: value if secrets.is_harmless(name, value) else secrets.hidden(quote(value))
                for name, value in keys[table].items()
            }
    if "setup" in keys:
        lines = (line for text in _listed(keys["setup"]) for line in str(text).split("\n"))
        found["setup"] = list(map(secrets.hidden_line, lines))
    # A job quotes the launcher again, so it comes from its variable and not through a placeholder.
    launcher = keys.get("launcher", "")
    variables = re.findall(r"\b([A-Z]\w*)=(\S*)", launcher)
    if secrets.redacted(launcher) != launcher or not all(secrets.is_harmless(*pair) for pair in variables):
        found["launcher"] = f"""bash -c "${secrets.keep(launcher)}"' "$@"' launcher"""
    return found


class Override(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    when: dict[str, Choices]
    environment: dict[str, str] = {}
    sbatch: dict[str, str | int | bool] = {}

    @property
    def names_a_cluster(self) -> bool:
        return "cluster" in self.values or "clusters" in map(_option_name, self.sbatch)

    @property
    def values(self) -> dict[str, Any]:
        return self.model_dump(exclude={"when"})

    def applies_to(self, labels: Mapping[str, str]) -> bool:
        return all(labels.get(name) in wanted for name, wanted in self.when.items())


class Profile(Resources):
    """The default request, with overrides for the tasks whose labels match."""

    override: tuple[Override, ...] = ()

    def without_secrets(self) -> Self:
        """The profile as it may be stored and printed. It works in this process, and in the jobs that follow."""
        keys = _without_secrets(self.model_dump())
        return self.model_validate(keys | {"override": list(map(_without_secrets, keys["override"]))})

    def resources(self, labels: Mapping[str, str], stage_needs: Mapping[str, Any] | None = None) -> Resources:
        """Applies, in this order: overrides that name no stage, `stage_needs`, and overrides that name one."""
        matching = [override for override in self.override if override.applies_to(labels)]
        layers = [
            *(override.values for override in matching if "stage" not in override.when),
            stage_needs or {},
            *(override.values for override in matching if "stage" in override.when),
        ]
        values = _options_as_keys(self.model_dump(exclude={"override"}))
        for layer in layers:
            tables = {name: values[name] | layer.get(name, {}) for name in ("sbatch", "environment")}
            values = _options_as_keys({**values, **layer, **tables})
        return Resources.model_validate(values)
