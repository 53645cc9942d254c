"""`prepare`: downloads and tokenises, and trains nothing."""

from pathlib import Path

from harness import places
from harness.data.corpus import Corpus
from harness.data.tokens import SPLITS, TokenFiles
from harness.evaluation.plan import EvalPlan
from harness.launch.inputs import Inputs
from harness.runs.output import Output
from harness.suites.grid import Grid
from harness.terminal import harmless, notice, print_table


def _describe(corpus: Corpus) -> None:
    files = TokenFiles(corpus.folder)
    files.verify()
    counts = f"{files.count('train'):,} training and {files.count('validation'):,} validation tokens"
    print(harmless(f"{corpus.name}: {counts}, digest {files.digest}, in {corpus.folder}"))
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


def prepare(grid: Grid, out: Path, download_only: bool, workers: int | None) -> None:
    planned_runs, output = grid.expand().planned_runs, Output(out)
    inputs = Inputs(grid.data, output, shown_files=None)
    if download_only:
        inputs.fetch(planned_runs)
    else:
        inputs.prepare(planned_runs, workers)
        inputs.check(planned_runs, output)
    notice(EvalPlan.fetch(grid.suite.downstream, grid.data, output, planned_runs).notices)
    for corpus in (corpus for corpus in inputs.distinct(planned_runs) if corpus.ready):
        _describe(corpus)
    if download_only:
        print(f"The downloads are in {places.cache()}")
