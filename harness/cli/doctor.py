"""`doctor`: runs the checks of `harness.doctor` in one short job, and prints what they find."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument

from harness import storage
from harness.cli import FAILED, options
from harness.cost import Speed
from harness.data.corpus import EMBEDDED, Corpus
from harness.data.preparation import prepare
from harness.doctor import CHECKS, Finding, Rehearsal, python_version, rehearse
from harness.errors import InputError
from harness.hardware import identify, mfu
from harness.launch.machines import ClusterProfile, LocalMachine, Machines
from harness.runs.folder import RunFolder
from harness.runs.metrics import finite
from harness.runs.output import Output
from harness.runs.snapshot import take_snapshot
from harness.spec import DataSettings, RunSpec
from harness.storage import FORMAT, readable_size
from harness.suites.grid import MAIN_PAIR, Grid
from harness.suites.planned import PlannedRun, once_each
from harness.terminal import count, hours, print_json, say
from paper_tables.names import RIVALS
from paper_tables.table import grouped
from slurm.advice import advice
from slurm.executor import Executor, Outcome, Task, TaskKey
from slurm.locks import locked

STEPS = 6
MINUTES = 30
# A CPU would take hours for the paper's batch, so each rank gets at most about this many tokens a step.
CPU_TOKENS_PER_RANK = 2048
KEY = TaskKey("doctor", "rehearsal")
TRAINING_MODULES = ("torch", "numpy", "pydantic", "safetensors")
# On a cluster, tokenising and the report run in jobs too.
OTHER_MODULES = ("tiktoken", "datasets", "pandas", "scipy", "matplotlib")


def _shortened(planned: PlannedRun, on_gpu: bool, ranks: int) -> PlannedRun:
    stored = planned.spec.model_dump()
    train, context = stored["train"], planned.spec.model.context
    train["steps"] = STEPS
    if not on_gpu:
        train["batch_size"] = min(train["batch_size"], ranks * max(2, CPU_TOKENS_PER_RANK // context))
    stored["eval"] = {"every": STEPS // 2, "tokens": train["batch_size"] * context}
    execution = planned.execution.model_copy(update={"wandb_project": None})
    return replace(planned, spec=RunSpec.model_validate(stored), execution=execution)


def _largest(planned_runs: Sequence[PlannedRun]) -> PlannedRun:
    return max(planned_runs, key=lambda run: (run.parameters, run.flops_per_step, run.spec.teleport == "on"))


def _runs_for_gradients(grid: Grid, planned_runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """A run at each size for the baseline, Nesterov, the rivals, and each rule that the user has written or named."""
    wanted = {*MAIN_PAIR, _largest(planned_runs).spec.rule, *grid.selection.only.get("rule", ())}
    runs = (run for run in planned_runs if run.spec.rule in (*wanted, *RIVALS) or run.spec.rule_code)
    return list(map(_largest, grouped(runs, lambda run: (run.spec.size, run.spec.rule)).values()))


class Report:
    """Prints each finding once, in the order of the checks, and collects them for --json."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self.write = write
        self.findings: dict[str, Finding] = {}
        self.numbers: dict[str, Any] = {}

    @property
    def passed(self) -> bool:
        return all(finding.status != "failed" for finding in self.findings.values())

    def add(self, name: str, finding: Finding, remedy: str = "", log: Path | None = None) -> None:
        self.findings[name] = finding
        label = "FAILED" if finding.status == "failed" else finding.status
        self.write(f"{label:7} {name}: {finding.summary}")
        if remedy and finding.status != "ok":
            self.write(f"        remedy: {remedy}\n        log: {log or 'none was written'}")

    def show_progress(self, rehearsal: Rehearsal) -> None:
        """Shows a passed check only once the next one has ended, because another rank could still fail it."""
        for check, following in pairwise(CHECKS):
            finding = rehearsal.finding(check.name)
            if not finding or finding.status != "ok" or not rehearsal.finding(following.name):
                return
            if check.name not in self.findings:
                self.add(check.name, finding)

    def show_rest(self, rehearsal: Rehearsal, ended: Outcome) -> None:
        """If the job died, the first check without a finding is the one that failed."""
        died = Finding(ended.cause or "the job was ended", "failed")
        for check in CHECKS:
            if self.passed and check.name not in self.findings:
                self.add(check.name, rehearsal.finding(check.name) or died, check.remedy, ended.log)

    def as_json(self) -> dict[str, Any]:
        checks = [{"name": name, **asdict(finding)} for name, finding in self.findings.items()]
        return {"format": FORMAT, "passed": self.passed, "checks": finite(checks), **self.numbers}


def _executor(target: Machines, output: Output, largest: PlannedRun) -> Executor:
    if isinstance(target, LocalMachine):
        return target.executor(output, lambda: [largest])
    from slurm.cluster import SlurmExecutor

    asked = target.resources("train", largest.labels())
    short = {"time_limit": min(asked.time_limit, MINUTES), "warning_seconds": min(asked.warning_seconds, 60)}
    asked = asked.model_copy(update=short | {"retries": 0})
    return SlurmExecutor(output.submissions, lambda *_: asked, say=say)


def _run_job(executor: Callable[[], Executor], rehearsal: Rehearsal, code: Path, report: Report) -> None:
    def attempt() -> Outcome:
        task = Task(KEY, partial(rehearse, rehearsal=rehearsal), code)
        return executor().run(lambda _: [task], partial(report.show_progress, rehearsal))[KEY]

    try:
        outcome = attempt()
        # The job stops once on purpose. SLURM requeues it, and on this machine we start it again ourselves.
        attempts = RunFolder(rehearsal.paused).attempts()
        if outcome.kind == "interrupted" and [attempt.job for attempt in attempts] == ["local"]:
            outcome = attempt()
    except KeyboardInterrupt:
        Output(rehearsal.folder).submissions.cancel()
        raise
    finally:
        for run in (rehearsal.undisturbed, rehearsal.paused):
            shutil.rmtree(RunFolder(run).checkpoints, ignore_errors=True)
    report.show_rest(rehearsal, outcome)


def _report_speed(report: Report, run: PlannedRun, suite: str, planned_runs: Sequence[PlannedRun]) -> None:
    measured = report.findings["largest model"].numbers
    hardware, ranks, seconds = measured["hardware"], measured["ranks"], measured["step_seconds"]
    flops = run.flops_per_step / seconds / ranks
    speed = Speed(identify(hardware), flops)
    report.numbers = numbers = {
        "run": run.title,
        "hardware": hardware,
        "tokens_per_second": run.spec.tokens_per_step / seconds,
        "flops_per_second": flops,
        "mfu": mfu(flops, hardware),
        "peak_bytes": report.findings["requeue"].numbers["peak_bytes"],
        "suite_gpu_hours": sum(map(speed.gpu_hours, planned_runs)),
    }
    unknown_peak = f"{flops / 1e9:,.0f} GFLOP/s each (MFU needs a known GPU)"
    share = f"{numbers['mfu']:.1%} MFU" if numbers["mfu"] else unknown_peak
    report.write(
        f"\n{count(round(numbers['tokens_per_second']))} tokens a second on {ranks} × {hardware}: "
        f"{share}, and {readable_size(numbers['peak_bytes'])} of peak memory on rank 0."
    )
    report.write(
        f"At that speed the {len(planned_runs)} runs of {suite} cost about "
        f"{hours(numbers['suite_gpu_hours'])} {'GPU' if measured['device'] == 'cuda' else 'rank'}-hours."
    )


def _site_finding(cluster: ClusterProfile, planned_runs: Sequence[PlannedRun]) -> Finding:
    requests = cluster.requests("train", planned_runs)
    if found := dict.fromkeys(sentence for request, _ in requests for sentence in advice(request)):
        return Finding("\n          ".join(found), "warning")
    return Finding("nothing that SLURM shows of its configuration calls for another key in the profile")


def _rehearse(target: Machines, grid: Grid, out: Path, report: Report) -> None:
    expansion = grid.expand()
    planned_runs, on_cluster = expansion.planned_runs, isinstance(target, ClusterProfile)
    if isinstance(target, ClusterProfile):
        target.check(planned_runs)
        try:
            target.refuse_impossible(grid.suite, Output(out), planned_runs)
        except InputError as error:
            report.add("profile", Finding(str(error), "failed"))
            return
        report.add("profile", Finding("SLURM accepts every stage's request"))
        report.add("site", _site_finding(target, planned_runs))
    else:
        target.require_gpu_if_asked(planned_runs)

    out.mkdir(parents=True, exist_ok=True)
    output = Output(Path(tempfile.mkdtemp(prefix=f"{target.doctor_record.name}-", dir=out)))
    paused, largest = Output(output.path / "paused"), _largest(planned_runs)
    code = take_snapshot(output.path / "code", grid.registry.sources)
    asked, has_gpu = target.training_request(largest), target.has_gpu("train", largest)
    ranks = asked.total_ranks if asked else 1
    on_gpu = largest.options(has_gpu)["device"] == "cuda"
    run = _shortened(largest, on_gpu, ranks)
    output.add([run])
    paused.add([run])
    # The embedded corpus's bytes are tokens of any vocabulary, and need no download.
    corpus = replace(Corpus.locate(EMBEDDED, DataSettings(tokenizer="bytes")), folder=output.path / "tokens")
    storage.cache_folder().mkdir(parents=True, exist_ok=True)
    checked = (_shortened(one, on_gpu, ranks) for one in _runs_for_gradients(grid, planned_runs))
    rehearsal = Rehearsal(
        folder=output.path,
        cache=storage.cache_folder(),
        python=python_version(),
        modules=TRAINING_MODULES + (OTHER_MODULES if on_cluster else ()),
        tokens=prepare(corpus).folder,
        options=run.options(has_gpu),
        parameters=run.parameters,
        specs=[one.spec.model_dump() for one in checked],
        undisturbed=output.run(run).path,
        paused=paused.run(run).path,
        submission=(asked.cluster, ClusterProfile.script(output, "train", asked)) if asked else None,
    )
    say(f"Rehearsing {run.title} in {output.path}")
    with locked(rehearsal.lock):
        _run_job(partial(_executor, target, output, largest), rehearsal, code, report)
    if report.passed:
        _report_speed(report, run, grid.suite.name, [*once_each(planned_runs), *expansion.awaited])
    # `plan` without a cluster prices GPUs, so a workstation's CPU is not worth remembering.
    if on_cluster or on_gpu:
        _remember(target, report, run, on_gpu)


def _remember(target: Machines, report: Report, run: PlannedRun, on_gpu: bool) -> None:
    record = target.doctor_record
    try:
        if report.passed:
            record.save(run, report.numbers["flops_per_second"], report.numbers["hardware"], on_gpu)
            report.write(f"`plan` now uses this speed, from {record.path}")
        else:
            record.path.unlink(missing_ok=True)
    except OSError as error:
        report.write(f"The result could not be saved for `plan` and `reproduce`: {error}")


def doctor(
    suite: Annotated[str | None, Argument(help="[default: published with GPUs, quick without]")] = None,
    cluster: options.Cluster = None,
    out: options.Out = None,
    only: options.OnlyOption = None,
    settings: options.Set = None,
    plugin: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    target = ClusterProfile.load(cluster) if cluster else LocalMachine(jobs=1)
    if suite is None:
        has_gpus = target.profile.gpus if isinstance(target, ClusterProfile) else target.gpus
        suite = "published" if has_gpus else "quick"
    grid = options.grid_of(suite, only, settings, None, None, plugin)
    report = Report(say if as_json else partial(print, flush=True))
    _rehearse(target, grid, out or storage.results_folder() / "doctor", report)
    if as_json:
        print_json(report.as_json())
    raise typer.Exit(0 if report.passed else FAILED)
