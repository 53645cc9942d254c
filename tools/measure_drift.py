"""Measures how far rounding alone moves the losses: over thread counts, instruction sets and matmul backends.

Its arguments go to `yuriibench reproduce quick`. The tolerances of the recorded losses rest on what it prints.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness.runs.metrics import Metrics
from harness.runs.output import Output

AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
CONDITIONS: list[tuple[int, dict[str, str]]] = [
    (2, {}),
    (1, AVX2),
    (1, {"YURIIBENCH_ONEDNN": "0"}),
    (2, {"ATEN_CPU_CAPABILITY": "default", "YURIIBENCH_ONEDNN": "0"}),
]


def curves(threads: int, env: dict[str, str]) -> NDArray[np.float64]:
    """Every train and validation loss of every run."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            str(Path(sys.executable).with_name("yuriibench")),
            "reproduce",
            "--out",
            scratch,
            *sys.argv[1:],
        ]
        subprocess.run(
            [*command, "--set", f"exec.threads={threads}"], env=os.environ | env, capture_output=True
        )
        lines = [
            line
            for run in Output.existing(Path(scratch)).all_runs()
            for line in Metrics.read(run.metrics).lines()
        ]
    return np.array([line[loss] for line in lines for loss in ("train_loss", "val_loss") if loss in line])


def main() -> None:
    reference = curves(1, {})
    for threads, env in CONDITIONS:
        drift = np.abs(curves(threads, env) - reference).max()
        print(f"{drift:.1e}  {threads} thread(s) {' '.join(f'{k}={v}' for k, v in env.items())}", flush=True)


if __name__ == "__main__":
    main()
