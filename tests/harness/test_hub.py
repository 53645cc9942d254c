"""The hub path, through the real client, against a server on loopback with Parquet laid out as the hub's."""

import hashlib
import json
import re
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pandas as pd
import pytest
from huggingface_hub import close_session, constants, hf_api

from harness.data import hub
from harness.data.addresses import HubPath, parse_source
from harness.data.corpus import HUB_DATASETS, Corpus
from harness.data.preparation import prepare
from harness.data.tokenizers import Bytes
from harness.data.tokens import TokenFiles
from harness.errors import InputError
from harness.evaluation.text import text_blocks
from harness.launch.inputs import Inputs
from harness.spec import DataSettings
from tests.harness.test_data_folders import grid_of, write
from tests.harness.test_sources import BYTES, arrow, jsonl, zstd

STORIES = HUB_DATASETS["tinystories"]
SHARDS = {
    "data/train-00000-of-00002-2d5a.parquet": ["one " * 50, "", "three " * 50],
    "data/train-00001-of-00002-5852.parquet": ["four " * 50],
    "data/validation-00000-of-00001-869c.parquet": ["five " * 50],
}
FILES = {name: pd.DataFrame({"text": texts}).to_parquet() for name, texts in SHARDS.items()}
FILES["TinyStoriesV2-GPT4-train.txt"] = b"another version, in the same repository"
STORIES_IN_BYTES = ["laptop", "--only", "dataset=tinystories", "--set", "data.tokenizer=bytes"]


WEB = {
    "README.md": b"A card.",
    **{f"data/{n}/000.parquet": pd.DataFrame({"body": [f"dump {n}"] * 40}).to_parquet() for n in (1, 2, 10)},
    **{f"sample/{n}.jsonl.zst": zstd(jsonl([f"sample {n}"] * 40).encode()) for n in (0, 1, 2)},
}


class Hub(BaseHTTPRequestHandler):
    def _body(self, path):
        for (repository, commit), files in self.server.repositories.items():
            if path == f"/api/datasets/{repository}/revision/main":
                return json.dumps({"id": repository, "sha": commit}).encode()
            if path == f"/api/datasets/{repository}/tree/{commit}":
                entries = [{"type": "file", "path": f, "size": len(b), "oid": "0"} for f, b in files.items()]
                return json.dumps(entries).encode()
            if (name := path.removeprefix(f"/datasets/{repository}/resolve/{commit}/")) in files:
                self.server.fetched += [name] * (self.command == "GET")
                return files[name]
        return b""

    def do_HEAD(self):
        body = self._body(unquote(urlparse(self.path).path))
        self.send_response(self.server.refusal or (200 if body else 404))
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", STORIES.revision)
        self.end_headers()
        return body

    def do_CONNECT(self):
        self.send_error(407)

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as served:
        served.fetched, served.refusal = [], None
        served.repositories = {(STORIES.repository, STORIES.revision): FILES, ("me/web", "a" * 40): WEB}
        served.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{served.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HOME": tmp_path / "hf",
            "YURIIBENCH_CACHE": tmp_path / "cache",
        }
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


@pytest.fixture
def use_endpoint(server, monkeypatch):
    """Points the client in this process at the server, or at another address on loopback."""

    def use(endpoint):
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        close_session()  # A session reads the proxy variables when it opens.
        hub._why_unreachable.cache_clear()

    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "hf_datasets_cache"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("YURIIBENCH_CACHE", str(server.env["YURIIBENCH_CACHE"]))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HOME", str(server.env["HF_HOME"]))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.env["HF_HOME"] / "hub"))
    use(server.env["HF_ENDPOINT"])
    yield use
    close_session()


def prepared(address, **settings):
    grid = grid_of(parse_source(address), **settings)
    inputs, planned_runs = Inputs(grid.data), grid.expand().planned_runs
    inputs.prepare(planned_runs)
    return TokenFiles(inputs.of(planned_runs[0]).folder)


def test_the_head_needs_one_shard_and_tokenising_it_no_network(cli, server):
    head = [*STORIES_IN_BYTES, "--set", "data.documents=3"]
    cli("prepare", *head, "--download-only", env=server.env)
    assert server.fetched == [name for name in SHARDS if "00001-of" not in name]
    prepared = cli("prepare", *head, env=server.env | {"HF_HUB_OFFLINE": "1"})
    assert "503 training and 251 validation tokens" in prepared.out
    cli("prepare", *STORIES_IN_BYTES, "--download-only", env=server.env)
    assert sorted(server.fetched) == list(SHARDS)


def cache_shards(server, names):
    repository = server.env["HF_HOME"] / "hub" / f"datasets--{STORIES.repository.replace('/', '--')}"
    write(repository / "snapshots" / STORIES.revision, {name: FILES[name] for name in names})


@pytest.mark.usefixtures("use_endpoint")
def test_a_file_in_the_users_hugging_face_cache_is_not_downloaded_again(server):
    shard, *others = SHARDS
    cache_shards(server, [shard])
    Corpus.locate("tinystories", BYTES).fetched()
    assert sorted(server.fetched) == others
    assert next(server.env["YURIIBENCH_CACHE"].glob(f"hub/*/{shard}")).read_bytes() == FILES[shard]


@pytest.mark.parametrize("cache", ["hub", "datasets"])
@pytest.mark.usefixtures("use_endpoint")
def test_a_whole_copy_in_the_users_cache_needs_no_network(cache, server):
    server.refusal = 500
    if cache == "hub":
        cache_shards(server, SHARDS)
    else:
        built = server.env["HF_HOME"] / "datasets/roneneldan___tiny_stories/default/0.0.0" / STORIES.revision
        names = (
            f"tiny_stories-{name}.arrow"
            for name in ("train-00000-of-00002", "train-00001-of-00002", "validation")
        )
        write(built, dict(zip(names, map(arrow, SHARDS.values()), strict=True)) | {"dataset_info.json": "{}"})
        assert hub.other_copies("tinystories") == [built]
        assert Corpus.locate("tinystories", BYTES).download() is None
    files = prepare(Corpus.locate("tinystories", DataSettings(tokenizer="bytes", documents=9)).fetched())
    assert (files.count("train"), files.count("validation")) == (754, 251)
    if cache == "datasets":
        next(built.glob("*00001-of*")).unlink()
        assert hub.built_by_datasets(STORIES) is None


@pytest.mark.usefixtures("use_endpoint")
def test_held_out_validation_is_still_the_papers_data(server, monkeypatch):
    monkeypatch.setitem(HUB_DATASETS, "tinystories", replace(STORIES, rows={"train": 4, "validation": 1}))
    recipe = DataSettings(tokenizer="bytes", validation="held-out", validation_share=0.5)
    files = prepare(Corpus.locate("tinystories", recipe).fetched())
    assert files.complete
    assert files.count("train") + files.count("validation") == 754
    assert not any("validation" in name for name in server.fetched)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("hf://datasets/me/web/", HubPath("me/web")),
        ("hf://datasets/me/web@v1.0/sample/10BT", HubPath("me/web", "v1.0", "sample/10BT")),
        ("hf://datasets/me/web@refs/convert/parquet/en", HubPath("me/web", "refs/convert/parquet", "en")),
    ],
)
def test_an_address_is_read_and_written(text, address):
    assert parse_source(text) == parse_source(str(address)) == address


@pytest.mark.usefixtures("use_endpoint")
def test_any_data_set_is_resolved_once_and_downloaded_as_far_as_needed(server, capsys):
    head = prepared("hf://datasets/me/web", **{"data.text_column": "body", "data.documents": 41})
    assert server.fetched == ["data/1/000.parquet", "data/2/000.parquet"]
    assert Bytes().decode(head.tokens("train").tolist()).endswith("dump 1dump 2")
    assert head.manifest["origin"] == f"hf://datasets/me/web@{'a' * 40}"
    assert "data/ is the hub's default: sample/0.jsonl.zst" in capsys.readouterr().err

    server.repositories = {("me/web", "b" * 40): {"data/new.txt": b"Other text."}} | server.repositories
    whole = prepared("hf://datasets/me/web", **{"data.text_column": "body"})
    assert (whole.manifest["origin"], whole.manifest["rows"]) == (head.manifest["origin"], {"train": 120})
    server.refusal = 500
    assert prepared(whole.manifest["origin"], **{"data.text_column": "body"}).folder == whole.folder


@pytest.mark.usefixtures("use_endpoint")
def test_shards_without_a_row_count_are_downloaded_as_far_as_needed(server):
    assert text_blocks(parse_source("hf://datasets/me/web/sample"), Bytes(), 8, limit=2).shape == (2, 9)
    assert server.fetched == ["sample/0.jsonl.zst"]
    prepared("hf://datasets/me/web/sample/*.zst", **{"data.documents": 80})
    assert server.fetched == ["sample/0.jsonl.zst", "sample/1.jsonl.zst"]


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://me/web", "is written as hf://datasets/OWNER/NAME"),
        ("hf://datasets/me/wbe", "HTTP 404, it has no such repository"),
        ("hf://datasets/me/web/samples", "does not exist. The repository holds README.md, data, sample"),
        ("hf://datasets/me/web/data", "no column is named `text`; it has body.*data.text_column"),
        ("hf://datasets/me/wiki", "Add one to the address: /de, /en"),
    ],
)
@pytest.mark.usefixtures("use_endpoint")
def test_a_wrong_address_is_explained(address, cause, server):
    server.repositories["me/wiki", "c" * 40] = {"en/train.txt": b"a", "de/train.txt": b"b"}
    with pytest.raises(InputError, match=cause):
        prepared(address)
    assert len(server.fetched) <= 1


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


def test_an_unreachable_hub_says_how_to_use_a_local_copy(cli, server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        env = server.env | {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
    failed = cli("reproduce", *STORIES_IN_BYTES, "--out", tmp_path / "out", env=env, code=2)
    assert "it does not answer" in failed.err
    assert "--data tinystories=PATH" in failed.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("endpoint", "proxy", "cause"),
    [
        ("http://MUTE", "", "it does not answer"),
        ("https://MUTE", "", "it does not answer"),
        ("https://HUB", "", "TLS failed"),
        ("https://HUB", "http://HUB", "the proxy refused the connection: 407"),
        ("https://HUB", "http://MUTE", "no answer through the proxy"),
        ("http://HUB", "", "HTTP 403, permission is denied"),
    ],
)
def test_the_cause_of_a_failed_download_is_named(endpoint, proxy, cause, server, use_endpoint, monkeypatch):
    server.refusal = 403
    with socket.create_server(("127.0.0.1", 0)) as mute:
        ports = {"MUTE": mute.getsockname()[1], "HUB": server.server_port}
        if "MUTE" in endpoint + proxy:
            monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.1)
        endpoint, proxy = (
            re.sub("MUTE|HUB", lambda m: f"127.0.0.1:{ports[m[0]]}", url) for url in (endpoint, proxy)
        )
        monkeypatch.setenv("HTTPS_PROXY", proxy)
        use_endpoint(endpoint)
        with pytest.raises(InputError, match=cause):
            Corpus.locate("tinystories", BYTES).fetched()


def test_other_files_are_not_taken_for_gpt2s(tmp_path):
    for name in ("merges.txt", "vocab.json", "text.txt"):
        (tmp_path / name).write_text("something else")
    with pytest.raises(InputError, match=r"merges\.txt is not GPT-2's file"):
        Corpus.locate("mine", DataSettings(), tmp_path / "text.txt").fetched(local_gpt2=tmp_path)
