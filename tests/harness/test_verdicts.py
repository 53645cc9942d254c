"""A verdict rests only on what the suite declares, however the folder was made or is looked at."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path
from statistics import stdev

import pandas as pd
import pytest
from scipy import stats

from harness.runs.output import Output
from slurm.locks import locked
from tests.in_process import yuriibench

GD, POLYAK = "gd-lie-trotter", "polyak-lie-trotter"
SUITE = f"""extends = "quick"
[axes]
rule = ["{GD}", "{POLYAK}"]
teleport = "off"
seed = [0, 1, 2]
[settings]
model = {{ layers = 1, heads = 2, width = 16, context = 16 }}
train = {{ steps = 4, batch_size = 4, precision = "float32" }}
eval = {{ every = 2, tokens = 64 }}
"""
FAST = f'[[control]]\nname = "fast"\nwhen = {{ rule = "{GD}" }}\noptim.adamw_lr = 0.03\n'
OVERRIDE = f'[[override]]\nwhen = {{ rule = "{POLYAK}" }}\noptim.adamw_lr = 0.03\n'


def claim(name, better, than):
    return f'[[claim]]\nname = "{name}"\nbetter = "{better}"\nthan = "{than}"\n'


FAST_WINS, POLYAK_WINS = claim("fast wins", "fast", GD), claim("Polyak wins", POLYAK, GD)


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("paper_tables.report.figures.Figures.of_group", lambda *_: [])
    monkeypatch.setattr("paper_tables.report.figures.Figures.final_gaps", lambda *_: None)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs a suite in the folder `out`, and leaves the report to the tests that read it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "harness.reporting.report.refresh_report", lambda output: output.report / "report.html"
    )

    def train(more, *options, name="s.toml", out="out", code=0, suite=SUITE):
        (tmp_path / name).write_text(suite + more)
        return yuriibench("reproduce", name, "--out", out, *options, code=code)

    return train


def checks(*options, code, source="out"):
    return json.loads(yuriibench("check", source, "--json", *options, code=code).out)["checks"]


def claims(*options, code=0, source="out"):
    return {check["name"]: check for check in checks(*options, code=code, source=source) if "name" in check}


def assert_the_table_agrees(code):
    yuriibench("report", "out")
    assert claims(code=code, source="out/report/results.csv") == claims(code=code)


def assert_undeclared(name="Polyak wins"):
    found = claims(code=3)[name]
    assert found["verdict"] == "inconclusive"
    assert "optim.adamw_lr, which the suite does not declare" in found["note"]


@pytest.mark.parametrize("seeds", ["0,1,2", "2"])
def test_a_setting_on_one_arm_rules_out_every_verdict_on_it(train, seeds):
    train(POLYAK_WINS)
    train(POLYAK_WINS, "--only", f"rule={POLYAK}", "--only", f"seed={seeds}", "--set", "optim.adamw_lr=0.03")
    assert_undeclared()
    compared = [check for check in checks(code=3) if check["kind"] in ("claim", "gap")]
    assert {check["verdict"] for check in compared} == {"inconclusive", "no-reference"}
    assert all("undeclared optim.adamw_lr" in check["flags"] for check in compared)
    assert "minus that of" not in yuriibench("check", "out", code=3).out
    assert_the_table_agrees(code=3)


def test_an_override_declares_a_difference_for_as_long_as_the_suite_has_it(train):
    train(OVERRIDE + POLYAK_WINS)
    assert_the_table_agrees(code=0)
    yuriibench("reproduce", "out", "--seeds", 4, "--out", "copy")
    assert "look 2" in claims(source="copy")["Polyak wins"]["note"]
    train(POLYAK_WINS, "--only", f"rule={GD}")
    assert_undeclared()


def test_a_control_is_declared_only_against_the_baseline_that_it_was_run_with(train):
    train(FAST + FAST_WINS, "--set", "optim.adamw_lr=0.002")
    assert claims()["fast wins"]["verdict"] == "holds"
    train(FAST + FAST_WINS, "--only", "control=none", "--set", "optim.adamw_lr=1e-6")
    assert_undeclared("fast wins")


def test_merged_folders_declare_nothing_about_each_other(train):
    train(POLYAK_WINS, "--only", f"rule={GD}")
    train("optim.adamw_lr = 0.03\n" + POLYAK_WINS, "--only", f"rule={POLYAK}", out="other")
    said = " ".join(yuriibench("report", "out", "other").out.split())
    assert 'Your claim "Polyak wins" is inconclusive' in said
    assert "differ in optim.adamw_lr" in said


def test_validating_more_often_wins_nothing(train, tmp_path):
    (tmp_path / "text").mkdir()
    for split, text in {"train": "abab " * 40, "validation": "A tale of a bad cab, and a barn. " * 2}.items():
        (tmp_path / "text" / f"{split}.jsonl").write_text(json.dumps({"text": text}) + "\n")
    dense = f'[[control]]\nname = "dense"\nwhen = {{ rule = "{GD}" }}\neval.every = 2\n'
    settings = ("train.steps=40", "eval.every=40", "eval.tokens=512", "optim.adamw_lr=0.1")
    options = ["--data", "sotu=text", "--only", f"rule={GD}", *(f"--set={each}" for each in settings)]
    said = " ".join(train(dense + claim("dense wins", "dense", GD), *options).out.split())
    assert claims(code=3)["dense wins"]["measured"] == 0
    assert_the_table_agrees(code=3)
    table = pd.read_csv("out/report/results.csv")
    assert (table["best_val_loss"] < table["final_val_loss"]).sum() == 3
    # The training text has 200 bytes and an end-of-text token.
    assert list(table["epochs"]) == pytest.approx([40 * 4 * 16 / 201] * 6)
    assert "12.7 epochs" in said
    assert "fewer tokens than eval.tokens asks for: 64 of 512" in said


def test_no_way_of_looking_changes_a_claim_or_the_whole_report(train, tmp_path):
    suite = FAST + FAST_WINS + claim("fast beats Polyak", "fast", POLYAK)
    train(suite)
    whole = claims()
    yuriibench("report", "out")
    page = (tmp_path / "out/report/report.html").read_bytes()
    for options in (["--only", "seed=0"], ["--only", f"rule={GD}"], ["--baseline", "fast"]):
        assert claims(*options) == claims(*options, source="out/report/results.csv") == whole
        assert 'Your claim "fast beats Polyak" holds' in yuriibench("report", "out", *options).out
        yuriibench("report", "out", *options, "--out", "out/report", code=2)
    assert 'Your claim "fast beats Polyak" holds' in train(suite, "--only", "seed=1").out
    assert claims() == whole
    assert (tmp_path / "out/report/report.html").read_bytes() == page


def test_the_correction_counts_the_runs_that_were_never_asked_for(train):
    suite = SUITE.replace("[settings]", '"model.positions" = ["learned", "rotary"]\n[settings]')
    train(FAST + FAST_WINS, "--only", f"rule={GD}", "--only", "model.positions=learned", suite=suite)
    assert claims()["fast wins"]["tolerance"] == pytest.approx(margin(tail=0.025 / 2))


def test_the_claims_are_those_of_each_suite_as_it_now_stands(train):
    train(FAST + claim("wrong", GD, "fast"), code=1)
    train(claim("fast wins", GD, POLYAK), name="other.toml", code=1)
    yuriibench("reproduce", "out", code=1)
    train(FAST + FAST_WINS)
    assert {claim.name for claim in Output(Path("out")).listing().claims()} == {
        "fast wins (s)",
        "fast wins (other)",
    }
    train("", name="other.toml")
    assert list(claims()) == ["fast wins"]


def margin(tail):
    yuriibench("report", "out")
    losses = pd.read_csv("out/report/results.csv").fillna({"control": "none"}).query("rule == @GD")
    by_seed = losses.pivot(index="seed", columns="control", values="best_val_loss")
    gaps = by_seed["none"] - by_seed["fast"]
    return stats.t.isf(tail, len(gaps) - 1) * stdev(gaps) / len(gaps) ** 0.5


def test_more_seeds_are_held_to_a_stricter_level_also_in_a_folder_that_kept_no_looks(train, tmp_path):
    train(FAST + FAST_WINS, "--only", f"rule={GD}")
    assert claims()["fast wins"]["tolerance"] == pytest.approx(margin(tail=0.025))
    for options in (["--seeds", 4], []):
        train(FAST + FAST_WINS, "--only", f"rule={GD}", *options)
    found = claims()
    assert found["fast wins"]["tolerance"] == pytest.approx(margin(tail=0.005))
    assert_the_table_agrees(code=0)
    listing = json.loads((tmp_path / "out/suite.json").read_text())
    del listing["looks"]
    (tmp_path / "out/suite.json").write_text(json.dumps(listing | {"format": 1}))
    assert claims() == found


def test_more_seeds_beside_reused_runs_are_a_later_look_too(train, tmp_path):
    train(FAST + FAST_WINS, "--only", f"rule={GD}")
    (tmp_path / "out").rename(tmp_path / "first")
    train(FAST + FAST_WINS, "--only", f"rule={GD}", "--seeds", 4, "--reuse", "first")
    assert claims()["fast wins"]["tolerance"] == pytest.approx(margin(tail=0.005))


def test_a_report_replaces_an_edited_file_only_in_its_own_folder(train, tmp_path):
    train("", "--only", "seed=0", "--only", f"rule={GD}")
    yuriibench("report", "out")
    ours = (tmp_path / "out/report/methods.tex").read_text()
    shutil.copytree(tmp_path / "out/report", tmp_path / "paper")
    for folder in ("out/report", "paper"):
        (tmp_path / folder / "methods.tex").write_text("mine")
    yuriibench("report", "out")
    assert "methods.tex" in yuriibench("report", "out", "--out", "paper", code=2).err
    assert [(tmp_path / each / "methods.tex").read_text() for each in ("out/report", "paper")] == [
        ours,
        "mine",
    ]


OPTIMISERS = '"optim.name" = ["muon", "adamw"]'


@pytest.mark.parametrize(
    ("rules", "axis", "more", "options"),
    [
        ([GD], OPTIMISERS, "", []),
        ([GD], OPTIMISERS, '[report]\norder = ["optim.name=muon"]\n', []),
        ([GD, POLYAK], OPTIMISERS, "", ["--baseline", "optim.name=muon"]),
        ([GD, POLYAK], "", FAST + '[report]\nbaseline = "fast"\n', []),
    ],
)
def test_status_check_and_the_report_choose_one_baseline(train, rules, axis, more, options):
    suite = SUITE.replace(f'["{GD}", "{POLYAK}"]', json.dumps(rules)).replace("[0, 1, 2]", f"[0]\n{axis}")
    train(more, suite=suite)
    runs = json.loads(yuriibench("status", "out", "--json", *options).out)["runs"]
    gaps = sorted(f"{run['gap']:+.4f}".replace("-", "−") for run in runs if run["gap"])
    yuriibench("report", "out", "--out", "paper", *options)
    [table] = Path("paper/tables").glob("paired-*")
    for text in (yuriibench("check", "out", *options, code=3).out, table.read_text().replace("$-$", "−")):
        rows = (line for line in text.splitlines() if line.casefold().startswith(("gd", "polyak")))
        assert sorted(re.findall(r"[+−]\d\.\d{4}", " ".join(rows))) == gaps
    assert gaps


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


def test_a_sweep_of_a_setting_that_nothing_reads_does_not_pass_for_tuning(train):
    train(POLYAK_WINS + "[[tune]]\noptim.sgd_lr = [0.1, 0.2]\n", code=None)
    flags = claims(code=None)["Polyak wins"]["flags"]
    assert "both tuned to no effect" in flags
    assert "edge" not in flags


@pytest.mark.parametrize(
    "control",
    [FAST.replace("optim.adamw_lr", "rule.beta"), FAST + "[[tune]]\noptim.adamw_lr = [0.01, 0.02]\n"],
)
def test_a_control_that_changes_nothing_is_named_and_flagged(train, control):
    assert f"the control fast changes nothing for {GD}" in train(control + FAST_WINS).err
    assert "the very same runs" in claims(code=3)["fast wins"]["flags"]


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


def test_the_table_keeps_the_suites_baseline(train):
    train(f'[report]\nbaseline = "{POLYAK}"\n')
    yuriibench("report", "out")
    said = [yuriibench("check", source, code=3).out for source in ("out", "out/report/results.csv")]
    assert all(f"with the gap to {POLYAK}" in text for text in said)


def test_a_setting_that_becomes_an_axis_keeps_its_arms_seeds_together(train):
    train("", "--seeds", 4)
    train("", suite=SUITE.replace("[settings]", '"train.steps" = [4, 6]\n[settings]'))
    assert Counter(str(run.variant) for run in listed_runs()) == {"train.steps=4": 8, "train.steps=6": 6}


def test_the_methods_give_each_arms_own_settings_its_teleports_and_an_arm_that_diverged(train):
    own = f'[[override]]\nwhen = {{ rule = "{POLYAK}" }}\nrule.beta = 0.9\noptim.matrix_decay = 0.1\n'
    hot = FAST.replace("0.03", "1e6")
    options = ("--only", "teleport=off,on", "--seeds", 1, "--set", "teleportation.selector=random")
    train(own + hot, *options, code=1)
    yuriibench("report", "out")
    text = Path("out/report/methods.txt").read_text()
    for words in ("were beta = 0.9", "matrix_decay = 0.1", "matrix_decay = 0.", "were selector = random"):
        assert words in text
    assert re.search(r"We also trained .*\(fast\), of which every finished run diverged", text)


def test_an_axis_that_is_spelled_or_ordered_differently_is_the_same_against_earlier_results(train):
    def with_axes(*axes):
        return SUITE.replace("[settings]", "\n".join([*axes, "[settings]"]))

    train("", "--seeds", 1, suite=with_axes('"optim.clip" = [1.0]', '"model.norm" = ["rms"]'), out="old")
    train("", "--seeds", 1, suite=with_axes('"model.norm" = ["rms"]', '"optim.clip" = [1]'))
    assert {check["verdict"] for check in checks("--against", "old", code=0)} == {"match"}
