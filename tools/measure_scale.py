"""Times `status`, `check` and `report` on a large made-up output folder, beside commit 40c7f3f's code.

    python -m tools.measure_scale [--seeds N]

Each seed is the 48 runs of the `paper` suite with 30,000 steps each. The losses are random, and the runs of one
rule share one log through hard links. Times are CPU seconds, so that other work on the machine does not count.
"""

import argparse
import compileall
import json
import os
import random
import subprocess
import sys
import tarfile
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

from harness.plugins import PACKAGES
from harness.runs.folder import RunFolder
from harness.runs.integrity import write_checksums
from harness.runs.metrics import Metrics
from harness.runs.output import Output
from harness.runs.records import Attempt, Result
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import Selection
from harness.terminal import print_table, say

ROOT = Path(__file__).parent.parent
RELEASE = ROOT / "tests" / "harness" / "stored" / "release-40c7f3f.tar.xz"
STEPS, VALIDATE_EVERY = 30_000, 100


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def made_up_log(seed: int) -> bytes:
    rng, lines = random.Random(seed), [{"step": 0, "val_loss": 11.0, "seconds": 0.0, "format": 1}]
    for step in range(1, STEPS + 1):
        loss = 3 + 8 / step**0.5
        line = {"step": step, "train_loss": rng.gauss(loss, 0.05), "grad_norm": rng.random()}
        line["lr_factor"] = rng.random()
        if step % VALIDATE_EVERY == 0:
            line |= {"val_loss": rng.gauss(loss, 0.003), "seconds": 0.5 * step, "tokens_per_second": 1e6}
        lines.append(line)
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def finish(run: RunFolder, log: Path) -> None:
    os.link(log, run.metrics)
    attempt = Attempt("local", "code", seconds=0.5 * STEPS, step=STEPS, saved_step=STEPS, outcome="done")
    attempt.data_digest, attempt.hardware = run.spec.dataset, "made up"
    run.write_attempts([attempt])
    layers = range(run.spec.model.layers)
    result = Result.model_validate(
        {
            "status": "done",
            **Metrics.read(log).summary(),
            **dict.fromkeys(("data_digest", "train_data", "validation_data"), run.spec.dataset),
            "batch_digest": f"{run.spec.dataset}-{run.spec.seed}",
            "scalars": [{"beta": 0.9} for _ in layers],
            "energies": [{"log_interaction": 1.0, "potential": 1.0 / (1 + layer)} for layer in layers],
        }
    )
    result.write(run.result_file)
    write_checksums(run, result)


def made_up_folder(path: Path, seeds: int, logs: dict[str, Path]) -> Output:
    output = Output(path)
    selection = Selection(settings={"train.steps": STEPS}, seeds=seeds)
    output.add(Grid(load_suite("paper"), selection).expand().planned_runs)
    for run in map(output.run, output.planned_runs()):
        if run.spec.rule not in logs:
            logs[run.spec.rule] = path.parent / f"{run.spec.rule}.jsonl"
            logs[run.spec.rule].write_bytes(made_up_log(len(logs)))
        finish(run, logs[run.spec.rule])
    return output


def cost(code: Path, command: str, output: Output) -> Cost:
    """Commit 40c7f3f has no `python -m harness`."""
    words = [sys.executable, "-P", "-c", "from harness.cli import main; main()", command, str(output.path)]
    process = subprocess.Popen(words, env=os.environ | {"PYTHONPATH": str(code)}, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    # Made-up losses do not match the paper, so `check` exits 1.
    if os.waitstatus_to_exitcode(status) != int(command == "check"):
        sys.exit(f"{command} failed with the code in {code}")
    measured = Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
    say(f"{command} with the code in {code}: {measured.seconds:.2f} s, {measured.megabytes:.0f} MB")
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10, help="Each seed adds 48 runs. The default is 10.")
    seeds = parser.parse_args().seeds
    with tempfile.TemporaryDirectory() as name:
        scratch, rows = Path(name), []
        logs: dict[str, Path] = {}
        with tarfile.open(RELEASE) as archive:
            archive.extractall(scratch / "release", filter="data")
        [release] = scratch.glob("release/out/code/*")
        small, large = (
            made_up_folder(scratch / "small", 1, logs),
            made_up_folder(scratch / "large", seeds, logs),
        )
        for code, package in product((release, ROOT), PACKAGES):
            compileall.compile_dir(code / package, quiet=1)  # An installed copy has its bytecode too.
        for command, output in (("status", small), ("check", large), ("report", large)):
            before, now = cost(release, command, output), cost(ROOT, command, output)
            seconds = [f"{before.seconds:.2f}", f"{now.seconds:.2f}", f"{now.seconds / before.seconds:.2f}"]
            rows.append(
                [command, len(output.planned_runs()), *seconds, round(before.megabytes), round(now.megabytes)]
            )
    print_table(["command", "runs", "CPU s before", "CPU s now", "ratio", "MB before", "MB now"], rows)


if __name__ == "__main__":
    main()
