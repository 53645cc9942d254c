"""Step times beside the peers, and the share of a run that teleportation takes."""

import time
from typing import Any

import torch

from baselines.kernels import product
from baselines.rule_info import Footprint, flops_per_token
from baselines.teleport import Event
from harness.bench import contenders
from harness.bench.contenders import ADAMW_PEER, BASELINE, MUON_PEER, NESTEROV
from harness.bench.timing import Turns, seconds
from harness.cost import peak_flops
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import Selection
from harness.training.execution import hardware

# The narrow shape's steps are short, so it takes more of them to steady a median.
_MORE_ROUNDS = {"narrow vocabulary": 8}


def best_product_rate(device: torch.device) -> float:
    """Operations a second of the fastest square product, by either backend."""
    sizes, dtype = (
        ((4096, 8192), torch.bfloat16) if device.type == "cuda" else ((512, 1024, 2048), torch.float32)
    )

    def rate(size: int, multiply: Any) -> float:
        a = torch.randn(size, size, device=device, dtype=dtype)
        return 2 * size**3 / min(seconds(lambda: multiply(a, a)[0, 0].item()) for _ in range(5))

    return max(rate(size, multiply) for size in sizes for multiply in (torch.matmul, product))


def time_steps(shape: str, device: torch.device, rounds: int, product_rate: float) -> dict[str, Any]:
    names = (BASELINE, NESTEROV, ADAMW_PEER, MUON_PEER)
    steps = {name: contenders.contender(name, shape, device) for name in names}
    turns = Turns(steps, rounds * _MORE_ROUNDS.get(shape, 1))
    spec, peak = contenders.spec_of(shape), peak_flops(hardware(device))
    tokens_per_second = spec.tokens_per_step / turns.medians[BASELINE]
    flops = tokens_per_second * flops_per_token(spec.model, spec.vocabulary, Footprint())
    return {
        "shape": shape,
        "median_seconds": turns.medians,
        "speed_over_adamw_peer": turns.ratio(ADAMW_PEER, over=BASELINE),
        "speed_over_muon_peer": turns.ratio(MUON_PEER, over=BASELINE),
        "nesterov_time_over_baseline": turns.ratio(NESTEROV, over=BASELINE),
        "tokens_per_second": tokens_per_second,
        "flops_per_second": flops,
        "share_of_product_rate": flops / product_rate,
        "utilisation": flops / peak if peak else None,
    }


def teleport_share() -> dict[str, float]:
    """Over all steps of `laptop`'s cheapest run, where a teleport weighs most."""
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
