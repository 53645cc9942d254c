"""The libraries stand alone, and quick commands stay clear of heavy imports."""

import ast
import subprocess
import sys

import pytest

from harness.runs.snapshot import PACKAGES
from tests.tiny import ROOT


def imported_by(package):
    for file in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("library", "strangers"),
    [
        ("baselines", {"submitit", "pandas"}),
        ("slurm", {"torch", "pandas"}),
        ("paper_tables", {"torch", "submitit"}),
    ],
)
def test_a_library_imports_no_other(library, strangers):
    assert set(imported_by(library)) & (set(PACKAGES) | strangers) == {library}


def modules_after(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    assert done.returncode in (0, 3), done.stderr
    return set(done.stderr.split())


@pytest.mark.parametrize(
    ("words", "also_avoided"),
    [
        (["--help"], {"pandas", "pydantic"}),
        (["plan", "paper", "--cluster", "local-slurm"], {"pandas"}),
        (["status", "OUT"], {"pandas"}),
        (["check", "OUT"], set()),
    ],
)
def test_quick_commands_load_no_torch(words, also_avoided, trained, tmp_path):
    trained(tmp_path)
    argv = ["yuriibench", *(str(tmp_path) if word == "OUT" else word for word in words)]
    loaded = modules_after(f"sys.argv = {argv}; from harness.cli import main; main()")
    assert "harness.cli" in loaded
    assert not loaded & {"torch", "datasets", "matplotlib", *also_avoided}


def test_training_needs_neither_datasets_nor_the_hub():
    loaded = modules_after("import harness.jobs, harness.training.attempt")
    assert "torch" in loaded
    assert not loaded & {"datasets", "huggingface_hub", "tiktoken", "pandas"}
