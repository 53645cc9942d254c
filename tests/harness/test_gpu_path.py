"""What can be shown of the GPU path without a GPU. `tests/gpu` has the rest."""

import subprocess
import sys
from itertools import count

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from baselines.model import GPT
from baselines.muon import Muon
from baselines.registry import scheme
from baselines.rule_info import BUILT_IN_RULES
from baselines.settings import ModelSettings
from harness.launch import local
from tests.baselines.models import POSITIONS
from tests.tiny import ROOT, tiny_run


def model_of(rule, positions="learned"):
    return GPT(ModelSettings(layers=3, heads=2, width=16, context=8, positions=positions), 32, scheme(rule))


@pytest.mark.parametrize(
    ("rule", "positions"),
    [*((rule, "learned") for rule in BUILT_IN_RULES), ("nesterov-lie-trotter", "rotary")],
)
def test_all_blocks_share_one_unbroken_graph(rule, positions):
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
    assert counter.frame_count == 2  # the blocks' and the loss's
    assert loss == eager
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


def test_a_workstation_gets_one_run_on_each_gpu(monkeypatch):
    monkeypatch.setattr(local, "visible_gpus", lambda: ["2", "5"])
    slots = local.ThisMachine(jobs=None)._slots([tiny_run(**{"exec.device": "cuda"})], tasks=12)
    assert [slot.env for slot in slots] == [{"CUDA_VISIBLE_DEVICES": "2"}, {"CUDA_VISIBLE_DEVICES": "5"}]
    assert not any(slot.env for slot in local.ThisMachine(jobs=None)._slots([tiny_run()], tasks=12))
