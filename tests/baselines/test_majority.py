"""The public code's algorithm, and each of the settings in which it differs from our default."""

import copy

import pytest
import torch

from baselines.optimisers import Optimisers
from baselines.settings import OptimSettings, TeleportSettings
from baselines.symmetry import is_rotary, rescale
from baselines.teleport import SELECTORS, Teleporter
from tests.baselines.models import POSITIONS, batch, gradients, small_model
from tools.measure_teleport import plain_majority

STEPS = 12


def every_step(**changes):
    return TeleportSettings(**{"selector": "majority", "events": STEPS, "until": 1} | changes)


def moves_of_one_event(positions="learned", **changes):
    """Each layer's move, (layers, Q/K or V/O, heads, 4, 4). It is never turned down, whatever its norm."""
    model = small_model(positions=positions)
    public = every_step().model_dump() | {"selector": "random"}
    teleporter = Teleporter(model, lambda _: {}, TeleportSettings(**public | changes), STEPS)
    gradients(model)
    teleporter(1)
    return torch.stack(list(teleporter.state_dict().values()))


@pytest.mark.parametrize(
    "changes",
    [*({"positions": positions} for positions in POSITIONS), {"pairs": "qk+vo+mlp", "shared": "none"}],
    ids=str,
)
def test_the_closed_form_accepts_and_chooses_as_a_pass_for_each_draw_does(changes):
    changes, outcomes = dict(changes), set()
    positions = changes.pop("positions", "learned")
    # A narrow range makes the norm nearly linear in the scales, so that both outcomes occur.
    settings = every_step(draws=6, low=0.98, high=1.02, **changes)
    for step in range(1, STEPS + 1):
        model = small_model(positions=positions, seed=step, activation="relu")
        original = copy.deepcopy(model)
        expected = plain_majority(original, batch(step), settings, step)
        gradients(model, step)
        event = Teleporter(model, lambda _: {}, settings, STEPS)(step)
        for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
            torch.testing.assert_close((ours, ours.grad), (theirs, theirs.grad), rtol=1e-9, atol=1e-11)
        assert event.moved == (event.grad_norm_after > event.grad_norm_before) == (expected is not original)
        outcomes.add(expected is not original)
    assert outcomes == {True, False}


def test_one_scaled_permutation_serves_the_queries_and_keys_of_all_heads_and_layers():
    qk, vo = moves_of_one_event(low=0.35, high=1.65).unbind(1)
    move = qk[0, 0]
    assert (qk == move).all()
    assert (vo == torch.eye(4)).all()
    assert (move != 0).sum(0).tolist() == (move != 0).sum(1).tolist() == [1] * 4
    assert (move.diagonal() == 0).any()
    assert 0.35 <= move.sum(0).min() < move.max() <= 1.65


def test_under_rotary_positions_each_head_draws_scaled_rotations_that_serve_all_layers():
    qk = moves_of_one_event("rotary")[:, 0]
    assert is_rotary(qk)
    assert torch.equal(qk[0], qk[1])
    assert not torch.equal(qk[0, 0], qk[0, 1])
    assert (qk[0, 0, 0, :2] != 0).all()
    assert 0.8 <= torch.linalg.svdvals(qk).min() < torch.linalg.svdvals(qk).max() <= 1.2


@pytest.mark.parametrize(("shared", "distinct"), [("none", 4), ("heads", 2), ("layers", 2), ("all", 1)])
def test_sharing(shared, distinct):
    qk = moves_of_one_event(shared=shared)[:, 0]
    assert len(qk.flatten(0, 1).unique(dim=0)) == distinct
    assert torch.equal(qk[0], qk[1]) == (shared in ("layers", "all"))


def test_a_total_radius_bounds_uniform_draws_and_none_does_not():
    free, bounded = (moves_of_one_event(low=3, high=4, total_radius=bound)[:, 0] for bound in ("none", 2))
    assert free.sum(-1).min() >= 3
    assert (bounded.sum(-1) == 2).all()


@pytest.mark.parametrize(("state", "is_kept"), [("keep", True), ("move", False)])
def test_the_optimisers_state_can_stay_as_it_was(state, is_kept):
    model = small_model()
    optimisers = Optimisers(model, OptimSettings(name="sgd"))
    gradients(model)
    optimisers.step()
    before = copy.deepcopy(optimisers.state_dict())
    gradients(model)
    Teleporter(model, optimisers.state_of, every_step(selector="random", state=state), STEPS)(1)
    assert all(map(torch.equal, before.values(), optimisers.state_dict().values())) == is_kept


def test_bursts():
    assert TeleportSettings(events=1, until=1e-6, burst=4).steps(9000) == {1, 2, 3, 4}
    two = TeleportSettings(events=2, after=0.5, until=1, burst=3).steps(100)
    assert two == {75, 76, 77, 100}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"low": 1.3}, "below high"),
        ({"after": 1 / 2, "until": 1 / 4}, "below until"),
        ({"draws": 2}, "at least 3"),
    ],
)
def test_settings_that_could_never_teleport_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        every_step(**changes)


@pytest.mark.parametrize("selector", SELECTORS)
def test_a_relu_mlp_keeps_its_output_and_its_gradient_and_adams_moments_follow(selector):
    model, (tokens, _) = small_model(activation="relu"), batch()
    optimisers, hidden = (
        Optimisers(model, OptimSettings(name="adamw", adamw_lr=1e-300)),
        model.blocks[0].mlp.hidden,
    )
    gradients(model)
    optimisers.parts[0].step()
    logits, weight = model.logits(tokens), hidden.weight.clone()
    Teleporter(model, optimisers.state_of, every_step(selector=selector, pairs="mlp"), STEPS)(1)
    assert (model.logits(tokens) - logits).abs().max() < 1e-10
    assert torch.equal(hidden.weight, weight) == (selector == "orthogonal")
    moved = {name: weight.grad.clone() for name, weight in model.named_parameters()}
    torch.testing.assert_close(moved, gradients(model), rtol=1e-9, atol=1e-10)
    for weight in model.blocks[0].mlp.parameters():
        torch.testing.assert_close(optimisers.state_of(weight)["exp_avg"], 0.1 * weight.grad)
        torch.testing.assert_close(optimisers.state_of(weight)["exp_avg_sq"], 0.05 * weight.grad.square())


def test_a_gelu_mlp_is_never_moved():
    model = small_model()
    with pytest.raises(ValueError, match="GELU lacks ReLU's scaling symmetry"):
        Teleporter(model, lambda _: {}, every_step(pairs="qk+mlp"), STEPS)
    with pytest.raises(ValueError, match="only under ReLU"):
        rescale(model.blocks[0].mlp, torch.ones(32))
