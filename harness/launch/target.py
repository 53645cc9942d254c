"""Where the jobs of a command run: `LocalMachine` or a `ClusterProfile`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from harness.cost import DoctorRecord, Speed
from harness.data.corpus import Corpus
from harness.launch.inputs import Inputs
from harness.runs.output import Output
from harness.suites.file import Suite
from harness.suites.planned import PlannedRun
from slurm.executor import Executor
from slurm.profile import Resources


class Target(Protocol):
    @property
    def doctor_record(self) -> DoctorRecord:
        """Where `doctor` saves that it has passed here, and the speed that it measured."""

    def speed(self, planned: PlannedRun) -> Speed:
        """The speed to expect of each device that trains this run."""

    def executor(self, output: Output, planned_runs: Sequence[PlannedRun], code: Path) -> Executor:
        """An executor that suits these runs. Its records go in the output folder, and `code` is today's snapshot."""

    def training_request(self, planned: PlannedRun) -> Resources | None:
        """What the run's job asks of a site, and so what the site bills. None where there is no site."""

    def refuse_impossible(self, suite: Suite, output: Output, planned_runs: Sequence[PlannedRun]) -> None:
        """Raises `InputError` if the runs could never finish here."""

    def runs_at_once(self, runs: int) -> int:
        """An upper bound, for estimates of disk space."""

    def get_data(self, inputs: Inputs, planned_runs: Sequence[PlannedRun]) -> list[Corpus]:
        """Downloads the runs' data, and returns the corpora that a job still has to tokenise."""

    def after_ctrl_c(self, output: Output) -> str:
        """Tells the user what has become of the jobs."""
