"""`check` on a user's own table, through the command line."""

import json

import numpy as np
import pandas as pd
import pytest

from paper_tables import write_report
from tests.harness.watched import command
from tests.paper_tables.synthetic import curve, results, run

HEADER = "dataset,size,rule,control,seed,max_iters,notes,best_val_loss\n"


@pytest.fixture
def table(tmp_path):
    arms = {"gd-lie-trotter,": 3.5, "gd-lie-trotter,wider": 3.4, "sgd-euler,": 3.3}
    rows = (f"owt,small,{arm},{seed},3000,,{loss + seed}\n" for arm, loss in arms.items() for seed in (0, 1))
    path = tmp_path / "mine.csv"
    path.write_text(HEADER + "".join(rows))
    return path


def test_a_rule_that_looks_like_a_typo_needs_the_flag_that_the_error_names(table):
    assert "--own sgd-euler" in command("check", table, code=2).err


def test_the_summary_answers_first_and_ends_with_the_reason_for_its_exit_code(table):
    lines = command("check", table, "--own", "sgd-euler", "--baseline", "wider", code=3).out.splitlines()
    assert lines[1].startswith("The best arm is sgd-euler.")
    assert "minus that of gd-lie-trotter (wider) is −0.1000 nats per token" in lines[1]
    assert lines[-1].startswith("The exit code is 3: nothing was judged")


def test_warnings_go_beside_the_json_and_not_into_it(table):
    answer = command("check", table, "--own", "sgd-euler", "--json", code=3)
    levels = [check for check in answer.json["checks"] if check["kind"] == "level"]
    assert {check["verdict"] for check in levels} == {"not-comparable", "no-reference"}
    assert "because of max_iters=3000" in answer.err
    assert "change no verdict: notes." in answer.err


def test_columns_and_labels_describe_a_table_of_results_and_replace_its_own(tmp_path):
    (tmp_path / "runs.csv").write_text("method,size,lowest\ngd-lie-trotter,124M,2.991\n")
    columns = ("--column", "rule=method", "--column", "best_val_loss=lowest")
    labels = ("--label", "dataset=owt", "--label", "size=small")
    answer = command("check", tmp_path / "runs.csv", *columns, *labels, "--json")
    assert [check["verdict"] for check in answer.json["checks"] if check["kind"] == "level"] == ["match"]
    assert "change no verdict: size (replaced)." in answer.err
    assert "do not apply to an output folder" in command("check", tmp_path, *labels, code=2).err


def test_a_reports_table_gets_the_verdicts_that_need_its_curves_and_reference_losses(tmp_path):
    gpt2 = {"dataset": "openwebtext", "model": "gpt2", "data_digest": "ours", "val_loss": 2.9}
    cells = {"data_digest": "ours", "references": json.dumps({"gpt2 ours": gpt2})}
    rows = run(recipe="a", **cells), run("gd-euler", 3.02, recipe="b", **cells)
    steps = np.arange(0, 30001, 100)
    curves = [curve(rows[0], steps, 2.99), curve(rows[1], steps, np.where(steps <= 9000, 2.9, 3.02))]
    write_report(results(*rows, curves=pd.concat(curves)), [], tmp_path)

    def verdicts():
        checks = json.loads(command("check", tmp_path / "results.csv", "--json", code=1).out)["checks"]
        return {check["claim"]: check["verdict"] for check in checks if "claim" in check}

    assert verdicts() == {2: "reversed", 5: "holds", 8: "reversed"}
    (tmp_path / "curves.csv").write_text("id,step\n")
    assert "curves.csv is damaged" in command("check", tmp_path / "results.csv", code=2).err
    (tmp_path / "curves.csv").unlink()
    assert verdicts() == {2: "inconclusive", 5: "holds", 8: "reversed"}
