"""The appendix's schemes on linear problems, against what the textbooks say of each."""

import math

import pytest
import torch

from baselines.energies import log_interaction_energy, potential_energy
from baselines.oracles import MLP, Attention
from baselines.registry import scheme
from baselines.rule_info import BUILT_IN_RULES, Footprint, MomentumSettings, flops_per_token
from baselines.rules import Imex, LieTrotter, Strang, Template
from baselines.settings import ModelSettings

A, M = torch.tensor([[[0.0, 1.0], [-1.0, -0.2]], [[-0.5, 0.0], [0.7, 0.1]]], dtype=torch.float64)
START = torch.tensor([[1.0, 0.5]], dtype=torch.float64)


class ExactFlow(Template):
    """Solves x′ = O(x) over unit time, so that the only error left is the splitting's."""

    def forward(self, oracle, x):
        return (x @ torch.matrix_exp(oracle(torch.eye(2, dtype=x.dtype))),)


def order(error_at):
    return math.log2(error_at(40) / error_at(80))


@pytest.mark.parametrize(("splitting", "expected"), [(LieTrotter, 1), (Strang, 2)])
def test_order_of_the_splitting(splitting, expected):
    def error(steps):
        block, x = splitting(lambda: ExactFlow(2, None)), START
        for _ in range(steps):
            (x,) = block(lambda y: y @ A / steps, lambda y: y @ M / steps, x)
        return (x - START @ torch.matrix_exp(A + M)).norm()

    assert order(error) == pytest.approx(expected, abs=0.05)


def oscillate(rule, h, steps):
    """x″ = −x from rest at 1. The stream v holds h·x′."""
    block = scheme(rule, beta=1, gamma=h * h, norm="none").build(ModelSettings(heads=1, width=1)).double()
    x, v = torch.ones(1, dtype=torch.float64), torch.zeros(1, dtype=torch.float64)
    with torch.no_grad():
        for _ in range(steps):
            x, v = block(lambda y: -0.25 * y, lambda y: -0.75 * y, x, v)
    return x.item(), v.item() / h


@pytest.mark.parametrize("rule", ["verlet", "verlet-strang"])
def test_verlet_is_of_second_order_and_keeps_the_energy(rule):
    found = order(lambda steps: abs(oscillate(rule, 2 / steps, steps)[0] - math.cos(2)))
    assert found == pytest.approx(2, abs=0.05)
    x, velocity = oscillate(rule, 0.1, 2000)
    assert x**2 + velocity**2 == pytest.approx(1, abs=0.1**2 / 4)


def test_symplectic_euler_is_of_first_order_and_keeps_its_modified_energy():
    found = order(lambda steps: abs(oscillate("symplectic-euler", 2 / steps, steps)[0] - math.cos(2)))
    assert found == pytest.approx(1, abs=0.05)
    for steps in (7, 2000):
        x, velocity = oscillate("symplectic-euler", 0.1, steps)
        assert x**2 + velocity**2 - 0.1 * x * velocity == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("rule", ["imex-1", "imex-2"])
def test_imex_is_of_first_order(rule):
    found = order(lambda steps: abs(oscillate(rule, 1 / steps, steps)[0] - math.cos(1)))
    assert found == pytest.approx(1, abs=0.05)


def test_verlet_strang_costs_half_as_much_again_as_the_baseline_in_its_blocks():
    small, info = ModelSettings(), BUILT_IN_RULES["verlet-strang"]
    ours, plain = (
        flops_per_token(small, 0, f) for f in (info.footprint(info.settings(), small), Footprint())
    )
    assert ours / plain == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize("rule", ["imex-1", "imex-2"])
def test_imex_with_the_velocity_norm_normalises_the_velocity_that_it_has_without(rule):
    x, v = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0))
    normed, plain = (
        scheme(rule, norm=norm).build(ModelSettings(heads=1, width=8))(torch.sin, torch.cos, x, v)
        for norm in ("step", "none")
    )
    torch.testing.assert_close(normed[1], torch.nn.functional.layer_norm(plain[1], [8]))
    torch.testing.assert_close(normed[0], x + normed[1])


def test_imex_iterations_converge_to_the_implicit_step():
    stiffness, velocity = -0.3, 0.2 * START
    implicit = (0.5 * velocity + START @ M + stiffness * START) / (1 - stiffness)
    errors = []
    for rule in ("imex-1", "imex-2"):
        block = scheme(rule, gamma=1, norm="none").build(ModelSettings(heads=1, width=2)).double()
        x, v = block(lambda y: stiffness * y, lambda y: y @ M, START, velocity)
        torch.testing.assert_close(x, START + v)
        errors.append((v - implicit).norm().item())
    assert errors[1] / errors[0] == pytest.approx(0.3, rel=1e-4)
    block = Imex(2, MomentumSettings(gamma=1, norm="none")).double()
    block.iterations = 30
    torch.testing.assert_close(block(lambda y: stiffness * y, lambda y: y @ M, START, velocity)[1], implicit)


@pytest.fixture
def states():
    return torch.randn(1, 5, 4, generator=torch.Generator().manual_seed(0)).double().requires_grad_()


def test_bare_attention_is_the_preconditioned_gradient_of_the_interaction_energy(states):
    attention = Attention(ModelSettings(heads=1, width=4), causal=False).double()
    attention.norm = torch.nn.Identity()
    one = torch.eye(4, dtype=torch.float64)
    # The factor on the queries undoes attention's scaling by 1/√width.
    attention.qkv.weight.data, attention.out.weight.data = torch.cat([2 * one, one, one]), one
    [gradient] = torch.autograd.grad(log_interaction_energy(states).exp().sum(), states)
    torch.testing.assert_close(
        attention(states), gradient / (2 * (states @ states.mT).exp().sum(-1, keepdim=True))
    )


@pytest.mark.parametrize("activation", ["gelu", "relu", "relu2"])
def test_a_bare_square_mlp_is_the_gradient_of_the_potential_energy(activation, states):
    mlp = MLP(ModelSettings(heads=1, width=4, activation=activation), hidden=4).double()
    mlp.norm = torch.nn.Identity()
    mlp.hidden.weight.data = mlp.out.weight.data = torch.eye(4, dtype=torch.float64)
    [gradient] = torch.autograd.grad(potential_energy(states, activation).sum(), states)
    torch.testing.assert_close(mlp(states), gradient)
    assert potential_energy(torch.zeros(1, 1), activation) == 0


def test_the_interaction_energy_does_not_overflow():
    assert log_interaction_energy(torch.ones(4, 768)).item() == pytest.approx(768 + math.log(16))
