"""What a plugin's rule or optimiser may do, and that nothing about its training is hidden."""

import json
import math

import pytest
import torch

from baselines.rivals import RIVALS
from harness.errors import InputError
from harness.evaluation.model import open_run
from harness.rules import RuleRegistry
from harness.runs.output import Output
from harness.training.weights import build_model, load_model
from tests.in_process import yuriibench
from tests.tiny import ROOT, StopsAfter, losses, tiny_options, tiny_run

LION = ROOT / "examples" / "lion.py"
MODERN = {
    "model.norm": "rms",
    "model.activation": "swiglu",
    "model.qk_norm": "true",
    "model.positions": "rotary",
}
RULE = """
import torch
from torch import nn
from baselines.plugin import *

@register("mine")
class Mine(Rule):
    def __init__(self, width, settings):
        super().__init__(width, settings)
        {init}

    def forward(self, attention, mlp, x, *more):
        {forward}
"""
PLAIN = "x = x + attention(x); return (x + mlp(x),)"


@pytest.fixture
def rule(tmp_path):
    def write(init="pass", forward=PLAIN, more=""):
        (tmp_path / "mine.py").write_text(RULE.format(init=init, forward=forward) + more)
        return tmp_path / "mine.py"

    return write


def explained(plugin, name="mine", **settings):
    options = tiny_options(name, "off", **settings)
    [run] = yuriibench("plan", "--plugin", plugin, *options, "--explain", "--json").json["runs"]
    return run, {tensor["name"].removeprefix("blocks.0."): tensor for tensor in run["tensors"]}


@pytest.mark.parametrize("width", [16, 512])
def test_a_few_coefficients_train_alike_in_any_shape_and_at_any_width(rule, width):
    shapes = {
        "a": "()",
        "b": "1",
        "c": "16",
        "d": "4, 4",
        "gain": "width",
        "part": "width // 2",
        "w": "width, 2",
    }
    init = "; ".join(f"self.{name} = nn.Parameter(torch.ones({shape}))" for name, shape in shapes.items())
    _, tensors = explained(rule(init), **{"model.width": width})
    found = {
        name: tuple(tensors[f"rule.{name}"][key] for key in ("group", "optimiser", "lr")) for name in shapes
    }
    scalar, norm = ("scalars", "adamw", pytest.approx(0.015)), ("norms", "adamw", 0.003)
    assert found == dict.fromkeys("abcd", scalar) | {
        "gain": norm,
        "part": norm,
        "w": ("matrices", "muon", 0.02),
    }


def test_a_chosen_group_rate_and_decay_are_listed_and_are_what_trains(rule, tmp_path):
    init = (
        "self.w = train_as(nn.Parameter(torch.ones(width, width)), 'norms', lr_factor=10, weight_decay=0.5)"
    )
    plugin = rule(init, "x = x + attention(x); return (x + mlp(x) + 0 * self.w.sum(),)")
    one_step = {"train.steps": 1, "schedule.floor": 1}
    listed = {"group": "norms", "optimiser": "adamw", "lr": pytest.approx(0.03), "weight_decay": 0.5}
    assert explained(plugin, **one_step)[1]["rule.w"] == listed | {
        "name": "blocks.0.rule.w",
        "shape": [16, 16],
    }
    assert "16 × 16" in yuriibench("plan", "--plugin", plugin, *tiny_options("mine", "off"), "--explain").out
    yuriibench(
        "reproduce", "--plugin", plugin, *tiny_options("mine", "off", **one_step), "--out", tmp_path / "out"
    )
    [run] = Output(tmp_path / "out").all_runs()
    weight = load_model(run.path, plugins=[plugin]).blocks[0].rule.w
    torch.testing.assert_close(weight, torch.full_like(weight, 1 - 0.03 * 0.5))


def test_a_copy_of_a_module_trains_as_the_original_does(rule):
    chosen = "train_as(nn.Linear(width, width, bias=False), 'norms', lr_factor=10)"
    _, tensors = explained(rule(f"self.a = {chosen}; self.b = __import__('copy').deepcopy(self.a)"))
    assert tensors["rule.b.weight"] | {"name": ""} == tensors["rule.a.weight"] | {"name": ""}
    assert tensors["rule.b.weight"]["group"] == "norms"


def test_a_rule_that_works_in_chunks_of_tokens_samples_text_of_any_length(rule, tmp_path):
    plugin = rule(forward=f"x = x.unflatten(1, (-1, 4)).cumsum(2).flatten(1, 2) / 4; {PLAIN}")
    yuriibench("reproduce", "--plugin", plugin, *tiny_options("mine", "off"), "--out", tmp_path / "out")
    [run] = Output(tmp_path / "out").all_runs()
    assert (
        yuriibench("sample", run.path, "--plugin", plugin, "--prompt", "The", "--tokens", 20).out[:3] == "The"
    )
    tokens, opened = torch.arange(8)[None], open_run(run.path, "best", [plugin], torch.device("cpu"))
    whole = load_model(run.path, plugins=[plugin]).states(tokens)
    torch.testing.assert_close(opened.states(tokens[:, :5]), whole[:, :5])


def test_a_sublayer_of_its_own_is_counted_and_an_unused_oracle_is_not(rule):
    plugin = rule(
        "self.own = MLP(self.model_settings, 8 * width)", "x = x + attention(x); return (x + self.own(x),)"
    )
    (ours, _), (plain, _) = explained(plugin), explained(plugin, "gd-lie-trotter")
    extra = 2 * 8 * 16**2
    assert ours["non_positional_parameters"] - plain["non_positional_parameters"] == extra
    assert ours["flops"] - plain["flops"] == 6 * extra * ours["tokens"]
    model = build_model(tiny_run("mine", plugins=[plugin]).spec, RuleRegistry([plugin]))
    assert model.blocks[0].rule.own.hidden.weight.std().item() == pytest.approx(0.02, rel=0.1)


def test_flops_are_exact_at_the_papers_size_too(rule):
    small = {
        "model.layers": 2,
        "model.width": 768,
        "model.heads": 12,
        "model.context": 1024,
        "eval.tokens": 1024,
    }
    assert tiny_run("mine", plugins=[rule()], **small).flops == tiny_run(**small).flops


@pytest.mark.parametrize(
    ("init", "forward"),
    [
        ("pass", "return (x + attention(x).unflatten(-1, (12, -1)).softmax(-1).flatten(-2) + mlp(x),)"),
        ("assert width == 48; self.a = nn.Parameter(torch.ones(2))", "return (self.a[0] * x + mlp(x),)"),
        ("pass", "return (x + mlp(x.unflatten(1, (-1, 16)).cumsum(2).flatten(1, 2)),)"),
        (
            "self.a, self.b = nn.Linear(width, width // 32), nn.Linear(width // 32, width)",
            "return (self.b(self.a(x)),)",
        ),
        ("self.read_out = nn.Linear(width, 2)", "return (x * self.read_out(x)[..., :1],)"),
        ("self.a = nn.Parameter(torch.ones(1))", "return (blend(self.a, x, self.a, mlp(x)),)"),
        ("pass", "return (x + attention(x.float() @ torch.eye(48)),)"),
    ],
)
def test_a_rule_that_needs_the_runs_own_shape_trains(rule, init, forward, tmp_path):
    options = tiny_options("mine", "off", **{"model.width": 48, "model.heads": 12, "train.steps": 2})
    yuriibench("reproduce", "--plugin", rule(init, forward), *options, "--out", tmp_path / "out")
    assert all(run.result().status == "done" for run in Output(tmp_path / "out").all_runs())


SPLITTING = """
@register("odd")
class Odd(Splitting):
    streams = {"u": "zero"}
"""


@pytest.mark.parametrize(
    ("init", "forward", "message"),
    [
        ("self.w = nn.Linear(128, 128)", "return (x + self.w(x),)", "line 13: rule mine: RuntimeError"),
        ("self.w = [nn.Linear(width, width)]", "return (x + self.w[0](x),)", "neither trained nor saved"),
        (
            "self.n = nn.Buffer(torch.ones(()))",
            "self.n += 1; return (x + mlp(x),)",
            "changes blocks.0.rule.n",
        ),
        ("pass", "return (x + mlp(x if self.training else x.flip(1)),)", "not causal"),
        ("pass", "return (x + mlp(x.roll(-40, 1)) * (x.shape[1] > 40),)", "not causal"),
        ("train_as(nn.Linear(2, 2), 'matrices')", PLAIN, "cannot take a tensor of shape"),
        ("train_as(nn.Linear(2, 2), 'scalar')", PLAIN, "the groups are"),
    ],
)
def test_a_rule_that_would_mislead_or_crash_is_refused_by_plan(rule, init, forward, message):
    options = tiny_options("mine", "off", **{"model.width": 256, "model.context": 64})
    assert message in yuriibench("plan", "--plugin", rule(init, forward), *options, code=2).err


def test_what_a_splitting_cannot_declare_is_refused(rule):
    with pytest.raises(InputError, match="a Splitting cannot have `streams`"):
        tiny_run("gd-odd", plugins=[rule(more=SPLITTING)])


def test_a_teleport_that_would_change_the_loss_is_refused(rule):
    shares = "q, k, v = attention.project(x); return x + attention.attend(q, k, sum(more, v)), v"
    for name, plugins in (("mine", [rule(forward=shares)]), ("value-residual", [])):
        with pytest.raises(InputError, match="would change its loss"):
            tiny_run(name, "on", plugins=plugins)
        for remedy in ({"teleportation.pairs": "qk"}, {"teleportation.shared": "layers"}):
            assert tiny_run(name, "on", plugins=plugins, **remedy).spec.teleport == "on"
    assert "qk_norm" in yuriibench("plan", *tiny_options(**MODERN), code=2).err


def test_validation_is_in_evaluation_mode_and_the_head_reads_what_the_rule_says(rule, tmp_path):
    more = "    def read_out(self, x):\n        return x if self.training else 0 * x\n"
    yuriibench(
        "reproduce", "--plugin", rule(more=more), *tiny_options("mine", "off"), "--out", tmp_path / "out"
    )
    [run] = Output(tmp_path / "out").all_runs()
    assert run.result().final_val_loss == pytest.approx(math.log(320))
    assert run.result().final_train_loss < 5.5


@pytest.mark.parametrize("name", ["mhc-lie-trotter", "mudd"])
def test_the_examples_from_the_literature_are_short_and_pass_vetting(name):
    plugin = ROOT / "examples" / f"{name.partition('-')[0]}.py"
    assert len(plugin.read_text().splitlines()) <= 45
    assert "._" not in plugin.read_text().replace(".__init__", "")
    assert (
        tiny_run(name, "on", plugins=[plugin], **{"train.precision": "bf16"}).parameters
        > tiny_run().parameters
    )


def test_the_rivals_train_on_a_modern_looped_block_and_are_reported_and_scored(tmp_path):
    options = tiny_options(",".join(["gd-lie-trotter", *RIVALS]), "off", **MODERN, **{"model.loops": 2})
    yuriibench("reproduce", *options, "--out", tmp_path)
    assert "Hyper-connections" in (tmp_path / "report" / "report.md").read_text()
    for run in Output(tmp_path).all_runs():
        scored = yuriibench("eval", run.path, "--task", "loss", "--json").json["loss"]
        assert scored == pytest.approx(run.result().best_val_loss, abs=1e-5)
        assert scored < 5.5


def test_a_run_of_a_release_is_not_pooled_with_one_whose_training_was_corrected(rule, tmp_path):
    plugin = rule("self.a = nn.Parameter(torch.ones(2))", "return (self.a[0] * x + mlp(x) + attention(x),)")
    command = ["reproduce", "--plugin", plugin, *tiny_options("mine", "off")]
    for seed, out in enumerate(("old", "new")):
        yuriibench(*command, "--only", f"seed={seed}", "--out", tmp_path / out)
    [run] = Output(tmp_path / "old").all_runs()
    run.probe_file.unlink()
    attempts = json.loads(run.attempts_file.read_text())
    attempts["attempts"][0]["code"] = "2b40951ac585"
    run.attempts_file.write_text(json.dumps(attempts))
    assert "coefficients" in yuriibench(*command, "--seeds", 2, "--out", tmp_path / "old", code=2).err
    assert "coefficients" in yuriibench("report", tmp_path / "old", tmp_path / "new", code=2).err


def lion(**settings):
    return ["--plugin", LION, *tiny_options("nesterov-euler", "on", **{"optim.name": "lion"} | settings)]


def test_lion_resumes_bit_for_bit_and_its_model_opens_without_it(tmp_path):
    yuriibench("reproduce", *lion(), "--out", tmp_path / "whole")
    yuriibench("reproduce", *lion(), "--out", tmp_path / "parts", job=StopsAfter(steps=5), code=3)
    assert "optimiser lion" in yuriibench("reproduce", tmp_path / "parts", code=2).err
    yuriibench("reproduce", *lion(), "--out", tmp_path / "parts")
    [whole], [parts] = (Output(tmp_path / name).all_runs() for name in ("whole", "parts"))
    assert parts.attempts()[-1].from_step == 5
    assert losses(parts) == losses(whole)
    assert parts.weights("final").read_bytes() == whole.weights("final").read_bytes()
    yuriibench("sample", whole.path, "--tokens", 1)


def test_lions_update_is_the_papers():
    kind = RuleRegistry([LION]).registry.optimisers["lion"]
    weight = torch.nn.Parameter(torch.tensor([1.0, -2.0, 3.0]))
    optimiser = kind([{"params": [weight], "weight_decay": 0.1}], lr=0.1, beta1=0.9, beta2=0.99)
    expected, average = weight.detach().clone(), torch.zeros(3)
    for gradient in torch.tensor([[1.0, -1.0, 5.0], [-0.05, 0.5, -0.3], [0.0, 0.0, -1.0]]):
        weight.grad = gradient
        optimiser.step()
        expected -= 0.1 * ((0.9 * average + 0.1 * gradient).sign() + 0.1 * expected)
        average = 0.99 * average + 0.01 * gradient
        torch.testing.assert_close(weight.detach(), expected)


def test_an_optimisers_code_and_settings_are_in_the_ids_of_its_runs_alone(tmp_path):
    (edited := tmp_path / "lion.py").write_text(LION.read_text().replace(".sign_()", ".tanh_()"))
    chosen = {"optim.name": "lion"}
    variants = [(LION, chosen), (edited, chosen), (LION, chosen | {"optim.lion_lr": 0.001})]
    assert len({tiny_run(plugins=[plugin], **settings).id for plugin, settings in variants}) == 3
    assert tiny_run(plugins=[LION], **{"optim.lion_lr": 0.001}).id == tiny_run().id
    with pytest.raises(InputError, match=r"unknown optim\.name 'lion'"):
        tiny_run(**chosen)


def test_optimisers_are_compared_across_an_axis(tmp_path):
    suite = f'extends = "quick"\nplugins = ["{LION}"]\nsettings.optim.lion_lr = 1e-5\n'
    suite += 'axes."optim.name" = ["adamw", "lion"]\n'
    suite += '[[claim]]\nname = "c"\nbetter = "optim.name=adamw"\nthan = "optim.name=lion"\n'
    (tmp_path / "suite.toml").write_text(suite)
    options = [*tiny_options("gd-euler", "off"), "--seeds", 3, "--out", tmp_path / "out"]
    assert 'Your claim "c" holds' in yuriibench("reproduce", tmp_path / "suite.toml", *options).out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('alpha=group["lr"])', 'alpha=group["lr"] * torch.rand(()).item())', "would not resume bit for bit"),
        (
            "        for group in self",
            "        self.n = getattr(self, 'n', 0) + 1\n        for group in self",
            "would not resume",
        ),
        ("exp_avg", "velocity", "cannot move its state 'velocity'"),
        ("    Settings = LionSettings\n", "", "needs a class `Settings`"),
        ('"lion"', '"adamw"', "is taken"),
    ],
)
def test_an_optimiser_that_would_mislead_is_refused(old, new, message, tmp_path):
    (tmp_path / "lion.py").write_text(LION.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        tiny_run(teleport="on", plugins=[tmp_path / "lion.py"], **{"optim.name": "lion"})


def test_an_optimiser_may_take_only_the_matrices(tmp_path):
    (tmp_path / "lion.py").write_text(LION.read_text() + '    groups = ("matrices",)\n')
    _, tensors = explained(tmp_path / "lion.py", "gd-euler", **{"optim.name": "lion"})
    assert [tensors[name]["optimiser"] for name in ("mlp.out.weight", "mlp.norm.weight")] == ["lion", "adamw"]


def test_an_optimisers_own_weight_decay_is_used(tmp_path):
    source = LION.read_text().replace(
        "    beta1: float =", "    weight_decay: float = 0.5\n    beta1: float ="
    )
    (tmp_path / "lion.py").write_text(source.replace("beta2: float)", "beta2: float, weight_decay: float)"))
    _, tensors = explained(tmp_path / "lion.py", "gd-euler", **{"optim.name": "lion"})
    assert [tensors[name]["weight_decay"] for name in ("mlp.out.weight", "mlp.norm.weight")] == [0.5, 0]


def test_a_rule_keeps_its_own_initial_values_and_may_mix_by_bf16_weights_and_share_keys(rule):
    init = "self.own = Linear(width, 1); self.own.weight.data.zero_()"
    forward = "q, k, v = attention.project(x); x = x + attention.attend(q, k[:, :1], v[:, :1])"
    plugin = rule(
        init, forward + "; return (mix(self.own(x).sigmoid()[..., None], x[..., None, :])[..., 0, :],)"
    )
    spec = tiny_run("mine", plugins=[plugin], **{"train.precision": "bf16", "model.context": 128}).spec
    model = build_model(spec, RuleRegistry([plugin]))
    assert not model.blocks[0].rule.own.weight.any()
    assert model.states(torch.zeros(1, 128, dtype=torch.long)).isfinite().all()


def test_a_plugin_replaces_a_rival_of_its_name_unless_it_is_a_template(rule):
    plugin = rule()
    plugin.write_text(plugin.read_text().replace('"mine"', '"denseformer"'))
    assert tiny_run("denseformer", plugins=[plugin]).parameters == tiny_run().parameters
    plugin.write_text(plugin.read_text().replace("(Rule)", "(Template)"))
    assert explained(plugin, "denseformer")[1]["rule.alpha"]["shape"] == [2]
