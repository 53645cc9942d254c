"""A user's own claims and baseline, the fairness flags, and the advice on seeds."""

import math
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from paper_tables import ReportSettings, TableError, UserClaim, exit_code, judge, summary
from paper_tables.judging.comparisons import Estimate, paired_gaps
from paper_tables.judging.study import Study
from paper_tables.results import Results
from tests.paper_tables.synthetic import curve, results, run, select
from tools import simulation

GD, NESTEROV = "gd-lie-trotter", "nesterov-lie-trotter"
MINE_WINS = UserClaim("mine wins", "mine", GD)
CLEAR, NOISY = (-0.03, -0.031, -0.029), (-0.004, 0.002, -0.007)


def arm(rule=GD, gaps=(0, 0, 0), **cells):
    """The seeds' levels differ far more than the arms do, so that only pairing can tell the arms apart."""
    cells = {"dataset": "sotu", "size": "tiny", "protocol": "modified"} | cells
    return [run(rule, 2 + seed + gap, seed=seed, **cells) for seed, gap in enumerate(gaps)]


def sweep(rule, losses):
    return [
        arm(rule, [loss], tuning=True, tuned=f"lr={10**power}")[0] | {"seed": 1000}
        for power, loss in enumerate(losses)
    ]


def judged(rows, *claims, **options):
    found = results(*rows, claims=claims, **options)
    checks = judge(found)
    return (
        [check for check in checks if "name" in check.as_dict()],
        summary(found, checks),
        exit_code(checks, found.runs),
    )


def gaps(found):
    every = (gap for setting in Study(found).compared for gap in paired_gaps(setting))
    return {(gap.arm.name(), gap.baseline.name()): round(gap.estimate.mean, 6) for gap in every}


@pytest.mark.parametrize(
    ("differences", "by", "verdict", "code"),
    [
        (CLEAR, 0, "holds", 0),
        (CLEAR, 0.02, "holds", 0),
        (CLEAR, 0.029, "inconclusive", 3),
        (CLEAR, 0.05, "reversed", 1),
        ((0.03, 0.031, 0.029), 0, "reversed", 1),
        (NOISY, 0, "inconclusive", 3),
        ((-0.5,), 0, "inconclusive", 3),
    ],
)
def test_a_claim_gates_the_exit_code_and_the_summary_says_why(differences, by, verdict, code):
    (check,), overview, exits = judged(arm() + arm("mine", differences), replace(MINE_WINS, by=by))
    assert (check.verdict, exits) == (verdict, code)
    assert check.as_dict()["measured"] == pytest.approx(-np.mean(differences))
    assert overview.exit_reason == (
        f'The exit code is {code}: your claim "mine wins" is {verdict}.' if code else ""
    )


def test_the_correction_covers_all_claims_even_those_that_cannot_be_tested():
    (check, absent), _, code = judged(arm() + arm("mine", CLEAR), MINE_WINS, UserClaim("later", "other", GD))
    interval = stats.ttest_1samp(CLEAR, 0).confidence_interval(1 - 0.05 / 2)
    assert check.tolerance == pytest.approx((interval.high - interval.low) / 2)
    assert (absent.verdict, code) == ("inconclusive", 3)


@pytest.mark.parametrize(
    "mine",
    [
        arm("mine", CLEAR, status="running"),
        arm("mine", CLEAR, batch_digest="other"),
        [*arm("mine", CLEAR), arm("mine", status="diverged")[0] | {"seed": 3}],
    ],
)
def test_unfinished_unpaired_or_surviving_seeds_decide_nothing(mine):
    (check,), overview, _ = judged(arm(batch_digest="ours") + mine, MINE_WINS)
    assert (check.verdict, check.seeds_needed) == ("inconclusive", None)
    assert not any("seeds would" in note for note in overview.notes)


def test_an_unfinished_curve_can_be_drawn_and_changes_no_verdict():
    steps, done = np.arange(0, 30001, 1000), [run(), run("gd-euler", 3.02)]
    running = run("gd-euler", 1.0, seed=1, status="running"), run(loss=9.0, seed=1, status="running")
    curves = pd.concat([curve(row, steps, row["best_val_loss"]) for row in (*done, *running)])
    everything = results(*done, *running, curves=curves)
    unbegun = (row | {"best_val_loss": None} for row in running)
    assert judge(everything) == judge(
        results(*done, *unbegun, curves=curves[curves["id"].isin(r["id"] for r in done)])
    )
    study = Study(everything)
    assert [study.unfinished_curves[run.id]["val_loss"].iloc[-1] for run in study.arms[0].unfinished] == [1.0]


def test_the_summary_answers_the_users_question_with_one_sign():
    rows = arm() + arm(NESTEROV, (-0.01, -0.011, -0.009)) + arm("mine", CLEAR, parameters=5)
    _, overview, _ = judged(rows, MINE_WINS)
    claims, measured = overview.tables
    assert claims.rows == [["mine wins", "mine beats gd-lie-trotter", "−0.0300 ± 0.0025", "holds"]]
    assert measured.rows[-1] == ["mine", "3", "2.970", "−0.0300 ± 0.0025"]
    assert overview.opening[1] == (
        "The best arm is mine. Its best validation loss minus that of gd-lie-trotter is −0.0300 ± 0.0025 "
        "nats per token."
    )
    assert overview.headline == 'Your claim "mine wins" holds.'


def test_the_opening_counts_only_runs_that_have_ended():
    *ended, last = sweep("mine", (3, math.inf, 2))
    _, overview, _ = judged([*arm(), *arm("mine", status="pending"), *ended, last | {"status": "running"}])
    assert overview.opening == ["3 runs finished: 1 arm on sotu tiny, with 3 seeds, after 2 runs of tuning."]


def test_an_arm_that_was_tuned_and_has_no_seeds_yet_is_unfinished():
    rows = [*arm(), *arm("mine", CLEAR)]
    assert judged(rows, MINE_WINS)[2] == 0
    assert judged([*rows, *sweep("rival", (3, 2, 3))], MINE_WINS)[2] == 3
    assert judged([*rows, *sweep("rival", (3, 2, 3)), *arm("rival")], MINE_WINS)[2] == 0


def test_one_seed_is_promised_no_interval():
    _, overview, _ = judged(arm() + arm("mine", (-0.5,)), MINE_WINS)
    shown = [
        *overview.opening,
        *(text for table in overview.tables for text in (table.caption, *table.rows[-1])),
    ]
    assert not any("±" in text for text in shown)


CONTROLS = results(*arm(), *arm(gaps=[-0.1] * 3, control="wider"), *arm("mine", [-0.3] * 3))


@pytest.mark.parametrize("name", ["wider", f"{GD}:wider"])
def test_a_control_can_be_the_baseline_in_the_terminal_too(name):
    found = CONTROLS.with_baseline(name)
    assert gaps(found) == {(GD, f"{GD} (wider)"): 0.1, ("mine", f"{GD} (wider)"): -0.2}
    assert [row[-1] for row in summary(found, judge(found)).tables[0].rows] == [
        "+0.1000",
        "baseline",
        "−0.2000",
    ]


def test_an_unknown_or_ambiguous_baseline_is_refused_with_the_choices():
    with pytest.raises(TableError, match=f"'widr'. Choose among: {GD}, {GD}:wider, mine"):
        CONTROLS.with_baseline("widr")
    with pytest.raises(TableError, match=f"Choose among: {GD}:wider, mine:wider"):
        results(*arm(control="wider"), *arm("mine", control="wider")).with_baseline("wider")


def test_one_rule_is_compared_across_an_axis_without_being_asked():
    found = results(*arm(variant="optim.name=adamw"), *arm(gaps=CLEAR, variant="optim.name=muon"))
    adamw, muon = f"{GD} (optim.name=adamw)", f"{GD} (optim.name=muon)"
    assert gaps(found) == {(muon, adamw): -0.03}
    assert gaps(found.with_baseline("optim.name=muon")) == {(adamw, muon): 0.03}


def test_across_an_axis_each_rule_meets_itself_and_other_axes_stay_apart():
    rows = []
    for rule, gain in ((GD, 0.1), ("mine", 0.2)):
        for rest in ("a", "b"):
            rows += arm(rule, variant=f"{rest}, train.batch_size=8", batch_digest="8")
            rows += arm(
                rule, np.array(CLEAR) - gain, variant=f"{rest}, train.batch_size=16", batch_digest="16"
            )
    found = results(*rows).with_baseline("train.batch_size=8")
    assert [str(setting.key.variant) for setting in Study(found).compared] == ["a", "b"]
    assert sorted(gaps(found).values()) == [-0.23, -0.13]
    checks, _, _ = judged(rows, UserClaim("larger", "train.batch_size=16", "train.batch_size=8"))
    assert [(c.verdict, len(c.parts), c.flags) for c in checks] == [("holds", 2, "other batches")] * 2


def test_names_colours_and_order_reach_the_arms():
    report = ReportSettings(
        names={GD: "GPT", "mine": "Ours"}, colours={"wider": "red"}, order=["mine", "wider"]
    )
    (setting,) = Study(replace(CONTROLS, report=report)).compared
    assert [(arm.title, arm.colour) for arm in setting.arms] == [
        ("Ours", ""),
        ("GPT (wider)", "red"),
        ("GPT", ""),
    ]
    assert Study(CONTROLS).arms[1].title == "GD+Lie-Trotter (wider)"


def test_across_an_axis_an_arm_takes_the_names_of_its_rule_and_its_value():
    rows = [row for rule in (GD, "mine") for name in "ab" for row in arm(rule, variant=f"optim.name={name}")]
    report = ReportSettings(
        "optim.name=a", names={"mine": "Ours", "optim.name=b": "B"}, colours={"mine": "red"}
    )
    (setting,) = Study(results(*rows, report=report)).compared
    assert {arm.name(): arm.colour for arm in setting.arms} == {
        f"{GD} (optim.name=a)": "",
        f"{GD} (B)": "",
        "Ours (optim.name=a)": "red",
        "Ours (B)": "red",
    }


def test_scores_on_other_tokens_are_not_paired():
    rows = arm(loss_on_wiki=4.0, digest_on_wiki="a") + arm("mine", loss_on_wiki=3.9, digest_on_wiki="a")
    study = Study(results(*rows, *arm("other", loss_on_wiki=1.0, digest_on_wiki="b")))
    ((score,), (setting,)) = study.scores, study.compared
    assert [(gap.arm.name(), gap.text) for gap in paired_gaps(setting, score.column)] == [("mine", "−0.1000")]


@pytest.mark.parametrize(
    ("ours", "theirs", "sweeps", "flags"),
    [
        ({"parameters": 105}, {"parameters": 100}, [], None),
        ({"parameters": 106}, {"parameters": 100}, [], "parameters +6.0%"),
        ({"flops_per_step": 1e9}, {"flops_per_step": 2e9}, [], "FLOPs −50.0%"),
        ({"tuned": "lr=10"}, {}, sweep("mine", (3, 2, 3)), "unequal tuning (3 against 0 runs)"),
        ({"tuned": "lr=10"}, {}, [], "unequal tuning (only one was tuned)"),
        (
            {"tuned": "lr=10"},
            {"tuned": "lr=10"},
            sweep("mine", (3, 2, 3)) + sweep(GD, (3, 2, math.inf)),
            None,
        ),
        (
            {"tuned": "lr=10"},
            {"tuned": "lr=10"},
            sweep("mine", (3, 2, 3)) + sweep(GD, (3, 2)),
            f"unequal tuning (3 against 2 runs), {GD}: best at the edge of the sweep (highest lr)",
        ),
    ],
)
def test_an_unfair_comparison_is_flagged_wherever_it_is_shown(ours, theirs, sweeps, flags):
    rows = arm(**theirs) + arm("mine", CLEAR, **ours) + sweeps
    (check,), overview, code = judged(rows, MINE_WINS)
    (gap,) = select(judge(results(*rows)), kind="gap")
    assert (check.as_dict().get("flags"), gap.as_dict().get("flags"), code) == (flags, flags, 0)
    if flags:
        for table in overview.tables:
            cell = table.rows[-1][-1]
            assert cell == flags or f"{cell} {flags}" in table.caption.splitlines()
        assert flags in overview.headline
        assert flags in overview.opening[1]


def test_flags_that_would_not_fit_a_terminal_become_footnotes():
    big = {"parameters": 200, "flops_per_step": 200, "tuned": "lr=1"}
    _, overview, _ = judged(arm(parameters=100, flops_per_step=100) + arm("mine", CLEAR, **big))
    (table,) = overview.tables
    assert [row[-1] for row in table.rows] == ["", "[1]"]
    assert table.caption.startswith(
        "[1] parameters +100.0%, FLOPs +100.0%, unequal tuning (only one was tuned)\n"
    )


def test_the_papers_gaps_and_claims_are_flagged_too():
    found = results(run(parameters=124), run(NESTEROV, 2.92, parameters=162))
    gap_table, claim_table, _ = summary(found, judge(found)).tables
    assert gap_table.rows[0][-1] == claim_table.rows[0][-1] == "parameters +30.6%"


@pytest.mark.parametrize(("effect", "comparisons"), [(0.5, 1), (1.0, 1), (1.0, 4), (2.0, 1)])
def test_the_advised_seeds_have_the_power_of_an_exact_t_test(effect, comparisons):
    def power(seeds):
        critical = stats.t.ppf(1 - 0.025 / comparisons, seeds - 1)
        return stats.nct.sf(critical, seeds - 1, effect * math.sqrt(seeds))

    seeds = Estimate([effect], noise=1.0, comparisons=comparisons).seeds_to_decide()
    assert power(seeds) >= 0.79
    assert power(seeds - 2) < 0.8


def test_an_inconclusive_claim_gets_its_seeds_their_cost_and_the_command():
    rows = arm(gpu_hours=2) + arm("mine", NOISY, gpu_hours=3) + arm("other", gpu_hours=50)
    (check,), overview, _ = judged(rows, MINE_WINS, command="yuriibench reproduce out")
    # The gap is 0.003 and its standard deviation 0.0046, for which a t test at a second look's 99% needs 31 pairs.
    assert check.as_dict()["seeds_needed"] == 31
    assert overview.notes[-1] == (
        '31 seeds would probably decide "mine wins". That takes 56 more runs and about 140 GPU-hours: '
        "yuriibench reproduce out --only rule=gd-lie-trotter,mine --seeds 31"
    )


@pytest.mark.parametrize(("differences", "hopeless"), [((-0.1, -0.1, -0.1), False), ((-0.1, 0.1, 0), True)])
def test_only_a_gap_that_is_lost_in_its_noise_is_called_undecidable(differences, hopeless):
    (check,), overview, _ = judged(arm() + arm("mine", differences), MINE_WINS)
    assert any(note.startswith("Even 1,000 seeds") for note in overview.notes) == hopeless
    assert ("its noise is unknown" in check.note) != hopeless


def test_one_seed_on_a_cpu_is_told_to_run_three_and_how_long_that_takes():
    cost = {"gpu_hours": 0.05, "execution": "device cpu, threads 1"}
    _, overview, _ = judged(arm(gaps=[0], **cost) + arm("mine", [-0.1], **cost), MINE_WINS, command="again")
    assert re.search("4 more runs and about 12 minutes of training: again --seeds 3$", overview.notes[-1])


def test_the_papers_claims_get_that_advice_too():
    found = results(run("polyak-lie-trotter", 2.925), run(NESTEROV, 2.92))
    checks = judge(found)
    assert [check.seeds_needed for check in select(checks, claim=4)] == [11]
    assert any(
        note.startswith('11 seeds would probably decide "Nesterov beats')
        for note in summary(found, checks).notes
    )


def test_the_command_is_for_the_cheapest_setting_and_the_others_are_listed():
    rows = []
    for size, hours, differences in (("large", 9, NOISY), ("tiny", 1, (-0.004, 0.001, -0.007))):
        rows += arm(size=size, gpu_hours=hours) + arm("mine", differences, size=size, gpu_hours=hours)
    (large, tiny), overview, _ = judged(rows, MINE_WINS, command="again")
    advice = overview.notes[-1]
    assert advice.startswith(f'{tiny.seeds_needed} seeds would probably decide "mine wins" on sotu tiny (')
    assert f"({large.seeds_needed} on sotu large)" in advice
    assert re.search(f"again --only size=tiny --seeds {tiny.seeds_needed}$", advice)


def test_without_a_difference_a_claim_seldom_holds():
    # At a true rate of 2.5%, more than 10 of 200 has a chance of 1.3%.
    assert simulation.confirmations(simulation.ClaimScenario((3,), claims=2), trials=200) <= 10
    assert simulation.confirmations(simulation.ClaimScenario((5,), gain=0.02), trials=10) == 10


@pytest.mark.parametrize(
    ("looks", "confidence"),
    [((1, 1, 1, 1), 0.95), ((1, 1, 1, 2), 0.99), ((1, 1, 4, 9), 1 - 0.02 / 6), ((1, 2, 2, 2), 0.95)],
)
def test_each_look_that_could_have_decided_widens_the_next(looks, confidence):
    differences = (*CLEAR, -0.028)
    mine = [row | {"look": look} for row, look in zip(arm("mine", differences), looks, strict=True)]
    (check,), _, _ = judged(arm(gaps=[0] * 4) + mine, MINE_WINS)
    interval = stats.ttest_1samp(differences, 0).confidence_interval(confidence)
    assert check.tolerance == pytest.approx((interval.high - interval.low) / 2)


def test_stopping_a_command_because_its_claim_holds_gains_nothing():
    rows = arm(gaps=[0] * 3) + arm("mine", (-0.02, -0.03, -0.025))
    waiting = [row | {"seed": 3, "status": "interrupted"} for row in (rows[0], rows[-1])]
    (whole,), _, _ = judged(rows, MINE_WINS)
    (stopped,), _, _ = judged(rows + waiting, MINE_WINS)
    assert (whole.verdict, stopped.verdict) == ("holds", "inconclusive")
    assert stopped.tolerance == pytest.approx(stats.t.ppf(1 - 0.01 / 12, 2) * 0.005 / 3**0.5)
    assert "while seeds are unfinished" in stopped.note


def test_on_real_noise_adding_seeds_until_it_holds_seldom_confirms_a_false_claim(shared):
    groups = pd.read_csv(shared / "results" / "seed-noise.csv").groupby("group")["final_val_loss"]
    large, rng = [losses.to_numpy() for _, losses in groups if len(losses) >= 20], np.random.default_rng(0)
    trials, held = 4000, 0
    for trial in range(trials):
        ours, theirs = rng.permutation(large[trial % len(large)])[:20].reshape(2, 10)
        looks = (
            Estimate(list(theirs - ours)[:seeds], look=look) for look, seeds in enumerate((3, 5, 7, 10), 1)
        )
        held += any(each.excludes_zero and each.mean > 0 for each in looks)
    assert 0.015 < held / trials <= 0.035


def test_a_longer_run_keeps_its_later_validations_but_not_its_denser_ones():
    rows = arm(gaps=[0]) + arm("mine", [-0.5])
    curves = [
        curve(rows[0], [0, 10, 20], [1, 2.1, 2]),
        curve(rows[1], [5, 10, 20, 25, 30], [1.5, 3, 3, 1.6, 1.9]),
    ]
    (check,), _, _ = judged(rows, MINE_WINS, curves=pd.concat(curves))
    assert (check.measured, check.flags) == (pytest.approx(0.1), "other validation steps")


def test_without_their_curves_runs_that_validate_at_other_steps_are_not_compared():
    every = [{"recipe": "a", "settings": f'{{"eval.every": {steps}}}'} for steps in (10, 5)]
    rows = arm(**every[0]) + arm(gaps=CLEAR, control="dense", **every[1])
    (check,), _, _ = judged(rows, UserClaim("dense wins", "dense", GD))
    assert check.verdict == "inconclusive"


def test_words_in_a_users_own_column_of_epochs_are_no_number():
    (check,), _, _ = judged(arm(epochs="about 3") + arm("mine", CLEAR, look="good"), MINE_WINS)
    assert check.verdict == "holds"


def own_table(**cells_of_mine):
    """Four seeds of a rule that clearly wins. A list gives each of its seeds a cell of its own."""
    rows = []
    for seed in range(4):
        shared = {
            "dataset": "web",
            "size": "s",
            "seed": seed,
            "tokenizer": "gpt2",
            "context": 128,
            "tokens": 1e6,
        }
        cells = {key: each[seed] if isinstance(each, list) else each for key, each in cells_of_mine.items()}
        rows += [shared | {"rule": "gd-lie-trotter", "best_val_loss": 3.0 + seed / 100}]
        rows += [shared | {"rule": "mine", "best_val_loss": 2.98 + seed * 0.0115} | cells]
    return Results(pd.DataFrame(rows), claims=[UserClaim("wins", "mine", "gd-lie-trotter")])


@pytest.mark.parametrize("state", ["failed", "crashed", "Killed"])
def test_a_trackers_word_for_a_lost_run_counts_in_a_dataframe_too(state):
    found = own_table(status=["finished"] * 3 + [state])
    assert exit_code(judge(own_table()), own_table().runs) == 0
    assert exit_code(judge(found), found.runs) == 3
    with pytest.raises(TableError, match="unknown status 'oom'"):
        judge(own_table(status="oom"))


def test_arms_of_your_own_table_with_other_tokens_are_flagged_or_not_compared():
    assert judge(own_table(tokenizer="bytes"))[0].verdict == "inconclusive"
    assert judge(own_table(tokenizer="GPT-2"))[0].verdict == "holds"
    assert judge(own_table(context=2048, tokens=2e6))[0].flags == "other context, tokens +100.0%"


@pytest.mark.parametrize("column", ["width", "n_embd"])
def test_models_of_different_sizes_are_not_pooled_as_seeds(column):
    assert judge(own_table(**{column: [128, 128, None, 128]}))[0].verdict == "holds"
    with pytest.raises(TableError, match=f"the seeds of mine differ in {column}"):
        judge(own_table(**{column: [128, 256, 512, 1024]}))
