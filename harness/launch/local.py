"""This machine as the place where jobs run: one run on each GPU, or else as many as the cores allow."""

import math
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from harness.cost import DoctorRecord, Speed
from harness.data.corpus import Corpus
from harness.errors import InputError
from harness.hardware import RUNS_PER_GPU, usable_cpus, visible_gpus
from harness.launch.inputs import Inputs
from harness.runs.output import Output
from harness.suites.file import Suite
from harness.suites.planned import PlannedRun
from harness.terminal import duration, hours, say
from slurm.executor import Executor, TaskKey
from slurm.local import LocalExecutor, Slot
from slurm.profile import Resources

ASSUMED_CORE_FLOPS = 50e9
LONGEST_CPU_SECONDS = 2 * 86400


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
        return self.doctor_record.speed(planned)

    def executor(self, output: Output, planned_runs: Sequence[PlannedRun], code: Path) -> Executor:
        return LocalExecutor(
            self._slots(planned_runs), partial(_log_of, output), partial(_is_taken, output), say
        )

    def training_request(self, planned: PlannedRun) -> Resources | None:
        return None

    def _slots(self, planned_runs: Sequence[PlannedRun]) -> list[Slot]:
        cpus = usable_cpus()
        if any(planned.execution.device != "cpu" for planned in planned_runs) and self.gpus:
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
        on_cpu = [planned for planned in planned_runs if planned.execution.device == "cpu" or not self.gpus]
        self._refuse_gpu_work(suite, [planned for planned in on_cpu if planned.execution.device != "cpu"])
        if in_bf16 := [planned for planned in on_cpu if planned.spec.train.precision == "bf16"]:
            from harness.training.ranks import open_device, require_precision

            for planned in in_bf16:
                require_precision(planned.spec, open_device("cpu"))

    def _refuse_gpu_work(self, suite: Suite, for_gpu: Sequence[PlannedRun]) -> None:
        """Refuses runs that want a GPU, and that would take this machine's CPU too long."""
        self.require_gpu_if_asked(for_gpu)
        flops = sum(planned.flops_per_step * planned.spec.train.steps for planned in for_gpu)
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

    def get_data(self, inputs: Inputs, planned_runs: Sequence[PlannedRun]) -> list[Corpus]:
        """Tokenises right away, so that bad data is refused before anything is written to the output folder."""
        inputs.prepare(planned_runs)
        return []

    def after_ctrl_c(self, output: Output) -> str:
        return "Stopped. The same command resumes the runs."


def _log_of(output: Output, key: TaskKey) -> Path:
    if key.stage == "train":
        return output.run_with_id(key.name).log
    return output.path / "logs" / f"{key.stage}-{key.name}.txt"


def _is_taken(output: Output, key: TaskKey) -> bool:
    """Whether another command is training this run, here or on SLURM. We take over if that one stops."""
    if key.stage != "train" or (run := output.run_with_id(key.name)).finished:
        return False
    job = output.submissions.recent().get(key)
    return run.is_held() or (job is not None and job.live)
