"""A Ctrl-C while the command starts."""

import subprocess
import sys

import pytest

# Presses Ctrl-C when the module is first imported. A library may turn that into an error of its own.
SCRIPT = """
import runpy, signal, sys

class CtrlC:
    def find_spec(self, name, *_):
        if name == "{module}":
            try:
                signal.default_int_handler(signal.SIGINT, None)
            except KeyboardInterrupt:
                raise {error}

sys.meta_path.insert(0, CtrlC())
sys.argv = ["yuriibench", "plan"]
runpy.run_module("harness", run_name="__main__")
"""


@pytest.mark.parametrize(("module", "error"), [("typer", ""), ("pydantic", ""), ("pydantic", "ImportError")])
def test_ctrl_c_during_the_imports_gives_one_line(module, error):
    script = SCRIPT.format(module=module, error=error)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (130, "Interrupted.")


@pytest.mark.parametrize("name", ["baselines.py", "slurm/__init__.py"])
def test_a_users_module_that_hides_one_of_ours_is_named_in_one_line(name, cli, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("MINE = 1\n")
    [line] = cli("plan", env={"PYTHONPATH": tmp_path}, code=2).err.splitlines()
    assert f"{tmp_path / name} hides" in line
