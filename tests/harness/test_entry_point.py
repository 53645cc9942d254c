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
