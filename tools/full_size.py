"""Runs the main job at the paper's small size on the local SLURM, and requeues one run on the way.

    python -m tools.full_size TINYSTORIES [--out DIR] [further options of `reproduce`]

It trains the baseline and Nesterov on two CPU ranks, compiled and in bf16, or in float32 where bf16 is slow. Only
the steps, the batch size and the validation tokens are cut. It exits 1 unless the losses fall, and the requeued run
equals an undisturbed one bit for bit.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.runs.folder import RunFolder
from harness.runs.metrics import Metrics
from harness.runs.output import Output
from harness.storage import file_digest, readable_size
from harness.suites.grid import MAIN_PAIR
from harness.terminal import duration, print_table
from harness.training.execution import linux_bytes
from harness.training.ranks import has_fast_bf16, open_device

BASELINE, NESTEROV = MAIN_PAIR
SETTINGS = ("train.steps=4", "train.batch_size=2", "eval.tokens=2048", "exec.compile=true")
# One run trains at a time, since two would not fit 24 GB. A step and a checkpoint can take minutes on a CPU.
PROFILE = """\
partition = "debug"
nodes = 2
gpus = 0
cpus = 1
memory_gb = 10
max_jobs = 1
time_limit = 120
warning_seconds = 900
setup = ["export GLOO_SOCKET_IFNAME=lo"]
"""


def reproduce(out: Path, options: Sequence[str], requeue: bool) -> int:
    """Returns the peak memory of rank 0, which needs the most, as it also writes the checkpoints."""
    peak = 0
    with subprocess.Popen(
        [sys.executable, "-m", "harness", "reproduce", *options, "--out", str(out)]
    ) as command:
        while command.poll() is None:
            time.sleep(0.5)
            for run in (run for run in Output(out).all_runs() if run.is_held()):
                for attempt in run.attempts()[-1:]:
                    peak = max(peak, linux_bytes(f"/proc/{attempt.pid}/status", "VmHWM") or 0)
                    if requeue and run.spec.rule == NESTEROV and attempt.step >= 1:
                        # SLURM sends this signal before a time limit.
                        subprocess.run(["scancel", "--batch", "--signal=USR2", attempt.job], check=True)
                        requeue = False
    if command.returncode:
        sys.exit(f"`reproduce` exited with {command.returncode}: see `yuriibench status {out}`")
    return peak


def _logged(run: RunFolder, kind: str) -> list[float]:
    return [loss for line in Metrics.read(run.metrics).lines() if isinstance(loss := line.get(kind), float)]


def problems(pair: Output, requeued: RunFolder, undisturbed: RunFolder) -> Iterator[str]:
    if not (pair.report / "report.html").exists():
        yield "there is no report"
    for run in pair.all_runs():
        for kind in ("train_loss", "val_loss"):
            if not _logged(run, kind)[-1] < _logged(run, kind)[0]:
                yield f"the {kind} of {run.spec.rule} did not fall"
    if not requeued.attempts()[-1].from_step or len(undisturbed.attempts()) > 1:
        yield "one run should have resumed from a checkpoint, and the other not"
    for kind in ("train_loss", "val_loss", "grad_norm"):
        if _logged(requeued, kind) != _logged(undisturbed, kind):
            yield f"the requeued run's {kind} is not the undisturbed run's"
    if file_digest(requeued.weights("final")) != file_digest(undisturbed.weights("final")):
        yield "the requeued run's final weights are not the undisturbed run's"


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("tinystories", type=Path, help="a local copy of TinyStories, or an excerpt")
    parser.add_argument("--out", type=Path, default=Path("results/full-size"), metavar="DIR")
    arguments, further = parser.parse_known_args()
    if not (Path(os.environ.get("SLURM_CONF", "unset")).parent / ".local-slurm").exists():
        parser.error(
            'start the local SLURM first: slurm/local-slurm.sh up; eval "$(slurm/local-slurm.sh env)"'
        )
    # Each call gets a new folder, because `reproduce` would not train finished runs again.
    arguments.out.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="trial-", dir=arguments.out))
    (folder / "profile.toml").write_text(PROFILE)
    options = ["published", "--only", "dataset=tinystories", "--data", f"tinystories={arguments.tinystories}"]
    if not has_fast_bf16(open_device("cpu")):
        print("This CPU has no fast bf16 matmuls, so the runs train in float32.")
        options.append("--set=train.precision=float32")
    options += ["--cluster", str(folder / "profile.toml"), *(f"--set={one}" for one in SETTINGS), *further]

    began, pair, alone = time.monotonic(), Output(folder / "pair"), Output(folder / "undisturbed")
    peak = max(
        reproduce(pair.path, [*options, "--only", f"rule={BASELINE},{NESTEROV}"], requeue=True),
        reproduce(alone.path, [*options, "--only", f"rule={NESTEROV}"], requeue=False),
    )
    (baseline, requeued), [undisturbed] = pair.all_runs(), alone.all_runs()
    rows = [
        [
            run.spec.rule,
            ", ".join(str(attempt.from_step) for attempt in run.attempts()),
            *(" ".join(f"{loss:.4f}" for loss in _logged(run, kind)) for kind in ("train_loss", "val_loss")),
            duration(_logged(run, "seconds")[-1] / run.spec.train.steps),
        ]
        for run in (baseline, requeued, undisturbed)
    ]
    print_table(["rule", "started at step", "train loss", "validation loss", "a step"], rows, str(folder))
    print(
        f"\nThis took {duration(time.monotonic() - began)}. Rank 0's peak memory was {readable_size(peak)}."
    )
    found = list(problems(pair, requeued, undisturbed))
    for problem in found:
        print(f"FAILED  {problem}")
    if not found:
        print("The losses fall, and the requeued run equals the undisturbed one bit for bit.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
