import json
import os
import re
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from harness.runs.output import Output
from tests.conftest import unavailable
from tests.tiny import ROOT, tiny_options
from tests.waiting import PACED_PLUGIN, last_attempt, until


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def preempt():
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 1")


def is_local_slurm():
    """Only ever the throw-away cluster: these tests preempt and cancel jobs."""
    conf = Path(os.environ.get("SLURM_CONF", "unset"))
    return (conf.parent / ".local-slurm").exists() and not subprocess.run(["scontrol", "ping"]).returncode


@pytest.fixture(scope="session")
def local_slurm():
    """The tests mostly wait, so they run side by side. Each further worker starts a cluster of its own."""
    if not is_local_slurm():
        unavailable('needs the local SLURM: slurm/local-slurm.sh up; eval "$(slurm/local-slurm.sh env)"')
    if not (worker := int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))):
        yield
        return
    first = Path(os.environ["SLURM_CONF"])
    port = int(re.search(r"SlurmctldPort=(\d+)", first.read_text())[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_SLURM_DIR", f"{first.parent}-{worker}")
        patch.setenv("LOCAL_SLURM_PORT", str(port + 3 * worker))
        patch.setenv("SLURM_CONF", f"{first.parent}-{worker}/slurm.conf")
        subprocess.run([ROOT / "slurm" / "local-slurm.sh", "up"], check=True)
        try:
            yield
        finally:
            subprocess.run([ROOT / "slurm" / "local-slurm.sh", "down"], check=True)


@dataclass
class Trial:
    """One paced run, an output folder and a profile."""

    cli: object
    folder: Path

    def __post_init__(self):
        self.out, self.pace = self.folder / "the lab's results", self.folder / "pace"
        self.output = Output(self.out)

    def profile(self, **keys):
        lines = ["export GLOO_SOCKET_IFNAME=lo", f"export PACE={self.pace}", *keys.pop("setup", [])]
        keys = {"partition": "debug", "gpus": 0, "cpus": 1, "poll_seconds": 2, "setup": lines} | keys
        (self.folder / "site.toml").write_text(
            "\n".join(f"{k} = {json.dumps(v)}" for k, v in keys.items() if v is not None)
        )
        return self.folder / "site.toml"

    def container(self):
        """A launcher that hides SLURM's commands. It stays as a parent process, and forwards no signal."""
        tools, wrapper = self.folder / "bin", self.folder / "container.sh"
        tools.mkdir()
        (tools / "env").symlink_to(shutil.which("env"))
        wrapper.write_text(f'PATH={tools} SLURM_CONF=/nowhere "$@"\nexit $?\n')
        return f"sh {wrapper}"

    def command(self, *more, steps=30, **profile):
        settings = {"train.steps": steps, "exec.checkpoint_seconds": 2, "teleportation.until": 0.5}
        options = ["--plugin", PACED_PLUGIN, *tiny_options("paced-euler", "on", **settings)]
        return ["reproduce", *options, "--out", self.out, "--cluster", self.profile(**profile), *more]

    @property
    def run(self):
        return self.output.all_runs()[0]

    def stepping(self, attempt=1):
        return until(lambda: last_attempt(self.run, attempt))

    def statuses(self):
        return self.cli("status", self.out, "--json").json["runs"]

    def drained(self):
        until(lambda: time.sleep(0.3) or not self.output.submissions.queue().jobs, 300)

    def rank(self, number):
        """The Python process of one rank of this trial's job."""
        for process in psutil.process_iter(["environ", "cmdline"]):
            env, words = process.info["environ"] or {}, process.info["cmdline"] or [""]
            mine = env.get("JOB_NOTES", "").startswith(str(self.out)) and "python" in words[0]
            if mine and env.get("SLURM_PROCID") == str(number):
                return process
        raise LookupError(number)

    def log(self):
        return "".join(log.read_text() for log in sorted(self.out.glob("slurm/*train*/*_log.out")))


@pytest.fixture
def trial(local_slurm, cli, tmp_path):
    started = Trial(cli, tmp_path)
    yield started
    started.output.submissions.cancel()
