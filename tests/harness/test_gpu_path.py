"""What can be shown of the GPU path without a GPU. `doctor` checks the rest on the real one."""

import math
import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from baselines.model import GPT
from baselines.muon import Muon
from baselines.registry import scheme
from baselines.rivals import RIVALS
from baselines.rule_info import BUILT_IN_RULES
from baselines.settings import ModelSettings
from harness.training.trainer import Trainer
from paper_tables.names import PAPER_RULES
from tests.baselines.models import POSITIONS
from tests.tiny import ROOT, interrupted, log_of, losses, result_of, tiny_run, train_in_process

BF16 = {"train.precision": "bf16"}


def model_of(rule, positions="learned"):
    return GPT(ModelSettings(layers=3, heads=2, width=16, context=8, positions=positions), 32, scheme(rule))


@pytest.mark.parametrize(
    ("rule", "positions"),
    [*((rule, "learned") for rule in BUILT_IN_RULES), ("nesterov-lie-trotter", "rotary")],
)
def test_blocks_that_are_alike_share_one_unbroken_graph(rule, positions):
    torch._dynamo.reset()
    model, counter, tokens = model_of(rule, positions), CompileCounter(), torch.arange(18).view(2, 9)
    with torch.autocast("cpu", torch.bfloat16):
        eager = model(tokens[:, :-1], tokens[:, 1:])
    names = list(model.state_dict())
    model.compile_parts(backend=counter, fullgraph=True)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
    # One graph is the loss's. A rival's first block gets other streams than the rest, or each block does.
    graphs = dict.fromkeys(RIVALS, 3) | {"denseformer": 4, "attention-residuals": 4}
    assert counter.frame_count == graphs.get(rule, 2)
    assert loss.item() == pytest.approx(eager.item(), rel=1e-3)
    assert list(model.state_dict()) == names


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("rule", ["gd-euler", "nesterov-lie-trotter", "verlet"])
def test_a_step_needs_no_cpu_tensor_and_no_value_from_the_device(rule, positions):
    """The meta device refuses to mix with the CPU, and has no values for `.item()` to wait for."""
    model, tokens = model_of(rule, positions).to("meta"), torch.zeros(2, 8, dtype=torch.long, device="meta")
    model(tokens, tokens).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    muon = Muon([w for w in model.blocks.parameters() if w.ndim == 2], lr=0.02, dtype=torch.bfloat16)
    muon.step()
    assert {
        t.device.type for t in [norm, *model.buffers(), *(s["momentum_buffer"] for s in muon.state.values())]
    } == {"meta"}


def _muon_after_two_steps():
    seeds = count()
    shapes = [(24, 8), (8, 24), (24, 8), (8, 8)]
    weights = [torch.ones(shape, requires_grad=True) for shape in shapes]
    muon = Muon(weights, lr=0.1)
    for _ in range(2):
        for weight in weights:
            weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(next(seeds)))
        muon.step()
    return weights


def test_muon_shared_out_over_ranks_equals_the_plain_one(tmp_path, monkeypatch):
    script = (
        "import sys, torch; from tests.harness.test_gpu_path import _muon_after_two_steps as run\n"
        "plain = run()\n"
        f"store = 'file://{tmp_path}/store'\n"
        "torch.distributed.init_process_group('gloo', store, rank=int(sys.argv[1]), world_size=2)\n"
        "torch.testing.assert_close(run(), plain, atol=1e-6, rtol=0)\n"
        "torch.distributed.destroy_process_group()"
    )
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks = [subprocess.Popen([sys.executable, "-c", script, str(rank)], cwd=ROOT) for rank in range(2)]
    assert [rank.wait(120) for rank in ranks] == [0, 0]


@pytest.mark.parametrize("rule", PAPER_RULES)
def test_every_rule_learns_in_bf16(rule, tmp_path):
    run = train_in_process(tmp_path, tiny_run(rule, "on", **BF16))
    assert result_of(run)["final_val_loss"] < log_of(run)[0]["val_loss"] < 1.1 * math.log(run.spec.vocabulary)


def test_bf16_training_stays_close_to_float32(tmp_path):
    ours, reference = (
        train_in_process(
            tmp_path / precision, tiny_run("nesterov-lie-trotter", "on", **{"train.precision": precision})
        )
        for precision in ("bf16", "float32")
    )
    assert 0 < abs(result_of(ours)["final_val_loss"] - result_of(reference)["final_val_loss"]) < 5e-2


@pytest.fixture
def compilations(monkeypatch):
    """Traces without generating code. Lists the cache folder, and the step under way, of each compilation."""
    found, steps, compile_parts, step = [], [], GPT.compile_parts, Trainer.step

    def backend(graph, inputs):
        found.append((Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]), list(steps)))
        assert Path(os.environ["TRITON_CACHE_DIR"]).parent == found[-1][0]
        assert not torch._dynamo.config.optimize_ddp
        return graph

    def noting_step(self, number, staged):
        steps.append(number)
        try:
            return step(self, number, staged)
        finally:
            steps.clear()

    def tracing(self, options=None, **more):
        compile_parts(self, backend=backend, **more)

    monkeypatch.setattr(GPT, "compile_parts", tracing)
    monkeypatch.setattr(Trainer, "step", noting_step)
    torch._dynamo.reset()
    return found


def test_a_compiled_run_compiles_before_its_steps_in_a_cache_of_its_own(compilations, tmp_path, monkeypatch):
    (scratch := tmp_path / "node-local").mkdir()
    monkeypatch.setenv("SLURM_TMPDIR", str(scratch))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "shared by all ranks"))
    ragged = {"exec.compile": True, "exec.micro_batch_size": 3, "train.steps": 4, "eval.tokens": 48}
    planned = tiny_run("nesterov-euler", "on", **BF16 | ragged)
    undisturbed = train_in_process(tmp_path / "undisturbed", planned)
    # They are a block and the loss, for whole and ragged micro-batches and for validation.
    assert len(compilations) == 6
    assert all(cache.is_relative_to(scratch) and not steps for cache, steps in compilations)
    assert not list(scratch.iterdir())

    interrupted(tmp_path / "resumed", planned, 2)
    assert losses(train_in_process(tmp_path / "resumed", planned)) == losses(undisturbed)
