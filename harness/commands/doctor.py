"""`doctor`: rehearses a suite's largest run through the real profile, in one short job."""

import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import places
from harness.cost import save_speed
from harness.data.corpus import EMBEDDED, Corpus
from harness.data.preparation import prepare
from harness.errors import InputError
from harness.launch.profile import ClusterProfile
from harness.launch.rehearsal import REMEDIES, finding, python_version, rehearse
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.snapshot import take_snapshot
from harness.spec import DataSettings, RunSpec
from harness.suites.grid import Grid
from harness.suites.planned import PlannedRun
from harness.terminal import count, say
from slurm.cluster import SlurmExecutor
from slurm.executor import Executor, Outcome, Task, TaskKey

STEPS = 6
MINUTES = 20
KEY = TaskKey("doctor", "rehearsal")


def _shortened(planned: PlannedRun) -> PlannedRun:
    stored = planned.spec.model_dump()
    stored["train"]["steps"] = STEPS
    stored["eval"] = {"every": STEPS, "tokens": planned.spec.tokens_per_step}
    return replace(planned, spec=RunSpec.model_validate(stored))


def _submit(cluster: ClusterProfile, grid: Grid, output: Output, planned: PlannedRun) -> Executor:
    asked = cluster.resources("train", planned.labels())
    short = {"time_limit": min(asked.time_limit, MINUTES), "warning_seconds": min(asked.warning_seconds, 60)}
    # The embedded corpus's bytes are tokens of any vocabulary, and need no download.
    corpus = replace(Corpus.locate(EMBEDDED, DataSettings(tokenizer="bytes")), folder=output.path / "tokens")
    output.add([planned])
    places.cache().mkdir(parents=True, exist_ok=True)
    training = {
        "folder": str(output.run(planned).path),
        "tokens": str(prepare(corpus).folder),
        "options": planned.options(has_gpu=bool(asked.gpus)),
        "budget": None,
    }
    (output.path / "findings").mkdir()
    call = partial(
        rehearse, out=str(output.path), cache=str(places.cache()), python=python_version(), training=training
    )
    task = Task(KEY, call, take_snapshot(output.path / "code", grid.registry.sources))
    resources = asked.model_copy(update=short | {"retries": 0})
    executor = SlurmExecutor(output.submissions, lambda *_: resources, say=say)
    say(f"Rehearsing {planned.title}: {asked.describe()}")
    executor.submit([task])
    return executor


def _show_findings(folder: Path, job: Outcome) -> bool:
    for check, remedy in REMEDIES.items():
        passed, failed = (finding(folder, check).with_suffix(end) for end in (".passed", ".failed"))
        if passed.exists() and not failed.exists():
            print(f"ok      {check}: {passed.read_text()}")
            continue
        cause = failed.read_text() if failed.exists() else job.cause or "the job was ended"
        print(
            f"FAILED  {check}: {cause}\n        remedy: {remedy}\n        log: {job.log or 'none was written'}"
        )
        return False
    return True


def _keep_speed(cluster: ClusterProfile, planned: PlannedRun, run: RunFolder) -> None:
    last, rate = run.attempts()[-1], run.metric_lines()[-1]["tokens_per_second"]
    flops = rate * planned.flops_per_step / planned.spec.tokens_per_step / last.ranks
    micro = last.execution["micro_batch_size"]
    print(f"\n{count(rate)} tokens a second on {last.ranks} × {last.hardware}, in micro-batches of {micro}.")
    try:
        print(f"`plan --cluster` now uses this speed, from {save_speed(cluster.name, flops, last.hardware)}")
    except OSError as error:
        print(f"The speed could not be saved for `plan`: {error}")


def doctor(cluster: ClusterProfile, grid: Grid, out: Path) -> int:
    planned_runs = grid.expand().planned_runs
    cluster.check(planned_runs)
    try:
        cluster.rehearse_all(Output(out), planned_runs, evaluates=bool(grid.suite.downstream.datasets))
    except InputError as error:
        print(f"FAILED  profile: {error}")
        return 1
    print("ok      profile: SLURM accepts every stage's request", flush=True)
    out.mkdir(parents=True, exist_ok=True)
    output = Output(Path(tempfile.mkdtemp(prefix=f"{cluster.name}-", dir=out)))
    planned = _shortened(max(planned_runs, key=lambda planned: (planned.parameters, planned.flops_per_step)))
    executor = _submit(cluster, grid, output, planned)
    try:
        job = executor.wait([KEY])[KEY]
    except KeyboardInterrupt:
        executor.cancel()
        raise
    run = output.run(planned)
    shutil.rmtree(run.checkpoints, ignore_errors=True)
    if not _show_findings(output.path, job):
        return 1
    _keep_speed(cluster, planned, run)
    return 0
