"""How often the check fails a true reproduction, and how often it catches a wrong one.

Run as `python -m paper_tables.simulation`. Each trial makes up the 18 cells that the paper trained and puts
them through `judge` and `exit_code`. Only seed noise is simulated, not the effect of a wrong assumption.
"""

import argparse
import random
from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from paper_tables.checks import exit_code
from paper_tables.names import BEST, LOSSES, PAPER_RULES, split_rule
from paper_tables.paper import Cell, Paper, load_paper
from paper_tables.results import Results
from paper_tables.verdicts import judge

Losses = dict[Cell, float]
Fault = Callable[[Losses, Cell], Losses]  # Given the true losses and a cell drawn at random.
ERROR = 0.05


def no_fault(losses: Losses, _: Cell) -> Losses:
    return losses


def error_everywhere(losses: Losses, _: Cell) -> Losses:
    return {cell: loss + ERROR for cell, loss in losses.items()}


def error_in_one_cell(losses: Losses, faulty: Cell) -> Losses:
    return {cell: loss + ERROR * (cell[:3] == faulty[:3]) for cell, loss in losses.items()}


def no_gain_anywhere(losses: Losses, _: Cell) -> Losses:
    return {cell: losses[_without_momentum(cell)] for cell in losses}


def no_gain_in_one_cell(losses: Losses, faulty: Cell) -> Losses:
    return {cell: losses[_without_momentum(cell) if cell[:3] == faulty[:3] else cell] for cell in losses}


@dataclass(frozen=True)
class Scenario:
    fault: Fault = no_fault
    seeds: int = 1
    noisy_paper: bool = False  # The published numbers are one noisy seed too, not the truth.


SCENARIOS = {
    "True reproduction, 1 seed": Scenario(),
    "True reproduction, 3 seeds": Scenario(seeds=3),
    "True reproduction, 1 seed, the paper's numbers noisy too": Scenario(noisy_paper=True),
    "Every loss 0.05 too high": Scenario(error_everywhere),
    "One momentum cell 0.05 too high": Scenario(error_in_one_cell),
    "No momentum gain anywhere": Scenario(no_gain_anywhere),
    "No momentum gain in one cell": Scenario(no_gain_in_one_cell),
}


def failures(scenario: Scenario, trials: int, seed: int = 0) -> tuple[int, int]:
    """The number of trials in which `check` exits 1, without and with `--strict`."""
    rng, paper = random.Random(seed), load_paper()
    truth = _true_losses(paper)
    with_momentum = [cell for cell in paper.numbers if cell[3] == BEST and cell != _without_momentum(cell)]
    plain = strict = 0
    for _ in range(trials):
        losses = scenario.fault(truth, rng.choice(with_momentum))
        runs = pd.DataFrame(
            [row for k in range(scenario.seeds) for row in _rows(_noisy(losses, paper, rng), k)]
        )
        checks = judge(Results(runs), _reported(paper, truth, rng) if scenario.noisy_paper else paper)
        plain += exit_code(checks, runs) == 1
        strict += exit_code(checks, runs, strict=True) == 1
    return plain, strict


def _true_losses(paper: Paper) -> Losses:
    """The published losses, with TinyStories' Euler cells at the hardest value that claim 5 allows.

    Two of those cells are unknown. The third is doubtful: were it true, claims 3 and 5 could not both be.
    """
    truth = {
        cell: number.value for cell, number in paper.numbers.items() if cell[3] in LOSSES and not number.doubt
    }
    for rule in PAPER_RULES:
        rival = f"{split_rule(rule)[0]}-lie-trotter"
        penalty = truth["openwebtext", "small", rule, BEST] - truth["openwebtext", "small", rival, BEST]
        truth.setdefault(
            ("tinystories", "small", rule, BEST), truth["tinystories", "small", rival, BEST] + penalty
        )
    return truth


def _without_momentum(cell: Cell) -> Cell:
    dataset, size, rule, metric = cell
    return dataset, size, f"gd-{split_rule(rule)[1]}", metric


def _noisy(losses: Losses, paper: Paper, rng: random.Random) -> Losses:
    """Independent noise for every number, which is the worst case for paired differences."""
    return {cell: rng.gauss(loss, paper.noise.seed) for cell, loss in losses.items()}


def _reported(paper: Paper, truth: Losses, rng: random.Random) -> Paper:
    drawn = _noisy(truth, paper, rng)
    numbers = {
        cell: n.model_copy(update={"value": drawn[cell]})
        for cell, n in paper.numbers.items()
        if cell in drawn
    }
    return paper.model_copy(update={"numbers": numbers})


def _rows(losses: Losses, seed: int) -> list[dict[str, object]]:
    rows: dict[tuple[str, str, str], dict[str, object]] = {}
    for (dataset, size, rule, metric), loss in losses.items():
        axes: dict[str, object] = {"dataset": dataset, "size": size, "rule": rule, "seed": seed}
        rows.setdefault((dataset, size, rule), axes)[metric] = loss
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="for each scenario")
    trials = parser.parse_args().trials
    print("| Scenario | Fails | Fails with `--strict` |\n|---|--:|--:|")
    for name, scenario in SCENARIOS.items():
        plain, strict = failures(scenario, trials)
        print(f"| {name} | {plain / trials:.2%} | {strict / trials:.2%} |", flush=True)


if __name__ == "__main__":
    main()
