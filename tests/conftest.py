import json
import os
import subprocess
from dataclasses import dataclass

import pytest
from hypothesis import settings

from harness.terminal import begin_command
from tests.releases import ARCHIVES, Release
from tests.tiny import COMMAND, ROOT, tiny_run, train_in_process

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=25)
settings.load_profile("seeded")
# Two test processes share two cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def unavailable(reason):
    """Under .ci/run everything is there, so a skip would hide a fault."""
    if os.environ.get("YURIIBENCH_NO_SKIPS"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """No test reads or fills the user's own cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YURIIBENCH_CACHE", str(folder))
        patch.delenv("YURIIBENCH_ROOT", raising=False)
        yield folder


@pytest.fixture(autouse=True)
def nothing_said_yet():
    begin_command()


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        unavailable("the real excerpts in ../shared are absent")
    return folder


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session")
def cli(tmp_path_factory):
    """Runs the installed command, and asserts its exit code unless that is given as None."""
    elsewhere = tmp_path_factory.mktemp("elsewhere")

    def run(*args, code=0, env=None, cwd=elsewhere):
        environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
        done = subprocess.run(
            [COMMAND, *map(str, args)],
            capture_output=True,
            text=True,
            env=environment,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            timeout=900,
        )
        assert code in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return Finished(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture(scope="session")
def trained():
    """`trained(out, rule=..., **{"train.steps": 5})` trains a tiny run in this process; returns its RunFolder."""

    def train(out, **changes):
        return train_in_process(out, tiny_run(**changes))

    return train


@pytest.fixture(scope="session", params=ARCHIVES, ids=lambda archive: archive.name.partition(".")[0])
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release"))
