"""How often the check fails a true reproduction, catches a wrong one, and confirms a user's claim.

Run as `python -m tools.simulation`. Each trial makes up results, for the 18 runs that the paper trained or
for a user's own rules, and puts them through the verdict code. Only seed noise is simulated, not the effect of a
wrong assumption.
"""

import argparse
import random
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from paper_tables import Paper, Results, UserClaim, exit_code, judge, load_paper
from paper_tables.judging.claims import user_claim_checks
from paper_tables.judging.study import Study
from paper_tables.names import BASELINE, BEST, LOSSES, PAPER_RULES, split_rule
from paper_tables.paper import NumberKey

Losses = dict[NumberKey, float]
Fault = Callable[[Losses, NumberKey], Losses]  # Takes the true losses and the key of a run drawn at random.
ERROR = 0.05


def no_fault(losses: Losses, _: NumberKey) -> Losses:
    return losses


def error_everywhere(losses: Losses, _: NumberKey) -> Losses:
    return {key: loss + ERROR for key, loss in losses.items()}


def error_in_one_run(losses: Losses, faulty: NumberKey) -> Losses:
    return {key: loss + ERROR * _same_run(key, faulty) for key, loss in losses.items()}


def no_gain_anywhere(losses: Losses, _: NumberKey) -> Losses:
    return {key: losses[_without_momentum(key)] for key in losses}


def no_gain_in_one_run(losses: Losses, faulty: NumberKey) -> Losses:
    return {key: losses[_without_momentum(key) if _same_run(key, faulty) else key] for key in losses}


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
    "One momentum run 0.05 too high": Scenario(error_in_one_run),
    "No momentum gain anywhere": Scenario(no_gain_anywhere),
    "No momentum gain in one run": Scenario(no_gain_in_one_run),
}


def failures(scenario: Scenario, trials: int, seed: int = 0) -> tuple[int, int]:
    """The number of trials in which `check` exits 1, without and with `--strict`."""
    rng, paper = random.Random(seed), load_paper()
    truth = _true_losses(paper)
    with_momentum = [
        key for key in paper.numbers if key in truth and key.metric == BEST and key != _without_momentum(key)
    ]
    plain = strict = 0
    for _ in range(trials):
        losses = scenario.fault(truth, rng.choice(with_momentum))
        rows = []
        for run_seed in range(scenario.seeds):
            rows += _rows(_noisy(losses, paper, rng), run_seed)
        runs = pd.DataFrame(rows)
        checks = judge(Results(runs), _reported(paper, truth, rng) if scenario.noisy_paper else paper)
        plain += exit_code(checks, runs) == 1
        strict += exit_code(checks, runs, strict=True) == 1
    return plain, strict


@dataclass(frozen=True)
class ClaimScenario:
    """A user claims of each of their rules that it beats the baseline."""

    # The user looks after each of these numbers of seeds, and stops once a claim holds.
    seeds: tuple[int, ...]
    claims: int = 1
    gain: float = 0.0  # By how much each rule is truly better.
    protocol: str = "modified"
    watches: bool = False  # Whether the user also looks as each seed finishes.


CLAIM_SCENARIOS = {
    "No difference, 1 seed, the paper's protocol": ClaimScenario((1,), protocol="paper"),
    "No difference, 3 seeds": ClaimScenario((3,)),
    "No difference, 5 seeds, any of 4 claims": ClaimScenario((5,), claims=4),
    "No difference, trying 3, 5, 7 and 10 seeds until it holds": ClaimScenario((3, 5, 7, 10)),
    "The same, also looking as each seed finishes": ClaimScenario((3, 5, 7, 10), watches=True),
    "A gain of 0.005, 8 seeds": ClaimScenario((8,), gain=0.005),
}


def confirmations(scenario: ClaimScenario, trials: int, seed: int = 0) -> int:
    """The number of trials in which some claim of the user's holds."""
    rng, paper = random.Random(seed), load_paper()
    claims = [UserClaim(f"claim {index}", f"rule-{index}", BASELINE) for index in range(scenario.claims)]
    truth = {NumberKey("openwebtext", "small", claim.better, BEST): 3 - scenario.gain for claim in claims}
    truth[NumberKey("openwebtext", "small", BASELINE, BEST)] = 3

    def holds(by_seed: list[list[dict[str, object]]], finished: int) -> bool:
        asked = by_seed[: min(seeds for seeds in scenario.seeds if seeds >= finished)]
        runs = pd.DataFrame([row for rows in asked for row in rows]).assign(protocol=scenario.protocol)
        runs["status"] = ["done" if run_seed < finished else "running" for run_seed in runs["seed"]]
        runs["look"] = [1 + bisect_right(scenario.seeds, run_seed) for run_seed in runs["seed"]]
        return any(
            check.verdict == "holds"
            for check in user_claim_checks(Study(Results(runs, claims=claims)), paper)
        )

    count, moments = 0, range(1, max(scenario.seeds) + 1) if scenario.watches else scenario.seeds
    for _ in range(trials):
        by_seed = [_rows(_noisy(truth, paper, rng), run_seed) for run_seed in range(max(scenario.seeds))]
        count += any(holds(by_seed, finished) for finished in moments)
    return count


def _true_losses(paper: Paper) -> Losses:
    """The published losses, with TinyStories' Euler losses filled in.

    Two of those are unknown, and the third contradicts the paper's claims. We give Euler the same disadvantage
    as on OpenWebText, the smallest that the paper's claim about splittings allows and so the hardest to detect.
    """
    truth = {
        key: number.value
        for key, number in paper.numbers.items()
        if key.metric in LOSSES and not number.doubt
    }

    def small(dataset: str, rule: str) -> NumberKey:
        return NumberKey(dataset, "small", rule, BEST)

    for rule in PAPER_RULES:
        lie_trotter = f"{split_rule(rule)[0]}-lie-trotter"
        disadvantage = truth[small("openwebtext", rule)] - truth[small("openwebtext", lie_trotter)]
        truth.setdefault(small("tinystories", rule), truth[small("tinystories", lie_trotter)] + disadvantage)
    return truth


def _same_run(one: NumberKey, other: NumberKey) -> bool:
    return (one.dataset, one.size, one.rule) == (other.dataset, other.size, other.rule)


def _without_momentum(key: NumberKey) -> NumberKey:
    return key._replace(rule=f"gd-{split_rule(key.rule)[1]}")


def _noisy(losses: Losses, paper: Paper, rng: random.Random) -> Losses:
    """Independent noise for every number, which is the worst case for paired differences."""
    return {key: rng.gauss(loss, paper.noise.seed) for key, loss in losses.items()}


def _reported(paper: Paper, truth: Losses, rng: random.Random) -> Paper:
    drawn = _noisy(truth, paper, rng)
    numbers = {
        key: number.model_copy(update={"value": drawn[key]})
        for key, number in paper.numbers.items()
        if key in drawn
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
    print("\n| A user's claim | Trials | Holds |\n|---|--:|--:|")
    for name, claims in CLAIM_SCENARIOS.items():
        # Telling a rate of 2.5% from one of 3% takes more trials.
        count = trials * (5 if claims.gain == 0 else 1)
        print(f"| {name} | {count:,} | {confirmations(claims, count) / count:.2%} |", flush=True)


if __name__ == "__main__":
    main()
