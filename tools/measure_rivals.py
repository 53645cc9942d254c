"""Times a step of each rival and each block setting beside the baseline's, in turns and on one thread.

python -m tools.measure_rivals [--set KEY=VALUE ...]
"""

import argparse

import torch

from baselines.rivals import RIVALS
from harness.bench import BASELINE, NESTEROV, Rounds, our_step, trainer_for
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.planned import PlannedRun
from harness.suites.selection import Selection
from harness.terminal import print_table

MODERN = "model.norm=rms model.activation=swiglu model.qk_norm=true model.positions=rotary"
ARMS = [
    *((rule, "") for rule in (BASELINE, NESTEROV, *RIVALS)),
    ("embedding-skip", "rule.x0=table"),
    ("hyper-connections", "rule.dynamic=false"),
    *(
        (BASELINE, setting)
        for setting in (*MODERN.split(), "model.activation=relu2", MODERN, "model.loops=2")
    ),
]


def _planned(rule: str, settings: list[str]) -> PlannedRun:
    only = [f"rule={rule}", "dataset=tinystories", "size=medium", "teleport=off"]
    [planned] = Grid(load_suite("laptop"), Selection.parse(only, settings)).expand().planned_runs
    return planned


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="changes laptop's medium"
    )
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    torch.set_num_threads(1)
    runs = {f"{rule} {own}".strip(): _planned(rule, [*options.set, *own.split()]) for rule, own in ARMS}
    steps = {name: our_step(trainer_for(run.spec, torch.device("cpu"))) for name, run in runs.items()}
    rounds = Rounds(steps, options.rounds)
    rows = [
        [name, f"{run.flops / runs[BASELINE].flops:.2f}", f"{rounds.ratio(name, BASELINE):.2f}"]
        for name, run in runs.items()
    ]
    print_table(
        ["arm", "FLOPs", "time"], rows, f"The baseline's step takes {1e3 * rounds.medians[BASELINE]:.0f} ms"
    )


if __name__ == "__main__":
    main()
