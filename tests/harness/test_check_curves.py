"""`check` of a CSV of curves, against the cited curve of the baseline."""

import csv

import pytest

from paper_tables.arms import NO_LABELS, ArmKey
from paper_tables.paper import cited_reference
from tests.harness.watched import command

CITED = cited_reference(ArmKey("openwebtext", "small", NO_LABELS, "gd-lie-trotter", "off", NO_LABELS)).curve
HEADER = "dataset,size,rule,step,val_loss"


def check(tmp_path, lines, *options, code):
    (tmp_path / "curves.csv").write_text("\n".join(lines) + "\n")
    return command("check", tmp_path / "curves.csv", *options, code=code)


def rows(curve, more=""):
    return [f"openwebtext,small,gd-lie-trotter,{step},{loss}{more}" for step, loss in curve.items()]


def verdicts(answer, kind="curve", **fields):
    wanted = {"kind": kind, **fields}.items()
    return [found["verdict"] for found in answer.json["checks"] if found.items() >= wanted]


def test_the_shipped_curve_is_the_cited_one(shared):
    with (shared / "curves" / "gm-baseline.csv").open() as file:
        assert {int(row["step"]): float(row["val_loss"]) for row in csv.DictReader(file)} == CITED


@pytest.mark.parametrize(
    ("name", "verdict", "code"),
    [
        ("baseline", "match", 0),
        ("baseline-adamw-only", "mismatch", 1),
        ("baseline-half-muon-rate", "mismatch", 1),
        ("triple-momentum", "no-reference", 3),
    ],
)
def test_the_published_curves(name, verdict, code, shared, tmp_path):
    header, *lines = (shared / "curves" / f"gm-{name}.csv").read_text().splitlines()
    early = [line for line in lines if int(line.split(",")[3]) <= 2000]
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
    assert verdicts(check(tmp_path, lines, "--json", code=code)) == [verdict]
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


EARLY = {step: CITED[step] for step in (1000, 2000, 3000)}
LABELS = ("--label", "dataset=owt", "--label", "size=small", "--label", "rule=gd-lie-trotter")


def whole(rule, end, steps=range(1000, 30_001, 1000), more=""):
    """The cited curve, shifted to end at this loss."""
    return [f"owt,small,{rule},{step},{CITED.get(step, 3.008) - 3.008 + end:.4f}{more}" for step in steps]


@pytest.mark.parametrize("rule", ["gd-lie-trotter", "nesterov-euler", "mine"])
@pytest.mark.parametrize("last", ["3010,,nan", "3000,3.5,NaN", "3010,inf,", "500,,-nan"])
def test_a_loss_that_became_nan_never_passes(rule, last, tmp_path):
    other = rows(EARLY, ",,1")
    lines = [f"{HEADER},train_loss,seed", *other, f"owt,small,{rule},{last},0"]
    assert verdicts(check(tmp_path, lines, "--json", code=1), seed=0) == ["mismatch"]
    assert "a loss that is not finite" in check(tmp_path, lines, code=1).out


def test_nan_in_a_loss_that_was_not_named_is_refused(tmp_path):
    lines = [f"{HEADER},loss,train_loss", *rows(EARLY, ",3.9,"), *rows({3010: ""}, ",nan,")]
    options = ("--label", "status=running")
    assert "--column train_loss=loss" in check(tmp_path, lines, *options, code=2).err
    check(tmp_path, lines, "--column", "train_loss=loss", code=1)
    check(tmp_path, lines, *options, "--label", "train_loss=none", code=0)


def test_nan_that_pandas_wrote_as_empty_cells_does_not_pass(tmp_path):
    lines = [HEADER, *rows(EARLY | {4000: "", 5000: ""})]
    assert "row 5: the losses stop here" in check(tmp_path, lines, code=2).err
    check(tmp_path, lines, "--label", "status=diverged", code=1)
    check(tmp_path, lines, "--label", "status=running", code=0)


@pytest.mark.parametrize(("end", "verdict", "code"), [(2.92, "match", 0), (3.11, "mismatch", 1)])
def test_whole_curves_get_the_verdicts_of_their_best_and_final_losses(end, verdict, code, tmp_path):
    lines = [HEADER, *whole("gd-lie-trotter", 2.99), *whole("nesterov-lie-trotter", end)]
    answer = check(tmp_path, lines, "--json", code=code)
    assert verdicts(answer) == ["match", "no-reference"]
    for kind in ("level", "gap"):
        assert verdicts(answer, kind, rule="nesterov-lie-trotter", metric="best_val_loss") == [verdict]
    assert verdicts(answer, "claim", claim=3) == ["reversed" if code else "holds"]
    shown = check(tmp_path, lines, code=code).out
    assert all(title in shown for title in ("Gaps to gd-lie-trotter", "Validation curves"))


@pytest.mark.parametrize(
    ("steps", "metrics"),
    [
        (range(100, 30_000, 100), {"best_val_loss", "final_val_loss"}),
        (range(20_000, 30_001, 1000), {"final_val_loss"}),
        (range(1000, 29_001, 1000), set()),
    ],
)
def test_a_curve_gives_only_the_losses_that_it_shows(steps, metrics, tmp_path):
    checks = check(tmp_path, [HEADER, *whole("gd-lie-trotter", 2.99, steps)], "--json", code=0).json["checks"]
    assert {found["metric"] for found in checks if found["kind"] == "level"} == metrics


@pytest.mark.parametrize(("last", "verdict", "code"), [(29_900, "match", 0), (3000, "not-comparable", 3)])
def test_a_run_that_is_said_to_be_done_is_as_long_as_its_curve(last, verdict, code, tmp_path):
    lines = [HEADER, *whole("gd-lie-trotter", 2.99, range(100, last + 1, 100))]
    answer = check(tmp_path, lines, "--label", "status=done", "--json", code=code)
    assert verdicts(answer, "level", metric="best_val_loss") == [verdict]


def test_a_short_curve_beside_a_whole_one_is_an_unfinished_run(tmp_path):
    lines = [HEADER, *whole("gd-lie-trotter", 2.99), *whole("nesterov-lie-trotter", 2.92, EARLY)]
    assert "1 run is unfinished" in check(tmp_path, lines, code=3).out


def test_whole_curves_can_be_checked_against_earlier_results(tmp_path):
    (tmp_path / "earlier.csv").write_text("dataset,size,rule,best_val_loss\nowt,small,gd-euler,3.01\n")
    for end, code in ((3.01, 0), (3.02, 1)):
        check(tmp_path, [HEADER, *whole("gd-euler", end)], "--against", tmp_path / "earlier.csv", code=code)


@pytest.mark.parametrize(
    ("column", "cells", "verdict"),
    [
        ("tokens", (491_520_000, 983_040_000, 1_474_560_000), "match"),
        ("iter", EARLY, "match"),
        ("id", (1, 2, 3), "match"),
        ("status", ("queued", "running", "running"), "match"),
        ("muon_lr", (0.0013, 0.0027, 0.004), "match"),
        ("max_iters", (30_000, "", ""), "match"),
        ("muon_lr", (0.013, 0.027, 0.04), "not-comparable"),
        ("batch_size", (120, 240, 480), "not-comparable"),
    ],
)
def test_a_column_that_changes_from_row_to_row_does_not_split_a_run(column, cells, verdict, tmp_path):
    lines = [f"{HEADER},{column}", *(f"{row},{cell}" for row, cell in zip(rows(EARLY), cells, strict=True))]
    assert verdicts(check(tmp_path, lines, "--json", code=0 if verdict == "match" else 3)) == [verdict]


@pytest.mark.parametrize(
    ("header", "row", "columns"),
    [
        (
            '"Step","run-3 - val_loss","run-3 - val_loss__MIN"',
            '"{s}","{v}","{v}"',
            ["val_loss=run-3 - val_loss"],
        ),
        ("Wall time,Step,Value", "1700000{s}.25,{s},{v}", ["val_loss=Value"]),
        ("loss,epoch,step,eval_loss", "3.9,0.1,{s},\n,0.1,{s},{v}", ["val_loss=eval_loss"]),
        ("Step,iter,val/loss", "7,{s},{v}", ["step=iter"]),
        ("steps,val_loss", "5,\n{s},{v}", ["step=steps"]),
        ("step,val_loss,best_val_loss", "{s},{v},{v}", ["val_loss=val_loss"]),
    ],
)
def test_an_export_is_read_unedited_with_the_options_that_its_refusal_names(header, row, columns, tmp_path):
    options = [*LABELS, *(word for column in columns for word in ("--column", column))]
    for offset, verdict, code in ((0, "match", 0), (0.4, "mismatch", 1)):
        lines = [header, *(row.format(s=step, v=round(loss + offset, 4)) for step, loss in EARLY.items())]
        assert verdicts(check(tmp_path, lines, *options, "--json", code=code)) == [verdict]
    assert "--label dataset=VALUE --label size=VALUE --label rule=VALUE" in check(tmp_path, lines, code=2).err
    assert f"--column {columns[0].split('=')[0]}=THEIRS" in check(tmp_path, lines, *LABELS, code=2).err


def test_a_setting_that_tells_runs_apart_is_still_a_setting(tmp_path):
    lines = [f"{HEADER},n_layer", *rows(EARLY, ",12"), *rows({1000: 9.0}, ",2")]
    answer = check(tmp_path, lines, "--column", "variant=n_layer", "--json", code=0)
    assert verdicts(answer) == ["not-comparable", "match"]  # Two layers are listed before twelve.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--column", "val_loss"), "--column takes"),
        (("--column", "los=val_loss"), "'los' is not one of our columns"),
        (("--column", "val_loss=absent"), "'absent' was given, and the columns are (dataset, size"),
        (("--label", "seed=1", "--label", "seed=2"), "gives seed twice"),
        (("--label", "seed=1", "--column", "seed=step"), "no --label"),
        (("--label", "rule=nestrov-euler"), "Did you mean nesterov-euler"),
    ],
)
def test_a_wrong_column_or_label_is_refused(options, message, tmp_path):
    assert message in check(tmp_path, [HEADER, *rows(EARLY)], *options, code=2).err
