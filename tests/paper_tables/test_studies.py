"""Speed-ups and curves."""

import numpy as np
import pandas as pd
import pytest

from paper_tables.judging.speedups import speedups
from paper_tables.judging.study import Study
from paper_tables.results import thinned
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


def test_an_undeclared_setting_leaves_no_speedup():
    rows = [
        run(teleport=teleport, recipe=teleport, declared="{}", settings=f'{{"optim.muon_lr": {rate}}}')
        for teleport, rate in (("off", 0.01), ("on", 0.02))
    ]
    curves = [curve(row, STEPS, falling(rate)) for row, rate in zip(rows, (1, 2), strict=True)]
    (found,) = speedups(Study(results(*rows, curves=pd.concat(curves))))
    assert (found.reached, found.logs) == (None, {})


def test_speedup_is_interpolated_and_time_includes_the_overhead():
    found = speedup(falling(1), [falling(1.3)] * 2, overhead=1.1)
    assert (found.logs["step"].as_ratio[0], found.logs["seconds"].as_ratio[0]) == pytest.approx(
        (1.3, 1.3 / 1.1)
    )


def test_a_seed_that_never_reaches_the_target_counts_against_teleportation():
    found = speedup(falling(1), [falling(1.25), falling(0.8)])
    low, high = found.logs["step"].as_ratio[1]
    assert (found.reached, found.seeds, found.logs["step"].as_ratio[0]) == (1, 2, pytest.approx(1))
    assert low < 1 < high


@pytest.mark.parametrize(("seeds", "pace", "reason"), [(3, 0.04, "too short to time"), (1, 1.0, "one seed")])
def test_a_speedup_in_time_that_may_be_timing_noise_is_left_out(seeds, pace, reason):
    found = speedup(falling(1), [falling(1)] * seeds, overhead=pace)
    assert list(found.logs) == ["step"]
    assert reason in found.untimed


def test_a_control_that_never_teleports_is_timed_against_the_same_run():
    paces = {
        ("off", ""): 1,
        ("on", ""): 1.25,
        ("off", "larger-qk"): 2,
        ("off", "wider"): 2,
        ("on", "wider"): 3,
    }
    rows = [run(teleport=teleport, control=control) for teleport, control in paces]
    curves = pd.concat(
        curve(row, STEPS, falling(pace)) for row, pace in zip(rows, paces.values(), strict=True)
    )
    found = speedups(Study(results(*rows, curves=curves)))
    ratios = {
        (each.on.key.teleport, str(each.on.key.control)): each.logs["step"].as_ratio[0] for each in found
    }
    assert ratios == pytest.approx({("on", ""): 1.25, ("off", "larger-qk"): 2, ("on", "wider"): 1.5})


def test_equal_runs_that_overfit_show_no_speedup():
    overfits = 1 + abs(STEPS - 70) / 100
    assert speedup(overfits, [overfits]).logs["step"].as_ratio[0] == 1


def test_a_diverged_seed_leaves_no_speedup_to_report():
    found = speedup(falling(1), [falling(2)], extra=[run(teleport="on", seed=1, status="diverged")])
    assert (found.reached, found.seeds, found.logs) == (1, 2, {})


def test_thinning_twice_changes_nothing():
    steps = np.arange(3001)
    once = thinned(curve({"id": "a"}, steps, np.where(steps % 77, np.nan, 2.5), train_loss=np.sqrt(steps)))
    pd.testing.assert_frame_equal(thinned(once.reset_index(names="step")), once)


def test_downsampling_keeps_every_validation_and_averages_the_train_loss():
    steps = np.arange(1, 3001)
    long = curve({"id": "a"}, steps, np.where(steps == 1234, 2.5, np.nan), train_loss=steps)
    thin = thinned(long)
    assert (len(thin), thin["val_loss"].dropna().to_dict()) == (301, {1234: 2.5})
    assert thin.loc[3000, "train_loss"] == np.mean(steps[-10:])
