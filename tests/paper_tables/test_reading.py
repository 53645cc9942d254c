import math
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paper_tables import Results, TableError, exit_code, judge, read_results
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
        (HEADER + "owt,small,Nesterov+Lie–Trotter,2.9413").encode("cp1252"),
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
        ("", "no header row has the columns dataset, size, rule"),
        ("dataset,size,best_val_loss\nowt,small,3\n", "no header row has the column rule"),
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
        (b"PK\x03\x04", "Save the sheet as CSV"),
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
