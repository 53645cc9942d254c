"""`prepare`: downloads and tokenises, and trains nothing."""

from pathlib import Path

from harness import places
from harness.data.tokens import TokenFiles
from harness.evaluation.plan import EvalPlan
from harness.launch.inputs import Inputs
from harness.runs.output import Output
from harness.suites.grid import Grid
from harness.terminal import notice


def prepare(grid: Grid, out: Path, download_only: bool, workers: int | None) -> None:
    planned_runs, inputs, output = grid.expand().planned_runs, Inputs(grid.data), Output(out)
    if download_only:
        inputs.fetch(planned_runs)
    else:
        inputs.prepare(planned_runs, workers)
        inputs.check(planned_runs, output)
    notice(EvalPlan.fetch(grid.suite.downstream, grid.data, output, planned_runs).notices)
    for corpus in (corpus for corpus in inputs.distinct(planned_runs) if corpus.ready):
        files = TokenFiles(corpus.folder)
        files.verify()
        counts = f"{files.count('train'):,} training and {files.count('validation'):,} validation tokens"
        print(f"{corpus.name}: {counts}, digest {files.digest}, in {corpus.folder}")
    if download_only:
        print(f"The downloads are in {places.cache()}")
