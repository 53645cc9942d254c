"""The sbatch script of a job. submitit writes it, and its entry point loads and calls the pickled task."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slurm.profile import Resources

# Any shell or launcher between srun and Python inherits this, so a signal cannot end it before the task saves.
_IGNORING_SIGNALS = ("bash", "-c", 'trap "" TERM USR2; exec "$@"', "rank")
_STOP_AT_A_FAILED_LINE = """trap 'echo "error: the set-up line failed: $BASH_COMMAND" >&2; exit 1' ERR"""


@dataclass(frozen=True)
class Script:
    name: str
    folder: Path
    code: Path
    resources: Resources
    dependency: str | None = None

    def _launch(self) -> str:
        """The start of the job's command: the supervisor, srun, the profile's launcher, and Python."""
        asked = self.resources
        supervisor = self.code / "slurm" / "supervise.sh"
        limits = [asked.retries, round(asked.stall_minutes * 60), asked.warning_seconds]
        supervise = ["bash", supervisor, self.folder, *limits]
        # srun does not inherit --cpus-per-task, and by default it keeps the other ranks running when one crashes.
        srun = ["srun", "--unbuffered", "--kill-on-bad-exit=1", f"--cpus-per-task={asked.cpus}"]
        extra = [word for argument in asked.srun for word in shlex.split(argument)]
        outside = shlex.join(map(str, [*supervise, *srun, *extra, *_IGNORING_SIGNALS]))
        # The path is set after the launcher, so that it holds inside a container. -P keeps the working folder off it.
        path = f'PYTHONPATH={shlex.quote(str(self.code))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
        inside = f"env {path} {shlex.quote(asked.python)} -P"
        return " ".join(filter(None, ["exec", outside, asked.launcher, inside]))

    def _parameters(self) -> dict[str, Any]:
        asked = self.resources
        gpus = ":".join(filter(None, ["gpu", asked.gpu_type, str(asked.gpus)]))
        return {
            "job_name": self.name,
            "partition": ",".join(asked.partition) or None,
            "account": asked.account or None,
            "qos": asked.qos or None,
            "constraint": asked.constraint or None,
            "nodes": asked.nodes,
            "ntasks_per_node": asked.ranks_per_node,
            "cpus_per_task": asked.cpus,
            "gres": gpus if asked.gpus else None,
            "mem": f"{round(asked.memory_gb * 1024)}M" if asked.memory_gb else None,
            "time": asked.time_limit,
            "dependency": self.dependency,
            "array_parallelism": asked.max_jobs or 10**6,
            "wckey": None,  # sites that enforce keys refuse submitit's own
            "stderr_to_stdout": True,
            "use_srun": False,
            "setup": ["trap : USR2", _STOP_AT_A_FAILED_LINE, *asked.setup],
            "additional_parameters": {
                "requeue": True,
                "kill-on-invalid-dep": "yes",
                "signal": f"B:USR2@{asked.warning_seconds}",
                **asked.sbatch_options,
            },
        }

    def text(self, tasks: int = 1) -> str:
        # submitit's own executor cannot show a script, and it needs SLURM's commands, which a container lacks.
        from submitit.slurm.slurm import _make_sbatch_string

        folder = shlex.quote(str(self.folder))
        command = f"{self._launch()} -u -m submitit.core._submit {folder}"
        count = tasks if tasks > 1 else None
        return _make_sbatch_string(command, self.folder, map_count=count, **self._parameters())
