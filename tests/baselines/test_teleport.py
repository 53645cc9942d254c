import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baselines.optimisers import Optimisers
from baselines.settings import OptimSettings, TeleportSettings
from baselines.symmetry import Move, act, gradient_grams, is_rotary, rotary_blocks
from baselines.teleport import SELECTORS, Choice, Teleporter
from paper_tables.names import PAPER_RULES
from tests.baselines.models import POSITIONS, batch, gradients, small_model

SEEDS = st.integers(0, 10_000)
HEADS, HEAD_WIDTH = 2, 4


def squared_gradient_norm(left, right, matrix):
    """Each head's squared gradient norm after moving a pair by `matrix`: tr(C_Q S⁻¹) + tr(C_K S), S = AAᵀ."""
    s = matrix @ matrix.mT
    return (left * s.inverse() + right * s).sum((-2, -1))


def element(seed, group, permute=False):
    """Far from the identity, but not nearly singular."""
    random = torch.Generator().manual_seed(seed)

    def general():
        u, v = torch.linalg.qr(torch.randn(2, HEADS, HEAD_WIDTH, HEAD_WIDTH, generator=random).double())[0]
        return u @ (0.3 + 3 * torch.rand(HEADS, HEAD_WIDTH, generator=random).double()).diag_embed() @ v

    sizes, angles = (0.3 + 6 * torch.rand(2, HEADS, HEAD_WIDTH // 2, generator=random)).double()
    a = general() if group == "general" else rotary_blocks(sizes * angles.cos(), sizes * angles.sin())
    return Move(a, general(), torch.tensor([1, 0]) if permute else None)


def teleporter(model, steps=10, optimisers=None, **changes):
    state_of = optimisers.state_of if optimisers else lambda _: {}
    return Teleporter(model, state_of, TeleportSettings(**{"until": 1, "events": steps, **changes}), steps)


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("rule", PAPER_RULES)
@settings(max_examples=5)
@given(seed=SEEDS, permute=st.booleans())
def test_every_group_element_keeps_the_logits(rule, positions, seed, permute):
    model, (tokens, _) = small_model(rule, positions, seed), batch(seed)
    before, weight = model.logits(tokens), model.blocks[0].attention.qkv.weight.clone()
    for layer, block in enumerate(model.blocks):
        act(block.attention, element(seed + layer, block.attention.symmetry, permute))
    assert (model.logits(tokens) - before).abs().max() < 1e-10
    assert (model.blocks[0].attention.qkv.weight - weight).abs().max() > 0.1


@given(seed=SEEDS)
def test_rotary_positions_lack_the_general_symmetry(seed):
    model, (tokens, _) = small_model(positions="rotary", seed=seed), batch(seed)
    attention, before = model.blocks[0].attention, model.logits(tokens)
    with pytest.raises(ValueError, match="rotary"):
        act(attention, element(seed, "general"))
    with pytest.raises(ValueError, match="no `general` symmetry"):
        teleporter(model, group="general")
    assert torch.equal(model.logits(tokens), before)
    attention.symmetry = "general"
    act(attention, element(seed, "general"))
    assert (model.logits(tokens) - before).abs().max() > 1e-3


@pytest.mark.parametrize("positions", POSITIONS)
@settings(max_examples=8)
@given(seed=SEEDS)
def test_moved_gradients_and_predicted_norms_are_autograds(positions, seed):
    model = small_model(positions=positions, seed=seed)
    attention = model.blocks[0].attention
    gradients(model)
    move, (q, k, v, o) = element(seed, attention.symmetry, permute=True), gradient_grams(attention)
    predicted = (squared_gradient_norm(q, k, move.a) + squared_gradient_norm(v, o, move.b)).sum()
    act(attention, move)
    moved = {name: weight.grad.clone() for name, weight in model.named_parameters()}
    torch.testing.assert_close(moved, gradients(model), rtol=1e-9, atol=1e-10)
    fresh = attention.qkv.weight.grad.square().sum() + attention.out.weight.grad.square().sum()
    assert predicted.item() == pytest.approx(fresh.item(), rel=1e-9)


@pytest.mark.parametrize("group", ["general", "rotary"])
@given(seed=SEEDS, radius=st.floats(1.01, 3))
def test_no_draw_beats_the_closed_forms(group, seed, radius):
    random = torch.Generator().manual_seed(seed)
    left, right = (g.mT @ g for g in torch.randn(2, HEADS, 9, HEAD_WIDTH, generator=random).double())
    choice = Choice(left, right, torch.full((HEADS, 1), radius, dtype=torch.float64), group, 16, random)
    matrices = {name: select(choice) for name, select in SELECTORS.items()}
    matrices["turned draw"] = SELECTORS["orthogonal"](choice) @ SELECTORS["random"](choice)
    matrices["turned optimum"] = SELECTORS["orthogonal"](choice) @ matrices["full-optimum"]
    score = {name: squared_gradient_norm(left, right, matrix) for name, matrix in matrices.items()}
    for name, matrix in matrices.items():
        assert torch.linalg.svdvals(matrix).log().abs().max().exp() <= radius + 1e-9
        assert group == "general" or is_rotary(matrix)
        assert (score[name] <= score["full-optimum"] + 1e-9).all()
    assert (torch.maximum(score["best-of-n"], score["random"]) <= score["diagonal-optimum"] + 1e-9).all()
    torch.testing.assert_close(score["orthogonal"], (left + right).diagonal(dim1=1, dim2=2).sum(1))


def test_best_of_n_takes_each_heads_best_draw():
    left, right = (
        g.mT @ g
        for g in torch.randn(2, HEADS, 9, HEAD_WIDTH, generator=torch.Generator().manual_seed(0)).double()
    )
    radius = torch.full((HEADS, 1), 2.0, dtype=torch.float64)
    first, again = (
        Choice(left, right, radius, "general", 16, torch.Generator().manual_seed(1)) for _ in range(2)
    )
    draws = squared_gradient_norm(left, right, (radius ** again.uniform(16)).diag_embed())
    torch.testing.assert_close(
        squared_gradient_norm(left, right, SELECTORS["best-of-n"](first)), draws.amax(0)
    )


def losses_of_a_run(optimiser, positions="learned", **teleport):
    model = small_model(positions=positions)
    optimisers = Optimisers(model, OptimSettings(name=optimiser))
    teleport_at = teleporter(model, 6, optimisers, **teleport) if teleport else lambda _: None
    losses = []
    for step in range(1, 7):
        losses.append(model(*batch(step)))
        losses[-1].backward()
        teleport_at(step)
        optimisers.step()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("optimiser", ["sgd", "muon"])
def test_an_orthogonal_teleport_changes_no_run_unless_state_is_dropped(optimiser, positions):
    plain = losses_of_a_run(optimiser, positions)
    assert (losses_of_a_run(optimiser, positions, selector="orthogonal") - plain).abs().max() < 1e-10
    assert (
        losses_of_a_run(optimiser, positions, selector="orthogonal", state="reset") - plain
    ).abs().max() > 1e-4
    assert (losses_of_a_run(optimiser, positions, selector="best-of-n") - plain).abs().max() > 1e-4


def test_adams_moments_become_those_of_the_moved_gradients():
    model = small_model()
    optimisers, attention = (
        Optimisers(model, OptimSettings(name="adamw", clip=1e9)),
        model.blocks[0].attention,
    )
    gradients(model)
    optimisers.parts[0].step()
    a, b = (
        (0.5 + torch.rand(2, HEADS, HEAD_WIDTH, generator=torch.Generator().manual_seed(0)))
        .double()
        .diag_embed()
    )
    act(attention, Move(a, b), optimisers.state_of)
    for weight in (attention.qkv.weight, attention.out.weight):
        torch.testing.assert_close(optimisers.state_of(weight)["exp_avg"], 0.1 * weight.grad)
        torch.testing.assert_close(optimisers.state_of(weight)["exp_avg_sq"], 0.05 * weight.grad.square())


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("selector", SELECTORS)
def test_teleports_keep_the_loss_log_the_norms_and_stay_within_the_total_radius(selector, positions):
    model = small_model(positions=positions)
    teleport_at, loss = teleporter(model, selector=selector), model(*batch()).item()
    start = model.blocks[0].attention.qkv.weight[:HEAD_WIDTH].clone()
    for step in range(1, 11):
        before = torch.cat([g.flatten() for g in gradients(model).values()]).norm().item()
        event = teleport_at(step)
        after = torch.cat([g.flatten() for g in gradients(model).values()]).norm().item()
        assert (event.grad_norm_before, event.grad_norm_after) == pytest.approx((before, after))
    assert model(*batch()).item() == pytest.approx(loss, abs=1e-10)
    travelled = torch.linalg.lstsq(start.T, model.blocks[0].attention.qkv.weight[:HEAD_WIDTH].T).solution
    stretch = torch.linalg.svdvals(travelled).log().abs().max().exp().item()
    assert stretch <= 2 + 1e-9
    if selector.endswith("optimum"):
        assert stretch == pytest.approx(2)


def test_the_default_is_four_events_over_the_first_fifth():
    assert sorted(TeleportSettings().steps(30_000)) == [1500, 3000, 4500, 6000]
    assert sorted(TeleportSettings().steps(1)) == [1]
