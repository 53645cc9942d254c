import pytest


@pytest.mark.slow
def test_the_loss_on_openwebtext_is_what_transformers_gives(shared, cli):
    text = shared / "data/openwebtext/train.jsonl"
    result = cli("eval", "gpt2", "--task", "loss", "--data", f"loss={text}", "--limit", 32, "--json").json
    assert (result["tokens"], result["loss"]) == (32 * 1024, pytest.approx(3.1397, abs=5e-5))
