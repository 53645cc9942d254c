"""`doctor`: rehearses a suite's largest run through the real profile, in one short job."""

import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import places
from harness.campaign.cluster import wait_for
from harness.campaign.rehearsal import REMEDIES, finding, python_version, rehearse
from harness.campaign.site import Site
from harness.cost import save_speed
from harness.data.catalogue import EMBEDDED
from harness.data.corpus import Corpus
from harness.data.preparation import prepare
from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.snapshot import take_snapshot
from harness.spec import DataSettings, RunSpec
from harness.suites.cell import Cell
from harness.suites.grid import Grid
from harness.terminal import count, say
from slurm.job import Task
from slurm.ledger import Submitted

STEPS = 6
MINUTES = 20
KEY = "rehearsal"


def _shortened(cell: Cell) -> Cell:
    stored = cell.spec.model_dump()
    stored["train"]["steps"] = STEPS
    stored["eval"] = {"every": STEPS, "tokens": cell.spec.tokens_per_step}
    return replace(cell, spec=RunSpec.model_validate(stored))


def _submit(site: Site, grid: Grid, output: Output, cell: Cell) -> None:
    asked = site.resources("train", cell.labels())
    short = {"time_limit": min(asked.time_limit, MINUTES), "warning_seconds": min(asked.warning_seconds, 60)}
    # The embedded corpus's bytes are tokens of any vocabulary, and need no download.
    corpus = replace(Corpus.locate(EMBEDDED, DataSettings(tokenizer="bytes")), folder=output.path / "tokens")
    output.add([cell])
    places.cache().mkdir(parents=True, exist_ok=True)
    training = {
        "folder": str(output.run(cell).path),
        "tokens": str(prepare(corpus).folder),
        "options": cell.options(has_gpu=bool(asked.gpus)),
        "budget": None,
    }
    (output.path / "findings").mkdir()
    call = partial(
        rehearse, out=str(output.path), cache=str(places.cache()), python=python_version(), training=training
    )
    task = Task(KEY, call, take_snapshot(output.path / "code", grid.book.sources))
    [job] = output.ledger.submit("doctor", [(task, asked.model_copy(update=short | {"retries": 0}))])
    say(f"Rehearsing {cell.title} as job {job}: {asked.describe()}")


def _show_findings(folder: Path, job: Submitted) -> bool:
    for check, remedy in REMEDIES.items():
        passed, failed = (finding(folder, check).with_suffix(end) for end in (".passed", ".failed"))
        if passed.exists() and not failed.exists():
            print(f"ok      {check}: {passed.read_text()}")
            continue
        cause = failed.read_text() if failed.exists() else job.failure() or "the job was ended"
        print(
            f"FAILED  {check}: {cause}\n        remedy: {remedy}\n        log: {job.log or 'none was written'}"
        )
        return False
    return True


def _keep_speed(site: Site, cell: Cell, run: RunFolder) -> None:
    last, rate = run.attempts()[-1], run.metric_lines()[-1]["tokens_per_second"]
    flops = rate * cell.flops_per_step / cell.spec.tokens_per_step / last.ranks
    micro = last.execution["micro_batch_size"]
    print(f"\n{count(rate)} tokens a second on {last.ranks} × {last.hardware}, in micro-batches of {micro}.")
    try:
        print(f"`plan --cluster` now uses this speed, from {save_speed(site.name, flops, last.hardware)}")
    except OSError as error:
        print(f"The speed could not be saved for `plan`: {error}")


def doctor(site: Site, grid: Grid, out: Path) -> int:
    cells = grid.expand().cells
    site.check(cells)
    try:
        site.rehearse_all(Output(out), cells, evaluates=bool(grid.suite.downstream.datasets))
    except InputError as error:
        print(f"FAILED  profile: {error}")
        return 1
    print("ok      profile: SLURM accepts every stage's request", flush=True)
    out.mkdir(parents=True, exist_ok=True)
    output = Output(Path(tempfile.mkdtemp(prefix=f"{site.name}-", dir=out)))
    cell = _shortened(max(cells, key=lambda cell: (cell.parameters, cell.flops_per_step)))
    _submit(site, grid, output, cell)
    try:
        job = wait_for(output, [KEY], lambda _: None)[KEY]
    except KeyboardInterrupt:
        output.ledger.cancel()
        raise
    run = output.run(cell)
    shutil.rmtree(run.checkpoints, ignore_errors=True)
    if not _show_findings(output.path, job):
        return 1
    _keep_speed(site, cell, run)
    return 0
