"""`make gpu-check`. The same tests also run tiny on the CPU, so that they cannot rot where no GPU is."""

import math

import pytest
import torch

from baselines.rule_info import PAPER_RULES
from tests.tiny import interrupted, losses, tiny_run, train_in_process

FULL_SMALL = {
    "model.layers": 12,
    "model.heads": 12,
    "model.width": 768,
    "model.context": 1024,
    "train.batch_size": 16,
    "eval.tokens": 8192,
    "exec.micro_batch_size": 8,
    "exec.device": "cuda",
}
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(
    params=[pytest.param({}, id="cpu"), pytest.param(FULL_SMALL, id="cuda", marks=[pytest.mark.gpu, NO_GPU])]
)
def run_of(request, monkeypatch):
    if request.param:
        # The full vocabulary over the embedded corpus's bytes: GPT-2's tokenizer would need the network.
        monkeypatch.setattr("harness.spec.padded_vocabulary", lambda _: 50_304)
        torch.compiler.reset()
    common = {"train.precision": "bf16", "train.steps": 6, "teleportation.until": 1, "optim.adamw_lr": 6e-4}
    return lambda rule, teleport, **changes: tiny_run(rule, teleport, **common | request.param | changes)


@pytest.mark.parametrize("rule", PAPER_RULES)
def test_every_cell_learns(rule, run_of, tmp_path):
    for teleport in ("off", "on"):
        run = train_in_process(tmp_path, run_of(rule, teleport))
        assert (
            run.result()["final_val_loss"]
            < run.metric_lines()[0]["val_loss"]
            < 1.1 * math.log(run.spec.vocabulary)
        )
        for weights in run.checkpoints.iterdir():
            weights.unlink()


def test_a_run_repeats_and_resumes_bit_for_bit(run_of, tmp_path):
    planned = run_of("nesterov-lie-trotter", "on")
    interrupted(tmp_path / "resumed", planned, 3)
    first, again, resumed = (
        train_in_process(tmp_path / name, planned) for name in ("first", "again", "resumed")
    )
    assert losses(first) == losses(again) == losses(resumed)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bf16", 5e-2)])
def test_the_device_agrees_with_float32_on_the_cpu(precision, tolerance, run_of, tmp_path):
    small = {"model.layers": 2, "model.heads": 2, "model.width": 64, "model.context": 32, "eval.tokens": 256}
    changes = [
        {"train.precision": precision},
        {"train.precision": "float32", "exec.device": "cpu", "exec.micro_batch_size": 3},
    ]
    ours, reference = (
        train_in_process(
            tmp_path / str(number), run_of("nesterov-lie-trotter", "on", **small | change)
        ).result()
        for number, change in enumerate(changes)
    )
    assert ours["final_val_loss"] == pytest.approx(reference["final_val_loss"], abs=tolerance)
