"""`plan`: the runs of a suite, with their cost in hours and disk. It writes and downloads nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import places
from harness.cost import Speed, output_bytes
from harness.data import hub
from harness.evaluation.plan import still_to_download
from harness.launch.inputs import Inputs
from harness.launch.local import LocalMachine
from harness.launch.profile import STAGES, ClusterProfile, labels_for
from harness.runs.output import Output, why_another_id
from harness.runs.reuse import reusable
from harness.runs.status import FINISHED, statuses
from harness.storage import bytes_under, readable_size
from harness.suites.grid import Grid
from harness.suites.planned import PlannedRun, once_each
from harness.terminal import count, hours, print_json, print_table


@dataclass(frozen=True)
class Planned:
    planned: PlannedRun
    action: str  # new, resume, done or reuse
    gpu_hours: float
    hours_left: float
    why_new: str

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.planned.id,
            **self.planned.axes(),
            "steps": self.planned.spec.train.steps,
            "tokens": self.planned.spec.tokens,
            "non_positional_parameters": self.planned.parameters,
            "gpu_hours": self.gpu_hours,
            "remaining_gpu_hours": self.hours_left,
            "action": self.action,
            "why_new": self.why_new,
        }

    def as_row(self) -> list[object]:
        planned = self.planned
        sizes = [count(planned.parameters), f"{planned.spec.train.steps:,}", count(planned.spec.tokens)]
        return [planned.title, *sizes, hours(self.hours_left), self.action]


def _planned(
    planned_runs: Sequence[PlannedRun], output: Output, others: Sequence[Output], speed: Speed
) -> Iterator[Planned]:
    elsewhere = reusable(output, planned_runs, others)
    earlier = {planned.place: planned for folder in [*others, output] for planned in folder.planned_runs()}
    for status in statuses(output, planned_runs, {}):
        planned, old = status.planned, earlier.get(status.planned.place)
        finished = status.state in FINISHED
        action = (
            "done" if finished else "reuse" if planned.id in elsewhere else "resume" if status.step else "new"
        )
        left = speed.gpu_hours(planned, status.step) if action in ("new", "resume") else 0.0
        why = why_another_id(old, planned) if old and action == "new" else ""
        yield Planned(planned, action, speed.gpu_hours(planned), left, why)


def _storage(
    grid: Grid, output: Output, todo: Sequence[PlannedRun], at_once: int
) -> Iterator[dict[str, Any]]:
    def entry(what: str, path: Path, peak: float, download: float = 0) -> dict[str, Any]:
        return {"what": what, "path": str(path), "peak_bytes": round(peak), "download_bytes": round(download)}

    corpora = Inputs(grid.data).distinct(todo)
    for corpus in corpora:
        if corpus.from_hub and corpus.known and not corpus.ready:
            folder, known = hub.folder_of(corpus.known), corpus.known
            size = known.download_bytes / (known.shards if corpus.recipe.documents else 1)
            yield entry(f"{corpus.name} download", folder, size, max(0, size - bytes_under(folder)))
        size = bytes_under(corpus.folder) if corpus.ready else corpus.estimated_bytes()
        yield entry(f"{corpus.name} tokens", corpus.folder, size)
    if any(corpus.recipe.tokenizer != "bytes" for corpus in corpora):
        folder, size = places.cache() / "gpt2", 1.5e6
        yield entry("GPT-2 tokenizer", folder, size, 0 if folder.exists() or grid.data.gpt2 else size)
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
                (stage, resources.model_dump_json()), {"resources": resources, "jobs": 0}
            )
            group["jobs"] += 1
    code = output.path / "code" / "SNAPSHOT"
    return [
        {
            "stage": stage,
            "jobs": group["jobs"],
            "each": group["resources"].describe(),
            "script": output.submissions.script(stage, code, group["resources"]).text(group["jobs"]),
        }
        for (stage, _), group in groups.items()
    ]


def plan(
    grid: Grid,
    out: Path,
    cluster: ClusterProfile | None,
    jobs: int | None,
    others: Sequence[Output],
    speed_file: Path | None,
    as_json: bool,
) -> None:
    output = Output(out)
    speed = Speed.read(speed_file) if speed_file else Speed.known_for(cluster.name if cluster else None)
    expansion = grid.expand(output.final_loss)
    runs = list(_planned(once_each(expansion.planned_runs), output, others, speed))
    todo = [run.planned for run in runs if run.hours_left] + expansion.awaited
    total = sum(run.hours_left for run in runs) + sum(map(speed.gpu_hours, expansion.awaited))
    if cluster:
        cluster.check(expansion.planned_runs)
    storage = list(_storage(grid, output, todo, (cluster or LocalMachine(jobs)).runs_at_once(len(todo))))
    downstream = grid.suite.downstream
    layout = _layout(cluster, output, todo or expansion.planned_runs, downstream.datasets) if cluster else []
    evaluates = any(planned.spec.dataset in downstream.datasets for planned in expansion.planned_runs)
    downloads = still_to_download(downstream, grid.data) if evaluates else []
    if as_json:
        extra = {
            "awaiting_sweeps": len(expansion.awaited),
            "remaining_gpu_hours": total,
            "speed": speed.basis,
        }
        print_json({"runs": [run.as_json() for run in runs], **extra, "storage": storage, "layout": layout})
        return

    print_table(
        ["run", "parameters", "steps", "tokens", "GPU-hours left", ""], (run.as_row() for run in runs)
    )
    actions = [run.action for run in runs]
    tally = ", ".join(f"{actions.count(action)} {action}" for action in dict.fromkeys(actions))
    later = f"; {len(expansion.awaited)} more follow the sweeps" if expansion.awaited else ""
    print(f"\n{len(runs)} runs ({tally}){later}. About {hours(total)} GPU-hours to go, on {speed.basis}.")
    reasons = [run.why_new for run in runs if run.why_new]
    for reason in dict.fromkeys(reasons):
        print(f"{reasons.count(reason)} run(s) get a new id, as their settings changed: {reason}")
    rows = (
        [
            e["what"],
            readable_size(e["peak_bytes"]),
            readable_size(e["download_bytes"]) if e["download_bytes"] else "",
            e["path"],
        ]
        for e in storage
    )
    print_table(["what", "peak", "to download", "path"], rows, "Disk")
    if downloads:
        print(f"Still to download for evaluation: {', '.join(downloads)}")
    if layout:
        print_table(["stage", "jobs", "each"], ([g["stage"], g["jobs"], g["each"]] for g in layout), "Jobs")
        for group in (group for group in layout if group["stage"] == "train"):
            print(f"\nThe sbatch script of {group['jobs']} training job(s):\n\n{group['script']}")
