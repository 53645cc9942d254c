"""The CPU's fast paths against the plain formulas in float64, values and gradients."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from baselines import kernels, muon
from baselines.rule_info import BUILT_IN_RULES
from tests.baselines.models import gradients, small_model

BACKENDS = [False, True] if torch.backends.mkldnn.is_available() else [False]


@pytest.mark.parametrize("onednn", BACKENDS)
@pytest.mark.parametrize("rule", BUILT_IN_RULES)
def test_float32_gradients_are_the_plain_ones(rule, onednn, monkeypatch):
    monkeypatch.setattr(kernels, "ONEDNN", onednn)
    exact, fast = small_model(rule), small_model(rule).float()
    for model in (exact, fast):
        model(torch.arange(14).view(2, 7), torch.arange(14).view(2, 7) % 5).backward()
    for (name, ours), plain in zip(fast.named_parameters(), exact.parameters(), strict=True):
        if plain.grad is not None:
            torch.testing.assert_close(ours.grad.double(), plain.grad, rtol=1e-3, atol=1e-4, msg=name)


@given(
    rows=st.integers(1, 2 * kernels.TILE_ROWS + 9),
    vocabulary=st.integers(1, 5000),
    scale=st.sampled_from([0.1, 1.0, 30.0]),
    as_on_amd=st.booleans(),
)
def test_tiled_cross_entropy_is_the_plain_one(rows, vocabulary, scale, as_on_amd):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "ONEDNN", as_on_amd and BACKENDS[-1])
        patch.setattr(kernels, "_EXP", torch.Tensor.exp2_ if as_on_amd else torch.Tensor.exp_)
        patch.setattr(kernels, "_LOG_BASE", math.log(2) if as_on_amd else 1.0)
        check_tiled_cross_entropy(rows, vocabulary, scale)


@pytest.mark.parametrize("offset", [-200.0, -50.0, 50.0, 200.0])
def test_tiled_cross_entropy_survives_logits_that_exp_cannot_hold(offset):
    head = torch.stack([torch.linspace(-1, 1, 3000), torch.ones(3000)], 1)
    states, targets = torch.tensor([[1.0, offset], [2.0, 0.0]]), torch.tensor([5, 2000])
    plain = F.cross_entropy(states.double() @ head.double().T, targets, reduction="sum")
    assert kernels.summed_cross_entropy(states, head, targets).item() == pytest.approx(plain.item(), abs=1e-4)


def check_tiled_cross_entropy(rows, vocabulary, scale):
    random = torch.Generator().manual_seed(rows)
    states = (scale * torch.randn(rows, 8, generator=random)).requires_grad_()
    head = torch.randn(vocabulary, 8, generator=random).requires_grad_()
    targets = torch.randint(vocabulary, (rows,), generator=random)
    plain = F.cross_entropy(states.double() @ head.double().T, targets, reduction="sum")
    tiled = kernels.summed_cross_entropy(states, head, targets)
    assert tiled.item() == pytest.approx(plain.item(), rel=1e-5, abs=1e-3)
    for ours, theirs in zip(
        *(torch.autograd.grad(0.5 * x, [states, head]) for x in (tiled, plain)), strict=True
    ):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3 * scale)
    with torch.no_grad():
        assert kernels.summed_cross_entropy(states, head, targets) == tiled


@pytest.mark.parametrize("time", [65, 128, 200, 256])
@pytest.mark.parametrize("sharpness", [1, 20])
def test_banded_attention_is_the_plain_one(time, sharpness):
    random = torch.Generator().manual_seed(time)
    q, k, v, grad = torch.randn(4, 2, time, 3, 8, generator=random).transpose(2, 3)
    inputs = [t.requires_grad_() for t in (sharpness * q, k, v)]
    banded = kernels.attend(*inputs, causal=True)
    assert "Banded" in banded.grad_fn.next_functions[0][0].name()
    plain = F.scaled_dot_product_attention(*(t.double() for t in inputs), is_causal=True).float()
    ours, theirs = ([x, *torch.autograd.grad(x, inputs, grad)] for x in (banded, plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5 * sharpness)


def test_attention_without_a_mask_sees_every_position():
    x = torch.randn(1, 1, 128, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(kernels.attend(x, x, x, causal=False), (x @ x.mT / 2).softmax(3) @ x)


@pytest.mark.parametrize("steps", [1, 3, 5, 7])
@pytest.mark.parametrize("smallest", [1, 1e-3, 1e-6])
def test_steps_on_the_gram_matrix_round_about_as_plain_ones_do(steps, smallest, monkeypatch):
    random = torch.Generator().manual_seed(steps)
    spectrum = smallest ** torch.linspace(0, 1, 32)
    x = torch.randn(4, 32, 32, generator=random) * spectrum @ torch.randn(4, 32, 128, generator=random)
    exact, fast = (muon.orthogonalise(x, steps, dtype) for dtype in (torch.float64, torch.float32))
    monkeypatch.setattr(muon, "is_eager_cpu_float32", lambda x: False)
    plain = muon.orthogonalise(x, steps, torch.float32)
    assert not torch.equal(fast, plain)
    assert (fast - exact).norm() < 10 * (plain - exact).norm()


def test_bf16_autocast_keeps_the_loss_and_gradients_in_float32():
    model = small_model().float()
    exact = gradients(model)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = gradients(model)
        assert model(torch.ones(1, 4).long(), torch.ones(1, 4).long()).dtype == torch.float32
        assert all(x.dtype == torch.float32 for x in model.trajectory(torch.ones(1, 4).long()))
    flat_exact, flat_rounded = (
        torch.cat([g.flatten() for g in grads.values()]) for grads in (exact, rounded)
    )
    assert flat_rounded.dtype == torch.float32
    assert 1e-4 < (flat_exact - flat_rounded).norm() / flat_exact.norm() < 0.1
