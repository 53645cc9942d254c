"""Measures what coordinate search and shared trunks save, against full grids and separate runs.

python -m tools.measure_search tuning OPENWEBTEXT    # the search against a 5 × 5 grid, on three rules and two corpora
python -m tools.measure_search study [TINYSTORIES]   # one whole study done both ways, by default on sotu
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.runs.output import Output
from harness.terminal import print_table
from paper_tables.table import grouped

TUNE = """
[[tune]]
search = "{search}"
optim.muon_lr = [0.005, 0.01, 0.02, 0.04, 0.08]
optim.adamw_lr = [0.001, 0.003, 0.01, 0.03, 0.1]
"""
TUNING = """
extends = "laptop"
[axes]
dataset = ["openwebtext", "sotu"]
size = "small"
rule = ["gd-euler", "polyak-lie-trotter", "imex-1"]
teleport = "off"
[settings]
train.steps = 200
eval.every = 200
[downstream]
datasets = []
"""
STUDY = """
extends = "quick"
[axes]
size = ["w16", "w32", "w48"]
"train.steps" = [100, 200, 400]
rule = ["gd-lie-trotter", "nesterov-lie-trotter"]
teleport = "off"
seed = [0, 1, 2]
[settings]
schedule.shape = "wsd"
eval.every = 400
[[claim]]
name = "Nesterov beats the baseline"
better = "nesterov-lie-trotter"
than = "gd-lie-trotter"
""" + "".join(
    f'[[override]]\nwhen = {{ size = "w{16 * n}" }}\nmodel = {{ heads = {n}, width = {16 * n} }}\n'
    for n in (1, 2, 3)
)
# Both ways warm up for 20 steps. Given as a share of each length, that keeps no trunk.
SHARED = "[[override]]\nschedule.warmup_steps = 20\n"
SEPARATE = "".join(
    f'[[override]]\nwhen = {{ "train.steps" = {steps} }}\nschedule.warmup = {20 / steps}\n'
    for steps in (100, 200, 400)
)


def _command(*words: object) -> str:
    done = subprocess.run([sys.executable, "-m", "harness", *map(str, words)], capture_output=True, text=True)
    if done.returncode == 2:
        sys.exit(done.stderr)
    return done.stdout


def _reproduce(folder: Path, name: str, suite: str, *options: object) -> tuple[Output, float]:
    """Also returns the CPU seconds of the command and its workers."""
    (folder / f"{name}.toml").write_text(suite)
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    _command("reproduce", folder / f"{name}.toml", "--out", folder / name, *options)
    return Output(folder / name), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def tuning(folder: Path, openwebtext: Path) -> None:
    data = ("--data", f"openwebtext={openwebtext}")
    grid, _ = _reproduce(folder, "grid", TUNING + TUNE.format(search="grid"), *data)
    search, _ = _reproduce(
        folder, "search", TUNING + TUNE.format(search="coordinate"), *data, "--reuse", grid.path
    )

    def trials(output: Output) -> dict[tuple[str, str], list[float]]:
        runs = grouped((run for run in output.planned_runs() if run.is_trial), lambda run: run.row_key.arm)
        return {(arm.dataset, arm.rule): [output.final_loss(run) or 0 for run in runs[arm]] for arm in runs}

    full = trials(grid)
    rows = [
        [*arm, f"{min(full[arm]):.4f}", f"{min(losses) - min(full[arm]):+.4f}", len(losses)]
        for arm, losses in trials(search).items()
    ]
    print_table(["corpus", "rule", "grid's best", "search's minus that", "trials"], rows)


def study(folder: Path, tinystories: Path | None = None) -> None:
    data: tuple[str, ...] = (
        ("--only", "dataset=tinystories", "--data", f"tinystories={tinystories}") if tinystories else ()
    )
    data += ("--set", "data.tokenizer=gpt2-2048") if tinystories else ()
    ways = {
        "grid": SEPARATE + TUNE.format(search="grid"),
        "search": SHARED + TUNE.format(search="coordinate"),
    }
    costs, verdicts, trends = {}, {}, {}
    for name, way in ways.items():
        output, seconds = _reproduce(folder, name, STUDY + way, *data)
        runs = output.planned_runs()
        flops = sum(
            run.flops_per_step * (a.step - a.from_step) for run in runs for a in output.run(run).attempts()
        )
        costs[name] = len(runs), flops, seconds
        checks = json.loads(_command("check", output.path, "--json"))["checks"]
        trends[name] = _command("check", output.path).splitlines()[1]
        verdicts[name] = {
            f"{check['size']}, {check['variant']}": f"{check['verdict']} ({-check['measured']:+.3f})"
            for check in checks
            if "name" in check
        }
    print_table(
        ["setting", *ways], ([key, *(verdicts[name][key] for name in ways)] for key in verdicts["grid"])
    )
    print(*(f"{name}: {trend}" for name, trend in trends.items()), sep="\n")
    rows = [
        [what, f"{grid:.3g}", f"{search:.3g}", f"{search / grid:.2f}"]
        for what, grid, search in zip(("runs", "FLOPs", "CPU seconds"), *costs.values(), strict=True)
    ]
    print_table(["", *ways, "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("tuning").add_argument("openwebtext", type=Path, help="a local copy, or an excerpt")
    parts.add_parser("study").add_argument(
        "tinystories", type=Path, nargs="?", help="a local copy, or an excerpt"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.part == "tuning":
            tuning(Path(folder), options.openwebtext.resolve())
        else:
            study(Path(folder), options.tinystories and options.tinystories.resolve())


if __name__ == "__main__":
    main()
