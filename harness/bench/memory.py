"""Peak memory above the idle process. A peak never falls, so each contender gets a fresh process."""

import importlib
import subprocess
import sys
from typing import Any

from harness.bench.contenders import ADAMW_PEER, BASELINE, MUON_PEER, best_device, contender
from harness.training.execution import peak_bytes

STEPS = 3


def _measure(name: str, shape: str) -> int:
    # The idle size is taken after every import, so that nobody is charged for a library's size.
    for module in ("torch._dynamo", "transformers.models.gpt2.modeling_gpt2"):
        importlib.import_module(module)
    device = best_device()
    idle = peak_bytes(device)
    step = contender(name, shape, device)
    for _ in range(STEPS):
        step()
    return peak_bytes(device) - idle


def peak_memory(shape: str) -> dict[str, Any]:
    peaks = {
        name: int(subprocess.check_output([sys.executable, "-P", "-m", __name__, name, shape]).split()[-1])
        for name in (BASELINE, ADAMW_PEER, MUON_PEER)
    }
    return {"shape": shape, "peak_bytes": peaks, "over_adamw_peer": peaks[BASELINE] / peaks[ADAMW_PEER]}


if __name__ == "__main__":
    print(_measure(*sys.argv[1:]))
