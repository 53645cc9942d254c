"""`plan` and `prepare`: what a suite will cost, and the data that it needs. Neither trains anything."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from harness import storage
from harness.cli import options
from harness.cost import Cost, Speed, billed_hours, output_bytes, requeues, runs_covered, validation_share
from harness.data.corpus import Corpus
from harness.data.tokens import SPLITS, TokenFiles
from harness.errors import InputError
from harness.evaluation.plan import EvalPlan, still_to_download
from harness.hardware import GPUS, identify
from harness.launch.inputs import Inputs, TokenCounts
from harness.launch.machines import STAGES, ClusterProfile, LocalMachine, Machines
from harness.launch.reconcile import on_end
from harness.launch.stored_runs import reusable
from harness.runs import trunks
from harness.runs.output import Output
from harness.runs.scores import is_scorable, unscored_tasks
from harness.runs.snapshot import source_digest
from harness.runs.status import FINISHED, statuses
from harness.runs.superseded import why_another_id
from harness.storage import bytes_under, readable_size
from harness.suites.downstream import Downstream
from harness.suites.planned import PlannedRun, once_each
from harness.terminal import count, duration, escape_controls, hours, notice, print_json, print_table
from paper_tables.table import Table, grouped, tally
from slurm.profile import Resources


def _speeds(
    machines: Machines, speed_file: Path | None, gpu_name: str | None
) -> Callable[[PlannedRun], Speed]:
    """Each run's speed is that of --speed or --gpu, or else what is known of the cluster or machine."""
    if speed_file and gpu_name:
        raise InputError("--speed gives a measured speed and --gpu an assumed one: pass only one of them")
    if speed_file:
        measured = Speed.read(speed_file)
        return lambda _: measured
    if gpu_name is None:
        return machines.speed
    if (gpu := identify(gpu_name)) is None:
        known = f"The known ones are {', '.join(GPUS)}. For another, `yuriibench doctor` measures the speed."
        raise InputError(f"unknown GPU {gpu_name!r} in --gpu. {known}")
    return lambda planned: machines.doctor_record.speed(planned).on(gpu)


Tensors = list[dict[str, Any]]


@dataclass
class PricedRun:
    planned: PlannedRun
    speed: Speed
    data: TokenCounts
    resources: Resources | None  # None without a cluster.
    action: Literal["new", "resume", "done", "reuse"] = "new"
    why_new: str = ""
    from_step: int = 0  # A new run may start from a shorter one's trunk.
    hours_left: float = 0.0
    evaluation_hours: float = 0.0
    within_budget: bool | None = None  # None without a budget.

    @property
    def wall_clock_hours(self) -> float:
        """What is left of training, without time in the queue, if the ranks share the work perfectly."""
        return self.hours_left / (self.resources.total_ranks if self.resources else 1)

    @property
    def requeues(self) -> int:
        return requeues(self.wall_clock_hours, self.resources) if self.resources else 0

    def as_json(self, tensors: Tensors | None) -> dict[str, Any]:
        planned, optional = self.planned, {"within_budget": self.within_budget, "tensors": tensors}
        return {
            "id": planned.id,
            **planned.axes(),
            "steps": planned.spec.train.steps,
            "tokens": planned.spec.tokens,
            "flops": planned.flops,
            "epochs": self.data.epochs(planned.spec),
            "epochs_estimated": self.data.is_estimate,
            "non_positional_parameters": planned.parameters,
            "gpu_hours": self.speed.gpu_hours(planned),
            "remaining_gpu_hours": self.hours_left,
            "validation_gpu_hours": validation_share(planned) * self.speed.gpu_hours(planned),
            "evaluation_gpu_hours": self.evaluation_hours,
            "wall_clock_hours": self.wall_clock_hours,
            "requeues": self.requeues,
            "speed": self.speed.basis,
            "action": self.action,
            "from_step": self.from_step,
            "why_new": self.why_new,
        } | {key: value for key, value in optional.items() if value is not None}

    def as_row(self) -> dict[str, str]:
        planned, epochs = self.planned, self.data.epochs(self.planned.spec)
        mark = "about " if self.data.is_estimate else ""
        return {
            "run": planned.title,
            "parameters": count(planned.parameters),
            "steps": f"{planned.spec.train.steps:,}",
            "tokens": count(planned.spec.tokens),
            "epochs": "unknown" if epochs is None else f"{mark}{epochs:,.2f}",
            "GPU-hours left": "" if self.speed.cores else hours(self.hours_left),
            "wall clock": duration(3600 * self.wall_clock_hours),
            **({"requeues": str(self.requeues)} if self.resources else {}),
            "": self.action
            + f", from step {self.from_step:,}" * bool(self.from_step)
            + (", over budget" if self.within_budget is False else ""),
        }


def _priced(
    planned_runs: Sequence[PlannedRun],
    inputs: Inputs,
    output: Output,
    others: Sequence[Output],
    downstream: Downstream,
    machines: Machines,
    speed_of: Callable[[PlannedRun], Speed],
) -> Iterator[PricedRun]:
    elsewhere, unchecked = reusable(output, planned_runs, others), 0
    earlier = {planned.row_key: planned for folder in [*others, output] for planned in folder.planned_runs()}
    found = statuses(output, planned_runs, {})
    to_train = (one for one in found if one.state not in FINISHED and one.planned.id not in elsewhere)
    starts = trunks.starts(output, to_train, elsewhere.values())
    for status in found:
        planned, run = status.planned, elsewhere.get(status.planned.id, output.run(status.planned))
        request = machines.training_request(planned)
        priced = PricedRun(planned, speed_of(planned), inputs.token_counts(planned), request)
        if status.state in FINISHED or planned.id in elsewhere:
            priced.action = "done" if status.state in FINISHED else "reuse"
        else:
            priced.action = "resume" if status.step else "new"
            priced.from_step = starts[planned.id].step
            priced.hours_left = priced.speed.gpu_hours(planned, priced.from_step)
        if priced.action != "new":
            unchecked += source_digest() not in run.known_code()
        elif planned.row_key in earlier:
            priced.why_new = why_another_id(earlier[planned.row_key], planned)
        is_scored = planned.spec.dataset in downstream.datasets and not planned.is_trial
        if is_scored and unscored_tasks(run, downstream) and (is_scorable(run) or not run.finished):
            priced.evaluation_hours = priced.speed.evaluation_gpu_hours(planned, downstream.limit)
        yield priced
    if unchecked:
        check = "`reproduce` will refuse them unless the installed code computes the same"
        notice(f"{unchecked} stored run(s) were trained by code with another source digest. {check}")


def _totals(runs: Sequence[PricedRun], cluster: ClusterProfile | None) -> dict[str, Any]:
    billed = billed_hours(Cost(run.hours_left, run.resources) for run in runs if run.hours_left)
    evaluations = (
        Cost(run.evaluation_hours, cluster.resources("evaluate", run.planned.labels()) if cluster else None)
        for run in runs
    )
    return {
        "remaining_gpu_hours": billed,
        "idle_gpu_hours": max(0.0, round(billed - sum(run.hours_left for run in runs), 9)),
        "validation_gpu_hours": sum(validation_share(run.planned) * run.hours_left for run in runs),
        "evaluation_gpu_hours": billed_hours(evaluations),
        "speed": " and ".join(dict.fromkeys(run.speed.basis for run in runs)),
    }


def _storage(
    inputs: Inputs, output: Output, todo: Sequence[PlannedRun], at_once: int
) -> Iterator[dict[str, Any]]:
    def entry(what: str, path: Path, peak: float, download: float = 0) -> dict[str, Any]:
        return {"what": what, "path": str(path), "peak_bytes": round(peak), "download_bytes": round(download)}

    corpora = inputs.distinct(todo)
    for corpus in corpora:
        if download := corpus.download():
            yield entry(f"{corpus.name} download", download.folder, download.size, download.missing)
        if corpus.origin.startswith("hf://") and corpus.on_hub is None:
            notice(f"the size of {corpus.name} is unknown until `prepare` or `reproduce` has asked the hub")
        size = bytes_under(corpus.folder) if corpus.ready else corpus.estimated_bytes()
        yield entry(f"{corpus.name} tokens", corpus.folder, size)
    if any(corpus.data_settings.tokenizer != "bytes" for corpus in corpora):
        folder, size = storage.cache_folder() / "gpt2", 1.5e6
        yield entry("GPT-2 tokenizer", folder, size, 0 if folder.exists() or inputs.data.gpt2 else size)
    yield entry("runs and report", output.path, bytes_under(output.path) + output_bytes(todo, at_once))


def _layout(
    cluster: ClusterProfile, output: Output, planned_runs: Sequence[PlannedRun], evaluated: Sequence[str]
) -> list[dict[str, Any]]:
    layout, code = [], output.path / "code" / "SNAPSHOT"
    for stage in STAGES:
        wanted = [run for run in planned_runs if stage != "evaluate" or run.spec.dataset in evaluated]
        for asked, tasks in cluster.requests(stage, wanted):
            script = cluster.script(output, stage, asked, tasks, code=code, on_end=on_end(output))
            layout.append(
                {"stage": stage, "jobs": asked.jobs_for(tasks), "each": asked.describe(), "script": script}
            )
    return layout


def _print_cost(
    runs: Sequence[PricedRun], awaited: int, totals: dict[str, Any], budget: float | None, at_once: int
) -> None:
    table = Table.of("", [run.as_row() for run in runs])
    print_table(table.header, table.rows)
    actions = tally(run.action for run in runs)
    later = f"; {awaited} more follow the sweeps" if awaited else ""
    left, evaluation = totals["remaining_gpu_hours"], totals["evaluation_gpu_hours"]
    if all(run.speed.cores for run in runs):
        cost = f"About {duration(3600 * (left + evaluation) / at_once)} to go, {at_once} at once on {totals['speed']}."
    else:
        cost = f"About {hours(left)} GPU-hours to go, on {totals['speed']}.\n"
        cost += f"Validation takes {hours(totals['validation_gpu_hours'])} of those."
        cost += f" Downstream evaluation takes about {hours(evaluation)} more." if evaluation else ""
    print(f"\n{len(runs)} runs ({actions}){later}. {cost}")
    if idle := totals["idle_gpu_hours"]:
        print(f"Whole nodes are billed, so {hours(idle)} of the hours to go are for GPUs that idle.")
    if budget is not None:
        over = sum(not run.within_budget for run in runs)
        print(f"A budget of {budget:g} GPU-hours covers {len(runs) - over} of these {len(runs)} runs.")
    for reason, number in Counter(run.why_new for run in runs if run.why_new).items():
        print(f"{number} run(s) get a new id, as their settings changed: {reason}")


def _print_storage(storage: Sequence[dict[str, Any]], downloads: Sequence[str]) -> None:
    rows = []
    for entry in storage:
        download = readable_size(entry["download_bytes"]) if entry["download_bytes"] else ""
        rows.append([entry["what"], readable_size(entry["peak_bytes"]), download, entry["path"]])
    print_table(["what", "peak", "to download", "path"], rows, "Disk")
    if downloads:
        print(f"Still to download for evaluation: {', '.join(downloads)}")


def _print_layout(layout: Sequence[dict[str, Any]]) -> None:
    header = ["stage", "jobs", "each"]
    print_table(header, ([group[key] for key in header] for group in layout), "Jobs")
    for group in (group for group in layout if group["stage"] == "train"):
        print(f"\nThe sbatch script of {group['jobs']} training job(s):\n\n{group['script']}")


def _print_tensors(runs: Sequence[PlannedRun], tensors: Mapping[str, Tensors]) -> None:
    for first, *others in grouped(runs, lambda planned: repr(tensors[planned.spec.arm_digest])).values():
        rows = [
            [name, " × ".join(map(str, shape)) or "scalar", group, optimiser, f"{lr:.3g}", f"{decay:g}"]
            for name, shape, group, optimiser, lr, decay in map(dict.values, tensors[first.spec.arm_digest])
        ]
        title = f"Tensors of {first.title}" + (f", and of {len(others)} more run(s)" if others else "")
        print_table(["tensor", "shape", "group", "optimiser", "peak lr", "weight decay"], rows, title)


def plan(
    suite: options.SuiteName = "quick",
    out: options.Out = None,
    only: options.OnlyOption = None,
    settings: options.Set = None,
    seeds: options.Seeds = None,
    data: options.Data = None,
    plugin: options.Plugins = None,
    cluster: options.Cluster = None,
    jobs: options.JobCount = None,
    reuse: options.Reuse = None,
    speed: Annotated[Path | None, Option(metavar="FILE", help="Saved output of `bench --json`.")] = None,
    gpu: Annotated[
        str | None, Option(metavar="NAME", help="Price this GPU.  [default: the profile's, or this machine]")
    ] = None,
    max_gpu_hours: Annotated[
        float | None, Option(min=0, metavar="H", help="Say which runs this budget covers.")
    ] = None,
    explain: Annotated[bool, Option("--explain", help="List how each tensor is trained.")] = False,
    as_json: options.Json = False,
) -> None:
    grid = options.grid_of(suite, only, settings, seeds, data, plugin)
    others = [Output.existing(folder) for folder in reuse or ()]
    profile = ClusterProfile.load(cluster, jobs) if cluster else None
    machines = profile or LocalMachine(jobs)
    speed_of = _speeds(machines, speed, gpu)
    output, downstream = options.output_of(out, grid, others), grid.suite.downstream
    expansion, inputs = grid.expand(output.final_loss), Inputs(grid.data, output)
    if profile:
        profile.check(expansion.planned_runs)
    # The runs that wait for a sweep have only provisional settings. They count in the totals alone.
    listed, awaited = once_each(expansion.planned_runs), len(expansion.awaited)
    every = [*listed, *expansion.awaited]
    priced = list(_priced(every, inputs, output, others, downstream, machines, speed_of))
    runs, totals = priced[: len(listed)], _totals(priced, profile)
    if max_gpu_hours is not None:
        # A run is within the budget if that covers it and all the runs that train before it.
        costs = [Cost(run.hours_left, run.resources) for run in runs]
        covered = runs_covered(output.gpu_hours_left(max_gpu_hours), costs)
        for index, run in enumerate(runs):
            run.within_budget = not run.hours_left or index < covered
    if profile and not gpu:
        guessed = {profile.gpu_type(run.planned) for run in runs if not run.speed.measured_flops}
        for name in sorted(name for name in guessed if name and not identify(name)):
            notice(
                f"the profile's gpu_type {name!r} is none that we know, so these hours are for {Speed().basis}: "
                "name your GPU with --gpu, or measure it with `yuriibench doctor`"
            )
    inputs.tell_about_size(every)
    todo = [run.planned for run in priced if run.hours_left]
    disk = list(_storage(inputs, output, todo, machines.runs_at_once(len(todo))))
    layout = _layout(profile, output, todo or listed, downstream.datasets) if profile else []
    evaluates = any(planned.spec.dataset in downstream.datasets for planned in listed)
    downloads = still_to_download(downstream, grid.data) if evaluates else []
    # All seeds of an arm have the same tensors.
    specs = {planned.spec.arm_digest: planned.spec for planned in listed if explain}
    tensors = {arm: grid.registry.tensors(spec) for arm, spec in specs.items()}
    if as_json:
        described = [run.as_json(tensors[run.planned.spec.arm_digest] if explain else None) for run in runs]
        found = {"runs": described, "awaiting_sweeps": awaited}
        print_json({**found, **totals, "storage": disk, "layout": layout})
        return
    _print_cost(runs, awaited, totals, max_gpu_hours, max(1, machines.runs_at_once(len(todo))))
    _print_storage(disk, downloads)
    if layout:
        _print_layout(layout)
    if explain:
        by_arm = {run.row_key.arm: run for run in listed}
        # A sweep's trials differ only in a few values, so one stands for the others until its arm's own runs are known.
        _print_tensors([run for run in listed if run is by_arm[run.row_key.arm] or not run.is_trial], tensors)


def _describe(corpus: Corpus) -> None:
    files = TokenFiles(corpus.folder)
    files.verify()
    counts = f"{files.count('train'):,} training and {files.count('validation'):,} validation tokens"
    print(escape_controls(f"{corpus.name}: {counts}, digest {files.digest}, in {corpus.folder}"))
    if files.overlap:
        print(f"{corpus.name}: {files.overlap}")
    names, documents = dict(files.manifest.files), files.documents()
    if "validation" not in files.manifest.rows:
        share = corpus.data_settings.validation_share
        names["validation"] = f"{100 * share:g}% held out of the training files"
    rows = (
        (split, f"{documents[split]:,}", f"{files.count(split):,}", names.get(split, "")) for split in SPLITS
    )
    print_table(("Split", "Documents", "Tokens", "Files"), rows)


def prepare(
    suite: options.SuiteName = "quick",
    out: options.Out = None,
    only: options.OnlyOption = None,
    settings: options.Set = None,
    data: options.Data = None,
    plugin: options.Plugins = None,
    download_only: Annotated[bool, Option("--download-only", help="Leave tokenising to a job.")] = False,
    jobs: Annotated[int | None, Option(min=1, metavar="N", help="Threads.  [default: all cores]")] = None,
) -> None:
    grid = options.grid_of(suite, only, settings, None, data, plugin)
    output = options.output_of(out, grid)
    planned_runs = grid.expand().planned_runs
    inputs = Inputs(grid.data, output, shown_files=None)
    if download_only:
        inputs.fetch(planned_runs)
    else:
        inputs.prepare(planned_runs, jobs)
        inputs.check(planned_runs, output)
    EvalPlan.fetch(grid.suite.downstream, grid.data, output, planned_runs)
    for corpus in (corpus for corpus in inputs.distinct(planned_runs) if corpus.ready):
        _describe(corpus)
    if download_only:
        print(f"The downloads are in {storage.cache_folder()}")
