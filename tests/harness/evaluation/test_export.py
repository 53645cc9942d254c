import pytest
import torch
from safetensors.torch import load_file

from baselines.rule_info import BUILT_IN_RULES
from harness.cli import models
from harness.data.tokenizers import load_tokenizer
from harness.errors import InputError
from harness.training.weights import load_model
from tests.harness.evaluation.samples import untrained_run

TEXT = "Naïve café\tprices rose 12.5%,\n\n  didn't they? \xad\x7f ✓"


def export(run, out):
    models.export(run.path, out=out, weights="best", plugin=None)
    return out


@pytest.mark.parametrize("rule", BUILT_IN_RULES)
def test_every_rule_exports_its_weights(tmp_path, rule):
    run = untrained_run(tmp_path / "run", rule=rule)
    out = export(run, tmp_path / "export")
    torch.testing.assert_close(
        load_file(out / "weights.safetensors"), load_file(run.weights("best")), rtol=0, atol=0
    )
    assert (out / "config.json").exists() == (rule == "gd-lie-trotter")


@pytest.mark.parametrize(("tied", "activation"), [(True, "gelu"), (False, "relu"), (True, "relu2")])
@pytest.mark.parametrize("positions", ["learned", "sinusoidal", "rotary"])
def test_transformers_gives_equal_logits(tmp_path, positions, tied, activation):
    transformers = pytest.importorskip("transformers")
    settings = {"model.positions": positions, "model.tied_head": tied, "model.activation": activation}
    run = untrained_run(tmp_path / "run", **settings)
    out = export(run, tmp_path / "export")
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(loading.values())
    tokens = torch.arange(200, 232).view(2, 16)
    torch.testing.assert_close(theirs(tokens).logits, load_model(run.path).logits(tokens), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "name", ["bytes", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2-600", "gpt2"))]
)
def test_transformers_gives_equal_tokens(tmp_path, name):
    transformers = pytest.importorskip("transformers")
    out = export(untrained_run(tmp_path / "run", **{"data.tokenizer": name}), tmp_path / "export")
    theirs, ours = transformers.AutoTokenizer.from_pretrained(out), load_tokenizer(name)
    assert theirs.encode(TEXT) == ours.encode(TEXT).tolist()
    assert theirs.eos_token_id == ours.end_of_text


@pytest.mark.parametrize(
    "setting", [{"norm": "rms"}, {"activation": "swiglu"}, {"qk_norm": True}, {"loops": 2}]
)
def test_a_block_that_transformers_cannot_represent_is_refused(tmp_path, setting):
    [(key, value)] = setting.items()
    with pytest.raises(InputError, match=f"cannot represent model.{key}"):
        export(untrained_run(tmp_path / "run", **{f"model.{key}": value}), tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_transformers_never_draws_a_row_that_only_pads_the_vocabulary(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        export(untrained_run(tmp_path / "run"), tmp_path / "out")
    )
    torch.manual_seed(0)
    prompts = torch.ones(50, 1, dtype=torch.long)
    drawn = model.generate(prompts, do_sample=True, top_k=0, temperature=100.0, max_new_tokens=8)
    assert 200 < drawn.max() <= 256


def test_only_an_export_of_the_same_run_is_overwritten(tmp_path):
    run, other = (untrained_run(tmp_path / rule, rule=rule) for rule in ("gd-lie-trotter", "gd-euler"))
    out = export(run, export(run, tmp_path / "export"))
    for taken in (out, other.path, out / "config.json"):
        with pytest.raises(InputError, match="pass a new folder"):
            export(other, taken)


def test_a_file_that_changed_after_an_export_is_not_overwritten(tmp_path):
    out = export(run := untrained_run(tmp_path / "run", rule="gd-lie-trotter"), tmp_path / "export")
    (out / "model.safetensors").write_text("fine-tuned")
    before = {file: file.read_bytes() for file in out.iterdir()}
    with pytest.raises(InputError, match=r"model\.safetensors is not as an export wrote it"):
        export(run, out)
    assert {file: file.read_bytes() for file in out.iterdir()} == before
