"""Follows docs/ci.md and docs/tutorial.md in new folders, with their commands as they are written."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

from harness.plugins import PACKAGES
from tests.tiny import ROOT

BLOCKS, TUTORIAL = (
    re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    for page in ("ci.md", "tutorial.md")
)
GIT_SETTINGS = {"user.name": "test", "user.email": "test@example.org", "protocol.file.allow": "always"}


@pytest.fixture
def shell(tmp_path):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        # pip finds the dependencies here, and so downloads no second torch.
        "PYTHONPATH": sysconfig.get_path("purelib"),
        "YURIIBENCH_URL": str(tmp_path / "yuriibench"),
        "RUNNER_TEMP": str(tmp_path / "runner"),
        "TMPDIR": str(tmp_path),
        "GIT_CONFIG_GLOBAL": str(tmp_path / "gitconfig"),
    }

    def run(script, folder, code=0):
        done = subprocess.run(
            ["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    run("\n".join(f"git config --global {key} {value}" for key, value in GIT_SETTINGS.items()), tmp_path)
    return run


@pytest.mark.slow
def test_the_page_works_in_a_new_repository(shell, tmp_path):
    for package in (*PACKAGES, "yuriibench"):
        shutil.copytree(ROOT / package, tmp_path / "yuriibench" / package)
    for name in ("pyproject.toml", "constraints.txt", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "yuriibench")
    shell("git init && git add . && git commit -m release", tmp_path / "yuriibench")

    (_, install), (_, suite), (_, test), (_, workflow), (_, record) = BLOCKS
    mine = tmp_path / "mine"
    (mine / ".github" / "workflows").mkdir(parents=True)
    (mine / "losses.toml").write_text(suite)
    (mine / "test_losses.py").write_text(test)
    (mine / ".github" / "workflows" / "losses.yml").write_text(workflow)
    shell(f"git init\n{install}{record}", mine)
    assert shell("git status --porcelain", mine) == ""

    # These two lines stand for GitHub's actions.
    shell("git clone --recurse-submodules mine checkout", tmp_path)
    activate = f"source {mine}/.venv/bin/activate"
    steps = [step["run"] for step in yaml.safe_load(workflow)["jobs"]["losses"]["steps"] if "run" in step]
    checkout = tmp_path / "checkout"
    assert "1 passed" in shell("\n".join([activate, *steps]), checkout)

    (checkout / "losses.toml").write_text(suite + "settings.optim.clip = 0.5\n")
    assert "optim.clip 1.0 → 0.5" in shell(f"{activate}\n{steps[-1]}", checkout, code=1)


@pytest.mark.slow
def test_the_tutorial_goes_from_a_rule_to_a_figure(shell, tmp_path):
    (_, rule), (_, suite), (_, commands), (_, drawing) = TUTORIAL
    (tmp_path / "triple.py").write_text(rule)
    (tmp_path / "triple.toml").write_text(suite + "[settings]\ntrain.steps = 40\n")
    (tmp_path / "draw.py").write_text(drawing)
    printed = shell(f"unset YURIIBENCH_ROOT\n{commands}python draw.py", tmp_path)
    assert 'Your claim "Triple momentum beats a baseline of its size"' in printed
    assert (tmp_path / "losses.pdf").stat().st_size > 5000
