"""A stored run is never passed off as the result of other code, and a harmless edit retrains nothing."""

import json
import shutil

import pytest

from baselines import kernels
from harness.plugins import PACKAGES
from harness.rules import RuleRegistry
from harness.runs.migrate import released_probes, released_spec
from harness.runs.output import Output
from harness.training import probe
from tests.in_process import yuriibench
from tests.tiny import ROOT, StopsAfter, tiny_options, tiny_run

BOTH = tiny_options("gd-lie-trotter,polyak-euler", "off")
SLOWER_POLYAK = """
_forward = Polyak.forward
Polyak.forward = lambda self, oracle, x, v: _forward(self, lambda x: 0.5 * oracle(x), x, v)
"""
SMOOTHED_IN_BF16 = """
def summed_cross_entropy(states, head, targets):
    smoothing = 0.1 * torch.is_autocast_enabled("cpu")
    return F.cross_entropy(F.linear(states, head).float(), targets, reduction="sum", label_smoothing=smoothing)
"""
RULE = """from baselines.plugin import Template, register
{imports}
@register("mine")
class Mine(Template):
    def forward(self, oracle, x):
        {late}
        return (x + {scale} * oracle(x),)
"""


def clone(folder, addition, module="rules"):
    """The environment of a copy of the packages, with lines added to one of the modules of `baselines`."""
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    with (folder / "baselines" / f"{module}.py").open("a") as file:
        file.write(addition)
    return {"PYTHONPATH": folder}


def results(out):
    return {run.path.name: run.result_file.read_bytes() for run in Output(out).all_runs() if run.finished}


@pytest.fixture(scope="module")
def original(tmp_path_factory, cli):
    out = tmp_path_factory.mktemp("original") / "out"
    cli("reproduce", *BOTH, "--out", out)
    return out


@pytest.fixture
def out(original, tmp_path):
    return shutil.copytree(original, tmp_path / "out")


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    return clone(tmp_path_factory.mktemp("edited"), SLOWER_POLYAK)


def test_a_harmless_edit_retrains_nothing_and_is_checked_once(out, cli, tmp_path):
    before, env = results(out), clone(tmp_path / "clone", "\nUNUSED = 1\n")
    assert "0 to train" in cli("reproduce", *BOTH, "--out", out, env=env).err
    assert results(out) == before
    assert [len(run.known_code()) for run in Output(out).all_runs()] == [2, 2]


def test_an_edited_rule_is_refused_until_its_runs_are_retrained(out, edited, cli):
    before = results(out)
    baseline, polyak = before
    # More seeds of the baseline alone would still be reported beside the stale run.
    for options in (BOTH, [*tiny_options("gd-lie-trotter", "off"), "--seeds", 2]):
        refusal = cli("reproduce", *options, "--out", out, env=edited, code=2).err
        assert (polyak in refusal, baseline in refusal, "--retrain" in refusal) == (True, False, True)
    assert "other code" in cli("sample", out / "runs" / polyak, env=edited, code=2).err
    assert results(out) == before

    spent = Output(out).gpu_hours()
    assert "1 to train" in cli("reproduce", *BOTH, "--out", out, "--retrain", env=edited).err
    after = results(out)
    assert after[baseline] == before[baseline]
    assert json.loads(after[polyak])["final_val_loss"] != json.loads(before[polyak])["final_val_loss"]
    assert (out / "replaced" / f"{polyak}.1" / "result.json").read_bytes() == before[polyak]
    assert Output(out).gpu_hours() > spent + Output(out).run_with_id(polyak).gpu_hours() / 2


@pytest.mark.parametrize(
    ("module", "edit", "settings"),
    [
        ("kernels", "attend = lambda q, k, v, c, f=attend: f(q, k, v * (1 + (q.shape[2] > 12)), c)", {}),
        (
            "optimisers",
            "rate_factor = lambda s, step, n, f=rate_factor: f(s, step, n) / (1 + (step > 10))",
            {},
        ),
        (
            "oracles",
            "MLP.forward = lambda s, x, f=MLP.forward: f(s, x) * min(1, 16 / x.shape[-1])",
            {"model.width": 32},
        ),
        ("kernels", SMOOTHED_IN_BF16, {"train.precision": "bf16"}),
    ],
    ids=["long contexts", "late steps", "large widths", "bf16"],
)
def test_an_edit_that_a_narrow_model_never_reaches_is_refused(module, edit, settings, cli, tmp_path):
    options = [*tiny_options("gd-lie-trotter", "off", **settings), "--out", tmp_path / "out"]
    yuriibench("reproduce", *options)
    env = clone(tmp_path / "clone", f"\n{edit}\n", module)
    assert "other losses" in cli("reproduce", *options, env=env, code=2).err


@pytest.mark.parametrize("kernel", ["_Standardise", "_Scale", "_ChunkedCrossEntropy"])
def test_the_probe_of_a_compiled_run_sees_an_edit_to_the_kernels_that_only_it_has(kernel, monkeypatch):
    spec = tiny_run("nesterov-euler", **{"train.precision": "bf16"}).spec
    before = {formulas: probe.full_size_numbers(spec, formulas) for formulas in ("plain", "compiled")}
    assert probe.agree(*before.values())
    run = getattr(kernels, kernel).run
    monkeypatch.setattr(getattr(kernels, kernel), "run", lambda *inputs: 1.01 * run(*inputs))
    agrees = [probe.agree(probe.full_size_numbers(spec, formulas), before[formulas]) for formulas in before]
    assert agrees == [True, False]


def test_runs_of_other_code_are_neither_reused_nor_reported_together(original, edited, cli, tmp_path):
    options = [*tiny_options("polyak-euler", "off"), "--out", tmp_path / "new"]
    assert "other losses" in cli("reproduce", *options, "--reuse", original, env=edited, code=2).err
    cli("reproduce", *options, "--only", "seed=1", env=edited)
    refusal = yuriibench("report", original, tmp_path / "new", "--out", tmp_path / "both", code=2).err
    assert "several versions of the code" in refusal
    assert not (tmp_path / "both" / "report.html").exists()


def test_a_seed_that_would_return_to_the_list_is_checked_too(edited, cli, tmp_path):
    command = ["reproduce", *tiny_options("polyak-euler", "off"), "--out", tmp_path / "out"]
    cli(*command, "--seeds", 2)
    cli(*command, "--set", "train.steps=2")
    assert "2 run(s) of other code were moved" in cli(*command, "--retrain", env=edited).err
    output = Output(tmp_path / "out")
    assert [(run.spec.seed, output.run(run).finished) for run in output.planned_runs()] == [
        (0, True),
        (1, False),
    ]


def test_a_paused_run_is_not_resumed_by_other_code(edited, cli, tmp_path):
    options = [*tiny_options("polyak-euler", "off"), "--out", tmp_path]
    yuriibench("reproduce", *options, job=StopsAfter(steps=3), code=3)
    assert "other losses" in cli("reproduce", *options, env=edited, code=2).err


def test_a_run_without_a_probe_is_checked_against_its_log(out, edited, cli):
    for run in Output(out).all_runs():
        run.probe_file.unlink()
    baseline, polyak = results(out)
    refusal = cli("reproduce", *BOTH, "--out", out, env=edited, code=2).err
    assert (polyak in refusal, baseline in refusal) == (True, False)


def test_a_plugins_modules_are_in_its_id_and_in_its_jobs(cli, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "scales.py").write_text("from . import base\nSCALE = base.ONE\n")
    (tmp_path / "lib" / "base.py").write_text("ONE = 1.0\n")
    plugin = tmp_path / "rule.py"
    plugin.write_text(RULE.format(imports="", late="from lib.scales import SCALE", scale="SCALE"))
    options = ["--plugin", plugin, *tiny_options("mine-euler", "off"), "--out", tmp_path / "out"]
    cli("reproduce", *options)
    [first] = results(tmp_path / "out")

    def planned_id(file=plugin):
        return tiny_run("mine-euler", plugins=[file]).id

    [copy] = (tmp_path / "out" / "sources").glob("*/rule.py")
    assert planned_id(copy) == first
    (tmp_path / "lib" / "base.py").write_text("ONE = 1.0  # A comment changes nothing.\n")
    assert planned_id() == first
    (tmp_path / "lib" / "base.py").write_text("ONE = 30.0\n")
    assert planned_id() != first


def test_a_module_that_a_plugin_imports_by_name_is_in_its_id(tmp_path):
    plugin, ids = tmp_path / "rule.py", set()
    imports = "import importlib\nhelper = importlib.import_module('helper')"
    plugin.write_text(RULE.format(imports=imports, late="", scale="helper.SCALE"))
    for scale in (1.0, 30.0):
        (tmp_path / "helper.py").write_text(f"SCALE = {scale}\n")
        ids.add(tiny_run("mine-euler", plugins=[plugin]).id)
    assert len(ids) == 2


def test_a_file_that_a_plugin_reads_cannot_change_its_runs_unseen(tmp_path):
    scale, plugin = tmp_path / "scale.txt", tmp_path / "rule.py"
    plugin.write_text(
        RULE.format(imports=f"SCALE = float(open({str(scale)!r}).read())", late="", scale="SCALE")
    )
    options = ["--plugin", plugin, *tiny_options("mine-euler", "off"), "--out", tmp_path / "out"]
    scale.write_text("1")
    yuriibench("reproduce", *options)
    scale.write_text("2")
    assert "other losses" in yuriibench("reproduce", *options, code=2).err


def test_a_plugin_that_patches_the_optimiser_is_refused(cli, tmp_path):
    patch = "from baselines.optimisers import Optimisers as O\nstep = O.step\nO.step = lambda s, f: step(s, 2 * f)"
    (tmp_path / "rule.py").write_text(RULE.format(imports=patch, late="", scale=1))
    options = ["--plugin", tmp_path / "rule.py", *tiny_options("gd-lie-trotter", "off")]
    refusal = cli("reproduce", *options, "--out", tmp_path / "out", code=2).err
    assert "changes how gd-lie-trotter trains" in refusal
    assert not (tmp_path / "out").exists()


def test_the_installed_code_computes_what_the_releases_did():
    """If this fails, every run that a release stored will have to be trained again."""
    for when, numbers in released_probes():
        assert probe.agree(probe.trained_numbers(released_spec(when), RuleRegistry()), numbers), when


@pytest.mark.parametrize(
    "setting",
    [
        {"optim.embedding_decay": 0.0},
        {"optim.adamw_beta2": 0.99},
        {"optim.muon_momentum": 0.9},
        {"optim.newton_schulz_steps": 4},
        {"optim.scalar_lr_factor": 1.0},
        {"optim.clip": 100.0},
        {"schedule.floor": 0.0},
        {"model.scaled_projections": False},
        {"teleportation.state": "reset"},
    ],
    ids=str,
)
def test_the_probe_sees_small_changes_to_training(setting):
    """A setting stands in for an edit that has the same effect."""
    plain, changed = (tiny_run("nesterov-euler", "on", **each).spec for each in ({}, setting))
    assert not probe.agree(*(probe.trained_numbers(spec, RuleRegistry()) for spec in (plain, changed)))
