"""The hub path, through the real client, against a server on loopback with Parquet laid out as the hub's."""

import hashlib
import json
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pandas as pd
import pytest

from harness.data import hub
from harness.data.corpus import HUB_DATASETS, Corpus
from harness.data.preparation import prepare
from harness.errors import InputError
from harness.spec import DataSettings

STORIES = HUB_DATASETS["tinystories"]
SHARDS = {
    "data/train-00000-of-00002-2d5a.parquet": ["one " * 50, "", "three " * 50],
    "data/train-00001-of-00002-5852.parquet": ["four " * 50],
    "data/validation-00000-of-00001-869c.parquet": ["five " * 50],
}
FILES = {name: pd.DataFrame({"text": texts}).to_parquet() for name, texts in SHARDS.items()}
FILES["TinyStoriesV2-GPT4-train.txt"] = b"another version, in the same repository"
STORIES_IN_BYTES = ["laptop", "--only", "dataset=tinystories", "--set", "data.tokenizer=bytes"]


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(urlparse(self.path).path)
        name = path.removeprefix(f"/datasets/{STORIES.repository}/resolve/{STORIES.revision}/")
        body = FILES.get(name)
        if path == f"/api/datasets/{STORIES.repository}/tree/{STORIES.revision}":
            listing = [
                {"type": "file", "path": file, "size": len(data), "oid": "0"} for file, data in FILES.items()
            ]
            body = json.dumps(listing).encode()
        elif body and self.command == "GET":
            self.server.fetched.append(name)
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", STORIES.revision)
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as served:
        served.fetched = []
        served.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{served.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HOME": tmp_path / "hf",
            "YURIIBENCH_CACHE": tmp_path / "cache",
        }
        threading.Thread(target=served.serve_forever, daemon=True).start()
        yield served
        served.shutdown()


def test_the_head_needs_one_shard_and_tokenising_it_no_network(cli, server):
    head = [*STORIES_IN_BYTES, "--set", "data.documents=3"]
    cli("prepare", *head, "--download-only", env=server.env)
    assert server.fetched == [name for name in SHARDS if "00001-of" not in name]
    prepared = cli("prepare", *head, env=server.env | {"HF_HUB_OFFLINE": "1"})
    assert "503 training and 251 validation tokens" in prepared.out
    cli("prepare", *STORIES_IN_BYTES, "--download-only", env=server.env)
    assert sorted(server.fetched) == list(SHARDS)


def test_a_file_in_the_users_hugging_face_cache_is_not_downloaded_again(cli, server):
    shard, *others = SHARDS
    repository = server.env["HF_HOME"] / "hub" / f"datasets--{STORIES.repository.replace('/', '--')}"
    cached = repository / "snapshots" / STORIES.revision / shard
    cached.parent.mkdir(parents=True)
    cached.write_bytes(FILES[shard])
    cli("prepare", *STORIES_IN_BYTES, "--download-only", env=server.env)
    assert sorted(server.fetched) == others
    assert next(server.env["YURIIBENCH_CACHE"].glob(f"hub/*/{shard}")).read_bytes() == FILES[shard]


def test_counts_decide_whether_a_copy_is_the_papers_data(cli, server, monkeypatch):
    whole = [*STORIES_IN_BYTES, "--set", "data.documents=all"]
    assert (
        "is not as expected: it has the rows {'train': 4"
        in cli("prepare", *whole, env=server.env, code=2).err
    )

    monkeypatch.setenv("YURIIBENCH_CACHE", str(server.env["YURIIBENCH_CACHE"]))
    monkeypatch.setitem(HUB_DATASETS, "tinystories", replace(STORIES, rows={"train": 4, "validation": 1}))
    recipe, copy = DataSettings(tokenizer="bytes"), hub.folder_of(STORIES) / "data"
    from_hub = prepare(Corpus.locate("tinystories", recipe).fetched())
    local = prepare(Corpus.locate("tinystories", recipe, copy).fetched())
    assert from_hub.complete
    assert local.complete
    assert local.digest == from_hub.digest
    next(copy.glob("train-00001*")).unlink()
    assert not prepare(Corpus.locate("tinystories", recipe, copy).fetched()).complete


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
def test_an_unreachable_hub_says_how_to_use_a_local_copy(listening, cli, server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        env = server.env | {"HF_ENDPOINT": f"http://127.0.0.1:{mute.getsockname()[1]}"}
        if not listening:
            mute.close()
        failed = cli("reproduce", *STORIES_IN_BYTES, "--out", tmp_path / "out", env=env, code=2)
    assert "it does not answer" in failed.err
    assert "--data tinystories=PATH" in failed.err
    assert not (tmp_path / "out").exists()


def test_other_files_are_not_taken_for_gpt2s(tmp_path):
    for name in ("merges.txt", "vocab.json", "text.txt"):
        (tmp_path / name).write_text("something else")
    with pytest.raises(InputError, match=r"merges\.txt is not GPT-2's file"):
        Corpus.locate("mine", DataSettings(), tmp_path / "text.txt").fetched(local_gpt2=tmp_path)
