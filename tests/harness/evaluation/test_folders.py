"""`eval` on a whole output folder, and `eval`, `sample`, `export` and `batch` on an unfinished run."""

import json
import shutil
import weakref
from functools import reduce

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from harness.cli import models
from harness.cli.folders import batch
from harness.data.tokens import cached_tokens, extend_digest, first_different_batch
from harness.errors import InputError
from harness.reporting.results import collect, runs_in
from harness.runs.output import Output
from harness.runs.scores import checked_score, loss_file, score_columns, score_file
from harness.suites.selection import DataPaths
from harness.terminal import begin_command
from tests.harness.evaluation.samples import write_rows
from tests.tiny import interrupted, log_of, result_of, tiny_run, train_in_process


@pytest.fixture(scope="module")
def three_runs(tmp_path_factory):
    """Two finished runs, and one that was stopped after its validation at step 4."""
    out = tmp_path_factory.mktemp("out")
    for rule in ("gd-lie-trotter", "gd-euler"):
        train_in_process(out, tiny_run(rule))
    interrupted(out, tiny_run("polyak-euler"), 4)
    return out


@pytest.fixture
def output(three_runs, tmp_path, monkeypatch):
    monkeypatch.setattr("harness.reporting.report.refresh_report", lambda output: output.report)
    return Output(shutil.copytree(three_runs, tmp_path / "out"))


@pytest.fixture
def text(tmp_path):
    return write_rows(tmp_path / "news 2.jsonl", [{"text": "Some other text, long enough for blocks."}] * 3)


def runs_of(output):
    return [output.run(planned) for planned in output.planned_runs()]


def test_a_folder_is_scored_as_its_runs_are_and_only_once(output, text, evaluate, monkeypatch):
    *finished, paused = runs_of(output)
    alone = [evaluate(run.path, "loss", data={"loss": text})["loss"] for run in finished]
    result = evaluate(output.path, "loss", data={"news": text})
    assert [run["loss"] for run in result["runs"]] == alone
    assert result["unscored"] == [{"id": paused.path.name, "reason": "it is unfinished"}]
    table = collect(runs_in(output, {})).runs
    assert table["loss_on_news"][:2].tolist() == alone
    assert table["digest_on_news"].nunique() == 1

    shorter = evaluate(output.path, "loss", data={"news": text}, limit=1)
    assert score_columns(finished[0])["loss_on_news"] == shorter["runs"][0]["loss"] != alone[0]
    assert score_columns(finished[0])["digest_on_news"] != table["digest_on_news"][0]
    monkeypatch.setattr(models, "_open", None)
    assert evaluate(output.path, "loss", data={"news": text}, limit=1) == shorter


def test_a_folder_is_scored_with_one_model_in_memory(output, text, evaluate, monkeypatch):
    opened, real = [], models._open

    def open_alone(*arguments):
        assert not any(earlier() for earlier in opened)
        opened.append(weakref.ref(model := real(*arguments)))
        return model

    monkeypatch.setattr(models, "_open", open_alone)
    evaluate(output.path, "loss", data={"news": text})
    assert len(opened) == 2


def test_a_task_is_stored_at_any_number_of_shots(output, data, evaluate):
    first = runs_of(output)[0]
    alone = evaluate(first.path, "arc_easy", data=data, shots=2, limit=6)
    result = evaluate(output.path, "arc_easy", data=data, shots=2, limit=6)
    assert (
        result["runs"][0]["acc_norm"] == score_columns(first)["arc_easy_2shot_acc_norm"] == alone["acc_norm"]
    )
    assert evaluate(output.path, "arc_easy", data=data, shots=2, limit=6) == result


def test_a_score_on_the_whole_task_is_kept_but_not_shown_for_other_items(output, data, evaluate):
    first = runs_of(output)[0]
    partial = evaluate(output.path, "arc_easy", data=data, limit=6)
    file = score_file(first, "arc_easy", 0)
    whole = {"complete": True, "digest": "all items", "items": 2376, "acc": 0.987}
    checked_score(file).model_copy(update=whole).write(file)
    assert evaluate(output.path, "arc_easy", data=data, limit=6)["runs"] == partial["runs"]
    assert score_columns(first)["arc_easy_0shot_acc"] == 0.987


def test_a_reference_loss_is_not_written_through_a_link(output, evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_open", None)
    (output.path / "references").symlink_to(tmp_path)
    with pytest.raises(InputError, match="outside the output folder"):
        evaluate("gpt2", "loss", out=output.path)


def test_the_report_pairs_the_stored_losses(three_runs, text, evaluate, tmp_path):
    out = shutil.copytree(three_runs, tmp_path / "out")
    result = evaluate(out, "loss", data={"loss": text})
    baseline, other = (run["loss"] for run in result["runs"])
    page = (out / "report/report.md").read_text()
    assert result["name"] == "news-2"
    assert "news-2" in page
    assert f"{abs(other - baseline):.4f}" in page


def test_a_damaged_run_does_not_stop_the_others(output, text, evaluate, capsys):
    damaged, whole, _ = runs_of(output)
    damaged.weights("best").write_bytes(b"")
    with pytest.raises(InputError, match=r"1 run\(s\) could not be scored: .*best\.safetensors is damaged"):
        evaluate(output.path, "loss", data={"news": text})
    assert "loss_on_news" in score_columns(whole)
    loss_file(whole, "news").write_text("{")
    assert score_columns(whole) == {}
    assert "loss-on-news.json is damaged" in capsys.readouterr().err


def test_a_text_that_is_too_short_for_one_run_does_not_stop_the_others(tmp_path, text, evaluate, monkeypatch):
    monkeypatch.setattr("harness.reporting.report.refresh_report", lambda output: output.report)
    train_in_process(tmp_path, tiny_run("gd-euler", **{"model.context": 256}))
    short = train_in_process(tmp_path, tiny_run())
    with pytest.raises(InputError, match=r"1 run\(s\) could not be scored: .* is too short"):
        evaluate(tmp_path, "loss", data={"news": text})
    assert "loss_on_news" in score_columns(short)


def test_the_latest_weights_are_read_without_changing_the_run(output, text, evaluate, tmp_path, capsys):
    paused = runs_of(output)[-1]
    before = {file: file.read_bytes() for file in output.path.rglob("*") if file.is_file()}
    result = evaluate(paused.path, "loss", weights="latest")
    assert (result["step"], result["loss"]) == (
        4,
        pytest.approx(log_of(paused)[4]["val_loss"], abs=1e-5),
    )
    whole = evaluate(output.path, "loss", data={"news": text}, weights="latest")
    assert ([run["step"] for run in whole["runs"]], whole["stored"]) == ([12, 12, 4], False)

    begin_command()
    models.sample(
        paused.path, prompt="We", tokens=3, temperature=0, top_k=None, seed=0, weights="latest", plugin=None
    )
    begin_command()
    models.export(paused.path, out=tmp_path / "export", weights="latest", plugin=None)
    assert capsys.readouterr().err.count("those of step 4") == 2
    saved = load_file(paused.newest_checkpoints()[0])
    exported = load_file(tmp_path / "export/weights.safetensors")
    assert exported
    assert all(torch.equal(weight, saved[f"model/{name}"]) for name, weight in exported.items())
    assert before == {file: file.read_bytes() for file in output.path.rglob("*") if file.is_file()}


def sequences(run, step, capsys):
    capsys.readouterr()
    batch(run.path, step, as_json=True)
    return json.loads(capsys.readouterr().out)["sequences"]


def test_batch_gives_the_tokens_that_the_run_trained_on(run, capsys):
    steps = [sequences(run, step, capsys) for step in range(1, 13)]
    batches = (np.array([sequence["tokens"] for sequence in step]) for step in steps)
    assert reduce(extend_digest, batches, "") == result_of(run)["batch_digest"]
    assert steps[0][0]["text"] == bytes(steps[0][0]["tokens"]).decode()
    for step in (0, 13):
        with pytest.raises(InputError, match="from 1 to 12"):
            batch(run.path, step, as_json=False)


def test_batch_is_harmless_and_the_first_different_one_is_found(tmp_path, capsys):
    def train_on(name, texts):
        source = write_rows(tmp_path / f"{name}.jsonl", [{"text": text} for text in texts])
        return train_in_process(tmp_path / name, tiny_run(), data=DataPaths({"sotu": source}))

    texts = [f"{number:02}\x1b[2J\rtale." for number in range(100)]
    a, b = train_on("a", texts), train_on("b", [*texts[:7], "07\x1b[2J\rsale.", *texts[8:]])
    capsys.readouterr()
    batch(a.path, 1, as_json=False)
    assert r"\x1b[2J\rtale.<|endoftext|>" in (shown := capsys.readouterr().out)
    assert not {"\x1b", "\r"} & set(shown)

    a_files, b_files = (cached_tokens(run.data_digest()) for run in (a, b))
    assert a_files.digests()["validation_data"] == b_files.digests()["validation_data"]
    assert a_files.digests()["train_data"] != b_files.digests()["train_data"]
    step = next(s for s in range(1, 13) if sequences(a, s, capsys) != sequences(b, s, capsys))
    assert first_different_batch(a.spec, a_files, b.spec, b_files) == step > 1
    assert first_different_batch(a.spec, a_files, a.spec, a_files) is None
