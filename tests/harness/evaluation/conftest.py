import json
import shutil

import pytest

from harness.cli import models
from harness.data import hub
from harness.runs.folder import RunFolder
from tests.harness.evaluation.samples import task_folders


@pytest.fixture(scope="package")
def trained_once(trained, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("out"))


@pytest.fixture
def run(trained_once, tmp_path):
    """A finished run of `tiny_run()`, in an output folder that the test may change."""
    out = shutil.copytree(trained_once.path.parent.parent, tmp_path / "out")
    return RunFolder(out / "runs" / trained_once.path.name)


@pytest.fixture
def data(tmp_path):
    return task_folders(tmp_path / "data")


@pytest.fixture
def offline(monkeypatch):
    """The hub is out of reach, and its own cache is empty. The list has an entry for each time it was asked."""
    asked, online = [], hub.online
    monkeypatch.setattr(hub, "online", lambda name, remedy: asked.append(name) or online(name, remedy))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    return asked


@pytest.fixture
def evaluate(capsys):
    """`eval --json`, in this process."""

    def call(model, task, **options):
        data = [f"{name}={path}" for name, path in options.pop("data", {}).items()]
        capsys.readouterr()
        models.evaluate(str(model), task, data=data, **options, as_json=True)
        return json.loads(capsys.readouterr().out)

    return call
