"""The forms that only compiled code takes, against the plain formulas. They are traced, but not code-generated."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from baselines import kernels
from tests.baselines.models import gradients, small_model


@given(rows=st.integers(1, 30), vocabulary=st.integers(1, 300), scale=st.sampled_from([0.1, 1.0, 300.0]))
def test_chunked_cross_entropy_is_the_plain_one(rows, vocabulary, scale):
    random = torch.Generator().manual_seed(rows)
    states = (scale * torch.randn(rows, 8, generator=random, dtype=torch.float64)).requires_grad_()
    head = torch.randn(vocabulary, 8, generator=random, dtype=torch.float64).requires_grad_()
    targets = torch.randint(vocabulary, (rows,), generator=random)
    cross_entropy = kernels.compiled_cross_entropy(disable=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "CHUNK_ROWS", 7)
        chunked = cross_entropy(states, head, targets)
        with torch.no_grad():
            assert cross_entropy(states, head, targets) == chunked
    plain = F.cross_entropy(states @ head.T, targets, reduction="sum")
    torch.testing.assert_close(
        *([x, *torch.autograd.grad(0.5 * x, [states, head])] for x in (chunked, plain))
    )


def test_chunked_cross_entropy_never_holds_all_the_logits(monkeypatch):
    monkeypatch.setattr(kernels, "CHUNK_ROWS", 16)
    states, head = torch.randn(256, 4, requires_grad=True), torch.randn(512, 4, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        kernels.compiled_cross_entropy(disable=True)(states, head, torch.arange(256)).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 4 * 16 * 512


@pytest.mark.parametrize("rule", ["gd-euler", "nesterov-lie-trotter"])
def test_compiled_bf16_gradients_are_as_close_to_the_exact_ones_as_eager_bf16s(rule):
    torch._dynamo.reset()
    model = small_model(rule)
    exact = gradients(model)
    with torch.autocast("cpu", torch.bfloat16):
        eager = gradients(model.float())
        model.compile_parts(backend="aot_eager", fullgraph=True)
        compiled = gradients(model)
    for name in (name for name in exact if exact[name].ndim):
        assert not torch.equal(compiled[name], eager[name])
        assert (compiled[name] - exact[name]).norm() < 3 * (eager[name] - exact[name]).norm(), name
