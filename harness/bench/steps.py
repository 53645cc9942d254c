"""Step times beside the peers, and the share of a run that teleportation takes."""

import time
from typing import Any

import torch

from baselines.kernels import matmul
from baselines.rule_info import Footprint, flops_per_token
from baselines.teleport import Event
from harness.bench import contenders
from harness.bench.contenders import ADAMW_PEER, BASELINE, MUON_PEER, NESTEROV
from harness.bench.timing import Rounds, seconds
from harness.hardware import mfu
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import Selection
from harness.training.ranks import hardware

# The narrow shape's steps are short, so it takes more of them to steady a median.
_MORE_ROUNDS = {"narrow vocabulary": 8}


def best_matmul_flops(device: torch.device) -> float:
    """The FLOP/s of the fastest square matmul, by either backend."""
    on_gpu = device.type == "cuda"
    sizes, dtype = ((4096, 8192), torch.bfloat16) if on_gpu else ((512, 1024, 2048), torch.float32)

    def flops(size: int, multiply: Any) -> float:
        a = torch.randn(size, size, device=device, dtype=dtype)
        return 2 * size**3 / min(seconds(lambda: multiply(a, a)[0, 0].item()) for _ in range(5))

    return max(flops(size, multiply) for size in sizes for multiply in (torch.matmul, matmul))


def time_steps(shape: str, device: torch.device, rounds: int, matmul_flops: float) -> dict[str, Any]:
    peers = contenders.peers(device)
    # Ours come last, so that on a GPU their micro-batches are fitted to the memory that the peers leave.
    steps = {name: contenders.contender(name, shape, device) for name in (*peers, BASELINE, NESTEROV)}
    timed = Rounds(steps, rounds * _MORE_ROUNDS.get(shape, 1))
    spec, fastest_peer = contenders.spec_of(shape), min(peers, key=timed.medians.__getitem__)
    tokens_per_second = spec.tokens_per_step / timed.medians[BASELINE]
    flops = tokens_per_second * flops_per_token(spec.model, spec.vocabulary, Footprint())
    return {
        "shape": shape,
        "median_seconds": timed.medians,
        "speed_over_adamw_peer": timed.ratio(ADAMW_PEER, over=BASELINE),
        "speed_over_muon_peer": timed.ratio(MUON_PEER, over=BASELINE),
        "fastest_peer": fastest_peer,
        "speed_over_fastest_peer": timed.ratio(fastest_peer, over=BASELINE),
        "nesterov_time_over_baseline": timed.ratio(NESTEROV, over=BASELINE),
        "tokens_per_second": tokens_per_second,
        "flops_per_second": flops,
        "share_of_product_rate": flops / matmul_flops,
        "utilisation": mfu(flops, hardware(device)),
    }


def teleport_share() -> dict[str, float]:
    """Times all steps of `laptop`'s cheapest run, in which teleportation takes the largest share."""
    only = {"dataset": ["tinystories"], "size": ["small"], "rule": [BASELINE], "teleport": ["on"]}
    [planned] = Grid(load_suite("laptop"), Selection(only)).expand().planned_runs
    trainer = contenders.trainer_for(planned.spec, torch.device("cpu"))
    teleporter, spent = trainer.teleporter, []
    assert teleporter is not None

    def timed(step: int) -> Event | None:
        began = time.perf_counter()
        event = teleporter(step)
        spent.append(time.perf_counter() - began)
        return event

    trainer.teleporter = timed  # type: ignore[assignment]
    total = sum(map(seconds, [contenders.stepper(trainer)] * planned.spec.train.steps))
    return {"seconds": sum(spent), "run_seconds": total, "share": sum(spent) / total}
