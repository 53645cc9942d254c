"""Each rule against a transcription of its equations in NumPy, which shares no code with the model."""

import numpy as np
import pytest
import torch
from scipy.special import erf, expit, softmax

from baselines.registry import Registry
from baselines.rule_info import BUILT_IN_RULES
from paper_tables.names import PAPER_RULES
from tests.baselines.models import POSITIONS, VOCABULARY, batch, small_model


def norm(x, gain):
    return gain * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def attention(x, w):
    q, k, v = np.split(norm(x, w["attention.norm.weight"]) @ w["attention.qkv.weight"].T, 3, axis=1)
    heads = []
    for q_h, k_h, v_h in zip(*(np.split(part, 2, axis=1) for part in (q, k, v)), strict=True):
        scores = q_h @ k_h.T / np.sqrt(q_h.shape[1])
        heads.append(softmax(np.where(np.tri(len(x), dtype=bool), scores, -np.inf), axis=1) @ v_h)
    return np.hstack(heads) @ w["attention.out.weight"].T


def mlp(x, w):
    hidden = norm(x, w["mlp.norm.weight"]) @ w["mlp.hidden.weight"].T
    return hidden * (1 + erf(hidden / np.sqrt(2))) / 2 @ w["mlp.out.weight"].T


def under(prefix, weights):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def step(template, oracles, x, v, w, own):
    if template == "gd":
        return x + sum(oracle(x, w) for oracle in oracles), v
    beta, gamma = expit(own["beta.raw"]), np.log1p(np.exp(own["gamma.raw"]))
    at = x + expit(own["mu.raw"]) * v if template == "nesterov" else x
    v = norm(beta * v + gamma * sum(oracle(at, w) for oracle in oracles), own["norm.weight"])
    return x + v, v


def transcribed_logits(rule, weights, tokens):
    template, _, splitting = rule.partition("-")
    x = weights["tables.tokens.weight"][tokens] + weights["tables.positions.weight"]
    v = None
    if template != "gd":
        v = weights["stream_tables.v.tokens.weight"][tokens] + weights["stream_tables.v.positions.weight"]
    for layer in range(2):
        w = under(f"blocks.{layer}.", weights)
        if splitting == "euler":
            x, v = step(template, [attention, mlp], x, v, w, under("rule.step.", w))
        else:
            x, v = step(template, [attention], x, v, w, under("rule.attention.", w))
            x, v = step(template, [mlp], x, v, w, under("rule.mlp.", w))
    return norm(x, weights["norm.weight"]) @ weights["tables.tokens.weight"].T


@pytest.mark.parametrize("rule", PAPER_RULES)
def test_rule_equals_its_equations(rule):
    model, (tokens, _) = small_model(rule), batch()
    weights = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    expected = np.stack([transcribed_logits(rule, weights, row) for row in tokens.numpy()])
    np.testing.assert_allclose(model.logits(tokens).detach(), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("rule", BUILT_IN_RULES)
def test_a_token_changes_no_earlier_prediction(rule, positions):
    model, (tokens, _) = small_model(rule, positions), batch()
    changed = tokens.clone()
    changed[:, 4] = (changed[:, 4] + 1) % VOCABULARY
    before, after = model.logits(tokens), model.logits(changed)
    assert torch.equal(before[:, :4], after[:, :4])
    assert (before[:, 4:] - after[:, 4:]).abs().amax((0, 2)).min() > 1e-6


def test_the_catalogue_lists_the_rules_that_can_be_built():
    rules = Registry().rules()
    assert {name: core.Settings for name, (core, _) in rules.items()} == {
        name: info.settings for name, info in BUILT_IN_RULES.items()
    }


def test_without_momentum_the_initial_velocity_is_never_read():
    model, (tokens, _) = small_model(beta=0, mu=0), batch()
    before = model.logits(tokens)
    model.stream_tables["v"].tokens.weight.data.mul_(5)
    assert torch.equal(model.logits(tokens), before)
    assert model.scalars()[0]["attention.beta"] == 0
