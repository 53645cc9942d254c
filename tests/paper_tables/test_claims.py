import numpy as np
import pandas as pd
import pytest

from paper_tables.names import ACCURACIES, PAPER_RULES, SIZES
from tests.paper_tables.synthetic import GAINS, checks_of, curve, run, select, verdicts
from tools import simulation

NESTEROV = "nesterov-lie-trotter"


def momentum_claim(gains, **cells):
    """Claim 3 on seeds whose levels differ far more than the rules do, so that only pairing can tell."""
    rows = [run(loss=3.0 + seed, seed=seed, **cells) for seed in range(len(gains))]
    rows += [run(NESTEROV, 3.0 + seed - gain, seed=seed, **cells) for seed, gain in enumerate(gains)]
    (check,) = select(checks_of(*rows), claim=3)
    return check


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ([0.008], "holds"),
        ([0.0077], "inconclusive"),
        ([-0.008], "reversed"),
        ([0.002, 0.0021, 0.0019], "holds"),
        ([0.05, 0.2, -0.04], "inconclusive"),
        ([0.0, 0.0], "inconclusive"),
        ([-0.001, -0.001], "inconclusive"),  # a tie, as in a table with three decimals
        ([0.006, 0.006], "holds"),
    ],
)
def test_a_claim_needs_a_difference_beyond_its_interval(gains, verdict):
    check = momentum_claim(gains)
    assert (check.verdict, check.fails()) == (verdict, verdict == "reversed")


def test_more_comparisons_widen_the_interval():
    checks = checks_of(run(loss=3.0), run(NESTEROV, 2.992), run("polyak-lie-trotter", 2.992))
    assert verdicts(checks, claim=3) == ["inconclusive"]


@pytest.mark.parametrize("cells", [{"protocol": "modified"}, {"dataset": "sotu"}])
def test_at_another_scale_one_seed_shows_only_a_direction_and_no_claim_fails(cells):
    single, several = momentum_claim([0.5], **cells), momentum_claim([-0.5, -0.51, -0.49], **cells)
    assert (single.verdict, single.measured, single.tolerance) == ("inconclusive", 0.5, None)
    assert (several.verdict, several.fails(strict=True)) == ("reversed", False)


def test_a_setting_that_the_paper_did_not_train_cannot_fail():
    check = momentum_claim([-0.1], dataset="tinystories", size="medium")
    assert (check.verdict, check.fails()) == ("reversed", False)


def test_surviving_seeds_decide_nothing():
    checks = checks_of(run(), run(NESTEROV, 2.9), run(NESTEROV, seed=1, status="diverged"))
    assert verdicts(checks, claim=3) == ["inconclusive"]


def test_claims_ignore_teleported_runs_and_other_rules():
    checks = checks_of(run(), run(NESTEROV, 2.92), run("verlet", 1.0), run(loss=1.0, teleport="on"))
    (claim,) = select(checks, claim=1)
    assert claim.verdict == "holds"
    assert "1 of 5 pairs of rules" in claim.note


@pytest.mark.parametrize(("crossed_until", "verdict"), [(3000, "holds"), (5000, "reversed")])
def test_claim_2_looks_at_every_window_after_warm_up(crossed_until, verdict):
    steps, rows = np.arange(0, 30001, 100), (run(), run("gd-euler", 3.02))
    euler = np.where(steps <= crossed_until, 2.9, 3.02)
    curves = pd.concat([curve(rows[0], steps, 2.99), curve(rows[1], steps, euler)])
    assert verdicts(checks_of(*rows, curves=curves), claim=2) == [verdict]


@pytest.mark.parametrize(("gain", "verdict"), [(0.06, "holds"), (0.03, "inconclusive"), (0.0, "reversed")])
def test_claim_5_compares_the_gain_between_data_sets(gain, verdict):
    stories = (
        run(NESTEROV, 1.078, dataset="tinystories"),
        run("nesterov-euler", 1.078 + gain, dataset="tinystories"),
    )
    checks = checks_of(*stories, run(NESTEROV, 2.92), run("nesterov-euler", 2.95))
    assert verdicts(checks, claim=5, dataset=None) == [verdict]


@pytest.mark.parametrize(
    ("loss", "accuracy", "verdict"),
    [(2.92, 0.318, "holds"), (2.92, 0.305, "inconclusive"), (2.92, 0.28, "reversed"), (3.1, 0.28, "holds")],
)
def test_claim_6_asks_the_lower_loss_for_the_higher_accuracy(loss, accuracy, verdict):
    rows = run(hellaswag_10shot_acc_norm=0.3), run(NESTEROV, loss, hellaswag_10shot_acc_norm=accuracy)
    assert verdicts(checks_of(*rows), claim=6) == [verdict]


@pytest.mark.parametrize(
    ("best_step", "depth", "train_slope", "verdict"),
    [
        (7600, 0.5, -1, "holds"),
        (7600, 0.5, 1, "inconclusive"),
        (10000, 0.01, -1, "inconclusive"),
        (10000, 0.5, -1, "reversed"),
    ],
)
def test_claim_7_is_reversed_only_by_a_clear_minimum_elsewhere(best_step, depth, train_slope, verdict):
    row, steps = run(dataset="tinystories", best_step=best_step), np.arange(0, 10001, 100)
    curves = curve(
        row, steps, 1.1 + depth * abs(steps - best_step) / 1e4, train_loss=2 + train_slope * steps / 1e4
    )
    assert verdicts(checks_of(row, curves=curves), claim=7) == [verdict]


@pytest.mark.parametrize(
    ("digest", "verdict", "note"),
    [("ours", "reversed", "same validation tokens"), ("other", "holds", "another split")],
)
def test_claim_8_prefers_gpt2_scored_on_our_own_tokens(digest, verdict, note):
    references = pd.DataFrame(
        [{"dataset": "openwebtext", "model": "gpt2", "data_digest": digest, "val_loss": 2.9}]
    )
    (check,) = select(checks_of(run(data_digest="ours"), references=references), claim=8)
    assert check.verdict == verdict
    assert note in check.note


def test_claim_8_corrects_for_picking_the_best_of_six():
    references = pd.DataFrame(
        [{"dataset": "openwebtext", "model": "gpt2", "data_digest": "a", "val_loss": 3}]
    )
    # The gain of 0.0065 is 2.3 standard deviations: enough for one rule, and not for the luckiest of six.
    rows = [run(rule, 2.9935 + index / 1000, data_digest="a") for index, rule in enumerate(PAPER_RULES)]
    assert verdicts(checks_of(rows[0], references=references), claim=8) == ["holds"]
    assert verdicts(checks_of(*rows, references=references), claim=8) == ["inconclusive"]


def test_claim_8_is_never_won_by_a_smaller_vocabulary_or_other_text():
    assert not select(checks_of(run(loss=1.9, protocol="modified", tokenizer="bytes")), claim=8)
    rows = (run(loss=1.9, protocol="modified", seed=seed) for seed in range(3))
    assert verdicts(checks_of(*rows), claim=8) == ["inconclusive"]


def test_the_check_passes_true_reproductions_and_catches_wrong_ones():
    false_alarms, _ = simulation.failures(simulation.Scenario(), trials=100)
    assert false_alarms <= 2  # Three or more would be unlikely (8%) even at the allowed rate of 1%.
    for fault in (simulation.error_everywhere, simulation.error_in_one_run, simulation.no_gain_anywhere):
        assert simulation.failures(simulation.Scenario(fault, noisy_paper=True), trials=10) == (10, 10)


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5, 6, 8])
def test_a_claim_is_no_easier_to_win_while_other_runs_are_unfinished(number):
    scores, steps = dict.fromkeys(ACCURACIES, 0.3), np.arange(0, 30001, 1000)
    rows = [run(rule, 3 - GAINS[rule] ** 2, size=size, **scores) for size in SIZES for rule in PAPER_RULES]
    curves = pd.concat(curve(row, steps, row["best_val_loss"]) for row in rows)
    waiting = [row | {"status": "queued"} if row["size"] == "medium" else row for row in rows]
    (early,), (late,) = (
        select(checks_of(*each, curves=curves), claim=number, size="small") for each in (waiting, rows)
    )
    assert early.tolerance == late.tolerance


def test_claim_6_is_no_easier_to_win_while_other_runs_wait_for_their_scores():
    def tolerance(*scored):
        rows = [run(rule, size=size, recipe=rule) for size in SIZES for rule in ("gd-lie-trotter", NESTEROV)]
        rows = [row | dict.fromkeys(ACCURACIES if row["size"] in scored else (), 0.3) for row in rows]
        return select(checks_of(*rows), claim=6, size="small")[0].tolerance

    assert tolerance("small") == tolerance("small", "medium")
