import json
import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from paper_tables import Results, TableError, exit_code, judge, load_paper, summary
from paper_tables.arms import NO_LABELS, ArmKey, RunKey
from paper_tables.judging.checks import RegressionCheck
from paper_tables.judging.comparisons import Estimate
from tests.paper_tables.synthetic import (
    checks_of,
    grid,
    published_rows,
    results,
    run,
    select,
    verdicts,
    with_only_claim,
)

NESTEROV = "nesterov-lie-trotter"
HELLASWAG = "hellaswag_10shot_acc_norm"


def code(*rows, strict=False):
    found = results(*rows)
    return exit_code(judge(found), found.runs, strict)


def test_the_papers_own_table_passes_with_claims_1_and_4_inconclusive():
    checks = checks_of(*published_rows())
    assert set(verdicts(checks, kind="level") + verdicts(checks, kind="gap")) == {"match"}
    assert {check.claim for check in select(checks, verdict="inconclusive")} == {1, 4}
    assert {check.claim for check in select(checks, verdict="holds")} == {2, 3, 5, 8}
    assert code(*published_rows(), strict=True) == 0


@pytest.mark.parametrize(
    ("metric", "value", "verdict"),
    [
        ("best_val_loss", 1.116, "match"),
        ("best_val_loss", 1.1161, "close"),
        ("best_val_loss", 1.076, "close"),
        ("best_val_loss", 1.0759, "mismatch"),
        ("final_train_loss", 1.015, "match"),
        ("final_train_loss", 1.075, "close"),
        ("final_train_loss", 1.076, "mismatch"),
    ],
)
def test_level_bands_include_their_edges(metric, value, verdict):
    checks = checks_of(run(dataset="tinystories") | {metric: value})
    assert verdicts(checks, kind="level", metric=metric) == [verdict]


@pytest.mark.parametrize(("loss", "verdict"), [(3.03, "match"), (3.04, "close"), (3.041, "mismatch")])
def test_a_gap_ignores_an_offset_that_both_rules_share(loss, verdict):
    assert verdicts(checks_of(run(loss=3.09), run(NESTEROV, loss)), kind="gap") == [verdict]


@pytest.mark.parametrize(("errors", "verdict"), [(1.9, "match"), (3.9, "close"), (-4.1, "mismatch")])
def test_accuracy_is_judged_in_binomial_standard_errors(errors, verdict):
    accuracy = 0.3 + errors * math.sqrt(0.3 * 0.7 / 10042)
    assert verdicts(checks_of(run(**{HELLASWAG: accuracy})), metric=HELLASWAG) == [verdict]


def test_part_of_a_task_is_not_comparable():
    row = run(**{HELLASWAG: 0.9, "hellaswag_complete": False})
    assert verdicts(checks_of(row), metric=HELLASWAG) == ["not-comparable"]


@pytest.mark.parametrize(
    ("cells", "verdict"),
    [
        ({"protocol": "modified"}, "not-comparable"),
        ({"teleport": "on"}, "no-reference"),
        ({"teleport": "on", "protocol": "modified"}, "no-reference"),
        ({"dataset": "tinystories", "size": "medium"}, "no-reference"),
        ({"dataset": "tinystories", "rule": "polyak-euler"}, "no-reference"),
        ({"dataset": "tinystories", "rule": "gd-euler"}, "not-comparable"),
    ],
)
def test_what_the_paper_cannot_judge_neither_passes_nor_fails(cells, verdict):
    assert verdicts(checks_of(run(loss=9.0, **cells)), kind="level") == [verdict]
    assert code(run(loss=9.0, **cells)) == 3


@pytest.mark.parametrize(
    ("loss", "verdict"), [(1.071, "match"), (1.085, "not-comparable"), (1.5, "not-comparable")]
)
def test_the_appendixs_one_number_is_shown_with_its_mark_and_never_fails(loss, verdict):
    rows = run(loss=1.106, dataset="tinystories"), run("imex-2", loss, dataset="tinystories")
    gap, level = select(checks_of(*rows), rule="imex-2")
    assert (level.expected, level.mark, level.verdict, gap.verdict) == (1.07, "stated", verdict, verdict)
    assert code(*rows, strict=True) == 0


@pytest.mark.parametrize("cells", [{"status": "diverged"}, {"loss": math.inf}, {"loss": math.nan}])
def test_divergence_fails_at_any_scale_but_not_in_a_sweep(cells):
    assert code(run(dataset="sotu", protocol="modified", **cells)) == 1
    assert code(run(), run(tuning=True, tuned="lr=9", **cells)) == 0


@pytest.mark.parametrize("status", ["pending", "queued", "running", "interrupted", "failed"])
def test_an_unfinished_run_is_never_a_result(status):
    rows = run(), run(loss=9.0, seed=1, status=status)
    assert verdicts(checks_of(*rows), kind="level") == ["match", "missing"]
    assert code(*rows) == 3


def test_gaps_use_only_the_seeds_that_both_arms_finished():
    (gap,) = select(checks_of(run(), run(loss=5.0, seed=1), run(NESTEROV, 2.92)), kind="gap")
    assert (gap.seeds, gap.measured) == (1, pytest.approx(-0.07))


def test_variants_controls_and_sweeps_stay_out_of_each_others_verdicts():
    others = [run(NESTEROV, 9.0, control="v0-zero"), run(NESTEROV, 9.0, tuning=True, tuned="lr=1")]
    checks = checks_of(run(), *others, run(NESTEROV, 2.92, variant="wide"))
    assert verdicts(checks, kind="level") == ["match", "match"]
    assert not select(checks, kind="gap") + select(checks, claim=3)


def test_two_recipes_are_two_arms_and_each_finds_its_own_baseline():
    rows = [
        run(rule, loss + offset, recipe=rule[0] + digest, batch_digest=digest)
        for digest, offset in (("a", 0), ("b", 1))
        for rule, loss in (("gd-lie-trotter", 2.99), (NESTEROV, 2.92))
    ]
    checks = checks_of(*rows)
    assert [(gap.arm.version, gap.verdict) for gap in select(checks, kind="gap")] == [
        ("na", "match"),
        ("nb", "match"),
    ]
    assert verdicts(checks, kind="pairing") == ["match"]
    assert any("never pooled" in note for note in summary(results(*rows), checks).notes)


def test_a_run_listed_twice_counts_once_but_two_runs_cannot_share_a_seed():
    assert select(checks_of(run(), run()), kind="level")[0].seeds == 1
    with pytest.raises(TableError, match="twice for one seed"):
        checks_of(run(), run() | {"id": "another"})


@pytest.mark.parametrize(
    ("digest", "what"), [("batch_digest", "batches"), ("validation_digest", "validation tokens")]
)
def test_other_tokens_break_the_pairing_and_void_the_comparison(digest, what):
    same = {"batch_digest": "a", "validation_digest": "a"}
    rows = (run(**same), run("gd-euler", 3.014, **same), run(NESTEROV, 2.92, **same | {digest: "b"}))
    checks = checks_of(*rows)
    (pairing,) = select(checks, kind="pairing")
    assert (pairing.verdict, pairing.note) == ("mismatch", f"other {what} than the rest: {NESTEROV}")
    assert verdicts(checks, kind="gap", rule=NESTEROV) == ["not-comparable"]
    assert not select(checks, claim=3)
    assert code(*rows) == 1


@pytest.mark.parametrize("what", ["code", "hardware"])
def test_other_code_or_hardware_is_flagged_and_fails_nothing(what):
    rows = run(batch_digest="a", **{what: "x"}), run(NESTEROV, 2.92, batch_digest="a", **{what: "y"})
    assert select(checks_of(*rows), kind="pairing")[0].note == f"different {what}"
    assert (
        f"Compared runs differ in their {what}: OpenWebText small."
        in summary(results(*rows), checks_of(*rows)).notes
    )
    assert code(*rows) == 0


def test_a_corrected_table_replaces_only_its_own_cells(tmp_path):
    path = tmp_path / "v2.csv"
    path.write_text("dataset,size,rule,best_val_loss\nowt,small,gd-lie-trotter,3.5\n")
    checks = judge(results(run(loss=3.5), run(NESTEROV, 2.92)), load_paper(path))
    assert [(c.verdict, c.mark) for c in select(checks, kind="level")] == [
        ("match", "corrected"),
        ("match", "stated"),
    ]
    assert verdicts(checks_of(run(loss=3.5)), kind="level") == ["mismatch"]
    path.write_text("dataset,size,rule,best_val_loss\nsotu,small,gd-lie-trotter,3.5\n")
    with pytest.raises(TableError, match="not a cell of the paper's tables"):
        load_paper(path)


def test_everything_published_names_a_known_source():
    paper = load_paper()
    records = [*paper.numbers.values(), *paper.references, *paper.claims, *paper.facts]
    assert all((record.source in paper.sources) == (record.mark != "assumed") for record in records)


def test_intervals_equal_scipys():
    samples = [0.01, 0.013, 0.007, 0.02]
    interval = stats.ttest_1samp(samples, 0).confidence_interval(1 - 0.05 / 3)
    found = Estimate(samples, comparisons=3)
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(tuple(interval))
    assert Estimate([0.01], noise=1.0).margin == pytest.approx(1.96, abs=1e-3)
    assert Estimate([0.01]).margin is None


def test_checks_are_strict_json_and_one_line():
    arm = ArmKey("d", "s", NO_LABELS, "r", "off", NO_LABELS)
    odd = RegressionCheck(verdict="mismatch", run=RunKey(arm, np.int64(0)), measured=math.nan, expected=1.5)
    assert odd.as_dict() == {
        "kind": "regression",
        "verdict": "mismatch",
        "dataset": "d",
        "size": "s",
        "rule": "r",
        "teleport": "off",
        "seed": 0,
        "expected": 1.5,
    }
    assert odd.describe() == "regression, d s, r, seed 0: mismatch (measured nan, expected 1.5)"
    dicts = [check.as_dict() for check in [odd, *checks_of(*published_rows())]]
    assert json.loads(json.dumps(dicts, allow_nan=False)) == dicts


def test_a_shared_offset_is_reported_once():
    found = results(*(run(row["rule"], row["best_val_loss"] + 0.05) for row in published_rows()[4:10]))
    overview = summary(found, judge(found))
    assert overview.headline.startswith("These runs miss the paper's absolute numbers, but not its gaps")
    assert [table.title for table in overview.tables] == [
        "Gaps to gd-lie-trotter",
        "The paper's claims",
        "Absolute numbers",
    ]
    assert overview.tables[-1].rows == [
        ["OpenWebText small", "all 6 rules", "best val", "paper +0.0500", "mismatch"]
    ]


def test_the_summary_uses_the_claims_and_tolerances_of_the_callers_paper():
    paper = with_only_claim(3, number=9, title="My own claim")
    wide = paper.bands["gap"].model_copy(update={"match": 0.1, "close": 0.2})
    paper = paper.model_copy(update={"bands": paper.bands | {"gap": wide}})
    found = results(run(loss=3.2), run(NESTEROV, 3.1))
    overview = summary(found, judge(found, paper), paper)
    _, claims, levels = overview.tables
    assert [row[:2] for row in claims.rows] == [["9 My own claim", "holds"]]
    # The offsets are 0.21 and 0.18, which count as one only under the wider tolerance.
    assert [row[1] for row in levels.rows] == ["all 2 rules"]
    assert any(note.endswith('rules that they compare: "My own claim".') for note in overview.notes)


def test_the_summary_does_not_depend_on_the_wording_of_a_checks_note():
    found = results(run(), run(NESTEROV, 2.92))
    checks = judge(found)
    notes = summary(found, [replace(check, remark="") for check in checks]).notes
    assert notes == summary(found, checks).notes
    assert any("only some of the rules" in note for note in notes)
    assert any("another split" in note for note in notes)
    assert not any({"some_pairs_only", "other_split"} & set(check.as_dict()) for check in checks)


def test_the_summary_of_a_small_grid_says_so_and_fits_a_terminal():
    found = grid([("openwebtext", "small"), ("openwebtext", "medium")], seeds=2, steps=40)
    overview = summary(found, judge(found))
    assert overview.headline.startswith("These runs do not follow the paper's protocol")
    for table in overview.tables:
        assert sum(max(map(len, column)) + 3 for column in zip(table.header, *table.rows, strict=True)) <= 100
        assert not any("not-comparable" in row for row in table.rows)


def test_no_runs_judge_nothing():
    assert exit_code(judge(Results(pd.DataFrame())), pd.DataFrame()) == 3


def test_judging_loads_no_heavy_library():
    script = (
        "import sys, pandas, paper_tables as p;"
        "row = dict(dataset='openwebtext', size='small', rule='gd-euler', best_val_loss=3);"
        "results = p.Results(pandas.DataFrame([row])); p.summary(results, p.judge(results));"
        "print(*{'matplotlib', 'scipy', 'torch'} & set(sys.modules))"
    )
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split() == []
    )
