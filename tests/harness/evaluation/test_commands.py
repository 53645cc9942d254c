import itertools
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from harness.cli import models
from harness.errors import InputError
from harness.evaluation.model import LanguageModel, draw
from harness.training.weights import load_model
from tests.harness.evaluation.samples import counting_model, write_rows
from tests.tiny import result_of


@pytest.mark.parametrize("which", ["best", "final"])
def test_a_runs_loss_is_the_one_that_training_measured(run, evaluate, which):
    logged = result_of(run)[f"{which}_val_loss"]
    assert evaluate(run.path, "loss", weights=which)["loss"] == pytest.approx(logged, abs=1e-5)


@pytest.mark.parametrize(("limit", "blocks"), [(None, 3), (2, 2), (99, 3)])
def test_other_text_is_scored_in_file_order(run, evaluate, tmp_path, limit, blocks):
    rows = ["The first row of the text.", "And then comes a second one."]
    text = write_rows(tmp_path / "text.jsonl", [{"text": row} for row in rows])
    tokens = torch.tensor([token for row in rows for token in (*row.encode(), 256)])[: 16 * blocks + 1]
    summed = load_model(run.path)(tokens[:-1].view(-1, 16), tokens[1:].view(-1, 16)).item()
    result = evaluate(run.path, "loss", data={"loss": text}, limit=limit)
    assert (result["blocks"], result["loss"]) == (blocks, pytest.approx(summed / (16 * blocks), abs=1e-5))


@pytest.mark.parametrize(
    ("model", "task", "options", "cause"),
    [
        ("RUN", "arc-easy", {}, "Did you mean arc_easy"),
        ("RUN", "loss", {"shots": 2}, "--shots is for"),
        ("RUN", "loss", {"data": {"openwebtext": Path("text.txt")}}, "pass --data loss=PATH"),
        ("RUN", "loss", {"data": {"loss": Path("typo.txt")}}, "typo.txt, does not exist"),
        ("RUN", "loss", {"data": {"loss": Path("text.txt")}}, "too short"),
        ("RUN", "loss", {"out": Path("out")}, "--out stores"),
        ("RUN", "arc_easy", {"data": {"arc_easy": Path("data/arc_easy")}, "shots": 31}, "this copy has 30"),
        ("RUN", "hellaswag", {}, "--data hellaswag=PATH"),
        ("gpt2", "loss", {}, "no validation tokens of its own"),
        ("gpt2", "loss", {"out": Path("out"), "limit": 1}, "--out stores"),
        ("gpt3", "loss", {}, "neither a run's folder nor"),
        ("data", "loss", {}, "runs are in OUT/runs/"),
        ("out", "loss", {"data": {"a": Path("text.txt"), "b": Path("text.txt")}}, "does not read --data b"),
    ],
)
@pytest.mark.usefixtures("data", "offline")
def test_misuse_is_explained(run, evaluate, tmp_path, monkeypatch, model, task, options, cause):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("Too short.")
    with pytest.raises(InputError, match=cause):
        evaluate(run.path if model == "RUN" else model, task, **options)


def test_missing_token_files_are_explained(run, evaluate, tmp_path, monkeypatch):
    monkeypatch.setenv("YURIIBENCH_CACHE", str(tmp_path / "empty"))
    with pytest.raises(InputError, match="yuriibench prepare"):
        evaluate(run.path, "loss")


def test_the_command_prints_json_alone(run, data, cli):
    done = cli(
        "eval",
        run.path,
        "--task",
        "arc_easy",
        "--data",
        f"arc_easy={data['arc_easy']}",
        "--limit",
        1,
        "--json",
    )
    assert (done.json["items"], done.json["acc_stderr"], done.json["complete"]) == (1, None, False)
    assert "not comparable" in done.err


def test_a_sample_depends_on_its_seed_alone(run, capsys):
    def sample(seed, temperature=1.0):
        options = {"tokens": 30, "top_k": None, "weights": "best", "plugin": None}
        models.sample(run.path, prompt="We the", temperature=temperature, seed=seed, **options)
        return capsys.readouterr().out

    assert sample(0).startswith("We the")
    assert sample(0) == sample(0) != sample(1)
    assert sample(0, temperature=0) == sample(1, temperature=0) == sample(2, temperature=1e-320)
    with pytest.raises(InputError, match="--temperature"):
        sample(0, temperature=float("nan"))


def test_sampling_outlasts_the_context_and_never_draws_padding():
    assert bytes(itertools.islice(counting_model(context=4).continuation("xyza"), 10)) == b"bcdefghijk"


def test_draws_follow_the_temperature_within_the_top_k():
    stream, logits = torch.Generator().manual_seed(0), torch.tensor([1.0, 9.0, 0.9]).log()
    counts = Counter(draw(logits, 2.0, 2, stream) for _ in range(2000))
    assert counts.keys() == {0, 1}
    assert counts[1] / 2000 == pytest.approx(3 / 4, abs=0.03)


def test_the_end_of_a_text_is_shown(monkeypatch, capsys):
    monkeypatch.setattr(models, "_open", lambda *_: counting_model())
    monkeypatch.setattr(LanguageModel, "continuation", lambda *_: iter([*"é".encode(), 256, *b"b"]))
    models.sample(Path("run"))
    assert capsys.readouterr().out == "é\n<|endoftext|>\nb\n"


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from harness.cli import main
for words in sys.argv[1:]:
    sys.argv[1:] = words.split()
    try:
        main()
    except SystemExit as end:
        print("exit", end.code)
"""


def test_help_and_refusals_need_no_torch(data, tmp_path):
    refusals = {
        "eval . --task loss --weights last": "'best', 'final', 'latest'",
        "eval gpt3 --task loss": "neither a run's folder",
        "eval . --task arc_easy --shots 31 --data arc_easy=data/arc_easy": "this copy has 30",
        "sample . --temperature inf": "--temperature must be",
        "export .": "no run folder",
    }
    helps = [f"{command} --help" for command in ("eval", "sample", "export", "bench")]
    command = [sys.executable, "-c", WITHOUT_TORCH, *helps, *refusals]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.findall(r"exit (\d)", done.stdout) == ["0"] * len(helps) + ["2"] * len(refusals)
    assert [cause for cause in refusals.values() if cause not in done.stderr] == []
