"""`check` of a CSV of curves, against the cited curve of the baseline."""

import csv

import pytest

from paper_tables.curves import cited_reference
from tests.harness.watched import command

CITED = cited_reference("openwebtext", "small", "gd-lie-trotter").curve
HEADER = "dataset,size,rule,step,val_loss"


def check(tmp_path, lines, *options, code):
    (tmp_path / "curves.csv").write_text("\n".join(lines) + "\n")
    return command("check", tmp_path / "curves.csv", *options, code=code)


def rows(curve, more=""):
    return [f"openwebtext,small,gd-lie-trotter,{step},{loss}{more}" for step, loss in curve.items()]


def test_the_shipped_curve_is_the_cited_one(shared):
    with (shared / "curves" / "gm-baseline.csv").open() as file:
        assert {int(row["step"]): float(row["val_loss"]) for row in csv.DictReader(file)} == CITED


@pytest.mark.parametrize("last_step", [2000, 30_000])
@pytest.mark.parametrize(
    ("name", "verdict", "code"),
    [
        ("baseline", "match", 0),
        ("baseline-adamw-only", "mismatch", 1),
        ("baseline-half-muon-rate", "mismatch", 1),
        ("triple-momentum", "no-reference", 3),
    ],
)
def test_the_published_curves(name, verdict, code, last_step, shared, tmp_path):
    header, *lines = (shared / "curves" / f"gm-{name}.csv").read_text().splitlines()
    early = [line for line in lines if int(line.split(",")[3]) <= last_step]
    [found] = check(tmp_path, [header, *early], "--json", code=code).json["checks"]
    assert (found["kind"], found["verdict"]) == ("curve", verdict)
    assert found.get("mark") == (None if verdict == "no-reference" else "cited")


@pytest.mark.parametrize(
    ("curve", "verdict", "code"),
    [
        ({1000: CITED[1000] + 0.15, 2000: CITED[2000] - 0.15}, "match", 0),
        ({1000: CITED[1000] + 0.16}, "mismatch", 1),
        ({1000: CITED[1000] - 0.16}, "mismatch", 1),
        ({1000: CITED[1000], 2000: "nan"}, "mismatch", 1),
        ({1000: CITED[1000], 1250: "nan"}, "mismatch", 1),
        ({200: "nan"}, "mismatch", 1),
        ({100: 5.0, 1000: CITED[1000]}, "match", 0),
        ({100: 5.0}, "not-comparable", 3),
        ({999: 9.0}, "not-comparable", 3),
        ({1000: 9.0, 600_000: 2.85}, "not-comparable", 3),
    ],
)
def test_the_band(curve, verdict, code, tmp_path):
    lines = [HEADER, *rows(curve)]
    assert [found["verdict"] for found in check(tmp_path, lines, "--json", code=code).json["checks"]] == [
        verdict
    ]
    assert f"Curves: 1 {verdict}." in check(tmp_path, lines, code=code).out


def test_the_summary_credits_the_curve_and_calls_the_band_an_assumption(tmp_path):
    shown = check(tmp_path, [HEADER, *rows({1000: 4.978})], code=1).out
    assert all(words in shown for words in ("+0.340", "cited from gaijingchu/", "We assume", "0.15 nats"))


@pytest.mark.parametrize(("column", "value"), [("protocol", "modified"), ("steps", 5000), ("teleport", "on")])
def test_a_run_of_another_protocol_is_not_judged(column, value, tmp_path):
    check(tmp_path, [f"{HEADER},{column}", *rows({1000: 9.0}, f",{value}")], code=3)


def test_each_seed_is_judged_alone_and_two_runs_are_never_mixed(tmp_path):
    good, bad = {1000: CITED[1000]}, {1000: 9.0}
    lines = [f"{HEADER},seed", *rows(good, ",0"), *rows(bad, ",1")]
    checks = check(tmp_path, lines, "--json", code=1).json["checks"]
    assert [(found["seed"], found["verdict"]) for found in checks] == [(0, "match"), (1, "mismatch")]
    check(tmp_path, lines, "--only", "seed=0", code=0)
    assert (
        "row 3: gd-lie-trotter has a second loss"
        in check(tmp_path, [HEADER, *rows(good), *rows(bad)], code=2).err
    )


def test_a_table_of_curves_without_any_loss_is_refused(tmp_path):
    (tmp_path / "curves.csv").write_text("\n".join([HEADER, *rows({1000: ""})]))
    assert "no row with a val_loss" in command("check", tmp_path / "curves.csv", code=2).err


def test_the_first_releases_curves_are_not_taken_for_the_papers_runs(tmp_path):
    lines = [f"{HEADER},id,control,tuning", *rows({1000: 9.0}, ",0123456789ab,,")]
    assert "run `yuriibench report`" in check(tmp_path, lines, code=2).err
