"""A cluster profile as the harness uses it: what each stage asks for, and whether SLURM can give it."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

import slurm
from baselines.rule_info import BUILT_IN_RULES
from harness.cost import DoctorRecord, Speed
from harness.data.corpus import Corpus
from harness.errors import InputError, close_matches, invalid, unknown
from harness.hardware import identify
from harness.launch.inputs import Inputs
from harness.runs.output import Output
from harness.spec import AXES
from harness.storage import read_toml
from harness.suites.file import Suite
from harness.suites.planned import PlannedRun
from harness.terminal import say
from slurm import commands
from slurm.cluster import OWN_CODE, SlurmExecutor
from slurm.executor import Executor
from slurm.profile import GPU_COUNTS, Profile, Resources

BUILT_IN = Path(slurm.__file__).parent / "profiles"
STAGES = ("prepare", "train", "evaluate", "report")
_SELECTORS = (*AXES, "variant", "control", "stage")
# Only training jobs have several ranks. They alone send regular heartbeats, so the others get no watchdog.
_ONE_RANK: Mapping[str, Any] = {"nodes": 1, "ranks": None, "stall_minutes": 0}
# A site may start jobs without the submitter's environment, so the script sets these variables itself.
_FOR_JOBS = re.compile(r"YURIIBENCH_|HF_|WANDB_|NCCL_|GLOO_|XDG_CACHE_HOME$|PYTHONDONTWRITEBYTECODE$")
_FOR_OWN_PYTHON = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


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


def labels_for(stage: str, planned: PlannedRun) -> dict[str, str]:
    """The labels of the stage's job for this run. One job tokenises a whole data set, and one reports all runs."""
    if stage == "prepare":
        return {"dataset": planned.spec.dataset}
    return {} if stage == "report" else planned.labels()


@dataclass(frozen=True)
class ClusterProfile:
    name: str
    origin: str
    profile: Profile

    @classmethod
    def load(cls, name_or_file: str, max_jobs: int | None = None) -> Self:
        built_in = sorted(path.stem for path in BUILT_IN.glob("*.toml"))
        path = (
            BUILT_IN / f"{name_or_file}.toml" if name_or_file in built_in else Path(name_or_file).expanduser()
        )
        if not path.is_file():
            if path.suffix or "/" in name_or_file:
                raise InputError(
                    f"the cluster profile {path} does not exist; examples to copy are in {BUILT_IN}"
                )
            raise unknown("cluster profile", name_or_file, built_in)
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
        if (
            stage == "evaluate"
        ):  # These would count the GPUs of a training run. Without them, srun takes the job's.
            resources = resources.without_srun_options(lambda name: name in {*GPU_COUNTS, "gres"})
        if resources.total_ranks > 1:
            raise InputError(
                f"{self.origin} gives the {stage} stage {resources.total_ranks} ranks, and it takes one"
            )
        return resources if resources.gpus else resources.without_gpu_options()

    def executor(self, output: Output, planned_runs: Sequence[PlannedRun], code: Path) -> Executor:
        return SlurmExecutor(output.submissions, self.resources, code, say)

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

    def get_data(self, inputs: Inputs, planned_runs: Sequence[PlannedRun]) -> list[Corpus]:
        """Only downloads. Tokenising is too heavy for a login node."""
        return inputs.fetch(planned_runs)

    def after_ctrl_c(self, output: Output) -> str:
        return (
            f"Detached: the queued jobs go on. See `yuriibench status {output.shown}`, or stop them with "
            "`cancel`. The same command attaches to them again."
        )

    def refuse_impossible(self, suite: Suite, output: Output, planned_runs: Sequence[PlannedRun]) -> None:
        self.check(planned_runs)
        for stage in (stage for stage in STAGES if suite.downstream.datasets or stage != "evaluate"):
            requests = (self.resources(stage, labels_for(stage, planned)) for planned in planned_runs)
            for resources in {request.model_dump_json(): request for request in requests}.values():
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
        script = output.submissions.script(stage, OWN_CODE, OWN_CODE, resources)
        try:
            commands.dry_run(script.text(), resources.cluster)
        except commands.SlurmError as error:
            local = ' Start it with `slurm/local-slurm.sh up` and `eval "$(slurm/local-slurm.sh env)"`.'
            remedy = local if self.name == "local-slurm" else f" Compare {self.origin} with `sinfo`."
            raise InputError(
                f"SLURM cannot run a {stage} job of {resources.describe()}: {error}.{remedy}"
            ) from None
