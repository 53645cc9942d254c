"""The hub path, through the real client, against a server on loopback with Parquet laid out as the hub's."""

import hashlib
import io
import json
import logging
import re
import socket
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pandas as pd
import pytest
from huggingface_hub import close_session, constants, hf_api

from harness.data import hub
from harness.data.corpus import HUB_DATASETS, Corpus
from harness.data.preparation import prepare
from harness.data.sources import HubPath, parse_source
from harness.data.tokenizers import Bytes
from harness.data.tokens import TokenFiles
from harness.errors import InputError
from harness.evaluation.scoring import text_blocks
from harness.launch.inputs import Inputs
from harness.spec import DataSettings
from tests.harness.test_data_folders import grid_of, write
from tests.harness.test_sources import BYTES, arrow, jsonl, zstd
from tests.in_process import yuriibench
from tests.tiny import tiny_options

STORIES = HUB_DATASETS["tinystories"]
SHARDS = {
    "data/train-00000-of-00002-2d5a.parquet": ["one " * 50, "", "three " * 50],
    "data/train-00001-of-00002-5852.parquet": ["four " * 50],
    "data/validation-00000-of-00001-869c.parquet": ["five " * 50],
}
FILES = {name: pd.DataFrame({"text": texts}).to_parquet() for name, texts in SHARDS.items()}
FILES["TinyStoriesV2-GPT4-train.txt"] = b"another version, in the same repository"
STORIES_IN_BYTES = ["laptop", "--only", "dataset=tinystories", "--set", "data.tokenizer=bytes"]


def numbered(text):
    return [f"{number} of {text}" for number in range(40)]


WEB = {
    "README.md": b"A card.",
    **{
        f"data/{n}/000.parquet": pd.DataFrame({"body": numbered(f"dump {n}")}).to_parquet()
        for n in (1, 2, 10)
    },
    **{f"sample/{n}.jsonl.zst": zstd(jsonl(numbered(f"sample {n}")).encode()) for n in (0, 1, 2)},
}


class Hub(BaseHTTPRequestHandler):
    def _body(self, path):
        for (repository, commit), files in self.server.repositories.items():
            if path == f"/api/datasets/{repository}/revision/main":
                return json.dumps({"id": repository, "sha": commit}).encode()
            if path == f"/api/datasets/{repository}/tree/{commit}":
                entries = [
                    {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
                    for name, body in files.items()
                ]
                return json.dumps(entries[1:] if "cursor" in self.path else entries[:1]).encode()
            if (name := path.removeprefix(f"/datasets/{repository}/resolve/{commit}/")) in files:
                self.server.fetched += [name] * (self.command == "GET")
                return files[name]
        return b""

    def do_HEAD(self):
        path = unquote(urlparse(self.path).path)
        if self.server.limited is not None and (self.command, path) not in self.server.limited:
            self.server.limited.add((self.command, path))
            self.send_response(429)
            self.send_header("RateLimit", '"api";r=0;t=41')
            self.end_headers()
            return b""
        body = self._body(path)
        if "/resolve/" in path and self.server.storage:  # The hub keeps large files on other hosts.
            self.send_response(302)
            self.send_header("Location", f"{self.server.storage}/blob?Signature=FAKE-signature")
            self.send_header("X-Xet-Hash", "0" * 64)
            self.send_header("X-Xet-Refresh-Route", f"{self.server.storage}/token")
            body = b""
        else:
            self.send_response(self.server.refusal or (200 if body else 404))
        if "/tree/" in path and "cursor" not in self.path:
            self.send_header("Link", f'<{self.server.env["HF_ENDPOINT"]}{path}?cursor=2>; rel="next"')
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
        served.fetched, served.refusal, served.limited, served.storage = [], None, None, None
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
def waits(monkeypatch):
    """The seconds that the client meant to sleep."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.fixture
def client_log(monkeypatch):
    """What the client itself prints."""
    [handler] = logging.getLogger("huggingface_hub").handlers
    monkeypatch.setattr(handler, "stream", io.StringIO())
    return handler.stream


@pytest.fixture
def use_endpoint(server, monkeypatch, waits):
    """Points the client in this process at the server, or at another address on loopback."""

    def use(endpoint):
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        close_session()  # A session reads the proxy variables when it opens.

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


def commit(server, letter, files):
    server.repositories = {("me/web", letter * 40): files} | server.repositories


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


@pytest.mark.usefixtures("use_endpoint")
def test_a_copy_that_datasets_built_needs_no_network(server):
    server.refusal = 500
    built = server.env["HF_HOME"] / "datasets/roneneldan___tiny_stories/default/0.0.0" / STORIES.revision
    names = (
        f"tiny_stories-{name}.arrow"
        for name in ("train-00000-of-00002", "train-00001-of-00002", "validation")
    )
    write(built, dict(zip(names, map(arrow, SHARDS.values()), strict=True)) | {"dataset_info.json": "{}"})
    files = prepare(Corpus.locate("tinystories", BYTES, built).fetched())
    assert (files.count("train"), files.count("validation")) == (754, 251)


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
def test_any_data_set_is_downloaded_as_far_as_needed(server, capsys):
    head = prepared("hf://datasets/me/web", **{"data.text_column": "body", "data.documents": 41})
    assert server.fetched == ["data/1/000.parquet", "data/2/000.parquet"]
    assert Bytes().decode(head.tokens("train").tolist()).endswith("39 of dump 10 of dump 2")
    assert head.manifest.origin == f"hf://datasets/me/web@{'a' * 40}"
    assert "data/ is the hub's default: sample/0.jsonl.zst" in capsys.readouterr().err

    commit(server, "b", WEB | {"README.md": b"Another card."})
    whole = prepared("hf://datasets/me/web", **{"data.text_column": "body"})
    assert (whole.manifest.origin, whole.manifest.rows) == (head.manifest.origin, {"train": 120})
    server.refusal = 500
    assert prepared(whole.manifest.origin, **{"data.text_column": "body"}).folder == whole.folder


@pytest.mark.usefixtures("use_endpoint")
def test_a_branch_that_moved_is_read_anew_and_begun_runs_are_told_their_commit(server, tmp_path):
    def reproduce(out, address="hf://datasets/me/web", code=0):
        data = ["--only", "dataset=mine", "--data", f"mine={address}"]
        return yuriibench(
            "reproduce", *data, *tiny_options(teleport="off"), "--out", tmp_path / out, code=code
        )

    commit(server, "b", {"train.txt": b"old " * 99, "val.txt": b"other " * 99})
    reproduce("out")
    commit(server, "c", {"train.txt": b"new " * 99, "val.txt": b"other " * 99})
    began = f"hf://datasets/me/web@{'b' * 40}"
    assert f"pass --data mine={began}." in reproduce("out", code=2).err
    assert len(server.fetched) == 2
    assert "0 to train" in reproduce("out", began).err
    assert Bytes().decode(prepared("hf://datasets/me/web").tokens("train").tolist()).startswith("new new")


@pytest.mark.usefixtures("use_endpoint")
def test_without_the_hub_an_address_stands_for_its_last_commit(monkeypatch, capsys):
    first = prepared("hf://datasets/me/web/sample")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prepared("hf://datasets/me/web/sample").folder == first.folder
    assert (
        f"(HF_HUB_OFFLINE is set). hf://datasets/me/web@{'a' * 40}/sample is used" in capsys.readouterr().err
    )


@pytest.mark.usefixtures("use_endpoint")
def test_a_rate_limit_is_waited_out_at_every_request(server, waits, client_log):
    server.limited = set()
    assert prepared("hf://datasets/me/web/sample").manifest.rows == {"train": 120}
    assert waits == [42] * 5  # The revision, the listing and three files.
    assert "Rate limited. Waiting 42" in client_log.getvalue()


@pytest.mark.usefixtures("use_endpoint")
def test_a_firewall_before_the_large_files_ends_the_download_with_its_cause(server, monkeypatch, client_log):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        server.storage = f"http://127.0.0.1:{mute.getsockname()[1]}"
        with pytest.raises(InputError, match=r"it does not answer.*--data tinystories=PATH"):
            Corpus.locate("tinystories", BYTES).fetched()
    assert not list(hub.folder_of(STORIES).glob("data/*"))


@pytest.mark.parametrize(
    ("endpoint", "proxy"),
    [
        ("http://me:FAKE@HUB", ""),
        ("http://me:FAKE with@FAKE@HUB", ""),
        ("https://me:FAKE@HUB", ""),
        ("http://me:FAKE/x@HUB", ""),
        ("https://HUB", "http://me:FAKE@HUB"),
        ("https://HUB", "http://me:FAKE/x@HUB"),
        ("https://HUB", "socks://FAKE@HUB"),
    ],
)
def test_no_password_is_printed(endpoint, proxy, server, use_endpoint, monkeypatch, client_log, tmp_path):
    server.refusal = 503
    endpoint, proxy = (url.replace("HUB", f"127.0.0.1:{server.server_port}") for url in (endpoint, proxy))
    monkeypatch.setenv("HTTPS_PROXY", proxy)
    use_endpoint(endpoint)
    for options in (STORIES_IN_BYTES, ["--set", "data.tokenizer=gpt2"]):  # A listing, and a file.
        refusal = yuriibench("prepare", *options, code=2).err
        assert "cannot download" in refusal
        assert "FAKE" not in refusal + client_log.getvalue()


@pytest.mark.parametrize(
    "address",
    ["https://me:FAKE@127.0.0.1/a.txt", "git+ssh://FAKE@127.0.0.1/a", "hf://datasets/me/web/a?token=FAKE"],
)
def test_an_address_with_a_secret_is_refused_without_it(address):
    refusal = yuriibench("plan", "--only", "dataset=mine", "--data", f"mine={address}", code=2).err
    assert "is neither a local path nor a hub data set" in refusal
    assert "FAKE" not in refusal


@pytest.mark.usefixtures("use_endpoint")
def test_overlapping_samples_are_not_taken_for_one_corpus(server):
    sizes = ("10BT", "100BT", "350BT")
    commit(server, "b", {f"sample/{size}/0.jsonl": jsonl(numbered(size)).encode() for size in sizes})
    for address in ("hf://datasets/me/web", "hf://datasets/me/web/sample"):
        with pytest.raises(InputError, match=r"may overlap.*: /sample/100BT, /sample/10BT, /sample/350BT$"):
            prepared(address)
    assert not server.fetched
    assert prepared("hf://datasets/me/web/sample/10BT").manifest.rows == {"train": 40}
    assert prepared("hf://datasets/me/web/sample/*").manifest.rows == {"train": 120}


@pytest.mark.usefixtures("use_endpoint")
def test_folders_of_shards_and_of_splits_are_one_corpus(server):
    names = ("data/2023/a.jsonl", "data/2024/a.jsonl", "validation/1/a.jsonl", "validation/2/a.jsonl")
    commit(server, "b", {name: jsonl(numbered(name)).encode() for name in names})
    assert prepared("hf://datasets/me/web").manifest.rows == {"train": 80, "validation": 80}


@pytest.mark.usefixtures("use_endpoint")
def test_the_papers_data_keeps_its_split_whatever_its_duplicates(server, monkeypatch):
    monkeypatch.setitem(HUB_DATASETS, "tinystories", replace(STORIES, rows={"train": 4, "validation": 1}))
    _, second, validation = SHARDS
    server.repositories[STORIES.repository, STORIES.revision] = FILES | {validation: FILES[second]}
    for source in (None, hub.folder_of(STORIES) / "data"):
        assert prepare(Corpus.locate("tinystories", BYTES, source).fetched()).overlap.share == 1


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
        ("hf://datasets/me/wiki", "End the address in one of them.*: /de, /en"),
        ("hf://datasets/me/odd", "would be written outside our cache"),
    ],
)
@pytest.mark.usefixtures("use_endpoint")
def test_a_wrong_address_is_explained(address, cause, server):
    server.repositories["me/wiki", "c" * 40] = {"en/train.txt": b"a", "de/train.txt": b"b"}
    server.repositories["me/odd", "d" * 40] = {"a/../../../b.txt": b"a"}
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
        ("https://HUB", "http://MUTE", "the proxy that HTTPS_PROXY"),
        ("http://HUB", "", "HTTP 403, permission is denied"),
    ],
)
def test_the_cause_of_a_failed_download_is_named(endpoint, proxy, cause, server, use_endpoint, monkeypatch):
    server.refusal = 403
    with socket.create_server(("127.0.0.1", 0)) as mute:
        ports = {"MUTE": mute.getsockname()[1], "HUB": server.server_port}
        if "MUTE" in endpoint + proxy:
            monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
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
