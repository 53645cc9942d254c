import math

import pytest
import torch

from baselines.plugin import measure
from baselines.teleport import Teleporter
from harness.errors import InputError
from harness.rules import RuleRegistry, code_digest
from harness.runs.output import Output
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import Selection
from harness.training.weights import build_model, load_model
from tests.baselines.models import batch, small_model
from tests.tiny import ROOT, log_of, losses, tiny_options, tiny_run, train_in_process

ADAM = ROOT / "examples" / "adam_rule.py"
TRIPLE = ROOT / "examples" / "triple_momentum.py"
ENTROPY = ROOT / "examples" / "attention_entropy.py"
HEADER = "import torch\nfrom baselines.plugin import *\n"


def template(step, name="mine"):
    return f'{HEADER}@register("{name}")\nclass Mine(Template):\n    def forward(self, oracle, x):\n        {step}\n'


def metric(body, name="mine"):
    return f'{HEADER}@metric("{name}")\ndef mine(layer):\n    {body}\n'


def model_of(plugin, rule, **settings):
    planned = tiny_run(rule, plugins=[plugin], **settings)
    return planned, build_model(planned.spec, RuleRegistry([plugin]))


def rules_with(*plugins, suite="quick"):
    grid = Grid(load_suite(str(suite)), Selection(plugins=plugins))
    return {planned.spec.rule for planned in grid.expand().planned_runs} - set(
        load_suite("quick").axes["rule"]
    )


def test_the_example_is_short_and_its_streams_and_settings_are_counted():
    assert len(ADAM.read_text().splitlines()) < 40
    planned = tiny_run("adam-lie-trotter", plugins=[ADAM], **{"rule.eps": 0.1})
    model = build_model(planned.spec, RuleRegistry([ADAM]))
    assert planned.parameters == sum(
        w.numel() for name, w in model.named_parameters() if "positions" not in name
    )
    assert (list(model.stream_tables), model.blocks[0].rule.mlp.eps) == (["m"], 0.1)
    assert planned.id != tiny_run("adam-lie-trotter", plugins=[ADAM]).id


@pytest.fixture(scope="module")
def out(cli, tmp_path_factory):
    """A plugin's rule and a built-in one, trained with a metric."""
    folder, options = tmp_path_factory.mktemp("plugins"), tiny_options("adam-euler,gd-lie-trotter", "on")
    cli("reproduce", "--plugin", ADAM, "--plugin", ENTROPY, *options, "--jobs", "1", "--out", folder)
    return folder


def test_a_metric_is_logged_and_plotted_for_a_built_in_rule_and_changes_no_loss(out, tmp_path):
    planned = tiny_run(teleport="on")
    run = Output(out).run(planned)
    assert losses(run) == losses(train_in_process(tmp_path, planned))
    logged = {line["step"]: line["logged"] for line in log_of(run) if "logged" in line}
    assert list(logged) == [0, 4, 8, 12]
    assert len(logged[12]["attention_entropy"]) == 2
    assert list(out.glob("report/figures/logged-attention-entropy-by-layer-*.pdf"))


def test_a_plugin_trains_teleports_and_is_opened_only_with_its_file(out):
    [run] = out.glob("runs/*adam-euler*")
    assert "adam-euler" in (out / "report" / "report.md").read_text()
    assert '"teleport"' in (run / "metrics.jsonl").read_text()
    with pytest.raises(InputError, match="pass that version with --plugin"):
        load_model(run)
    assert set(load_model(run, plugins=[ADAM]).scalars()[0]) == {"step.beta1", "step.beta2", "step.gamma"}


def test_templates_splittings_and_whole_rules_join_the_grid(tmp_path):
    (tmp_path / "split.py").write_text(
        HEADER + '@register("reversed")\nclass Reversed(Splitting):\n'
        "    def __init__(self, new_step):\n        super().__init__(new_step)\n        self.step = new_step()\n"
        "    def forward(self, attention, mlp, *streams):\n"
        "        return self.step(attention, *self.step(mlp, *streams))\n"
    )
    (tmp_path / "whole.py").write_text(
        HEADER + '@register("twice")\nclass Twice(Rule):\n'
        "    def forward(self, attention, mlp, x):\n        return (x + mlp(x + attention(x) + mlp(x)),)\n"
    )
    (tmp_path / "study.toml").write_text('extends = "quick"\nplugins = ["whole.py"]')
    assert rules_with(ADAM) == {"adam-euler", "adam-lie-trotter"}
    assert rules_with(tmp_path / "split.py") == {"gd-reversed", "polyak-reversed", "nesterov-reversed"}
    assert rules_with(suite=tmp_path / "study.toml") == {"twice"}
    assert tiny_run("twice", plugins=[tmp_path / "whole.py"]).footprint.mlp_calls == 2
    assert tiny_run(plugins=[ADAM]).id == tiny_run().id


def test_a_plugin_keeps_a_name_that_was_built_in_later(tmp_path):
    (tmp_path / "mine.py").write_text(template("return (x + oracle(x),)", name="symplectic"))
    (tmp_path / "whole.py").write_text(
        HEADER + '@register("symplectic-euler")\nclass Mine(Rule):\n'
        "    def forward(self, attention, mlp, x):\n        return (x + mlp(x + attention(x)),)\n"
    )
    for plugin in ("mine.py", "whole.py"):
        planned, model = model_of(tmp_path / plugin, "symplectic-euler")
        assert planned.spec.rule_code
        assert not model.starts


def test_a_plugins_own_weights_follow_the_seed(tmp_path):
    mixing = "    def __init__(self, width, settings):\n        super().__init__(width, settings)\n"
    mixing += "        self.mix = torch.nn.Linear(width, width)\n"
    (tmp_path / "mine.py").write_text(template("return (x + self.mix(oracle(x)),)") + mixing)
    registry = RuleRegistry([tmp_path / "mine.py"])
    specs = [tiny_run("mine-euler", seed=seed, plugins=[tmp_path / "mine.py"]).spec for seed in (0, 0, 1)]
    first, again, other = (build_model(spec, registry).blocks[1].rule.step.mix.weight for spec in specs)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_rule_knows_its_layer_and_its_cost_follows(tmp_path):
    (tmp_path / "mine.py").write_text(
        HEADER + '@register("late")\nclass Late(Rule):\n    def forward(self, attention, mlp, x):\n'
        "        return (x + mlp(x) + (attention(x) if self.layer == self.layers - 1 else 0),)\n"
    )
    planned, model = model_of(tmp_path / "mine.py", "late", teleport="on", **{"model.layers": 4})
    assert [(block.rule.layer, block.rule.layers) for block in model.blocks] == [(i, 4) for i in range(4)]
    assert (planned.footprint.attention_calls, planned.footprint.mlp_calls) == (0.25, 1)
    model(*batch()).backward()
    event = Teleporter(model, lambda _: {}, planned.spec.teleportation, steps=1)(1)
    assert event.grad_norm_after != event.grad_norm_before


def test_a_template_knows_its_layer_unless_it_uses_that_name_itself(tmp_path):
    own = "    def __init__(self, width, settings):\n        super().__init__(width, settings)\n"
    own += "        self.layers = torch.nn.Linear(width, width)\n"
    (tmp_path / "mine.py").write_text(
        template("return (x + self.layers(oracle(x)) / (1 + self.layer),)") + own
    )
    _, model = model_of(tmp_path / "mine.py", "mine-lie-trotter")
    assert [block.rule.mlp.layer for block in model.blocks] == [0, 1]
    assert isinstance(model.blocks[1].rule.mlp.layers, torch.nn.Linear)


def test_a_rule_is_tried_at_the_depth_that_it_will_train_at(tmp_path):
    (tmp_path / "mine.py").write_text(template("return (x + oracle(x.flip(1) if self.layer == 5 else x),)"))
    with pytest.raises(InputError, match="not causal"):
        model_of(tmp_path / "mine.py", "mine-euler", **{"model.layers": 6})


def test_a_stream_can_start_at_one(tmp_path):
    source = template("return x + s * oracle(x), s / 2").replace("oracle, x)", "oracle, x, s)")
    (tmp_path / "mine.py").write_text(source + '    streams = {"s": "one"}')
    _, model = model_of(tmp_path / "mine.py", "mine-euler")
    assert [s.unique().tolist() for _, s in model.streams(batch()[0])] == [[1], [0.5], [0.25]]


def test_triple_momentum_is_nesterov_until_nu_leaves_one():
    tokens, _ = batch()
    nesterov = model_of(TRIPLE, "nesterov-lie-trotter")[1].logits(tokens)
    torch.testing.assert_close(model_of(TRIPLE, "triple-lie-trotter")[1].logits(tokens), nesterov)
    other = model_of(TRIPLE, "triple-lie-trotter", **{"rule.nu": 0.01})[1].logits(tokens)
    assert (other - nesterov).abs().max() > 0.01


def test_a_metric_is_in_no_id_and_sees_each_layer():
    assert tiny_run(plugins=[ENTROPY]).id == tiny_run().id
    model, (tokens, _) = small_model(), batch()
    with torch.no_grad():
        model.blocks[1].attention.qkv.weight.zero_()
    metrics = RuleRegistry([ENTROPY]).metrics | {
        "speed": lambda layer: layer.outputs["v"].norm() if layer.index else None,
        "nothing": lambda layer: None,
    }
    logged = measure(model, metrics, tokens)
    # With zero scores, the query at position t spreads its weight evenly over t keys.
    uniform = math.log(math.factorial(7)) / 7
    assert logged["attention_entropy"][0] < logged["attention_entropy"][1] == pytest.approx(uniform)
    assert logged["speed"] == [None, pytest.approx(list(model.streams(tokens))[-1][1].norm().item())]
    assert "nothing" not in logged


@pytest.mark.parametrize("positions", ["learned", "rotary"])
def test_a_metrics_attention_weights_are_those_that_the_block_used(positions):
    model, calls, weights = small_model(positions=positions), [], []
    attention = model.blocks[0].attention
    with attention.register_forward_hook(lambda _, arguments, result: calls.append((arguments[0], result))):
        model.logits(batch()[0])
    measure(model, {"keep": lambda layer: weights.append(layer.attention_weights())}, batch()[0])
    [(lookahead, result)] = calls
    values = attention.qkv(attention.norm(lookahead)).unflatten(-1, (3, 2, -1))[:, :, 2].transpose(1, 2)
    torch.testing.assert_close(attention.out((weights[0] @ values).transpose(1, 2).flatten(2)), result)


def test_code_is_part_of_the_id_and_comments_are_not():
    source = ADAM.read_text()
    reworded = (
        source.replace("An Adam-like", "My").replace("# This adds", "# This makes").replace("\n\n\n", "\n\n")
    )
    assert code_digest(reworded.encode()) == code_digest(source.encode())
    assert code_digest(source.replace("g**2", "g.abs()").encode()) != code_digest(source.encode())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (template("return (x + oracle(x) + x.mean(1, keepdim=True),)"), "not causal"),
        (template("return (x + oracle(x.flip(1)).flip(1),)"), "not causal"),
        (template("return (x + oracle(x) + x.mean(0),)"), "one sequence of a batch changes another"),
        (template("return (x + oracle(x) + torch.randn_like(x),)"), "two passes"),
        (template("return x + oracle(x)"), "must return a tuple"),
        (template("return (x + oracle(x) / 0,)"), "not finite"),
        (template("return (x + orakel(x),)"), r"line 6: rule mine-euler: NameError"),
        (template("return (x +"), r"line 6: SyntaxError"),
        (template("return (x,)", name="polyak"), "is taken"),
        (HEADER, "registers nothing"),
        (template("return (x + oracle(x),)") + '    streams = {"s": "ones"}', "'zero' or 'one', not 'ones'"),
        (metric("return layer.inputs['x']"), "metric mine on .*cannot be converted|only one element"),
        (metric("return layer.inputs['v'].mean()"), "line 5: metric mine on gd-euler: KeyError"),
        (metric("return layer.block.mlp.out.weight.mul_(2).sum()"), "must leave the weights"),
        (metric("return 1", name="../up"), "lower-case letters"),
        (metric("return 1") + '@metric("mine")\ndef other(layer): ...', "is taken"),
    ],
)
def test_a_broken_rule_is_refused(source, message, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        rules_with(tmp_path / "mine.py")


def test_a_rule_is_tried_in_the_precision_that_it_will_train_in(tmp_path):
    def planned(step, precision):
        (tmp_path / "mine.py").write_text(template(f"return (torch.lerp(x, {step}, 0.5),)"))
        return tiny_run("mine-euler", plugins=[tmp_path / "mine.py"], **{"train.precision": precision})

    own_product = "oracle(x) @ torch.eye(x.shape[2], dtype=x.dtype)"
    assert planned("oracle(x)", "bf16").id != planned(own_product, "float32").id
    with pytest.raises(InputError, match=r"line 6: .*BFloat16"):
        planned(own_product, "bf16")
