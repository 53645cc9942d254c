"""A verdict rests only on what the suite declares, however the folder was made or is looked at."""

import json
import re
import shutil
from pathlib import Path
from statistics import stdev

import pandas as pd
import pytest
from scipy import stats

from harness.runs.output import Output
from tests.harness.small_suite import (
    FAST,
    FAST_WINS,
    GD,
    OVERRIDE,
    POLYAK,
    POLYAK_WINS,
    SUITE,
    checks,
    claim,
    claims,
)
from tests.in_process import yuriibench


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


def test_the_table_keeps_the_suites_baseline(train):
    train(f'[report]\nbaseline = "{POLYAK}"\n')
    yuriibench("report", "out")
    said = [yuriibench("check", source, code=3).out for source in ("out", "out/report/results.csv")]
    assert all(f"with the gap to {POLYAK}" in text for text in said)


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
