"""A tiny model of `transformers` stands in for GPT-2, and random tokens for a tokenised data set."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.data.tokens import SPLITS, Manifest, SplitFile, TokenFiles, validation_blocks
from harness.errors import InputError
from harness.evaluation.model import open_reference
from harness.evaluation.plan import EvalPlan
from harness.runs.output import Output
from harness.runs.records import Attempt
from harness.runs.scores import reference_rows
from harness.suites import downstream
from harness.suites.downstream import REFERENCES, Downstream, Reference
from harness.suites.selection import DataPaths
from tests.harness.evaluation.samples import CPU, run_job
from tests.tiny import tiny_run

transformers = pytest.importorskip("transformers")
WANTED = Downstream(datasets=("sotu",), references=("gpt2", "gpt2-medium"))
GPT2_TOKENS = {"data.tokenizer": "gpt2"}


@pytest.fixture(autouse=True)
def network(tmp_path, monkeypatch, offline):
    monkeypatch.setenv("YURIIBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(REFERENCES, "gpt2", Reference("nowhere/gpt2", layers=1, width=8, download_bytes=0))
    torch.manual_seed(0)
    network = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)).eval()
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    network.save_pretrained(tmp_path / "cache/hub/gpt2")
    return network


def tokenise(folder):
    folder.mkdir(parents=True)
    for split in SPLITS:
        np.random.default_rng(0).integers(50_257, size=1000).astype("<u2").tofile(folder / f"{split}.bin")
    splits = {split: SplitFile.of(folder / f"{split}.bin") for split in SPLITS}
    about = {"dataset": "noise", "origin": "", "recipe": {}, "rows": {}, "complete": False, "shortfall": None}
    Manifest(**about, splits=splits).write(folder)
    return TokenFiles(folder)


@torch.no_grad()
def expected_row(network, files):
    blocks = torch.from_numpy(validation_blocks(files.tokens("validation"), 16, 256).astype(np.int64))
    loss = pytest.approx(network(blocks, labels=blocks).loss.item(), abs=1e-5)
    return {"dataset": "sotu", "model": "gpt2", "data_digest": files.digest, "val_loss": loss}


def listed(out, *planned_runs):
    output = Output(out)
    output.add(planned_runs)
    return output


def test_the_plan_scores_a_reference_on_tokens_that_are_made_later(tmp_path, network, capsys):
    planned, tokens = tiny_run(**GPT2_TOKENS), tmp_path / "cache/tokens/sotu"
    output = listed(tmp_path / "out", planned)
    plan = EvalPlan.fetch(WANTED, DataPaths(), output, [planned])
    assert "going on without gpt2-medium" in capsys.readouterr().err
    [evaluation] = plan.evaluations(output, [planned], {planned.id: tokens})
    assert evaluation.name.startswith("gpt2-sotu-")

    run_job(evaluation)
    assert reference_rows(output) == []
    files = tokenise(tokens)
    run_job(evaluation)
    assert reference_rows(output) == [expected_row(network, files)]
    assert not any(plan.evaluations(output, [planned], {planned.id: tokens}))

    # A run that validates on other blocks of the same files must not be compared with that loss.
    output.add([tiny_run(seed=1, **GPT2_TOKENS, **{"eval.tokens": 64})])
    assert reference_rows(output) == []


def test_eval_stores_the_reports_rows(tmp_path, network, evaluate):
    planned, files = tiny_run(**GPT2_TOKENS), tokenise(tmp_path / "cache/tokens/sotu")
    output = listed(tmp_path / "out", planned)
    with pytest.raises(InputError, match="no started run"):
        evaluate("gpt2", "loss", out=output.path)
    output.run(planned).write_attempts([Attempt("local", "code", data_digest=files.digest)])
    expected = expected_row(network, files)
    assert evaluate("gpt2", "loss", out=output.path)["loss"] == expected["val_loss"]
    assert reference_rows(output) == [expected]


def test_runs_on_another_vocabulary_need_no_reference(tmp_path, data, offline):
    assert (
        EvalPlan.fetch(WANTED, DataPaths.parse(data), Output(tmp_path / "out"), [tiny_run()]).references == {}
    )
    assert not offline


def test_without_transformers_the_plan_says_how_to_get_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(downstream, "find_spec", lambda _: None)
    plan = EvalPlan.fetch(WANTED, DataPaths(), Output(tmp_path / "out"), [tiny_run(**GPT2_TOKENS)])
    assert plan.references == {}
    assert "pip install" in capsys.readouterr().err


def test_a_local_folder_counts_only_for_the_model_of_its_shape(tmp_path):
    local = (tmp_path / "cache/hub/gpt2").rename(tmp_path / "mine")
    assert downstream.find_reference("gpt2", local) == local
    assert downstream.find_reference("gpt2-medium", local) is None


def test_damaged_weights_are_refused(tmp_path):
    file = tmp_path / "cache/hub/gpt2/model.safetensors"
    save_file({name: w.clone() for name, w in load_file(file).items() if "ln_f" not in name}, file)
    with pytest.raises(InputError, match="lacks the weight ln_f"):
        open_reference(file.parent, CPU)
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(InputError, match="cannot be loaded"):
        open_reference(file.parent, CPU)
