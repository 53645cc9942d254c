import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from baselines.model import GPT
from baselines.positions import Rotary, sinusoids
from baselines.registry import Registry, scheme
from baselines.rule_info import BUILT_IN_RULES, Footprint, flops_per_token, non_positional_parameters
from baselines.settings import ModelSettings
from baselines.vetting import footprint
from tests.baselines.models import MODERN, POSITIONS, VOCABULARY, batch, small_model

SMALL = ModelSettings(layers=3, heads=2, width=64, context=8)
VARIATIONS = [{}, {"v0": "zero"}, {"v0": "shared"}, {"norm": "block"}, {"norm": "none"}, {"beta": 0}]
VARIATIONS += [{"x0": "table"}, {"learned": False}, {"streams": 2}, {"dynamic": False}]


def test_qk_init_scale_changes_the_queries_and_keys_alone():
    plain, larger = (
        GPT(SMALL.model_copy(update={"qk_init_scale": scale}), VOCABULARY, scheme("gd-euler")).state_dict()
        for scale in (1, 2)
    )
    for name, weight in plain.items():
        if "qkv" in name:
            weight[: 2 * SMALL.width] *= 2
        assert torch.equal(larger[name], weight)


@pytest.mark.parametrize("rule", BUILT_IN_RULES)
@pytest.mark.parametrize("block", [{}, MODERN | {"tied_head": False, "loops": 2}])
def test_closed_form_counts_are_the_models(rule, block):
    settings, info = SMALL.model_copy(update=block), BUILT_IN_RULES[rule]
    for variation in (each for each in VARIATIONS if each.keys() <= info.settings.model_fields.keys()):
        built = scheme(rule, **variation)
        claimed, model = info.footprint(built.settings, settings), GPT(settings, VOCABULARY, built)
        counted = sum(weight.numel() for name, weight in model.named_parameters() if "positions" not in name)
        assert non_positional_parameters(settings, VOCABULARY, claimed) == counted
        assert claimed == footprint(*Registry().rules()[rule], built.settings, settings)
        tokens = torch.arange(settings.context)[None]
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model(tokens, tokens).backward()
        assert counter.get_total_flops() == settings.context * flops_per_token(settings, VOCABULARY, claimed)


@pytest.mark.parametrize(
    ("settings", "plain", "table"),
    [
        (ModelSettings(), 123_587_328, 38_633_472),
        (ModelSettings(layers=24, heads=16, width=1024), 353_551_360, 51_511_296),
    ],
)
def test_counts_are_the_papers(settings, plain, table):
    assert non_positional_parameters(settings, 50_304, Footprint()) == plain
    assert non_positional_parameters(settings, 50_304, Footprint(tables=1)) == plain + table


def test_rules_start_from_the_same_shared_weights():
    plain = dict(GPT(SMALL, VOCABULARY, scheme("gd-euler"), seed=3).named_parameters())
    momentum = dict(GPT(SMALL, VOCABULARY, scheme("nesterov-lie-trotter"), seed=3).named_parameters())
    other_seed = dict(GPT(SMALL, VOCABULARY, scheme("gd-euler"), seed=4).named_parameters())
    assert all(torch.equal(weight, momentum[name]) for name, weight in plain.items())
    assert not any(torch.equal(w, other_seed[name]) for name, w in plain.items() if w.ndim == 2)
    assert not torch.equal(momentum["tables.tokens.weight"], momentum["stream_tables.v.tokens.weight"])


def test_initial_values_are_the_assumed_ones():
    model = GPT(SMALL, VOCABULARY, scheme("nesterov-euler"))
    mlp = model.blocks[0].mlp
    assert mlp.hidden.weight.std().item() == pytest.approx(0.02, rel=0.03)
    assert mlp.out.weight.std().item() == pytest.approx(0.02 / math.sqrt(6), rel=0.03)
    assert model.scalars()[0] == pytest.approx({"step.beta": 0.5, "step.gamma": math.log(2), "step.mu": 0.5})
    other = GPT(SMALL, VOCABULARY, scheme("nesterov-euler", beta=0.9, mu=0.8, gamma=1))
    assert other.scalars()[2] == pytest.approx({"step.beta": 0.9, "step.gamma": 1, "step.mu": 0.8})


@pytest.mark.parametrize("positions", POSITIONS)
def test_every_encoding_tells_the_order_of_tokens(positions):
    model = small_model("gd-euler", positions)
    del model.blocks[1]  # a second causal layer could tell the order by itself
    first, second = model.logits(torch.tensor([[1, 2, 3], [2, 1, 3]]))[:, -1]
    assert (first - second).abs().max() > 1e-4


@pytest.mark.parametrize("positions", ["sinusoidal", "rotary"])
def test_fixed_encodings_have_no_position_table(positions):
    assert not [
        name for name, _ in small_model(positions=positions).named_parameters() if "positions" in name
    ]


def test_rotary_scores_depend_on_distance_alone():
    q, k = torch.randn(2, 1, 1, 1, 8, generator=torch.Generator().manual_seed(0)).expand(2, 1, 1, 9, 8)
    rotate = Rotary(9, 8)
    scores = (rotate(q) @ rotate(k).mT)[0, 0]
    torch.testing.assert_close(scores[:-2, :-2], scores[2:, 2:])
    assert not torch.allclose(scores[0, 0], scores[0, 1])


def test_sinusoids_follow_the_formula():
    angle = 5 / 10_000 ** (2 / 6)
    assert sinusoids(8, 6)[5, 2:4].tolist() == pytest.approx([math.sin(angle), math.cos(angle)])


def test_the_loss_is_the_summed_cross_entropy_of_the_logits():
    model, (tokens, targets) = small_model(), batch()
    expected = -model.logits(tokens).log_softmax(-1).gather(-1, targets[..., None]).sum()
    torch.testing.assert_close(model(tokens, targets), expected)
