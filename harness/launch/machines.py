"""Where jobs run: on this machine, or on the cluster that a profile describes."""

import math
import os
import re
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

import slurm
from baselines.rule_info import BUILT_IN_RULES
from harness.cost import ASSUMED_CORE_FLOPS, DoctorRecord, Speed
from harness.errors import InputError, close_matches, invalid, unknown
from harness.hardware import RUNS_PER_GPU, identify, usable_cpus, visible_gpus
from harness.runs.output import Output
from harness.spec import AXES
from harness.storage import locate, read_toml
from harness.suites.file import Suite
from harness.suites.planned import PlannedRun
from harness.terminal import duration, hours, say
from slurm import commands
from slurm.executor import Executor, TaskKey
from slurm.local import LocalExecutor, Slot
from slurm.profile import GPU_COUNTS, Profile, Resources

LONGEST_CPU_SECONDS = 2 * 86400
BUILT_IN = Path(slurm.__file__).parent / "profiles"
STAGES = ("prepare", "train", "evaluate", "report")
_SELECTORS = (*AXES, "variant", "control", "stage")
# Only training jobs have several ranks. They alone send regular heartbeats, so the others get no watchdog.
_ONE_RANK: Mapping[str, Any] = {"nodes": 1, "ranks": None, "stall_minutes": 0}
# A site may start jobs without the submitter's environment, so the script sets these variables itself.
_FOR_JOBS = re.compile(r"YURIIBENCH_|HF_|WANDB_|NCCL_|GLOO_|XDG_CACHE_HOME$|PYTHONDONTWRITEBYTECODE$")
_FOR_OWN_PYTHON = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


@dataclass(frozen=True)
class LocalMachine:
    jobs: int | None = None

    @cached_property
    def gpus(self) -> list[dict[str, str]]:
        return visible_gpus()

    @property
    def doctor_record(self) -> DoctorRecord:
        return DoctorRecord(f"host@{socket.gethostname()}")

    def speed(self, planned: PlannedRun) -> Speed:
        """A run that is too long for this CPU is priced on a GPU, since `reproduce` will ask for one."""
        known = self.doctor_record.speed(planned)
        fits_cpu = planned.flops < ASSUMED_CORE_FLOPS * LONGEST_CPU_SECONDS and not known.measured_flops
        device = planned.execution.device or ("cpu" if fits_cpu and not self.has_gpu_driver else "cuda")
        return Speed(None, cores=planned.execution.threads or 1) if device == "cpu" else known

    @cached_property
    def has_gpu_driver(self) -> bool:
        """Unlike `gpus`, this takes no time, as it does not ask torch."""
        return any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))

    def has_gpu(self, stage: str, planned: PlannedRun) -> bool:
        return planned.execution.device != "cpu" and bool(self.gpus)

    def executor(self, output: Output, runs: Callable[[], Sequence[PlannedRun]]) -> Executor:
        """`runs` gives the runs that the next tasks are for."""

        def log_of(key: TaskKey) -> Path:
            if key.stage == "train":
                return output.run_with_id(key.name).log
            return output.path / "logs" / f"{key.stage}-{key.name}.txt"

        def is_taken(key: TaskKey) -> bool:
            """Whether another command is training this run, here or on SLURM. We take over if that one stops."""
            if key.stage != "train" or (run := output.run_with_id(key.name)).finished:
                return False
            job = output.submissions.recent().get(key)
            return run.is_held() or (job is not None and job.live)

        return LocalExecutor(lambda: self._slots(runs()), log_of, is_taken, say)

    def training_request(self, planned: PlannedRun) -> Resources | None:
        """What a site would bill for the run."""
        return None

    def _slots(self, planned_runs: Sequence[PlannedRun]) -> list[Slot]:
        cpus = usable_cpus()
        if any(self.has_gpu("train", planned) for planned in planned_runs):
            count = self.jobs or len(self.gpus)
            sharing = {RUNS_PER_GPU: str(math.ceil(count / len(self.gpus)))}
            gpus = (self.gpus[index % len(self.gpus)] for index in range(count))
            return [Slot(max(1, cpus // count), gpu | sharing) for gpu in gpus]
        threads = max(planned.execution.threads or 1 for planned in planned_runs)
        count = min(len(planned_runs), self.jobs or max(1, cpus // threads))
        return [Slot(max(1, cpus // count))] * count

    def require_gpu_if_asked(self, planned_runs: Sequence[PlannedRun]) -> None:
        if any(planned.execution.device == "cuda" for planned in planned_runs) and not self.gpus:
            raise InputError(
                "exec.device is cuda, but torch finds no GPU here: use --cluster, or another device"
            )

    def refuse_impossible(self, suite: Suite, output: Output, planned_runs: Sequence[PlannedRun]) -> None:
        on_cpu = [planned for planned in planned_runs if not self.has_gpu("train", planned)]
        self._refuse_gpu_work(suite, [planned for planned in on_cpu if planned.execution.device != "cpu"])
        if in_bf16 := [planned for planned in on_cpu if planned.spec.train.precision == "bf16"]:
            from harness.training.ranks import open_device, require_precision

            for planned in in_bf16:
                require_precision(planned.spec, open_device("cpu"))

    def _refuse_gpu_work(self, suite: Suite, for_gpu: Sequence[PlannedRun]) -> None:
        """Refuses runs that want a GPU, and that would take this machine's CPU too long."""
        self.require_gpu_if_asked(for_gpu)
        flops = sum(planned.flops for planned in for_gpu)
        seconds = flops / ASSUMED_CORE_FLOPS / usable_cpus()
        if seconds > LONGEST_CPU_SECONDS:
            gpu_hours = hours(sum(map(Speed().gpu_hours, for_gpu)))
            raise InputError(
                f"{len(for_gpu)} runs of {suite.name} would cost about {gpu_hours} GPU-hours on "
                f"{Speed().basis}, or {duration(seconds)} on this machine, which has no GPU. "
                "Submit them with --cluster PROFILE, or run the grid in miniature with `yuriibench reproduce "
                "laptop`. To train here all the same, add --set exec.device=cpu."
            )

    def runs_at_once(self, runs: int) -> int:
        return min(runs, self.jobs or min(8, usable_cpus()))


def _from_environment(profile: Profile) -> Profile:
    """Adds what the submitter's variables say, where the profile does not."""
    is_own_python = profile.python == sys.executable and not profile.launcher
    inherited = {
        name: value
        for name, value in sorted(os.environ.items())
        if (_FOR_JOBS.match(name) and name.isidentifier()) or (is_own_python and name in _FOR_OWN_PYTHON)
    }
    cluster = profile.cluster or os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS", "")
    if not cluster and any(override.names_a_cluster for override in profile.override):
        cluster = commands.own_cluster()  # Otherwise a job would follow its dependencies to their cluster.
    return profile.model_copy(update={"inherited": inherited, "cluster": cluster})


@dataclass(frozen=True)
class ClusterProfile:
    name: str
    origin: str
    profile: Profile

    @classmethod
    def load(cls, name_or_file: str, max_jobs: int | None = None) -> Self:
        built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}
        path = locate("cluster profile", name_or_file, built_in, hint=f"; examples to copy are in {BUILT_IN}")
        limit = {"max_jobs": max_jobs} if max_jobs else {}
        if not (keys := read_toml(path)):
            raise InputError(
                f"the cluster profile {path} is empty: restore it, or write `gpus = 1` in it to take the defaults"
            )
        try:
            cluster = cls(path.stem, str(path), _from_environment(Profile.model_validate(keys | limit)))
        except ValidationError as error:
            raise invalid(error, str(path), Profile.model_fields) from None
        cluster._check_overrides()
        return replace(cluster, profile=cluster.profile.without_secrets())

    def _check_overrides(self) -> None:
        """Applies each override to a job that it selects, so that a fault shows even if no run matches yet."""
        where = f"a `when` of {self.origin}"
        for override in self.profile.override:
            for axis in override.when:
                if axis not in _SELECTORS:
                    raise unknown("axis", axis, _SELECTORS, where)
            labels = {axis: values[0] for axis, values in override.when.items() if values}
            for stage in override.when.get("stage", ["train"]):
                if stage not in STAGES:
                    raise unknown("stage", stage, STAGES, where)
                self.resources(stage, labels)

    def resources(self, stage: str, labels: Mapping[str, str] | None = None) -> Resources:
        labels = {**(labels or {}), "stage": stage}
        key = stage, *(override.applies_to(labels) for override in self.profile.override)
        if key not in self._resources:
            self._resources[key] = self._stage_resources(stage, labels)
        return self._resources[key]

    @cached_property
    def _resources(self) -> dict[object, Resources]:
        """A suite may have thousands of runs, and they match the overrides in only a few ways."""
        return {}

    def _stage_resources(self, stage: str, labels: Mapping[str, str]) -> Resources:
        needs = {
            "train": {},
            "evaluate": {**_ONE_RANK, "gpus": min(1, self.profile.gpus)},
            "prepare": {**_ONE_RANK, "gpus": 0, "cpus": self.profile.cpus * self.profile.ranks_per_node},
            "report": {**_ONE_RANK, "gpus": 0},
        }
        try:
            resources = self.profile.resources(labels, needs[stage])
        except ValidationError as error:
            raise invalid(error, f"an [[override]] of {self.origin}", Resources.model_fields) from None
        if stage == "train":
            return resources
        if stage == "evaluate" and resources.gpus > 1:  # Each evaluation takes one of the job's GPUs.
            resources = resources.model_copy(update={"gpus": 1, "node_gpus": resources.job_gpus})
        if stage == "evaluate":  # These count a training run's GPUs. Without them, srun takes the job's.
            resources = resources.without_srun_options(lambda name: name in {*GPU_COUNTS, "gres"})
        if resources.total_ranks > 1:
            raise InputError(
                f"{self.origin} gives the {stage} stage {resources.total_ranks} ranks, and it takes one"
            )
        return resources if resources.gpus else resources.without_gpu_options()

    def requests(self, stage: str, planned_runs: Iterable[PlannedRun]) -> list[tuple[Resources, int]]:
        """What the stage's tasks ask for, each with their number. One task tokenises a data set, and one reports."""
        labels = [planned.labels() for planned in planned_runs]
        if stage in ("prepare", "report"):
            datasets = dict.fromkeys(each["dataset"] for each in labels)
            labels = [{"dataset": name} for name in datasets] if stage == "prepare" else [{}]
        asked = [self.resources(stage, each) for each in labels]
        counts = Counter(resources.model_dump_json() for resources in asked)
        return [(Resources.model_validate_json(text), count) for text, count in counts.items()]

    @staticmethod
    def script(output: Output, stage: str, asked: Resources, tasks: int = 1, **job: Any) -> str:
        """The sbatch script of such a request. A machine without a cluster need not have submitit."""
        from slurm.script import Sbatch

        return Sbatch(output.submissions, stage, asked, **job).script(tasks)

    def has_gpu(self, stage: str, planned: PlannedRun) -> bool:
        return planned.execution.device != "cpu" and self.resources(stage, planned.labels()).gpus > 0

    def training_request(self, planned: PlannedRun) -> Resources | None:
        return self.resources("train", planned.labels())

    @cached_property
    def doctor_record(self) -> DoctorRecord:
        # --jobs changes max_jobs, and each shell has its own variables. Neither calls for another `doctor`.
        setup = self.profile.model_dump_json(exclude={"max_jobs", "environment", "inherited"})
        return DoctorRecord(self.name, setup)

    def gpu_type(self, planned: PlannedRun) -> str | None:
        resources = self.resources("train", planned.labels())
        return resources.gpu_type if resources.gpus else None

    def speed(self, planned: PlannedRun) -> Speed:
        return self.doctor_record.speed(planned).on(identify(self.gpu_type(planned) or ""))

    def runs_at_once(self, runs: int) -> int:
        return min(runs, (self.profile.max_jobs or runs) * self.profile.tasks_per_job)

    def refuse_impossible(self, suite: Suite, output: Output, planned_runs: Sequence[PlannedRun]) -> None:
        self.check(planned_runs)
        for stage in (stage for stage in STAGES if suite.downstream.datasets or stage != "evaluate"):
            for resources, _ in self.requests(stage, planned_runs):
                self._dry_run(output, stage, resources)

    def check(self, planned_runs: Sequence[PlannedRun]) -> None:
        """Finds the faults that need no SLURM to be seen."""
        for planned in planned_runs:
            ranks = self.resources("train", planned.labels()).total_ranks
            if ranks > planned.spec.train.batch_size:
                raise InputError(
                    f"{self.origin} asks for {ranks} ranks, more than the {planned.spec.train.batch_size} "
                    f"sequences in a batch of {planned.title}: lower nodes or gpus"
                )
        # A profile may name values of other suites, so only one that is close to a value in use counts as a typo.
        for override in self.profile.override:
            for axis in {"dataset", "size", "rule", "teleport"} & set(override.when):
                in_use = {planned.labels()[axis] for planned in planned_runs}
                for value in set(override.when[axis]) - in_use - {*BUILT_IN_RULES, "off", "on"}:
                    if close_matches(value, in_use, similarity=0.8):
                        raise unknown(axis, value, sorted(in_use), f"a `when` of {self.origin}")

    def _dry_run(self, output: Output, stage: str, resources: Resources) -> None:
        """Asks SLURM whether such a job could ever run. Nothing is queued."""
        script = self.script(output, stage, resources)
        try:
            commands.dry_run(script, resources.cluster)
        except commands.SlurmError as error:
            local = ' Start it with `slurm/local-slurm.sh up` and `eval "$(slurm/local-slurm.sh env)"`.'
            remedy = local if self.name == "local-slurm" else f" Compare {self.origin} with `sinfo`."
            raise InputError(
                f"SLURM cannot run a {stage} job of {resources.describe()}: {error}.{remedy}"
            ) from None


Machines = LocalMachine | ClusterProfile
