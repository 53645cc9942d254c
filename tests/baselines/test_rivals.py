"""The rivals and the modern block against their equations, written with loops and in float64."""

import pytest
import torch
from torch.nn import functional as F

from baselines.model import GPT
from baselines.registry import scheme
from baselines.rivals import RIVALS
from baselines.settings import ModelSettings, TeleportSettings
from baselines.teleport import Teleporter
from tests.baselines.models import MODERN, POSITIONS, VOCABULARY, batch, gradients, small_model

TOKENS = batch()[0]
DEEP = {"layers": 3}


def assert_head_reads(model, x):
    torch.testing.assert_close(model.states(TOKENS), model.norm(x), rtol=0, atol=1e-12)


def plain(block, x):
    x = x + block.attention(x)
    return x + block.mlp(x)


def rms(x, eps=1e-5):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


@pytest.mark.parametrize("source", ["shared", "table"])
def test_embedding_skip(source):
    model = small_model("embedding-skip", block=DEEP, x0=source)
    x = model.tables(TOKENS)
    x0 = model.stream_tables["x0"](TOKENS) if source == "table" else x
    for block in model.blocks:
        x = plain(block, block.rule.lambda1.raw * x + block.rule.lambda2.raw * x0)
    assert_head_reads(model, x)


def heads_of(attention, x):
    qkv = (attention.norm(x) @ attention.qkv.weight.T).chunk(3, -1)
    return [part.unflatten(-1, (2, 4)).transpose(1, 2) for part in qkv]


def attended(attention, q, k, v):
    scores = (q @ k.mT / 2).masked_fill(torch.ones(7, 7).triu(1).bool(), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2) @ attention.out.weight.T


@pytest.mark.parametrize("learned", [True, False])
def test_value_residual(learned):
    model = small_model("value-residual", block=DEEP, learned=learned)
    x = model.tables(TOKENS)
    for layer, block in enumerate(model.blocks):
        q, k, v = heads_of(block.attention, x)
        if layer == 0:
            first = v
        else:
            v = block.rule.lambda1.raw * v + block.rule.lambda2.raw * first if learned else (v + first) / 2
        x = x + attended(block.attention, q, k, v)
        x = x + block.mlp(x)
    assert_head_reads(model, x)


@pytest.mark.parametrize(("n", "dynamic"), [(4, True), (3, False), (1, True)])
def test_hyper_connections(n, dynamic):
    model = small_model("hyper-connections", block=DEEP, streams=n, dynamic=dynamic)
    h = n * [model.tables(TOKENS)]
    for block in model.blocks:
        for oracle, own in ((block.attention, block.rule.attention), (block.mlp, block.rule.mlp)):

            def coefficient(i, column, own=own, h=h):
                if not dynamic:
                    return own.static[i, column]
                scale = own.scale_b.raw if column == n + 1 else own.scale_a.raw
                return own.static[i, column] + scale * (own.norm(h[i]) @ own.dynamic[:, [column]]).tanh()

            update = oracle(sum(coefficient(i, 0) * h[i] for i in range(n)))
            kept = [sum(coefficient(i, 1 + j) * h[i] for i in range(n)) for j in range(n)]
            h = [kept[j] + coefficient(j, n + 1) * update for j in range(n)]
    assert_head_reads(model, sum(h) / n)


def test_denseformer():
    model = small_model("denseformer", block=DEEP)
    outputs = [x := model.tables(TOKENS)]
    for block in model.blocks:
        outputs.append(plain(block, x))
        x = sum(alpha * output for alpha, output in zip(block.rule.alpha, outputs, strict=True))
    assert_head_reads(model, x)


def test_attention_residuals():
    model = small_model("attention-residuals", block=DEEP)
    outputs = [x := model.tables(TOKENS)]
    for block in model.blocks:
        for oracle, w in ((block.attention, block.rule.after_attention), (block.mlp, block.rule.after_mlp)):
            outputs.append(oracle(x))
            scores = [(rms(v, 1e-6) * w).sum(-1, keepdim=True).exp() for v in outputs]
            x = len(outputs) * sum(score * v for score, v in zip(scores, outputs, strict=True)) / sum(scores)
    assert_head_reads(model, x)


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize(
    ("rule", "settings"),
    [(rule, {}) for rule in RIVALS if rule != "value-residual"] + [("embedding-skip", {"x0": "table"})],
)
def test_a_rival_starts_equal_to_the_baseline(rule, settings, positions):
    shape = ModelSettings(layers=3, heads=2, width=8, context=7, positions=positions)
    models = [
        GPT(shape, VOCABULARY, each).double() for each in (scheme(rule, **settings), scheme("gd-lie-trotter"))
    ]
    torch.testing.assert_close(*(model.logits(TOKENS) for model in models), rtol=0, atol=1e-12)


def test_the_modern_block():
    model = small_model("gd-lie-trotter", block=MODERN)
    x = model.tables(TOKENS)
    for block in model.blocks:
        attention, mlp = block.attention, block.mlp
        torch.testing.assert_close(attention.norm(x), rms(x) * attention.norm.weight)
        q, k, v = heads_of(attention, x)
        q, k = (
            attention.rotate(rms(q) * attention.q_norm.weight),
            attention.rotate(rms(k) * attention.k_norm.weight),
        )
        x = x + attended(attention, q, k, v)
        gate, value = ((rms(x) * mlp.norm.weight) @ mlp.hidden.weight.T).chunk(2, -1)
        x = x + (gate * gate.sigmoid() * value) @ mlp.out.weight.T
    torch.testing.assert_close(model.states(TOKENS), rms(x) * model.norm.weight)


def test_squared_relu():
    model = small_model("gd-lie-trotter", activation="relu2")
    mlp, x = model.blocks[0].mlp, model.tables(TOKENS)
    torch.testing.assert_close(mlp(x), F.relu(mlp.norm(x) @ mlp.hidden.weight.T) ** 2 @ mlp.out.weight.T)


def test_a_looped_stack_applies_the_same_blocks_again_and_keeps_its_declared_streams():
    model = small_model("nesterov-lie-trotter", block={"loops": 3})
    streams = model.tables(TOKENS), model.stream_tables["v"](TOKENS)
    for block in 3 * list(model.blocks):
        streams = block(*streams)
    assert_head_reads(model, streams[0])
    assert len(model.blocks) == 2


def test_q_k_and_v_can_each_read_an_input_of_their_own():
    model = small_model()
    attention, inputs = model.blocks[0].attention, torch.randn(3, 3, 7, 8, dtype=torch.float64)
    for index, part in enumerate(attention.project(*inputs)):
        torch.testing.assert_close(part, attention.project(inputs[index])[index])


def loss_moves_by(model, **settings):
    gradients(model)
    before = model(*batch())
    event = Teleporter(model, lambda _: {}, TeleportSettings(**settings), steps=1)(1)
    assert event.grad_norm_after != event.grad_norm_before
    return abs(model(*batch()) - before).item()


@pytest.mark.parametrize(
    "block", [{"loops": 2, "norm": "rms", "activation": "relu2"}, {"positions": "rotary"}]
)
@pytest.mark.parametrize("rule", RIVALS)
def test_a_teleport_keeps_the_loss(rule, block):
    settings = {"shared": "layers"} if rule == "value-residual" else {}
    assert loss_moves_by(small_model(rule, block=block), **settings) < 1e-10


def test_what_is_refused_would_indeed_change_the_loss():
    assert loss_moves_by(small_model("value-residual"), pairs="qk") < 1e-10
    assert loss_moves_by(small_model("value-residual"), pairs="vo") > 1e-3
    model = small_model(block=MODERN)
    assert loss_moves_by(model, pairs="vo") < 1e-10
    with pytest.raises(ValueError, match="qk_norm"):
        loss_moves_by(model)
    for block in model.blocks:
        block.attention.has_qk_norm = False
    assert loss_moves_by(model) > 1e-3


@pytest.mark.parametrize("rule", RIVALS)
def test_float32_eager_and_compiled_gradients_are_the_exact_ones(rule):
    torch._dynamo.reset()
    model = small_model(rule, block=MODERN)
    exact, eager = gradients(model), gradients(model.float())
    model.compile_parts(backend="aot_eager", fullgraph=True)
    for found in (eager, gradients(model)):
        torch.testing.assert_close(found, exact, check_dtype=False, rtol=1e-3, atol=1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        assert {x.dtype for x in model.trajectory(TOKENS)} == {torch.float32}
