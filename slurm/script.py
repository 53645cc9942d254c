"""The sbatch script of a job. submitit writes it, and its entry point loads and calls the pickled task."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slurm import secrets
from slurm.job import COMPILER_CACHES
from slurm.profile import Resources, asks_for_gpus, shell_word

# Any shell or launcher between srun and Python inherits the trap, so a signal cannot end it before the task saves.
# The step's id lets the supervisor kill this task alone.
_RANK = (
    'trap "" TERM USR2; echo "$SLURM_STEP_ID" >"$JOB_NOTES/step"; '
    '[[ $JOB_GPUS ]] && export CUDA_VISIBLE_DEVICES=$JOB_GPUS; exec "$@"'
)
# A login shell's values of these suit the login node, not the job.
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


@dataclass(frozen=True)
class Script:
    name: str
    folder: Path
    code: Path  # what the tasks import
    supervisor: Path  # the code that supervises them, which may be newer
    resources: Resources
    dependency: str | None = None

    def _python(self, code: Path) -> str:
        # The path is set after the launcher, so that it holds inside a container. -P keeps the working folder off it.
        path = f'PYTHONPATH={shlex.quote(str(code))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
        return f"{self.resources.launcher} env {path} {shlex.quote(self.resources.python)} -P -u".lstrip()

    def _srun(self) -> list[str]:
        asked = self.resources
        # srun does not inherit --cpus-per-task, and by default it keeps the other ranks running when one crashes.
        # It would inherit a site's --export=NONE, and so lose all that the script has set up.
        srun = [
            "srun",
            "--unbuffered",
            "--kill-on-bad-exit=1",
            "--export=ALL",
            f"--cpus-per-task={asked.cpus}",
        ]
        if asked.tasks_per_job > 1:
            # Each task takes only its own CPUs and GPUs. With --mem=0 the tasks share the job's memory.
            srun += ["--exact", "--mem=0", f"--ntasks={asked.gpus}", f"--ntasks-per-node={asked.gpus}"]
            srun += [f"--{name}={value}" for name, value in asked.gpu_option(asked.gpus).items()]
        if asked.gpus > 1 and asked.gpu_request == "gpus-per-task":
            srun.append("--gpu-bind=none")  # NCCL needs each rank to see the other ranks' GPUs.
        return [*srun, *asked.srun_arguments]

    def _dispatch(self) -> str:
        """The command with which an ending job queues the waiting tasks."""
        extra = self.resources.srun_arguments
        # Where srun itself starts the container, the profile's Python exists only within a step.
        in_container = any(word.startswith("--container") for word in extra)
        srun = (
            ["srun", "--overlap", "--nodes=1", "--ntasks=1", "--export=ALL", *extra] if in_container else []
        )
        module = shlex.join(["-m", "slurm.dispatch", str(self.folder.parent)])
        return f"{shlex.join(srun)} {self._python(self.supervisor)} {module}".lstrip()

    def _command(self) -> str:
        """The supervisor with its settings, then srun, the profile's launcher, and Python."""
        asked = self.resources
        settings = {
            "folder": self.folder,
            "per_job": asked.tasks_per_job,
            "retries": asked.retries,
            "stall_seconds": round(asked.stall_minutes * 60),
            "warning_seconds": asked.warning_seconds,
            "may_requeue": int(asked.requeue),
            "task_gpus": asked.total_ranks,
            "billed_gpus": asked.billed_ranks,
            "dispatch": self._dispatch(),
        }
        srun = shlex.join(["--", *self._srun()])
        if asked.tasks_per_job > 1 and asked.gpu_request == "none":
            # Only the job knows whether SLURM counts its GPUs. If not, the supervisor shares them out.
            srun += f" ${{SLURM_JOB_GPUS:+--gres=gpu:{asked.gpus}}}"
        lines = [
            shlex.join(["exec", "bash", str(self.supervisor / "slurm" / "supervise.sh")]),
            *(f"{name}={shlex.quote(str(value))}" for name, value in settings.items()),
            srun,
            shlex.join(["bash", "-c", _RANK, "rank"]),
            f"{self._python(self.code)} -m submitit.core._submit",
        ]
        return " \\\n  ".join(lines)

    def _memory_option(self) -> dict[str, str]:
        asked = self.resources
        if not asked.memory_gb or {"mem", "mem-per-gpu", "mem-per-cpu"} & set(asked.sbatch_options):
            return {}
        cpus = asked.tasks_per_job * asked.ranks_per_node * asked.cpus
        shares = {"mem": 1, "mem-per-gpu": asked.job_gpus, "mem-per-cpu": cpus}
        name = asked.memory_request if shares[asked.memory_request] else "mem"
        return {name: f"{max(1, round(asked.memory_gb * 1024) // shares[name])}M"}

    def _options(self) -> dict[str, Any]:
        """The profile's own options win, except that its other generic resources join our GPUs."""
        asked, own = self.resources, self.resources.sbatch_options
        gpus = {} if asks_for_gpus(own) else asked.gpu_option(asked.job_gpus)
        options: dict[str, Any] = {
            "requeue" if asked.requeue else "no-requeue": True,
            "kill-on-invalid-dep": "yes",
            "signal": f"B:USR2@{asked.warning_seconds}",
            **self._memory_option(),
            **gpus,
            **own,
        }
        if "gres" in gpus and "gres" in own:
            options["gres"] = f"{gpus['gres']},{own['gres']}"
        return options

    def _setup(self) -> list[str]:
        asked = self.resources
        literal = dict.fromkeys(_THREAD_COUNTS, str(asked.cpus)) | asked.inherited
        # A command inside a sourced file may fail. The failed line is quoted from the copy without secrets.
        stored = shlex.quote(str(self.folder / "submission.sh"))
        return [
            secrets.EXPORTS,
            "exec {BASH_XTRACEFD}>/dev/null  # `set -x` would copy secrets to the log.",
            "trap : USR2",
            f'setup_failed() {{ echo "error: the set-up line failed: $(sed -n "$1p" {stored})" >&2; exit 1; }}',
            "trap '((${#BASH_SOURCE[@]} > 1)) || setup_failed $LINENO' ERR",
            f"unset {' '.join(COMPILER_CACHES)}",
            *(f"export {name}={shlex.quote(value)}" for name, value in literal.items()),
            *(f"export {name}={shell_word(value)}" for name, value in asked.environment.items()),
            *asked.setup,
        ]

    def _parameters(self) -> dict[str, Any]:
        asked = self.resources
        return {
            "job_name": self.name,
            "partition": ",".join(asked.partition) or None,
            "account": asked.account or None,
            "qos": asked.qos or None,
            "constraint": asked.constraint or None,
            "nodes": asked.nodes,
            "ntasks_per_node": asked.tasks_per_job * asked.ranks_per_node,
            "cpus_per_task": asked.cpus,
            "time": asked.time_limit,
            "dependency": self.dependency,
            "array_parallelism": asked.max_jobs or 10**6,
            "wckey": None,  # sites that enforce keys refuse submitit's own
            "stderr_to_stdout": True,
            "use_srun": False,
            "setup": self._setup(),
            "additional_parameters": self._options(),
        }

    def jobs_for(self, tasks: int) -> int:
        return math.ceil(tasks / self.resources.tasks_per_job)

    def text(self, tasks: int = 1) -> str:
        # submitit's own executor cannot show a script, and it needs SLURM's commands, which a container lacks.
        from submitit.slurm.slurm import _make_sbatch_string

        count = self.jobs_for(tasks) if self.jobs_for(tasks) > 1 else None
        return _make_sbatch_string(self._command(), self.folder, map_count=count, **self._parameters())
