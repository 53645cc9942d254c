"""Imports go one way, and quick commands avoid heavy imports."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.plugins import PACKAGES
from tests.tiny import ROOT


def lint_imports(folder):
    """Checks the packages in `folder` against the contracts in its pyproject.toml."""
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_imports_keep_the_contracts():
    done = lint_imports(ROOT)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_contracts_catch_imports_inside_functions(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    forbidden = {
        "harness.jobs": "harness.cli.results",
        "slurm.job": "baselines.settings",
        "paper_tables.report.style": "paper_tables.report.figures",
    }
    for importer, imported in forbidden.items():
        with (tmp_path / f"{importer.replace('.', '/')}.py").open("a") as file:
            file.write(f"\n\ndef late():\n    import {imported}\n")
    done = lint_imports(tmp_path)
    assert done.returncode == 1
    assert "3 broken" in done.stdout
    assert "harness.jobs -> harness.cli.results" in done.stdout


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
        (["status", "OUT"], {"pandas", "numpy"}),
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
