import pytest
import torch

from harness.errors import InputError
from harness.rules import RuleRegistry, code_digest
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import Selection
from harness.training.weights import build_model, load_model
from tests.tiny import ROOT, tiny_options, tiny_run

ADAM = ROOT / "examples" / "adam_rule.py"
HEADER = "import torch\nfrom baselines.plugin import *\n"


def template(step, name="mine"):
    return f'{HEADER}@register("{name}")\nclass Mine(Template):\n    def forward(self, oracle, x):\n        {step}\n'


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


def test_a_plugin_trains_teleports_and_is_opened_only_with_its_file(cli, tmp_path):
    cli("reproduce", "--plugin", ADAM, *tiny_options("adam-euler", "on"), "--out", tmp_path)
    [run] = (tmp_path / "runs").iterdir()
    assert "adam-euler" in (tmp_path / "report" / "report.md").read_text()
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


def test_a_plugins_own_weights_follow_the_seed(tmp_path):
    mixing = "    def __init__(self, width, settings):\n        super().__init__(width, settings)\n"
    mixing += "        self.mix = torch.nn.Linear(width, width)\n"
    (tmp_path / "mine.py").write_text(template("return (x + self.mix(oracle(x)),)") + mixing)
    registry = RuleRegistry([tmp_path / "mine.py"])
    specs = [tiny_run("mine-euler", seed=seed, plugins=[tmp_path / "mine.py"]).spec for seed in (0, 0, 1)]
    first, again, other = (build_model(spec, registry).blocks[1].rule.step.mix.weight for spec in specs)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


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
        (template("return (2 * x,)"), "must use both oracles"),
        (template("return (x + orakel(x),)"), r"line 6: rule mine-euler: NameError"),
        (template("return (x +"), r"line 6: SyntaxError"),
        (template("return (x,)", name="polyak"), "is taken"),
        (HEADER, "registers nothing"),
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
