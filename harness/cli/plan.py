"""`plan` and `prepare`: what a suite will cost, and the data that it needs. Neither trains anything."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from typer import Option

from harness import storage
from harness.cli.options import (
    Cluster,
    Data,
    JobCount,
    Json,
    OnlyOption,
    Out,
    Plugins,
    Reuse,
    Seeds,
    Set,
    SuiteName,
    grid_of,
    output_of,
)
from harness.cost import Cost, Speed, billed_hours, output_bytes, requeues, runs_covered, validation_share
from harness.data.corpus import Corpus
from harness.data.tokens import SPLITS, TokenFiles
from harness.errors import InputError
from harness.evaluation.plan import EvalPlan, still_to_download
from harness.hardware import GPUS, Gpu, identify
from harness.launch.inputs import Inputs, TokenCounts
from harness.launch.local import LocalMachine
from harness.launch.profile import STAGES, ClusterProfile, labels_for
from harness.launch.target import Target
from harness.runs.folder import RunFolder
from harness.runs.output import Output, why_another_id
from harness.runs.reuse import reusable
from harness.runs.scores import is_scorable, unscored_tasks
from harness.runs.status import FINISHED, statuses
from harness.storage import bytes_under, readable_size
from harness.suites.downstream import Downstream
from harness.suites.grid import Grid
from harness.suites.planned import PlannedRun, once_each
from harness.terminal import count, duration, escape_controls, hours, notice, print_json, print_table
from slurm.profile import Resources


@dataclass(frozen=True)
class Pricing:
    """Chooses each run's speed: that of --speed or --gpu, or else what is known of the cluster or machine."""

    target: Target
    measured: Speed | None = None
    gpu: Gpu | None = None

    @classmethod
    def from_options(
        cls, cluster: ClusterProfile | None, jobs: int | None, speed_file: Path | None, gpu_name: str | None
    ) -> Self:
        if speed_file and gpu_name:
            raise InputError("--speed gives a measured speed and --gpu an assumed one: pass only one of them")
        gpu = identify(gpu_name or "")
        if gpu_name is not None and gpu is None:
            known = (
                f"The known ones are {', '.join(GPUS)}. For another, `yuriibench doctor` measures the speed."
            )
            raise InputError(f"unknown GPU {gpu_name!r} in --gpu. {known}")
        return cls(cluster or LocalMachine(jobs), Speed.read(speed_file) if speed_file else None, gpu)

    @property
    def cluster(self) -> ClusterProfile | None:
        return self.target if isinstance(self.target, ClusterProfile) else None

    def speed(self, planned: PlannedRun) -> Speed:
        if self.gpu:
            return self.target.doctor_record.speed(planned).on(self.gpu)
        return self.measured or self.target.speed(planned)

    def unknown_gpu_types(self, planned_runs: Sequence[PlannedRun]) -> list[str]:
        """The profile's GPU types for which the hours are only a guess."""
        if self.cluster is None or self.gpu:
            return []
        guessed = (planned for planned in planned_runs if not self.speed(planned).measured_flops)
        return sorted({name for name in map(self.cluster.gpu_type, guessed) if name and not identify(name)})


@dataclass(frozen=True)
class PricedRun:
    planned: PlannedRun
    action: str  # new, resume, done or reuse
    why_new: str
    speed: Speed
    hours_left: float
    evaluation_hours: float
    data: TokenCounts
    resources: Resources | None  # None without a cluster
    within_budget: bool | None = None  # None without a budget

    @property
    def wall_clock_hours(self) -> float:
        """What is left of training, without time in the queue, if the ranks share the work perfectly."""
        return self.hours_left / (self.resources.total_ranks if self.resources else 1)

    @property
    def requeues(self) -> int:
        return requeues(self.wall_clock_hours, self.resources) if self.resources else 0

    def as_json(self) -> dict[str, Any]:
        planned = self.planned
        return {
            "id": planned.id,
            **planned.axes(),
            "steps": planned.spec.train.steps,
            "tokens": planned.spec.tokens,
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
            "why_new": self.why_new,
        } | ({} if self.within_budget is None else {"within_budget": self.within_budget})

    def as_row(self) -> dict[str, object]:
        planned, epochs = self.planned, self.data.epochs(self.planned.spec)
        mark = "about " if self.data.is_estimate else ""
        return {
            "run": planned.title,
            "parameters": count(planned.parameters),
            "steps": f"{planned.spec.train.steps:,}",
            "tokens": count(planned.spec.tokens),
            "epochs": "unknown" if epochs is None else f"{mark}{epochs:,.2f}",
            "GPU-hours left": hours(self.hours_left),
            "wall clock": duration(3600 * self.wall_clock_hours),
            **({"requeues": self.requeues} if self.resources else {}),
            "": self.action + (", over budget" if self.within_budget is False else ""),
        }


def _evaluation_hours(planned: PlannedRun, run: RunFolder, downstream: Downstream, speed: Speed) -> float:
    """Zero for a run that the suite does not score, or that has its scores."""
    if planned.tuning or planned.spec.dataset not in downstream.datasets:
        return 0.0
    if not unscored_tasks(run, downstream) or (run.finished and not is_scorable(run)):
        return 0.0
    return speed.evaluation_gpu_hours(planned, downstream.limit)


def _priced(
    planned_runs: Sequence[PlannedRun],
    output: Output,
    others: Sequence[Output],
    downstream: Downstream,
    pricing: Pricing,
    inputs: Inputs,
) -> Iterator[PricedRun]:
    elsewhere = reusable(output, planned_runs, others)
    earlier = {planned.row_key: planned for folder in [*others, output] for planned in folder.planned_runs()}
    for status in statuses(output, planned_runs, {}):
        planned, speed = status.planned, pricing.speed(status.planned)
        if status.state in FINISHED:
            action = "done"
        elif planned.id in elsewhere:
            action = "reuse"
        else:
            action = "resume" if status.step else "new"
        replaced = earlier.get(planned.row_key) if action == "new" else None
        yield PricedRun(
            planned,
            action,
            why_another_id(replaced, planned) if replaced else "",
            speed,
            speed.gpu_hours(planned, status.step) if action in ("new", "resume") else 0.0,
            _evaluation_hours(planned, elsewhere.get(planned.id, output.run(planned)), downstream, speed),
            inputs.token_counts(planned),
            pricing.target.training_request(planned),
        )


def _against_budget(runs: Sequence[PricedRun], hours_left: float) -> list[PricedRun]:
    """A run is within the budget if that covers it and all the runs that train before it."""
    covered = runs_covered(hours_left, [Cost(run.hours_left, run.resources) for run in runs])
    return [
        replace(run, within_budget=not run.hours_left or index < covered) for index, run in enumerate(runs)
    ]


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
            notice([f"the size of {corpus.name} is unknown until `prepare` or `reproduce` has asked the hub"])
        size = bytes_under(corpus.folder) if corpus.ready else corpus.estimated_bytes()
        yield entry(f"{corpus.name} tokens", corpus.folder, size)
    if any(corpus.data_settings.tokenizer != "bytes" for corpus in corpora):
        folder, size = storage.cache_folder() / "gpt2", 1.5e6
        yield entry("GPT-2 tokenizer", folder, size, 0 if folder.exists() or inputs.data.gpt2 else size)
    yield entry("runs and report", output.path, bytes_under(output.path) + output_bytes(todo, at_once))


def _layout(
    cluster: ClusterProfile, output: Output, planned_runs: Sequence[PlannedRun], evaluated: Sequence[str]
) -> list[dict[str, Any]]:
    groups: dict[tuple[str, str], dict[str, Any]] = {}
    for stage in STAGES:
        wanted = [
            planned for planned in planned_runs if stage != "evaluate" or planned.spec.dataset in evaluated
        ]
        for labels in {
            repr(labels): labels for labels in (labels_for(stage, planned) for planned in wanted)
        }.values():
            resources = cluster.resources(stage, labels)
            group = groups.setdefault(
                (stage, resources.model_dump_json()), {"resources": resources, "tasks": 0}
            )
            group["tasks"] += 1
    code = output.path / "code" / "SNAPSHOT"
    layout = []
    for (stage, _), group in groups.items():
        script, tasks = output.submissions.script(stage, code, code, group["resources"]), group["tasks"]
        each = script.resources.describe()
        layout.append(
            {"stage": stage, "jobs": script.jobs_for(tasks), "each": each, "script": script.text(tasks)}
        )
    return layout


def _print_cost(
    runs: Sequence[PricedRun], awaited: int, totals: dict[str, Any], budget: float | None
) -> None:
    rows = [run.as_row() for run in runs]
    print_table(list(rows[0]), (list(row.values()) for row in rows))
    actions = ", ".join(
        f"{number} {action}" for action, number in Counter(run.action for run in runs).items()
    )
    later = f"; {awaited} more follow the sweeps" if awaited else ""
    print(
        f"\n{len(runs)} runs ({actions}){later}. "
        f"About {hours(totals['remaining_gpu_hours'])} GPU-hours to go, on {totals['speed']}."
    )
    evaluation = totals["evaluation_gpu_hours"]
    print(
        f"Validation takes {hours(totals['validation_gpu_hours'])} of those."
        + (f" Downstream evaluation takes about {hours(evaluation)} more." if evaluation else "")
    )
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


def plan(
    suite: SuiteName = "quick",
    out: Out = None,
    only: OnlyOption = None,
    settings: Set = None,
    seeds: Seeds = None,
    data: Data = None,
    plugin: Plugins = None,
    cluster: Cluster = None,
    jobs: JobCount = None,
    reuse: Reuse = None,
    speed: Annotated[Path | None, Option(metavar="FILE", help="Saved output of `bench --json`.")] = None,
    gpu: Annotated[
        str | None, Option(metavar="NAME", help="Price this GPU.  [default: the profile's gpu_type, or h100]")
    ] = None,
    max_gpu_hours: Annotated[
        float | None, Option(min=0, metavar="H", help="Say which runs this budget covers.")
    ] = None,
    as_json: Json = False,
) -> None:
    grid = grid_of(suite, only, settings, seeds, data, plugin)
    others = [Output.existing(folder) for folder in reuse or ()]
    pricing = Pricing.from_options(ClusterProfile.load(cluster, jobs) if cluster else None, jobs, speed, gpu)
    _plan(grid, output_of(out, grid, others), pricing, others, max_gpu_hours, as_json)


def _plan(
    grid: Grid,
    output: Output,
    pricing: Pricing,
    others: Sequence[Output],
    budget: float | None,
    as_json: bool,
) -> None:
    cluster, downstream = pricing.cluster, grid.suite.downstream
    expansion = grid.expand(output.final_loss)
    if cluster:
        cluster.check(expansion.planned_runs)
    inputs = Inputs(grid.data, output)
    runs = list(_priced(once_each(expansion.planned_runs), output, others, downstream, pricing, inputs))
    if budget is not None:
        runs = _against_budget(runs, output.gpu_hours_left(budget))
    # The runs that wait for a sweep have only provisional settings, so they count as not begun.
    awaited = [(planned, pricing.speed(planned)) for planned in expansion.awaited]
    left = [(run.planned, run.speed, run.hours_left) for run in runs if run.hours_left]
    left += [(planned, speed, speed.gpu_hours(planned)) for planned, speed in awaited]
    billed = billed_hours(
        Cost(hours_left, pricing.target.training_request(planned)) for planned, _, hours_left in left
    )
    evaluations = [(run.planned, run.evaluation_hours) for run in runs]
    evaluations += [
        (planned, _evaluation_hours(planned, output.run(planned), downstream, speed))
        for planned, speed in awaited
    ]
    totals = {
        "remaining_gpu_hours": billed,
        "idle_gpu_hours": max(0.0, round(billed - sum(hours_left for _, _, hours_left in left), 9)),
        "validation_gpu_hours": sum(
            validation_share(planned) * hours_left for planned, _, hours_left in left
        ),
        "evaluation_gpu_hours": billed_hours(
            Cost(needed, cluster.resources("evaluate", planned.labels()) if cluster else None)
            for planned, needed in evaluations
        ),
        "speed": " and ".join(dict.fromkeys(run.speed.basis for run in runs)),
    }
    todo = [planned for planned, _, _ in left]
    notice(
        f"the profile's gpu_type {name!r} is none that we know, so these hours are for {Speed().basis}: "
        "name your GPU with --gpu, or measure it with `yuriibench doctor`"
        for name in pricing.unknown_gpu_types(expansion.planned_runs)
    )
    inputs.tell_about_size([*expansion.planned_runs, *expansion.awaited])
    storage = list(_storage(inputs, output, todo, pricing.target.runs_at_once(len(todo))))
    layout = _layout(cluster, output, todo or expansion.planned_runs, downstream.datasets) if cluster else []
    evaluates = any(planned.spec.dataset in downstream.datasets for planned in expansion.planned_runs)
    downloads = still_to_download(downstream, grid.data) if evaluates else []
    if as_json:
        listed = {"runs": [run.as_json() for run in runs], "awaiting_sweeps": len(awaited)}
        print_json({**listed, **totals, "storage": storage, "layout": layout})
        return
    _print_cost(runs, len(awaited), totals, budget)
    _print_storage(storage, downloads)
    if layout:
        _print_layout(layout)


def _describe(corpus: Corpus) -> None:
    files = TokenFiles(corpus.folder)
    files.verify()
    counts = f"{files.count('train'):,} training and {files.count('validation'):,} validation tokens"
    print(escape_controls(f"{corpus.name}: {counts}, digest {files.digest}, in {corpus.folder}"))
    if files.overlap:
        print(f"{corpus.name}: {files.overlap}")
    names, documents = files.manifest.get("files", {}), files.documents()
    if "validation" not in files.manifest["rows"]:
        names["validation"] = (
            f"{100 * corpus.data_settings.validation_share:g}% held out of the training files"
        )
    rows = [
        (split, f"{documents[split]:,}", f"{files.count(split):,}", names.get(split, "")) for split in SPLITS
    ]
    print_table(("Split", "Documents", "Tokens", "Files"), rows)


def prepare(
    suite: SuiteName = "quick",
    out: Out = None,
    only: OnlyOption = None,
    settings: Set = None,
    data: Data = None,
    plugin: Plugins = None,
    download_only: Annotated[bool, Option("--download-only", help="Leave tokenising to a job.")] = False,
    jobs: Annotated[int | None, Option(min=1, metavar="N", help="Threads.  [default: all cores]")] = None,
) -> None:
    grid = grid_of(suite, only, settings, None, data, plugin)
    output = output_of(out, grid)
    planned_runs = grid.expand().planned_runs
    inputs = Inputs(grid.data, output, shown_files=None)
    if download_only:
        inputs.fetch(planned_runs)
    else:
        inputs.prepare(planned_runs, jobs)
        inputs.check(planned_runs, output)
    notice(EvalPlan.fetch(grid.suite.downstream, grid.data, output, planned_runs).notices)
    for corpus in (corpus for corpus in inputs.distinct(planned_runs) if corpus.ready):
        _describe(corpus)
    if download_only:
        print(f"The downloads are in {storage.cache_folder()}")
