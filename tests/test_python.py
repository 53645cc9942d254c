"""`import yuriibench` and the pytest fixture, used as docs/python.md and docs/ci.md show them."""

import json
import subprocess
import sys

import nbclient
import nbformat
import numpy as np
import pytest

import yuriibench
from harness.errors import InputError
from paper_tables import judge, write_report
from tests.tiny import TINY

pytest_plugins = ["pytester"]
ONE = {"rule": "gd-lie-trotter", "teleport": "off"}
CALL = f"yuriibench.run(out='out', only={ONE}, settings={TINY})"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("python")


@pytest.fixture(scope="module")
def results(out):
    only = {"rule": ["gd-lie-trotter", "nesterov-lie-trotter"], "teleport": "off", "seed": np.arange(2)}
    return yuriibench.run("quick", out=out, only=only, settings=TINY | {"optim.clip": np.float64(0.5)})


def test_the_tables_are_tidy_and_have_settings_tokens_and_flops(results):
    assert results.runs["optim.clip"].tolist() == 4 * [0.5]
    assert results.runs.groupby("rule")["rule.beta"].count().tolist() == [0, 2]
    last = results.curves.query("step == 12").set_index("id")
    for column in ("tokens", "flops", "rule", "seed"):
        assert last[column].to_dict() == results.runs.set_index("id")[column].to_dict()
    assert results.curves["tokens"].tolist()[:2] == [0, 128]
    assert set(results.scalars["rule"]) == {"nesterov-lie-trotter"}
    assert {"rule", "step", "name", "value"} <= set(results.logged.columns)


def test_loaded_results_get_the_commands_verdicts_and_a_report(results, out, cli, tmp_path):
    loaded = yuriibench.load(out)
    assert loaded.runs.equals(results.runs)
    checks = judge(loaded)
    assert [check.as_dict() for check in checks] == cli("check", out, "--json", code=3).json["checks"]
    assert write_report(loaded, checks, tmp_path).exists()


def test_bad_input_and_a_failed_run_raise(tmp_path):
    with pytest.raises(InputError, match=r"Did you mean optim\.muon_lr"):
        yuriibench.run(out=tmp_path, settings={"muon_lr": 1})
    with pytest.raises(InputError, match="seeds must be a count"):
        yuriibench.run(out=tmp_path, seeds=[0, 1])
    with pytest.raises(InputError, match="no output folder"):
        yuriibench.load(tmp_path)
    (tmp_path / "late.py").write_text(
        "from baselines.plugin import *\n@register('late')\nclass Late(Rule):\n"
        "    def forward(self, attention, mlp, x):\n        assert len(x) < 8\n        return (x + mlp(x),)"
    )
    with pytest.raises(RuntimeError, match=r"1 job\(s\) failed"):
        yuriibench.run(
            out=tmp_path / "out", only=ONE | {"rule": "late"}, settings=TINY, plugins=tmp_path / "late.py"
        )


def test_it_runs_in_a_script_without_a_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        f"import yuriibench\nprint('top')\nprint({CALL}.runs['status'].item())"
    )
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True).splitlines()
    assert (printed.count("top"), printed[-1]) == (1, "done")


def test_it_runs_in_a_jupyter_kernel(tmp_path):
    cell = nbformat.v4.new_code_cell(f"import yuriibench\n{CALL}.runs['status'].item()")
    notebook = nbformat.v4.new_notebook(cells=[cell])
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}}).execute()
    assert notebook.cells[0].outputs[-1]["data"]["text/plain"] == "'done'"


def test_the_fixture_records_names_what_moved_and_records_again(pytester):
    def suite(more=""):
        settings = "\n".join(f"{key} = {value}" for key, value in TINY.items())
        pytester.makefile(".toml", losses=f'extends = "quick"\n[settings]\n{settings}\n{more}')

    def run(*options, **outcomes):
        (done := pytester.runpytest_subprocess(*options)).assert_outcomes(**outcomes)
        return done.stdout.str()

    pytester.makepyfile(
        test_it=f"def test_it(loss_regression):\n    loss_regression.check('losses.toml', only={ONE})"
    )
    suite()
    assert "created" in run(failed=1)
    suite("optim.muon_lr = 0.04")
    message = run("--force-regen", failed=1)
    assert "sotu tiny gd-lie-trotter seed 0: the train_loss first differs at step 2" in message
    assert "Changed: optim.muon_lr 0.02 → 0.04" in message
    run(passed=1)
    (recorded := pytester.path / "test_it" / "test_it.json").write_text("{")
    run("--regen-all", passed=1)
    assert len(json.loads(recorded.read_text())["runs"]) == 1


def test_checks_never_share_a_record_and_the_spelling_of_an_axis_does_not_count(pytester):
    def suite(clip):
        pytester.makefile(".toml", losses=f'extends = "quick"\naxes = {{ "optim.clip" = [{clip}] }}')

    check = f"loss_regression.check('losses.toml', only={ONE}, settings={TINY} | {{'optim.muon_lr': lr}})"
    pytester.makepyfile(
        test_it=f"def test_two(loss_regression):\n    for lr in (0.02, 0.04):\n        {check}\n"
        f"class TestIt:\n    def test_two(self, loss_regression, lr=0.01):\n        {check}\n"
    )
    suite("1.0")
    (recorded := pytester.runpytest_subprocess("--regen-all")).assert_outcomes(passed=1, failed=1)
    assert "has the record test_two too: give one of them a basename" in recorded.stdout.str()
    suite("1")
    pytester.runpytest_subprocess("test_it.py::test_two").assert_outcomes(passed=1)


def test_the_plugin_loads_nothing_heavy_and_needs_pytest_regressions_only_when_it_is_used(pytester):
    pytester.makepyfile(
        "import sys\n"
        "def test_other():\n"
        "    assert 'yuriibench.pytest_plugin' in sys.modules\n"
        "    assert not {'harness', 'pandas', 'torch', 'pydantic'} & set(sys.modules)\n"
        "def test_losses(loss_regression):\n"
        "    loss_regression.check()\n"
    )
    done = pytester.runpytest_subprocess("-p", "no:regressions")
    done.assert_outcomes(passed=1, failed=1)
    assert "pip install pytest-regressions" in done.stdout.str()


def test_a_folder_in_which_nothing_has_trained_loads(cli, tmp_path):
    cli("reproduce", "quick", "--max-gpu-hours", 0, "--out", tmp_path, code=3)
    assert yuriibench.load(tmp_path).curves.empty
