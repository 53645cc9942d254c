"""Stores a folder that a release paused on SLURM: `python -m tests.harness.store_release COMMIT`.

The folder holds the release's code snapshot, so tests can run that release without git. Run this once for each
release, with the local SLURM up.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from harness.plugins import PACKAGES
from tests.releases import PAUSE, RELEASE_COMMAND, SAMPLES, remove_hosts, sample_options
from tests.tiny import ROOT


def pause_with(commit, scratch):
    source = scratch / "source"
    source.mkdir()
    files = subprocess.check_output(["git", "archive", commit, *PACKAGES], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=files, cwd=source, check=True)
    env = os.environ | {"PYTHONPATH": str(source), "YURIIBENCH_CACHE": str(scratch / "cache")}
    options = [*sample_options(scratch / "out"), *PAUSE, "--cluster", "local-slurm"]
    assert subprocess.run([*RELEASE_COMMAND, "reproduce", *options], env=env).returncode == 3
    return scratch / "out"


def remove_this_machine(out):
    for folder in [out / "report", *out.rglob("__pycache__")]:
        shutil.rmtree(folder)
    for file in [
        *out.rglob("*lock"),
        *out.rglob("*lock.posix"),
        *out.glob("slurm/**/*.pkl"),
        *out.glob("slurm/*/*.sh"),
    ]:
        file.unlink()
    (out / "backlog.json").unlink(missing_ok=True)
    for file in out.glob("suite*.json"):
        file.write_text(file.read_text().replace(str(SAMPLES), "/lab"))
    for log in out.glob("slurm/*/*.out"):
        log.write_text("")
    for record in out.glob("slurm/*/tasks.json"):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"ledger": "/lab/out/slurm"}, indent=1))
    remove_hosts(out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        paused = pause_with(sys.argv[1], Path(temporary))
        remove_this_machine(paused)
        with tarfile.open(SAMPLES / f"release-{sys.argv[1]}.tar.xz", "x:xz") as archive:
            archive.add(paused, "out")
