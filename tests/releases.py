"""Runs earlier releases, from the code snapshots in their stored output folders."""

import json
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.runs.output import Output
from tests.tiny import ROOT

SAMPLES = ROOT / "tests" / "harness" / "stored"
ARCHIVES = sorted(SAMPLES.glob("release-*.tar.xz"))
# The first step spends this budget, so the run saves and stops after that step.
PAUSE = ["--max-gpu-hours", "1e-12"]
# The installed script has today's entry point, which an earlier release lacks.
RELEASE_COMMAND = [sys.executable, "-P", "-c", "from harness.cli import main; main()"]


def sample_options(out, teleport="on"):
    return [SAMPLES / "format-1" / "suite.toml", "--only", f"teleport={teleport}", "--out", out]


def unpack(archive, folder):
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="data")
    return folder / "out"


def remove_hosts(out):
    for file in out.glob("runs/*/attempts.json"):
        stored = json.loads(file.read_text())
        stored["attempts"] = [attempt | {"host": "node"} for attempt in stored["attempts"]]
        file.write_text(json.dumps(stored, indent=1))


@dataclass
class Release:
    archive: Path
    folder: Path

    @cached_property
    def snapshot(self):
        """Its name is the digest of the release's code, which each attempt records."""
        [snapshot] = (unpack(self.archive, self.folder) / "code").iterdir()
        return snapshot

    def reproduce(self, out, *more, code):
        command = [*RELEASE_COMMAND, "reproduce", *sample_options(out), *more]
        env = os.environ | {"PYTHONPATH": str(self.snapshot)}
        done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, timeout=900)
        assert done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        [run] = Output(out).all_runs()
        return run
