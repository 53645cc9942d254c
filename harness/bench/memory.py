"""Peak memory above the idle process. A peak never falls, so each contender gets a fresh process."""

import importlib
import re
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil
import torch

from harness.bench.contenders import ADAMW_PEER, BASELINE, MUON_PEER, best_device, contender

STEPS = 3


def _peak_resident_bytes() -> int:
    status = Path("/proc/self/status")
    # On Linux getrusage would also count the parent's peak.
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return 1024 * int(found[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _measure(name: str, shape: str) -> int:
    # Idle is after every import, so that nobody is charged for a library's size.
    for module in ("torch._dynamo", "transformers.models.gpt2.modeling_gpt2"):
        importlib.import_module(module)
    idle, device = psutil.Process().memory_info().rss, best_device()
    step = contender(name, shape, device)
    for _ in range(STEPS):
        step()
    return torch.cuda.max_memory_allocated() if device.type == "cuda" else _peak_resident_bytes() - idle


def peak_memory(shape: str) -> dict[str, Any]:
    peaks = {
        name: int(subprocess.check_output([sys.executable, "-P", "-m", __name__, name, shape]).split()[-1])
        for name in (BASELINE, ADAMW_PEER, MUON_PEER)
    }
    return {"shape": shape, "peak_bytes": peaks, "over_adamw_peer": peaks[BASELINE] / peaks[ADAMW_PEER]}


if __name__ == "__main__":
    print(_measure(*sys.argv[1:]))
