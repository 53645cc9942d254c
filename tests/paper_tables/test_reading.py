import math
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paper_tables import Results, TableError, exit_code, judge, read_results, read_table
from paper_tables.report.formats import csv_text
from tests.paper_tables.synthetic import verdicts

HEADER = "dataset,size,rule,best_val_loss\n"
ROW = "openwebtext,small,nesterov-lie-trotter,2.9413\n"
SHARED = Path(__file__).parents[3] / "shared" / "results"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "theirs.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_results(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        HEADER + ROW,
        "Dataset;Size;Rule;Best validation loss (nats)\r\nOWT;Small;Nesterov+Lie–Trotter;2,9413\r\n",
        'dataset,size,rule,best_val_loss\rOpenWebText,SMALL,"Nesterov + LT","2,9413"',
        "sep=;\nMy results;;;\n;;;\n" + (HEADER + "\n" + ROW).replace(",", ";") + "\nSource: my notebook\n",
        "|dataset|size|rule|best val|\n|---|---|---|--:|\n| owt | small | nesterov_lie_trotter | 2.9413 |",
        "dataset  size   rule   best_val_loss\nowt      small  nesterov-lie-trotter  2.9413",
        "# a comment\n" + HEADER + ROW + HEADER,
        "," + HEADER + "0," + ROW,
        HEADER + "ｏｗｔ,small,nesterov-lie-trotter\u200b, ２．９４１３\u00a0\n",
        (HEADER + ROW).replace(",", "\t").encode("utf-16"),
        (HEADER + ROW).encode("utf-8-sig"),
        ("Größe – März\n" + HEADER + ROW).encode("cp1252"),
    ],
)
def test_every_way_of_saving_a_table_reads_the_same(read, content):
    (row,) = read(content).to_dict("records")
    assert row == {
        "dataset": "openwebtext",
        "size": "small",
        "rule": "nesterov-lie-trotter",
        "best_val_loss": 2.9413,
        "teleport": "off",
        "seed": 0,
        "status": "done",
        "protocol": "paper",
        "variant": "",
        "control": "",
        "tuning": False,
        "tuned": "",
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no header"),
        ("dataset,size,best_val_loss\nowt,small,3\n", "--label rule=VALUE.*--column rule=THEIRS"),
        (HEADER, "no rows"),
        ("dataset,size,rule,loss\n" + ROW, "says which loss it holds"),
        ("dataset,size,rule,best_val_los\n" + ROW, "Did you mean best_val_loss"),
        ("dataset,size,rule,best_val_loss,Best val\n" + ROW, "row 1: two columns mean best_val_loss"),
        (HEADER + "owt,small,nestrov-lie-trotter,3\n", "row 2: rule .* Did you mean nesterov-lie-trotter"),
        (HEADER + "openwebtxt,small,gd-euler,3\n", "Did you mean openwebtext"),
        (HEADER + "owt,meduim,gd-euler,3\n", "Did you mean medium"),
        (HEADER + "owt,small,Nesterov,3\n", "names no splitting"),
        (HEADER + ROW + ",,gd-euler,3\n", "row 3: dataset '' is empty"),
        (HEADER + "owt,small,gd-euler,3,014\n", "row 2: more cells .* decimal comma"),
        (HEADER + "owt,small,gd-euler,3.0 ± 0.1\n", "row 2: best_val_loss .* is not a number"),
        (HEADER + "owt,small,gd-euler,-3\n", "negative"),
        (HEADER + ROW + "owt;small;gd-euler;3.014\n", "row 3: .* fills only one cell"),
        (HEADER + ROW + ROW, "row 3: the same run as row 2"),
        ("seed," + HEADER + "0.5," + ROW, "not a whole number"),
        ("teleport," + HEADER + "maybe," + ROW, "neither on nor off"),
        ("status," + HEADER + "over," + ROW, "one of: done"),
        ("hellaswag_10shot_acc_norm," + HEADER + "31.8," + ROW, "Write 0.318 or 31.8%"),
        (
            HEADER + ROW + 'owt,small,gd-euler,"1,250"\n',
            "row 3: best_val_loss '1,250' may mean 1.250 or 1250",
        ),
        ("steps," + HEADER + "30.000," + ROW, "row 2: steps '30.000' may mean"),
        (HEADER + "owt,small,gd-euler,2_99\n", "is not a number"),
        ("dataset,size,rule,best val loss (bits)\n" + ROW, "not a loss in nats"),
        ("run," + HEADER + "#first," + ROW, "row 2: '#first' may be a run's label or start a comment"),
        (HEADER[:-1] + ",notes\n" + ROW[:-1] + ',"good\nowt,small,gd-euler,3,\n', "row 3: .* quotation mark"),
        (HEADER + ROW + "openweb", "row 3: .* cut off"),
        (HEADER + ROW + "owt,small,gd-euler", "row 3: .* cut off"),
        (HEADER + ROW + "owt,small,gd-euler,", "row 3: .* cut off"),
        (
            "dataset size  rule     best_val_loss final_val_loss\nowt     small gd-euler               3.02\n",
            "row 2: a cell is missing",
        ),
        (b"PK\x03\x04\x14\x00", "workbook.*Save it as CSV"),
        ((HEADER + ROW).encode("utf-16-le"), "another encoding"),
        ((HEADER + ROW).encode("utf-32"), "another encoding"),
        ((HEADER + "owt,small,règle,2.9\n").encode("cp1252"), "row 2: rule .* not UTF-8"),
        (("dataset,size,rule,best_val_loss (×100)\n" + ROW).encode("cp1252"), "not a loss in nats"),
        ("loss," + HEADER + "NaN," + ROW, "row 2: loss is not finite.*--column train_loss=loss"),
    ],
)
def test_a_refusal_names_the_file_the_row_and_the_cause(read, content, message):
    with pytest.raises(TableError, match=rf"theirs\.csv.*{message}"):
        read(content)


def test_an_absent_file_is_bad_input(tmp_path):
    with pytest.raises(TableError, match="cannot be read"):
        read_results(tmp_path / "absent.csv")


@pytest.mark.parametrize("rule", ["adam-lie-trotter", "my_rule", "gd-euler-v2", "imex-3", "nesterov-strang"])
def test_a_users_own_rule_keeps_its_name(read, rule):
    assert list(read(HEADER + f"owt,small,{rule},3\n")["rule"]) == [rule]


def test_names_in_our_own_tables_are_not_second_guessed(read):
    runs = read("recipe," + HEADER + "abc,owt,smal,sgd-euler,3\n")
    assert list(runs.loc[0, ["dataset", "size", "rule"]]) == ["owt", "smal", "sgd-euler"]


@pytest.mark.parametrize(("cell", "code"), [("nan", 1), ("inf", 1), ("", 0), ("?", 0), ("n/a", 0)])
def test_a_non_finite_loss_fails_but_a_cell_that_is_lacking_does_not(read, cell, code):
    runs = read(HEADER + "owt,small,gd-lie-trotter,2.99\n" + f"owt,small,gd-euler,{cell}\n")
    assert exit_code(judge(Results(runs)), runs) == code


def test_cells_get_their_columns_types(read):
    columns = "steps,teleport,batch_digest,arc_easy_0shot_acc_norm,rate,ticket,"
    (row,) = read(columns + HEADER + '"30,000",TRUE,12e345,41.1%,0.5,007,' + ROW).to_dict("records")
    assert (row["steps"], row["teleport"], row["batch_digest"]) == (30000, "on", "12e345")
    assert (row["rate"], row["ticket"]) == (0.5, "007")
    assert math.isclose(row["arc_easy_0shot_acc_norm"], 0.411)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(loss=st.floats(0, 1e30), name=st.text("='+-@,;\"ab<é", min_size=1))
def test_what_we_write_is_read_back_exactly(tmp_path_factory, loss, name):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    row = {"dataset": "sotu", "size": "tiny", "rule": name, "recipe": "r", "best_val_loss": loss}
    path.write_text(csv_text(pd.DataFrame([row])), encoding="utf-8")
    assert read_results(path)[list(row)].to_dict("records") == [row]


@pytest.mark.skipif(not SHARED.is_dir(), reason="other people's results are kept outside the repository")
@pytest.mark.parametrize(
    ("name", "level", "codes"),
    [
        ("ic-first", "match", (0, 0)),
        ("gm-openwebtext", "close", (0, 1)),
        ("gm-tinystories", "mismatch", (1, 1)),
    ],
)
def test_public_reproductions_get_their_known_verdicts(name, level, codes):
    runs = read_results(SHARED / f"{name}.csv")
    checks, compares_rules = judge(Results(runs)), len(runs) > 1
    assert verdicts(checks, kind="level") == [level] * 3
    assert verdicts(checks, kind="gap") == ["match"] * 2 * compares_rules
    assert verdicts(checks, claim=4) == ["inconclusive"] * compares_rules
    assert (exit_code(checks, runs), exit_code(checks, runs, strict=True)) == codes


def table(tmp_path, text, **options):
    (tmp_path / "theirs.csv").write_text(text, encoding="utf-8")
    return read_table(tmp_path / "theirs.csv", **options)


def test_a_wandb_export_is_read_as_it_comes(tmp_path):
    found = table(
        tmp_path,
        '"Name","State","Notes","config.dataset","size","rule","_step","best_val_loss"\n'
        '"fern-1","crashed","-","openwebtext","small","gd-lie-trotter","12","3.5"\n'
        '"fern-2","finished","a,\nb","openwebtext","small","gd-lie-trotter","300","2.991"\n'
        '"reef-3","killed","-","openwebtext","small","nesterov-lie-trotter","7","3.384"\n'
        '"moss-4","running","-","openwebtext","small","polyak-lie-trotter","9","3.127"\n'
        '"#lake","finished","-","openwebtext","small","gd-euler","0",""\n',
    )
    assert list(found.runs["status"]) == ["done", "failed", "running", "unreported"]
    checks = judge(found)
    assert [(check.arm.label, check.verdict) for check in checks if check.expected] == [
        ("gd-lie-trotter", "match")
    ]
    assert exit_code(checks, found.runs) == 3
    assert "row 2: left out, as it did not finish and row 4 is the same run" in found.warnings[0]
    assert found.warnings[1].endswith("ignored, and change no verdict: Name, Notes, _step.")


def test_the_wandb_export_of_our_own_runs_gives_final_losses_and_shows_a_paused_run(tmp_path):
    text = "State,dataset,size,rule,train.steps,step,val_loss\n"
    text += "finished,owt,small,gd-euler,30000,30000,3.01\nfinished,owt,small,polyak-euler,30000,900,4.7\n"
    runs = table(tmp_path, text).runs
    assert runs[["status", "protocol", "final_val_loss"]].to_numpy().tolist() == [
        ["done", "paper", 3.01],
        ["interrupted", "paper", 4.7],
    ]


@pytest.mark.parametrize(
    ("columns", "cells", "verdict"),
    [
        ("steps", "3000", "not-comparable"),
        ("protocol,max_iters", "paper,3000", "not-comparable"),
        ("iter", "1200", "not-comparable"),
        ("n_layer", "6", "not-comparable"),
        ("optimizer", "AdamW", "not-comparable"),
        ("muon_lr", "0.002", "not-comparable"),
        ("learning_rate", "0.1", "not-comparable"),
        ("tokens", "1e9", "not-comparable"),
        ("data.documents", "1000", "not-comparable"),
        ("deviations", "fewer steps", "not-comparable"),
        ("batch_size,gradient_accumulation_steps", "12,8", "not-comparable"),
        ("use_teleportation", "true", "no-reference"),
        ("teleportation.enabled", "true", "no-reference"),
        ("finished", "no", "missing"),
        ("status,State", "done,crashed", "missing"),
        ("max_iters,iter", "30000,1200", "missing"),
        ("batch_size,gradient_accumulation_steps", "12,40", "mismatch"),
        ("max_iters,iter,tokens,optimizer,adamw_lr", "30000,29999,14750000000,Muon+AdamW,1e-3", "mismatch"),
        ("steps,use_teleportation,finished", ",false,yes", "mismatch"),
    ],
)
def test_a_row_is_judged_by_the_paper_only_if_its_own_columns_allow_it(tmp_path, columns, cells, verdict):
    found = table(tmp_path, f"{columns},{HEADER}{cells},owt,small,gd-lie-trotter,3.412\n")
    assert verdicts(judge(found), kind="level") == [verdict]
    assert len(found.warnings) == (verdict == "not-comparable")


def test_a_column_that_only_sounds_like_a_status_is_named_as_ignored(tmp_path):
    found = table(tmp_path, f"finished,{HEADER}2026-01-31,{ROW}")
    assert list(found.runs["status"]) == ["done"]
    assert found.warnings[0].endswith("change no verdict: finished.")


def test_a_column_without_a_name_is_named_as_ignored_unless_it_is_empty(tmp_path):
    found = table(tmp_path, f",,{HEADER},crashed,{ROW}")
    assert found.warnings[0].endswith("change no verdict: column 2 (it has no name).")


def test_a_learning_rate_without_its_optimiser_is_judged_with_a_warning(tmp_path):
    found = table(tmp_path, f"lr,{HEADER}4e-4,{ROW}")
    assert list(found.runs["protocol"]) == ["paper"]
    assert "Name it muon_lr or adamw_lr" in found.warnings[0]


def test_a_typed_baseline_that_may_be_cut_in_its_last_cell_is_refused(tmp_path):
    """Cut to 2.94, it would pass a run whose loss has moved there."""
    assert not table(tmp_path, HEADER + ROW, is_baseline=True).warnings
    assert not table(tmp_path, HEADER + 'owt,small,gd-euler,"2.9413"', is_baseline=True).warnings
    with pytest.raises(TableError, match=r"row 2: .* cut off.*end it with a line break"):
        table(tmp_path, HEADER + ROW[:-3], is_baseline=True)


def test_windows_1252_does_no_harm_in_cells_that_are_not_read(read):
    assert list(read(f"Größe,{HEADER}très bien,{ROW}".encode("cp1252"))["best_val_loss"]) == [2.9413]


@pytest.mark.parametrize("column", ["val_loss", "train_loss"])
def test_a_run_whose_last_loss_is_nan_has_diverged_whatever_its_best_was(read, column):
    assert list(read(f"{column},{HEADER}NaN,{ROW}")["status"]) == ["diverged"]


def test_a_new_column_of_our_own_table_arrives_unchanged_and_is_no_setting(tmp_path):
    row = {"id": "a1", "dataset": "openwebtext", "size": "small", "rule": "gd-euler", "best_val_loss": 3.0}
    row |= {"control": "", "tuning": False, "recipe": "r", "protocol": "paper", "epochs": 1.5}
    row |= {"iterations": 7, "best_val_losses": '{"100": 3.5, "200": NaN}', "declared": "none"}
    found = table(tmp_path, csv_text(pd.DataFrame([row])))
    assert found.runs[list(row)].to_dict("records") == [row]
    assert not found.warnings


@pytest.mark.parametrize("name", ["β₂=0.9", "lr−0.1", "−0.1", "我的规则"])
def test_utf_8_is_never_taken_for_another_encoding(read, name):
    assert list(read(f"{HEADER}owt,small,{name},2.9\n")["rule"]) == [name]


def test_a_baseline_that_is_cut_in_a_rows_label_is_not_taken_to_end_with_a_footnote(tmp_path):
    with pytest.raises(TableError, match=r"row 3: .* cut off"):
        table(tmp_path, f"run,{HEADER}calm-fern,{ROW}bold-r", is_baseline=True)


def test_rows_of_other_lengths_are_not_pooled_as_seeds(tmp_path):
    found = table(tmp_path, f"seed,steps,{HEADER}0,3000,{ROW}1,5000,{ROW}2,30000,{ROW}")
    assert {check.arm.version: check.seeds for check in judge(found) if check.kind == "level"} == {
        "steps=3000": 1,
        "steps=5000": 1,
        "paper": 1,
    }


def test_every_line_is_a_row_or_is_named(tmp_path):
    found = table(tmp_path, f"My runs\nrun,{HEADER}#2,{ROW}# redo, maybe\n\nSource: my notebook\n")
    assert list(found.runs["run"]) == ["#2"]
    assert "lines 1, 4, 6 were left out" in found.warnings[0]
    assert "line 3 was left out" in table(tmp_path, f"{HEADER}{ROW}#owt,small,gd-euler,3\n").warnings[0]


def test_a_name_that_looks_like_a_typo_can_be_declared_ones_own(tmp_path):
    text = HEADER + "owt,small,SGD-Euler,3\n"
    with pytest.raises(TableError, match="--own SGD-Euler"):
        table(tmp_path, text)
    assert list(table(tmp_path, text, own_names=["sgd-euler"]).runs["rule"]) == ["sgd-euler"]


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_baseline_that_is_cut_anywhere_in_a_row_is_refused(tmp_path, quote):
    rows = [
        "id,dataset,size,rule,best_val_loss,recipe",
        "a1,sotu,tiny,gd-euler,2.51,r1",
        "b2,sotu,tiny,mine,2.42,r2",
    ]
    lines = [",".join(quote + cell + quote for cell in row.split(",")) + "\n" for row in rows]
    assert len(table(tmp_path, "".join(lines), is_baseline=True).runs) == 2
    for length in range(1, len(lines[2])):
        with pytest.raises(TableError, match=r"row 3: "):
            table(tmp_path, "".join(lines[:2]) + lines[2][:length], is_baseline=True)


def test_a_table_of_curves_has_a_row_for_each_validation(tmp_path):
    path = tmp_path / "curves.csv"
    path.write_text("Dataset;Size;Rule;Step;Val loss\nOWT;small;GD+Euler;50;\nOWT;small;GD+Euler;100;9,56\n")
    found = read_table(path)
    assert found.runs[["rule", "status", "protocol"]].to_numpy().tolist() == [
        ["gd-euler", "running", "paper"]
    ]
    assert found.curves[["step", "val_loss"]].to_numpy().tolist() == [[100, 9.56]]
    assert not found.warnings


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    name=st.sampled_from(["règle", "größe", "µ-step", "a–b", "naïve (v2)"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    delimiter=st.sampled_from(",;\t|"),
    seeds=st.integers(1, 60),
)
def test_a_name_survives_every_encoding_and_delimiter(tmp_path_factory, name, encoding, delimiter, seeds):
    path = tmp_path_factory.getbasetemp() / "encoded.csv"
    text = "seed," + HEADER + "".join(f"{seed},owt,small,{name},2.9\n" for seed in range(seeds))
    path.write_bytes(text.replace(",", delimiter).encode(encoding))
    assert list(read_results(path)["rule"]) == [name] * seeds


def test_a_users_own_name_is_one_name_in_any_letter_case(tmp_path):
    path = tmp_path / "mine.csv"
    path.write_text("dataset,size,rule,seed,best_val_loss\nweb,xl,Mine,0,3\nWEB,XL,mine,1,3.1\n")
    assert read_results(path)[["dataset", "size", "rule"]].to_numpy().tolist() == [["web", "xl", "Mine"]] * 2
