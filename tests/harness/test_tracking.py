"""Weights & Biases never holds a job up, and never writes to the home folder."""

import http.server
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


def test_a_password_in_the_servers_address_is_not_stored(home, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "CONNECT_SECONDS", 2)
    # This handler knows no method, so the server answers each request with an error.
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://me:FAKE-password@127.0.0.1:{server.server_port}"
        os.environ |= {"WANDB_MODE": "online", "WANDB_BASE_URL": address, "WANDB_API_KEY": "FAKE" * 10}
        run = train_in_process(tmp_path / "out", tiny_run(**TRACKED))
        wandb.teardown()
        server.shutdown()
    assert "Weights & Biases stopped" in run.attempts()[-1].notices[0]
    assert [file for file in tmp_path.rglob("*") if file.is_file() and b"FAKE" in file.read_bytes()] == []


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
