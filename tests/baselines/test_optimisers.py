import pytest
import torch

from baselines.muon import Muon, orthogonalise
from baselines.optimisers import Optimisers, rate_factor
from baselines.settings import OptimSettings, ScheduleSettings
from tests.baselines.models import gradients, small_model


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.02), (None, 0.05)])
def test_muon_moves_as_torchs_does(nesterov, dtype, tolerance):
    random = torch.Generator().manual_seed(0)
    start = [torch.randn(shape, generator=random) for shape in [(48, 16), (16, 16), (16, 48), (48, 16)]]
    ours, theirs = ([weight.clone().requires_grad_() for weight in start] for _ in range(2))
    shared = {"lr": 0.02, "momentum": 0.9, "nesterov": nesterov, "weight_decay": 0.1}
    optimisers = Muon(ours, dtype=dtype, **shared), torch.optim.Muon(theirs, **shared)
    for _ in range(4):
        for mine, reference in zip(ours, theirs, strict=True):
            mine.grad = torch.randn(mine.shape, generator=random)
            reference.grad = mine.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    for mine, reference, before in zip(ours, theirs, start, strict=True):
        assert (mine - reference).norm() < tolerance * (reference - before).norm()
        torch.testing.assert_close(
            *(o.state[w]["momentum_buffer"] for o, w in zip(optimisers, (mine, reference), strict=True))
        )


def test_orthogonalising_treats_each_matrix_alone_and_survives_zero():
    matrices = torch.randn(3, 8, 32, generator=torch.Generator().manual_seed(0))
    result = orthogonalise(matrices * torch.tensor([1e-3, 1e3, 0]).view(3, 1, 1), 5, torch.float32)
    assert ((torch.linalg.svdvals(result[:2]) - 1).abs() < 0.35).all()
    torch.testing.assert_close(result[:1], orthogonalise(matrices[:1], 5, torch.float32), atol=1e-4, rtol=0)
    assert not result[2].any()


@pytest.mark.parametrize(
    ("shape", "step", "expected"),
    [
        ("cosine", 1, 0.001),
        ("cosine", 1000, 1),
        ("cosine", 5500, 0.55),
        ("cosine", 10_000, 0.1),
        ("wsd", 500, 0.5),
        ("wsd", 8000, 1),
        ("wsd", 9000, 0.55),
        ("wsd", 10_000, 0.1),
    ],
)
def test_schedule(shape, step, expected):
    assert rate_factor(ScheduleSettings(shape=shape), step, 10_000) == pytest.approx(expected)


def test_each_weight_gets_the_protocols_optimiser_rate_and_decay():
    model = small_model()
    optimisers = Optimisers(model, OptimSettings())
    treatment = {
        id(weight): (type(part).__name__, pytest.approx(group["lr"]), group["weight_decay"])
        for part in optimisers.parts
        for group in part.param_groups
        for weight in group["params"]
    }
    found = {name: treatment[id(weight)] for name, weight in model.named_parameters()}
    assert found["blocks.0.attention.qkv.weight"] == found["blocks.1.mlp.out.weight"] == ("Muon", 0.02, 0)
    assert found["tables.tokens.weight"] == found["stream_tables.v.positions.weight"] == ("AdamW", 6e-4, 0.1)
    assert found["norm.weight"] == found["blocks.0.rule.mlp.norm.weight"] == ("AdamW", 6e-4, 0)
    assert found["blocks.0.rule.mlp.mu.raw"] == ("AdamW", 3e-3, 0)


def test_the_step_is_clipped_by_the_global_norm():
    model = small_model()
    optimisers = Optimisers(model, OptimSettings(name="sgd", sgd_lr=1, scalar_lr_factor=1, clip=0.25))
    before = torch.nn.utils.parameters_to_vector(model.parameters()).clone()
    expected = torch.cat([grad.flatten() for grad in gradients(model).values()]).norm()
    assert optimisers.step(0.5).item() == pytest.approx(expected.item())
    moved = torch.nn.utils.parameters_to_vector(model.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.125, rel=1e-5)
