"""Submits jobs through submitit, which writes the sbatch script, pickles each task and calls it on each rank.

We put `supervise.sh` in front of its command, and write every file before sbatch is called, because a job may be
queued even if sbatch gives no answer. sbatch reads the script from a pipe, so that its secrets reach no file.
"""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import submitit

from slurm import commands, secrets
from slurm.job import COMPILER_CACHES
from slurm.profile import Resources, asks_for_gpus, shell_word
from slurm.states import SubmissionLog

# Any shell or launcher between srun and Python inherits the trap, so a signal cannot end it before the task saves.
# The step's id lets the supervisor kill this task alone.
_RANK = (
    'trap "" TERM USR2; echo "$SLURM_STEP_ID" >"$JOB_NOTES/step"; '
    '[[ $JOB_GPUS ]] && export CUDA_VISIBLE_DEVICES=$JOB_GPUS; exec "$@"'
)
# A login shell's values of these suit the login node, not the job.
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


class Sbatch(submitit.SlurmExecutor):
    """One call of sbatch, with a new folder in the log. `map_array` makes the call."""

    def __init__(
        self,
        log: SubmissionLog,
        stage: str,
        resources: Resources,
        code: Path = Path(__file__).parent.parent,
        on_end: Sequence[str] = (),
        dependency: str = "",
    ) -> None:
        """The tasks import from `code`. As it ends, each job runs Python with the arguments `on_end`."""
        super().__init__(log.new_folder(stage))
        self.resources, self.code, self.on_end = resources, code, on_end
        self.idle_prefix = log.idle_folder / stage
        self.cluster = resources.cluster
        self.answer: tuple[str, str] | None = None  # See `commands.submit`.
        self.python = self._supervised_python()
        self.update_parameters(
            job_name=self.folder.name.partition("-")[2],
            partition=",".join(resources.partition) or None,
            account=resources.account or None,
            qos=resources.qos or None,
            constraint=resources.constraint or None,
            nodes=resources.nodes,
            ntasks_per_node=resources.tasks_per_job * resources.ranks_per_node,
            cpus_per_task=resources.cpus,
            time=resources.time_limit,
            dependency=dependency or None,
            array_parallelism=resources.max_jobs or 10**6,
            wckey=None,  # Sites that enforce keys refuse submitit's own.
            stderr_to_stdout=True,
            use_srun=False,
            setup=self._setup(),
            additional_parameters=self._options(),
        )

    @classmethod
    def affinity(cls) -> int:
        """submitit looks for srun, which neither `plan` nor a job in a container needs to have."""
        return 2

    def script(self, tasks: int = 1) -> str:
        jobs = self.resources.jobs_for(tasks)
        self.parameters["map_count"] = jobs if jobs > 1 else None
        return self._make_submission_file_text(self._submitit_command_str, uid="")

    def _internal_process_submissions(self, delayed_submissions: list[Any]) -> list[submitit.Job[Any]]:
        """Returns no handles, since they need sacct. The submission log follows the jobs instead."""
        for index, delayed in enumerate(delayed_submissions):
            delayed.dump(self.folder / f"task-{index}.pkl")
        script = self.script(len(delayed_submissions))
        (self.folder / "submission.sh").write_text(script)
        self.answer = commands.submit(script, self.cluster)
        return []

    def _python(self) -> str:
        # The path is set after the launcher, so that it holds inside a container. -P keeps the working folder off it.
        path = f'PYTHONPATH={shlex.quote(str(self.code))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
        return f"{self.resources.launcher} env {path} {shlex.quote(self.resources.python)} -P".lstrip()

    def _srun(self) -> list[str]:
        asked = self.resources
        # srun does not inherit --cpus-per-task, and by default it keeps the other ranks running when one crashes.
        # It would inherit a site's --export=NONE, and so lose all that the script has set up.
        srun = ["srun", "--unbuffered", "--kill-on-bad-exit=1", "--export=ALL"]
        srun += [f"--cpus-per-task={asked.cpus}"]
        if asked.tasks_per_job > 1:
            # Each task takes only its own CPUs and GPUs. With --mem=0 the tasks share the job's memory.
            srun += ["--exact", "--mem=0", f"--ntasks={asked.gpus}", f"--ntasks-per-node={asked.gpus}"]
            srun += [f"--{name}={value}" for name, value in asked.gpu_option(asked.gpus).items()]
        if asked.gpus > 1 and asked.gpu_request == "gpus-per-task":
            srun.append("--gpu-bind=none")  # NCCL needs each rank to see the other ranks' GPUs.
        return [*srun, *asked.srun_arguments]

    def _reconcile(self) -> str:
        """The command with which an ending job queues the missing tasks."""
        extra = self.resources.srun_arguments
        # Where srun itself starts the container, the profile's Python exists only within a step.
        in_container = any(word.startswith("--container") for word in extra)
        srun = shlex.join(["srun", "--overlap", "--nodes=1", "--ntasks=1", "--export=ALL", *extra])
        return f"{srun if in_container else ''} {self._python()} -u {shlex.join(self.on_end)}".lstrip()

    def _supervised_python(self) -> str:
        """The supervisor with its settings, then srun, the profile's launcher, and Python."""
        asked = self.resources
        settings = {
            "per_job": asked.tasks_per_job,
            "retries": asked.retries,
            "stall_seconds": round(asked.stall_minutes * 60),
            "warning_seconds": asked.warning_seconds,
            "may_requeue": int(asked.requeue),
            "task_gpus": asked.total_ranks,
            "billed_gpus": asked.billed_ranks,
            "idle_prefix": self.idle_prefix,
            "reconcile": self._reconcile() if self.on_end else "true",
        }
        srun = shlex.join(["--", *self._srun()])
        if asked.tasks_per_job > 1 and asked.gpu_request == "none":
            # Only the job knows whether SLURM counts its GPUs. If not, the supervisor shares them out.
            srun += f" ${{SLURM_JOB_GPUS:+--gres=gpu:{asked.gpus}}}"
        lines = [
            shlex.join(["exec", "bash", str(self.code / "slurm" / "supervise.sh")]),
            *(f"{name}={shlex.quote(str(value))}" for name, value in settings.items()),
            srun,
            shlex.join(["bash", "-c", _RANK, "rank"]),
            self._python(),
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
        # The profile's Python may exist only after the set-up or in a container, and the submitter's only there.
        masker = shlex.quote(str(self.code / "slurm" / "secrets.py"))
        pythons = (f"{shlex.quote(python)} -I {masker} 2>/dev/null" for python in (sys.executable, "python3"))
        mask = f"{{ {' || '.join(pythons)} || echo 'no Python could mask what the set-up printed'; }}"
        return [
            secrets.EXPORTS,
            "exec {BASH_XTRACEFD}>/dev/null  # `set -x` would copy secrets to the log.",
            "trap : USR2",
            f"held=$(mktemp -p {shlex.quote(str(self.folder))})",
            'exec {job_out}>&1 {job_err}>&2 {setup_out}<"$held" &>>"$held"; rm "$held"',
            "end_setup() { trap - EXIT; exec >&$job_out 2>&$job_err; "
            f"[[ ! -s /dev/fd/$setup_out ]] || {mask} <&$setup_out >&2; exec {{setup_out}}<&-; }}",
            "trap end_setup EXIT",
            "setup_failed() { end_setup; "
            f'echo "error: the set-up line failed: $(sed -n "$1p" {stored})" >&2; exit 1; }}',
            "trap '((${#BASH_SOURCE[@]} > 1)) || setup_failed $LINENO' ERR",
            f"unset {' '.join(COMPILER_CACHES)}",
            *(f"export {name}={shlex.quote(value)}" for name, value in literal.items()),
            *(f"export {name}={shell_word(value)}" for name, value in asked.environment.items()),
            *asked.setup,
            "end_setup",
        ]
