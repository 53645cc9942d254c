import io
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial

import pytest

from harness.cli.folders import clean
from harness.errors import InputError
from harness.evaluation import scoring
from harness.evaluation.plan import EvalPlan, still_to_download
from harness.runs.output import Output
from harness.runs.scores import checked_score, score_columns, score_file
from harness.storage import write_json
from harness.suites.downstream import Downstream
from harness.suites.selection import DataPaths
from harness.terminal import begin_command
from slurm.job import Interrupted, Job
from slurm.locks import PATIENCE_SECONDS, locked
from tests.harness.evaluation.samples import run_job, task_folders
from tests.tiny import store_result, tiny_run

pytestmark = pytest.mark.usefixtures("offline")
SOTU = Downstream(datasets=("sotu",))


def evaluations_for(run, data, downstream=SOTU, planned_runs=None):
    planned_runs = planned_runs or [tiny_run()]
    output = Output(run.path.parent.parent)
    begin_command()
    with redirect_stderr(io.StringIO()) as said:
        plan = EvalPlan.fetch(downstream, DataPaths.parse(data), output, planned_runs)
    notices = [
        line.removeprefix("note: ") for line in said.getvalue().splitlines() if line.startswith("note: ")
    ]
    return list(plan.evaluations(output, planned_runs, {})), notices


def score(run, data, downstream=SOTU):
    [evaluation], _ = evaluations_for(run, data, downstream)
    run_job(evaluation)
    return score_columns(run)


def test_a_run_is_scored_once_and_as_eval_scores_it(run, data, evaluate, offline):
    assert score_columns(run) == {}
    [evaluation], notices = evaluations_for(run, data)
    assert (evaluation.name, evaluation.labels["rule"]) == (run.spec.id, "gd-lie-trotter")
    assert [line.split(",")[0] for line in notices] == [
        "hellaswag uses 20 of the 10",
        "arc_easy uses 20 of the 2",
    ]

    columns = score(run, data)
    assert len(columns) == 4 * 6 + 2
    assert columns["arc_easy_complete"] is columns["hellaswag_complete"] is False
    for name, shots in (("hellaswag", 0), ("arc_easy", 25)):
        alone = evaluate(run.path, name, shots=shots, data=data)
        for key in ("acc", "acc_norm", "acc_stderr", "acc_norm_stderr", "items"):
            assert columns[f"{name}_{shots}shot_{key}"] == alone[key]
    assert evaluations_for(run, data)[0] == []
    assert evaluations_for(run, {}) == ([], [])
    assert not offline


def test_an_interrupted_job_repeats_no_item(run, data, tmp_path, monkeypatch):
    undisturbed = score(run, data)
    shutil.rmtree(run.path / "scores")
    [evaluation], _ = evaluations_for(run, data)
    asked, real = [], scoring.choice_likelihoods

    def stopped_after_each_chunk(model, items):
        asked.extend(items)
        job.signals.add(signal.SIGTERM)
        return real(model, items)

    monkeypatch.setattr(scoring, "choice_likelihoods", stopped_after_each_chunk)
    for _ in range(4 * 2):  # Two tasks at two numbers of shots, of two chunks each.
        job = Job(notes=tmp_path)
        with pytest.raises(Interrupted):
            run_job(evaluation, job)
    run_job(evaluation)
    assert score_columns(run) == undisturbed
    assert len(asked) == 4 * 20
    assert {"beat", "progress"} <= {note.name for note in tmp_path.iterdir()}
    assert not list(run.path.glob("scores/*.partial"))


def test_a_partial_score_is_recomputed_on_other_items_and_a_complete_one_is_kept(run, data):
    assert score(run, data, SOTU.model_copy(update={"limit": 3}))["arc_easy_0shot_items"] == 3
    whole = score_file(run, "hellaswag", 0)
    checked_score(whole).model_copy(update={"complete": True}).write(whole)
    stale = {"subject": "other items", "done": 16, "sums": {"acc": 99, "acc_norm": 99}}
    write_json(score_file(run, "arc_easy", 0).with_suffix(".partial"), stale)

    columns = score(run, data)
    assert (columns["arc_easy_0shot_items"], columns["hellaswag_0shot_items"]) == (20, 3)
    assert columns["arc_easy_0shot_acc"] <= 1


def test_unavailable_data_is_announced_and_left_out(run, tmp_path):
    only_test = {"arc_easy": task_folders(tmp_path, examples=0)["arc_easy"]}
    notices = "\n".join(evaluations_for(run, only_test)[1])
    assert "going on without hellaswag: cannot download" in notices
    assert "--data hellaswag=PATH" in notices
    assert "going on without arc_easy 25-shot" in notices
    assert {key.rpartition("shot_")[0] for key in score(run, only_test)} == {"arc_easy_0", ""}


def test_without_the_tokenizer_no_job_is_sent_to_look_for_it(run, data, tmp_path, monkeypatch):
    monkeypatch.setenv("YURIIBENCH_CACHE", str(tmp_path / "empty"))
    evaluations, notices = evaluations_for(
        run, data, planned_runs=[tiny_run(**{"data.tokenizer": "gpt2-512"})]
    )
    assert evaluations == []
    assert "--data gpt2=FOLDER" in notices[-1]


@pytest.mark.parametrize("name", ["hellaswag", "gpt2"])
def test_a_bad_path_is_an_error(run, data, tmp_path, name):
    with pytest.raises(InputError, match="typo, does not exist"):
        evaluations_for(run, data | {name: tmp_path / "typo"})


def test_other_data_sets_and_diverged_runs_need_nothing(run, offline):
    assert evaluations_for(run, {}, Downstream(datasets=("openwebtext",))) == ([], [])
    store_result(run, {"status": "diverged", "step": 1})
    assert evaluations_for(run, {}) == ([], [])
    assert not offline


def test_a_sweep_is_not_scored_but_the_runs_after_it_are(run, data):
    sweep, after = replace(tiny_run(seed=1), is_trial=True), tiny_run(seed=2)
    output = Output(run.path.parent.parent)
    plan = EvalPlan.fetch(SOTU, DataPaths.parse(data), output, [sweep])
    assert [evaluation.name for evaluation in plan.evaluations(output, [sweep, after], {})] == [after.id]


def test_a_job_leaves_a_run_that_is_unfinished_or_cleaned(run, data):
    [evaluation], _ = evaluations_for(run, data)
    result = (run.path / "result.json").rename(run.path / "aside")
    run_job(evaluation)
    result.rename(run.path / "result.json")
    run.weights("best").unlink()
    run_job(evaluation)
    assert score_columns(run) == {}
    evaluations, notices = evaluations_for(run, data)
    assert (evaluations, notices[-1]) == ([], "1 run(s) cannot be scored, as their weights were removed")


@pytest.mark.parametrize("way_out", ["score", "drop"])
def test_clean_spares_the_weights_that_a_missing_score_needs(run, data, way_out, capsys):
    output = Output(run.path.parent.parent)
    output.add([], scored_datasets=["sotu"])
    output.add([])
    tidy = partial(clean, output.path, keep_best=False, dry_run=False, yes=True)
    tidy(drop_unscored=False)
    assert list(run.checkpoints.iterdir()) == [run.weights("best")]
    assert "--drop-unscored" in capsys.readouterr().err
    if way_out == "score":
        score(run, data)
    tidy(drop_unscored=way_out == "drop")
    assert not list(run.checkpoints.iterdir())


def test_a_second_job_leaves_the_run_to_the_first(run, data, monkeypatch):
    monkeypatch.setitem(PATIENCE_SECONDS, "local", 0)
    with locked(run.path / "scores" / "lock"):
        assert score(run, data) == {}


def test_still_to_download_only_looks(data, tmp_path, monkeypatch, offline):
    monkeypatch.setenv("YURIIBENCH_CACHE", str(tmp_path / "cache"))
    wanted = Downstream(datasets=("sotu",), references=("gpt2",))
    assert still_to_download(wanted, DataPaths(tasks={"hellaswag": data["hellaswag"]})) == [
        "arc_easy",
        "gpt2",
    ]
    assert still_to_download(Downstream(), DataPaths()) == []
    assert not offline
    assert not (tmp_path / "cache").exists()
    with pytest.raises(InputError, match="Did you mean gpt2-medium"):
        still_to_download(Downstream(datasets=("sotu",), references=("gpt2_medium",)), DataPaths())


def test_planning_loads_nothing_heavy():
    code = "import sys, harness.runs.scores, harness.evaluation.plan; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "pandas", "datasets", "transformers"} & set(loaded.split())
