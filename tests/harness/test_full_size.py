"""The paper's own models on the CPU, which is too slow for `make test`."""

import math

import pytest
import torch

from harness.bench import random_batch, trainer_for
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import Selection

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("size", ["small", "medium"])
def test_one_real_step_of_the_full_size_model(size):
    only = ["dataset=openwebtext", f"size={size}", "rule=nesterov-lie-trotter", "teleport=on"]
    # float32, as a CPU without bf16 instructions would take many times as long.
    settings = ["train.batch_size=1", "train.steps=1", "train.precision=float32"]
    [planned] = Grid(load_suite("paper"), Selection.parse(only, settings)).expand().planned_runs
    trainer = trainer_for(planned.spec, torch.device("cpu"))
    weights = dict(trainer.model.named_parameters())
    assert sum(w.numel() for name, w in weights.items() if "positions" not in name) == planned.parameters
    before = weights["blocks.0.mlp.hidden.weight"].clone()
    loss, norm, teleport = trainer.step(1, trainer.stage(random_batch(planned.spec)))
    assert loss.item() == pytest.approx(math.log(50_304), abs=0.5)
    assert norm.item() == pytest.approx(teleport.grad_norm_after)
    assert teleport.grad_norm_after > teleport.grad_norm_before
    assert not torch.equal(weights["blocks.0.mlp.hidden.weight"], before)
