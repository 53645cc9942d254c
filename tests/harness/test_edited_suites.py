"""Which runs a folder lists after its suite is edited, or run again with other options."""

import json
from collections import Counter
from pathlib import Path

import pytest

from harness.runs.output import Output
from slurm.locks import locked
from tests.harness.small_suite import FAST, FAST_WINS, GD, POLYAK, POLYAK_WINS, SUITE, checks, claim, claims
from tests.in_process import yuriibench


def listed_runs():
    return Output(Path("out")).planned_runs()


def test_an_edited_suite_leaves_no_seed_of_its_former_settings_behind(train):
    train(POLYAK_WINS, "--seeds", 4)
    longer = SUITE.replace("steps = 4", "steps = 6")
    assert "2 earlier run(s) of these arms have other settings" in train(POLYAK_WINS, suite=longer).err
    assert [run.spec.train.steps for run in listed_runs()] == [6] * 6
    assert [part["seeds"] for part in claims(code=None)["Polyak wins"]["parts"]] == [3]
    assert "8 runs, 0 to train" in train(POLYAK_WINS, "--seeds", 4).err


def test_one_seed_with_other_settings_stays_apart_and_the_advice_brings_it_back(train):
    train(FAST + FAST_WINS, "--seeds", 4)
    said = train(FAST + FAST_WINS, "--only", "seed=3", "--set", "train.steps=6").out
    assert len(listed_runs()) == 12
    assert "Repeat your `reproduce` command with --only seed=0,1,2,3" in said
    assert "0 more runs" not in said
    assert "from one seed" not in yuriibench("check", "out", code=3).out
    train(FAST + FAST_WINS, "--only", "seed=0,1,2,3")
    assert claims()["fast wins"]["seeds"] == 4


def test_a_sweep_whose_earlier_values_did_better_is_flagged_and_the_methods_say_so(train):
    train(POLYAK_WINS + "[[tune]]\noptim.adamw_lr = [0.01, 0.02]\n")
    train(POLYAK_WINS + "[[tune]]\noptim.adamw_lr = [0.0001, 0.0003]\n", code=None)
    flags = claims(code=None)["Polyak wins"]["flags"]
    assert "both not at the best of the sweep (optim.adamw_lr=0.02)" in flags
    assert sum(run.is_trial for run in listed_runs()) == 8
    yuriibench("report", "out")
    assert "another gave a lower loss" in Path("out/report/methods.txt").read_text()


def test_a_sweep_keeps_no_trial_of_other_settings(train):
    train("[[tune]]\noptim.adamw_lr = [0.01, 0.02]\n")
    train("[[tune]]\noptim.adamw_lr = [0.02, 0.04]\n", suite=SUITE.replace("steps = 4", "steps = 6"))
    assert {run.spec.train.steps for run in listed_runs()} == {6}
    assert sum(run.is_trial for run in listed_runs()) == 4
    train("")
    assert [run.spec.train.steps for run in listed_runs()] == [4] * 6


def test_a_renamed_control_and_a_renamed_claim_count_once(train):
    train(FAST + FAST_WINS, "--seeds", 4)
    margin = claims()["fast wins"]["tolerance"]
    train((FAST + FAST_WINS).replace('"fast"', '"quick"'))
    assert {str(run.control) for run in listed_runs()} == {"", "quick"}
    assert claims()["fast wins"]["seeds"] == 4
    train(FAST.replace('"fast"', '"quick"') + claim("renamed", "quick", GD), name="renamed.toml")
    assert {name: each["tolerance"] for name, each in claims().items()} == {"renamed": margin}


def test_arms_that_the_suite_has_dropped_are_named_with_the_way_to_leave_them_out(train):
    train(FAST, "--seeds", 4)
    said = " ".join(train("").err.split())
    assert "1 arm(s) of earlier commands. To leave them out" in said
    assert "--out NEW --reuse out --only seed=0,1,2,3" in said
    assert "8 runs, 0 to train" in train("", "--reuse", "out", "--only", "seed=0,1,2,3", out="new").err


def test_an_edit_that_also_takes_fresh_seeds_replaces_the_former_version(train):
    train(FAST.replace("0.03", "0.0001") + FAST_WINS, code=None)
    train(FAST + FAST_WINS, suite=SUITE.replace("[0, 1, 2]", "[3, 4, 5]"))
    assert [run.spec.seed for run in listed_runs() if run.control] == [3, 4, 5]
    assert claims()["fast wins"]["verdict"] == "holds"


def test_a_sweep_that_tries_a_former_controls_value_leaves_its_seeds_listed(train):
    train(FAST.replace("0.03", "0.01"))
    train("[[tune]]\noptim.adamw_lr = [0.01, 0.03]\n")
    assert [run.spec.seed for run in listed_runs() if run.control] == [0, 1, 2]


def test_a_renamed_control_takes_the_trials_of_its_former_values_along(train):
    control, sweep = (
        FAST.replace("optim.adamw_lr", "optim.muon_lr"),
        "[[tune]]\noptim.adamw_lr = [0.001, 0.02]\n",
    )
    train(control + sweep.replace("0.001, ", "0.001, 0.002, "), "--seeds", 1)
    train(control.replace("fast", "quick") + sweep, "--seeds", 1)
    assert {str(run.control) for run in listed_runs()} == {"", "quick"}


def test_a_removed_control_that_shares_a_trial_with_another_arm_is_not_taken_for_renamed(train):
    sweep, own = "[[tune]]\noptim.adamw_lr = [0.0001, 0.001]\n", '[[tune]]\nwhen = { control = "fast" }\n'
    train(FAST + sweep + own + "optim.adamw_lr = [0.001, 0.01]\n", "--seeds", 1)
    before = listed_runs()
    train(sweep, "--seeds", 1)
    assert listed_runs() == before


def test_choosing_among_a_tuned_folders_runs_loses_no_trial_and_leaves_nothing_unfinished(train):
    suite = SUITE.replace("steps = 4, ", "tokens_per_parameter = 0.05, ")
    train("[[tune]]\ntrain.batch_size = [2, 4]\n", "--seeds", 1, suite=suite.replace(f', "{POLYAK}"', ""))
    before = listed_runs()
    assert len({run.spec.train.steps for run in before}) == 2
    yuriibench("reproduce", "out", "--only", "seed=0")
    assert [run.id for run in listed_runs()] == [run.id for run in before]
    checks("--against", "out", "--only", "seed=1000", code=0)
    assert "only the trials" not in yuriibench("check", "out", "--only", "seed=1000", code=None).out


def test_a_tuned_arm_whose_seeds_differ_in_a_setting_gets_them_all(train):
    more = "[[override]]\nwhen = { seed = 1 }\neval.every = 1\n[[tune]]\noptim.adamw_lr = [0.01, 0.02]\n"
    train(more, "--seeds", 1)
    train(more.replace("[0.01", "[0.0001, 0.01"), "--seeds", 2)
    assert sorted(run.spec.seed for run in listed_runs() if not run.is_trial) == [0, 0, 1, 1]


def test_a_damaged_run_that_is_no_longer_listed_stops_nothing(train):
    train("", "--seeds", 1)
    former = Output(Path("out")).run(listed_runs()[0])
    train("", "--seeds", 1, "--set", "train.steps=5")
    former.spec_file.write_text("")
    assert "0 to train" in train("", "--seeds", 1, "--set", "train.steps=5").err


@pytest.mark.parametrize("kept_looks", [True, False])
def test_a_detour_through_other_settings_sheds_no_seed(train, kept_looks):
    train(FAST + FAST_WINS, "--seeds", 5)
    before = claims()
    train(FAST + FAST_WINS, "--seeds", 1, "--set", "train.steps=6")
    assert len(listed_runs()) == 3
    if not kept_looks:
        listing = json.loads(Path("out/suite.json").read_text())
        del listing["looks"]
        Path("out/suite.json").write_text(json.dumps(listing | {"format": 1}))
    train(FAST + FAST_WINS, suite=SUITE.replace("[0, 1, 2]", "[0, 3]"))
    assert claims()["fast wins"]["seeds"] == 5
    assert claims()["fast wins"]["measured"] == before["fast wins"]["measured"]


def test_a_trial_that_is_training_is_not_taken_off_the_list(train):
    train("[[tune]]\noptim.adamw_lr = [0.01, 0.02]\n", "--max-gpu-hours", 0, code=3)
    before, longer = listed_runs(), SUITE.replace("steps = 4", "steps = 6")
    with locked(Output(Path("out")).run(before[0]).lock):
        assert (
            "still queued or running"
            in train("[[tune]]\noptim.adamw_lr = [0.03, 0.04]\n", suite=longer, code=2).err
        )
    assert listed_runs() == before


def test_a_setting_that_becomes_an_axis_keeps_its_arms_seeds_together(train):
    train("", "--seeds", 4)
    train("", suite=SUITE.replace("[settings]", '"train.steps" = [4, 6]\n[settings]'))
    assert Counter(str(run.variant) for run in listed_runs()) == {"train.steps=4": 8, "train.steps=6": 6}
