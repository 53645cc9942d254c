import math

import pandas as pd
import pytest

from paper_tables import Results, TableError, compare, exit_code, summary
from tests.paper_tables.synthetic import run


def gate(now, earlier, **options):
    runs = pd.DataFrame(now)
    checks = compare(runs, pd.DataFrame(earlier), **options)
    return [check.verdict for check in checks], exit_code(checks, runs)


@pytest.mark.parametrize(
    ("now", "outcome"),
    [
        (run(loss=2.9901, protocol="modified", recipe="new"), (["match"], 0)),
        (run(loss=2.9902), (["mismatch"], 1)),
        (run(loss=2.9898), (["mismatch"], 1)),
        (run(loss=math.nan), (["mismatch"], 1)),
        (run(status="diverged"), (["mismatch"], 1)),
        (run(status="running"), (["missing"], 1)),
        (run(loss=None, final_val_loss=2.99), (["missing"], 1)),
        (run(seed=1), (["missing", "no-reference"], 1)),
        (run(control="untied-head"), (["missing", "no-reference"], 1)),
    ],
)
def test_runs_are_joined_on_their_axes(now, outcome):
    assert gate([now], [run()]) == outcome


def test_a_run_that_went_unchecked_does_not_pass_the_gate():
    assert gate([run(), run("verlet")], [run()]) == (["match", "no-reference"], 3)


def test_a_sweep_may_diverge_where_it_did_before_and_may_find_another_best():
    sweep = [run(tuning=True, tuned="lr=1"), run(tuning=True, tuned="lr=9", status="diverged")]
    assert gate([run(tuned="lr=1"), *sweep], [run(tuned="lr=2"), *sweep]) == (
        ["match", "match", "match"],
        0,
    )


def test_the_tolerance_is_the_callers():
    assert gate([run(loss=3.0)], [run()], tolerance=0.01) == (["match"], 0)
    assert gate([run(loss=math.nextafter(2.99, 3))], [run()], tolerance=0) == (["mismatch"], 1)
    with pytest.raises(TableError, match="must be a finite number"):
        gate([run()], [run()], tolerance=math.nan)


def test_an_ambiguous_join_is_refused():
    with pytest.raises(TableError, match=r"earlier results have .* twice"):
        gate([run()], [run(recipe="a"), run(recipe="b")])


def test_the_summary_names_the_run_and_what_changed_and_not_the_paper():
    now = pd.DataFrame([run(loss=3.0, batch_digest="b")])
    overview = summary(Results(now), compare(now, pd.DataFrame([run(batch_digest="a")])))
    assert (overview.headline, overview.tables) == ("The loss differs from the earlier results.", [])
    assert "gd-lie-trotter, seed 0, best val: mismatch" in overview.notes[0]
    assert "changed: batch_digest" in overview.notes[0]


@pytest.mark.parametrize(
    ("now", "headline"),
    [
        ([run(), run(seed=1)], "All 2 losses match the earlier results."),
        ([run(), run(loss=3.0, seed=1)], "1 of 2 losses differs from the earlier results."),
        (
            [run(), run(seed=2)],
            "1 of 3 runs had no earlier result, and was NOT CHECKED. "
            "The loss matches the earlier results. 1 run gave no loss to compare.",
        ),
    ],
)
def test_the_headline_counts_losses_and_runs(now, headline):
    runs = pd.DataFrame(now)
    assert summary(Results(runs), compare(runs, pd.DataFrame([run(), run(seed=1)]))).headline == headline


@pytest.mark.parametrize(
    ("before", "now", "note"),
    [
        # A setting that a later release added is recorded only away from its default.
        (
            {"recipe": "a", "settings": '{"optim.clip": 1.0}'},
            {"recipe": "b", "settings": '{"optim.clip": 1.0, "model.new": true}'},
            "model.new unset → true",
        ),
        ({"recipe": "a", "steps": 200}, {"recipe": "b", "steps": 100, "settings": "{}"}, "steps 200 → 100"),
        ({"recipe": "a"}, {"recipe": "b"}, "a setting or a plugin that one of the tables does not record"),
        ({"settings": "my usual ones"}, {"settings": "others"}, None),
        # The first release computed the validation digest differently, and had none for each split.
        (
            {"data_digest": "a", "validation_digest": "old"},
            {"data_digest": "a", "validation_digest": "new", "train_data": "t", "validation_data": "v"},
            None,
        ),
        (
            {"data_digest": "a", "batch_digest": "a"},
            {"data_digest": "b", "batch_digest": "a"},
            "the validation data, or training data that no batch reached",
        ),
        (
            {"execution": "ranks 1, threads 1"},
            {"execution": "ranks 1, threads 1; ranks 1, threads 2"},
            "the execution options (one run also had threads 2)",
        ),
    ],
)
def test_a_cause_is_named_as_far_as_both_tables_record_it(before, now, note):
    [check] = compare(pd.DataFrame([run(**now)]), pd.DataFrame([run(**before)]))
    assert check.as_dict().get("note") == (note and f"changed: {note}")
