"""The report's tables, their LaTeX, and the methods paragraph."""

import json
from dataclasses import replace

import pytest

from paper_tables import Table, judge, load_paper
from paper_tables.judging.speedups import speedups
from paper_tables.judging.study import Study
from paper_tables.report import tables
from paper_tables.report.formats import Best, latex_table
from paper_tables.report.methods import methods
from paper_tables.report.tables import sweep_table
from tests.paper_tables.own_study import own_study
from tests.paper_tables.synthetic import grid, results, run


def records(table):
    return [dict(zip(table.header, row, strict=True)) for row in table.rows]


def paired(found):
    return next(tables.loss_tables(Study(found).compared[0], []))


def paragraph(found):
    return methods(Study(found), judge(found), load_paper())


def test_any_rule_can_be_the_baseline_and_controls_meet_its_plain_arm():
    rows = [run("mine", 3.0 + seed, seed=seed, hardware="A100") for seed in (0, 1)]
    rows += [run("mine", 3.1 + 1.02 * seed, seed=seed, control="untied", hardware="H100") for seed in (0, 1)]
    plain, control = records(paired(results(*rows).with_baseline("mine")))
    assert plain["Gap (nats)"] == "baseline"
    # The differences 0.10 and 0.12 have a standard error of 0.01, and t is 12.706 for two seeds.
    assert (control["Rule"], control["Gap (nats)"], control["Flags"]) == (
        "mine (untied)",
        "+0.1100 ± 0.1271",
        "other hardware",
    )


def test_the_latex_table_has_readable_names_the_best_in_bold_and_no_constant_column():
    rows = [run("gd-lie-trotter", 3.0), run("nesterov-euler", 2.9), run("nesterov-euler", 2.95, control="b")]
    latex = latex_table(paired(results(*(row | {"parameters": 124e6} for row in rows))))
    body, caption = latex.split(r"\toprule")[1].split(r"\bottomrule")
    assert body.strip().splitlines() == [
        r"Rule & Best val & Gap (nats) \\",
        r"\midrule",
        r"Nesterov+Euler & \textbf{2.900} & $-$0.1000 \\",
        r"Nesterov+Euler (b) & 2.950 & $-$0.0500 \\",
        r"GD+Lie-Trotter & 3.000 & baseline \\",
    ]
    assert "Seeds: 1/1. Params: 124.0M." in caption


def test_an_arm_that_lost_a_seed_to_divergence_is_never_the_best():
    rows = [run("a", 2.0), run("a", None, seed=1), run("b", 2.5), run("c", 3.0)]
    assert [row[0] for row in paired(results(*rows)).rows if any(isinstance(c, Best) for c in row)] == ["b"]


def test_a_flag_or_a_verdict_that_all_rows_share_stays_visible_in_latex():
    rows = [["a", "holds*", "unequal tuning"], ["b", "holds*", "unequal tuning"]]
    table = Table("Claims (* not the paper's protocol)", ["Claim", "Verdict", "Flags"], rows)
    visible = latex_table(table).split(r"\end{tabular}")[0]
    assert r"b\textsuperscript{a} \\" in visible
    for note in (r"\textsuperscript{a}unequal tuning", "every row is: holds", "Not the paper's protocol"):
        assert note in visible


def test_a_stored_loss_on_a_second_corpus_is_paired_by_seed_and_by_its_tokens():
    rows = [
        run(rule, seed=seed, loss_on_news=loss + seed * slope, digest_on_news=digest)
        for rule, loss, slope, digest in (
            ("gd-lie-trotter", 4, 1, "a"),
            ("x", 3.9, 0.98, "a"),
            ("y", 5, 1, "b"),
        )
        for seed in (0, 1)
    ]
    study = Study(results(*rows))
    _, table = tables.loss_tables(study.compared[0], study.scores)
    assert table.name == "loss-on-news-openwebtext-small"
    assert table.rows == [
        ["GD+Lie-Trotter", "2/2", "4.500", "baseline", ""],
        ["x", "2/2", "4.390", "−0.1100 ± 0.1271", ""],
        ["y", "2/2", "5.500", "–", "scored on other tokens"],
    ]


def test_accuracies_come_with_their_gaps_their_errors_and_their_coverage():
    def scored(rule, accuracy):
        scores = {"acc": 0.25, "acc_norm": accuracy, "acc_norm_stderr": 0.02, "items": 500}
        return run(rule, arc_easy_complete=False, **{f"arc_easy_5shot_{key}": x for key, x in scores.items()})

    study = Study(results(scored("gd-lie-trotter", 0.3), scored("mine", 0.32)))
    baseline, mine = tables.accuracy_table(study.compared[0], study.scores).rows
    assert mine == ["ARC-Easy 5-shot", "mine", "25.0", "32.0 ± 2.0", "+2.0", "500", "part of the task"]
    assert [isinstance(row[3], Best) for row in (baseline, mine)] == [False, True]
    study = Study(results(scored("mine", 0.32), run("mine", seed=1)))
    [mine] = tables.accuracy_table(study.compared[0], study.scores).rows
    assert "scored on 1 of 2 seeds" in mine[-1]


def test_a_claims_gap_has_the_sign_of_the_paired_tables():
    found = results(run("gd-lie-trotter", 3.0), run("nesterov-lie-trotter", 2.967))
    gaps = {
        row["Gap (nats)"].split()[0]
        for table in tables.claim_details(judge(found), load_paper())
        for row in records(table)
        if "GD+Lie-Trotter" in row["Comparison"]
    }
    assert gaps == {records(paired(found))[1]["Gap (nats)"]} == {"−0.0330"}


def test_short_runs_show_no_speedup_in_time_and_say_why():
    study = Study(grid(rules=["gd-lie-trotter"], seeds=2, steps=40))
    table = tables.speedup_table(list(speedups(study)))
    assert "In steps" in table.header
    assert "In time" not in table.header
    assert "too short to time" in table.caption


def test_the_methods_paragraph_states_each_arms_size_and_tuning():
    text = paragraph(own_study(names={"mine-lie-trotter": "Ours"}))
    for sentence in (
        "we used 4 layers, 2 heads, 400 steps and 3 seeds.",
        "GD+Lie-Trotter had width 48 and 213,000 parameters.",
        "GD+Lie-Trotter (wider) had width 69 and 341,000 parameters.",
        "We tuned optim.muon_lr over {0.01, 0.02, 0.04} by final validation loss, with 3 runs for each arm",
        "and Nesterov+Lie-Trotter; 0.04 for Ours.",
        "For Ours, the best value lay at the edge of the sweep",
    ):
        assert sentence in text


def test_the_methods_paragraph_says_how_the_block_differs_from_the_papers():
    settings = '{"model.norm": "rms", "model.activation": "swiglu", "model.qk_norm": true, "model.loops": 2}'
    text = paragraph(results(run(recipe="a", settings=settings)))
    assert "RMSNorm, SwiGLU, QK-norm, 2 passes through the same blocks" in text


@pytest.mark.parametrize(("rule", "has_scalars"), [("gd-strang", False), ("polyak-euler", True)])
def test_the_methods_paragraph_gives_every_rate_that_may_apply_and_no_other(rule, has_scalars):
    settings = {"schedule.shape": "cosine", "schedule.floor": 0.1, "optim.scalar_lr_factor": 5}
    settings |= {"optim.name": "lion", "optim.lion_lr": 0.001, "optim.adamw_lr": 0.003}
    text = paragraph(results(run(rule, recipe="a", settings=json.dumps(settings))))
    assert "0.001 for lion and 0.003 for any weights that it leaves to AdamW" in text
    assert ("learned scalars" in text) == has_scalars


def test_the_methods_paragraph_says_if_a_sweep_did_not_fill_its_grid():
    rows = [run(tuning=True, tuned=f"a={a}, b={b}") for a, b in ((1, 2), (2, 1), (2, 2))]
    text = paragraph(results(*rows, run(tuned="a=1, b=2")))
    assert "a over {1, 2} and b over {1, 2}" in text
    assert "with 3 runs for each arm on a separate seed (of 4 possible combinations)" in text


def test_a_speedup_row_names_its_own_arm_even_if_runs_have_no_ids():
    rows = [run("a"), run("a", None, teleport="on"), run("b")]
    study = Study(results(*(row | {"id": ""} for row in rows)))
    (row,) = records(tables.speedup_table(list(speedups(study))))
    assert row["Rule"] == "a +teleport"


def test_the_methods_paragraph_names_an_arm_that_was_not_tuned():
    found = own_study()
    runs = found.runs[~found.runs["tuning"].eq(True) | (found.runs["control"] != "wider")]
    runs = runs.assign(tuned=runs["tuned"].mask(runs["control"] == "wider", ""))
    assert "We did not tune GD+Lie-Trotter (wider)." in paragraph(replace(found, runs=runs))


@pytest.mark.parametrize(
    ("losses", "best", "flag"),
    [
        ((3, 2, None), "3", ""),
        ((3, 2, 1), "10", "best at the edge of the sweep (highest lr)"),
        ((None,) * 3, "–", ""),
    ],
)
def test_a_sweep_flags_a_best_value_at_its_edge(losses, best, flag):
    rows = [
        run(loss=loss, tuning=True, tuned=f"lr={lr}") for lr, loss in zip((1, 3, 10), losses, strict=True)
    ]
    (row,) = records(sweep_table(Study(results(*rows))))
    assert (row.get("Best", "–"), row.get("Flags", "")) == (best, flag)


@pytest.mark.parametrize(
    ("best", "flag"), [((3, 3), ""), ((3, 10), "best at the edge of the sweep (highest b)")]
)
def test_a_sweep_over_two_settings_has_edges_in_both(best, flag):
    grid = [(a, b) for a in (1, 3, 10) for b in (1, 3, 10)]
    rows = [run(loss=2 if (a, b) == best else 3, tuning=True, tuned=f"a={a}, b={b}") for a, b in grid]
    (row,) = records(sweep_table(Study(results(*rows))))
    assert (row["Swept"], row["Best"], row.get("Flags", "")) == ("a / b", f"{best[0]} / {best[1]}", flag)


def test_a_swept_value_may_hold_commas():
    values = {"[0.8, 0.95]": 3, "[0.9, 0.95]": 2, "[0.9, 0.99]": 3}
    rows = [run(loss=loss, tuning=True, tuned=f"optim.adamw_betas={betas}") for betas, loss in values.items()]
    (row,) = records(sweep_table(Study(results(*rows))))
    assert (row["Swept"], row["Best"]) == ("optim.adamw_betas", "[0.9, 0.95]")


def test_a_setting_used_as_an_axis_gets_one_table_with_one_baseline():
    rows = [
        run("nesterov-euler", loss, variant=f"optim.name={name}", optimiser=name, layers=1)
        for name, loss in (("adamw", 3.0), ("muon", 2.9))
    ]
    found = results(*rows).with_baseline("optim.name=adamw")
    assert [(row["Rule"], row["Gap (nats)"]) for row in records(paired(found))] == [
        ("Nesterov+Euler (optim.name=adamw)", "baseline"),
        ("Nesterov+Euler (optim.name=muon)", "−0.1000"),
    ]
    assert "we used 1 layer and 1 seed." in paragraph(found)
    assert "Nesterov+Euler (optim.name=muon) had the muon optimiser." in paragraph(found)
