"""Speed-ups, sweeps and paired tables."""

import numpy as np
import pandas as pd
import pytest

from paper_tables.report.measured import accuracy_table, paired_table, sweep_table
from paper_tables.speedup import speedups
from paper_tables.study import Study, curves_by_run
from tests.paper_tables.synthetic import curve, results, run

STEPS = np.arange(0, 101, 10)


def speedup(off, ons, overhead=1.0, extra=()):
    rows, curves = list(extra), []
    for seed, on in enumerate(ons):
        for teleport, losses, pace in (("off", off, 1.0), ("on", on, overhead)):
            rows.append(run(teleport=teleport, seed=seed))
            curves.append(curve(rows[-1], STEPS, losses, seconds=STEPS * pace))
    (found,) = speedups(Study(results(*rows, curves=pd.concat(curves))))
    return found


def falling(rate):
    return 5 - rate * STEPS / 100


def records(table):
    return [dict(zip(table.header, row, strict=True)) for row in table.rows]


def test_speedup_is_interpolated_and_time_includes_the_overhead():
    found = speedup(falling(1), [falling(1.3)] * 2, overhead=1.1)
    assert (found.ratios["step"].mean, found.ratios["seconds"].mean) == pytest.approx((1.3, 1.3 / 1.1))


def test_a_seed_that_never_reaches_the_target_counts_against_teleportation():
    found = speedup(falling(1), [falling(1.25), falling(0.8)])
    low, high = found.ratios["step"].interval
    assert (found.reached, found.seeds, found.ratios["step"].mean) == (1, 2, pytest.approx(1))
    assert low < 1 < high


def test_equal_runs_that_overfit_show_no_speedup():
    overfits = 1 + abs(STEPS - 70) / 100
    assert speedup(overfits, [overfits]).ratios["step"].mean == 1


def test_a_diverged_seed_leaves_no_speedup_to_report():
    found = speedup(falling(1), [falling(2)], extra=[run(teleport="on", seed=1, status="diverged")])
    assert (found.reached, found.seeds, found.ratios) == (1, 2, {})


@pytest.mark.parametrize(
    ("losses", "best", "flag"),
    [((3, 2, None), "3", ""), ((3, 2, 1), "10", "best at the edge of the sweep"), ((None,) * 3, "–", "")],
)
def test_a_sweep_flags_a_best_value_at_its_edge(losses, best, flag):
    rows = [
        run(loss=loss, tuning=True, tuned=f"lr={lr}") for lr, loss in zip((1, 3, 10), losses, strict=True)
    ]
    (row,) = records(sweep_table(Study(results(*rows))))
    assert (row.get("Best", "–"), row.get("Flags", "")) == (best, flag)


def test_any_rule_can_be_the_baseline_and_controls_meet_its_plain_arm():
    rows = [run("mine", 3.0 + seed, seed=seed, hardware="A100") for seed in (0, 1)]
    rows += [run("mine", 3.1 + 1.02 * seed, seed=seed, control="untied", hardware="H100") for seed in (0, 1)]
    plain, control = records(paired_table(Study(results(*rows)).settings[0], "mine"))
    assert plain["Gap"] == "baseline"
    # The differences 0.10 and 0.12 have a standard error of 0.01, and t is 12.706 for two seeds.
    assert (control["Rule"], control["Gap"], control["Flags"]) == (
        "mine (untied)",
        "+0.1100 ± 0.1271",
        "other hardware",
    )


def test_accuracies_come_with_their_errors_and_their_coverage():
    scores = {"acc": 0.25, "acc_norm": 0.3, "acc_norm_stderr": 0.02, "items": 500}
    row = run(
        hellaswag_complete=False, **{f"hellaswag_0shot_{name}": value for name, value in scores.items()}
    )
    assert accuracy_table(Study(results(row)).settings[0]).rows == [
        ["HellaSwag 0-shot", "gd-lie-trotter", "25.0", "30.0 ± 2.0", "500", "part of the task"]
    ]


def test_downsampling_keeps_every_validation_and_averages_the_train_loss():
    steps = np.arange(1, 3001)
    long = curve({"id": "a"}, steps, np.where(steps == 1234, 2.5, np.nan), train_loss=steps)
    thin = curves_by_run(long, {"a"})["a"]
    assert (len(thin), thin["val_loss"].dropna().to_dict()) == (301, {1234: 2.5})
    assert thin.loc[3000, "train_loss"] == np.mean(steps[-10:])


@pytest.mark.parametrize(("best", "flag"), [((3, 3), ""), ((3, 10), "best at the edge of the sweep")])
def test_a_sweep_over_two_settings_has_edges_in_both(best, flag):
    grid = [(a, b) for a in (1, 3, 10) for b in (1, 3, 10)]
    rows = [run(loss=2 if (a, b) == best else 3, tuning=True, tuned=f"a={a}, b={b}") for a, b in grid]
    (row,) = records(sweep_table(Study(results(*rows))))
    assert (row["Swept"], row["Best"], row.get("Flags", "")) == ("a / b", f"{best[0]} / {best[1]}", flag)


def test_a_swept_value_may_hold_commas():
    values = {"[0.8, 0.95]": 3, "[0.9, 0.95]": 2, "[0.9, 0.99]": 3}
    rows = [run(loss=loss, tuning=True, tuned=f"optim.adamw_betas={betas}") for betas, loss in values.items()]
    (row,) = records(sweep_table(Study(results(*rows))))
    assert (row["Swept"], row["Best"]) == ("optim.adamw_betas", "[0.9, 0.95]")
