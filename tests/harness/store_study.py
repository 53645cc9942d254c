"""Stores a study as a release left it, with its bundle: `python -m tests.harness.store_study COMMIT`.

Run this once for each release. The study has a plugin, a control, a sweep, scores and a report, and beside it lie the
release's own verdicts.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from harness.plugins import PACKAGES
from tests.harness.evaluation.samples import task_folders
from tests.releases import RELEASE_COMMAND, SAMPLES, remove_hosts
from tests.tiny import ROOT

PLUGIN = """\
from baselines.plugin import Template, register

NAMES = {"rule": "half"}


@register(f"{NAMES['rule']}")
class Half(Template):
    def forward(self, oracle, x):
        return (x + 0.5 * oracle(x),)
"""
SUITE = """\
plugins = ["half.py"]
data.sums = "text"
downstream = { datasets = ["sums"], limit = 4 }

[axes]
dataset = "sums"
size = "tiny"
rule = ["gd-lie-trotter", "half-euler"]
seed = [0, 1]

[settings]
data.tokenizer = "bytes"
model = { layers = 1, heads = 2, width = 8, context = 16 }
train = { steps = 12, batch_size = 4, precision = "float32" }
eval = { every = 4, tokens = 128 }
exec = { device = "cpu", threads = 1 }

[[control]]
name = "fast"
when = { rule = "gd-lie-trotter" }
optim.adamw_lr = 0.01

[[tune]]
when = { rule = "half-euler" }
optim.muon_lr = [0.01, 0.02]
"""
CLAIM = '\n[[claim]]\nname = "fast wins"\nbetter = "fast"\nthan = "gd-lie-trotter"\n'


def store(commit, scratch):
    source, study = scratch / "source", scratch / "study"
    source.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, *PACKAGES], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    env = os.environ | {"PYTHONPATH": str(source), "YURIIBENCH_CACHE": str(scratch / "cache")}

    def release(*words):
        return subprocess.run(
            [*RELEASE_COMMAND, *words], cwd=study, env=env, stdout=subprocess.PIPE, text=True
        )

    shutil.copytree(SAMPLES / "format-1" / "text", study / "text")
    has_bundles = "bundle" in release("--help").stdout  # Claims came with them.
    (study / "half.py").write_text(PLUGIN)
    (study / "study.toml").write_text(SUITE + CLAIM * has_bundles)
    tasks = [f"--data={name}={path}" for name, path in task_folders(scratch).items()]
    assert release("reproduce", "study.toml", "--out", "out", *tasks).returncode == 0
    (study / "checks.json").write_text(release("check", "out", "--json").stdout)
    shutil.copy(study / "out" / "report" / "results.csv", study)
    if has_bundles:
        assert release("bundle", "out", "bundle.zip").returncode == 0
    remove_this_machine(study / "out", scratch)
    return study


def remove_this_machine(out, scratch):
    """The snapshot is cut down to its plugins, and the report loses its figures, to keep the sample small."""
    for folder in [*(out.glob(f"code/*/{package}") for package in PACKAGES), out.glob("logs")]:
        for path in list(folder):
            shutil.rmtree(path)
    for pattern in ("*lock", "*lock.posix", "log.txt", "*.png", "*.pdf", "*.svg", "report.html"):
        for file in list(out.rglob(pattern)):
            file.unlink()
    for file in out.glob("suite*.json"):
        file.write_text(file.read_text().replace(str(scratch), "/lab"))
    remove_hosts(out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        made = store(sys.argv[1], Path(temporary))
        with tarfile.open(SAMPLES / f"study-{sys.argv[1]}.tar.xz", "x:xz") as stored:
            stored.add(made, "study")
