"""Weights & Biases never holds a job up, and never writes to the home folder."""

import os
import threading
from unittest import mock

import pytest

from harness.training import tracking
from tests.tiny import interrupted, tiny_run, train_in_process

wandb = pytest.importorskip("wandb")
TRACKED = {"exec.wandb_project": "trial"}


@pytest.fixture
def home(tmp_path):
    others = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "XDG_"))}
    own = {"HOME": str(tmp_path / "home"), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    (tmp_path / "home").mkdir()
    with mock.patch.dict(os.environ, others | own, clear=True):
        yield tmp_path / "home"
        wandb.teardown()


def test_nothing_is_written_to_the_home_folder(home, tmp_path):
    run = train_in_process(tmp_path / "out", tiny_run(**TRACKED))
    wandb.teardown()
    assert list(run.path.glob("wandb/offline-run-*/run-*.wandb"))
    assert list(home.rglob("*")) == []


def test_an_upload_that_never_ends_holds_up_neither_this_run_nor_the_next(home, tmp_path, monkeypatch):
    network_is_back = threading.Event()
    monkeypatch.setattr(wandb.sdk.wandb_run.Run, "finish", lambda *_, **__: network_is_back.wait())
    monkeypatch.setattr(tracking, "FINISH_SECONDS", 0.01)
    try:
        [stopped] = interrupted(tmp_path / "out", tiny_run(**TRACKED), 3).attempts()
        [following] = train_in_process(tmp_path / "out", tiny_run(seed=1, **TRACKED)).attempts()
    finally:
        network_is_back.set()
        monkeypatch.undo()
        wandb.finish()  # Otherwise later tests in this process would find the run still open.
    assert (stopped.saved_step, following.outcome) == (3, "done")
    assert "took too long" in stopped.notices[0]
    assert "has not finished logging an earlier run" in following.notices[0]
