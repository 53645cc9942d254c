import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from harness import storage
from harness.data import preparation, tokenizers, tokens
from harness.data.corpus import Corpus
from harness.data.preparation import is_held_out, prepare
from harness.data.tokenizers import load_tokenizer
from harness.errors import InputError
from harness.spec import DataSettings
from tests.harness.test_sources import jsonl, plain
from tests.tiny import ROOT


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "BATCH_CHARACTERS", 2000)
    rows = (json.dumps({"text": f"Document {number}. " * (number % 7)}) for number in range(1000))
    (tmp_path / "all.jsonl").write_text("\n".join(rows))
    return Corpus.locate("mine", DataSettings(tokenizer="bytes"), tmp_path / "all.jsonl")


def elsewhere(corpus, name):
    return replace(corpus, folder=corpus.folder.with_name(corpus.folder.name + name))


def test_the_bytes_do_not_depend_on_the_workers(corpus):
    assert prepare(corpus, workers=1).digest == prepare(elsewhere(corpus, "b"), workers=5).digest


def test_a_killed_preparation_resumes_to_the_same_bytes(corpus, monkeypatch):
    monkeypatch.setattr(preparation, "SAVE_SECONDS", 0)

    def die(progress):
        if progress.documents > 500:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(corpus, 2, die)
    assert not corpus.ready
    with (corpus.folder / "train.bin").open("ab") as file:
        file.write(b"written after the last save")
    seen = []
    resumed = prepare(corpus, 3, lambda progress: seen.append(progress.documents))
    assert seen[0] > 500
    assert resumed.digest == prepare(elsewhere(corpus, "b")).digest
    assert resumed.manifest.rows == {"train": 1000}


def test_of_concurrent_preparers_only_one_works(corpus):
    def worked(_):
        saves = []
        return prepare(corpus, 1, saves.append).digest, bool(saves)

    digests, did_work = zip(*ThreadPoolExecutor(3).map(worked, range(3)), strict=True)
    assert len(set(digests)) == 1
    assert sum(did_work) == 1


def test_the_free_disk_is_checked_first(corpus, monkeypatch):
    monkeypatch.setattr(storage.shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 10**9, 1000))
    with pytest.raises(InputError, match=r"tokenising mine needs about .* 1 kB is free"):
        prepare(corpus)
    assert not (corpus.folder / "train.bin").exists()


def test_a_twentieth_is_held_out_by_a_seeded_hash():
    held = [{i for i in range(20_000) if is_held_out(i, DataSettings(split_seed=seed))} for seed in (0, 1)]
    assert len(held[0]) == pytest.approx(1000, abs=100)
    assert len(held[0] & held[1]) < 100


def edit_in_secret(path, old, new):
    """Keeps the file's size and modification time, as `cp -p` of another version may."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock is coarse.
        path.write_bytes(path.read_bytes().replace(old, new))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_edited_source_gets_new_token_files(corpus):
    [source] = corpus.splits["train"]
    first = prepare(corpus)
    assert Corpus.locate("mine", corpus.data_settings, source).ready
    edit_in_secret(source, b"Document", b"Monument")
    assert prepare(Corpus.locate("mine", corpus.data_settings, source)).digest != first.digest


def test_two_versions_of_a_source_are_never_mixed(corpus, monkeypatch):
    monkeypatch.setattr(preparation, "SAVE_SECONDS", 0)
    [source] = corpus.splits["train"]

    def edit(progress):
        if progress.documents == 1000:
            edit_in_secret(source, b"Document", b"Monument")

    with pytest.raises(InputError, match="changed while it was tokenised"):
        prepare(corpus, 1, edit)
    assert prepare(corpus).digest == prepare(elsewhere(corpus, "b")).digest


@pytest.mark.parametrize("always_hashed", [0, 10**9])
def test_a_changed_token_file_is_noticed_and_a_copied_one_accepted(corpus, always_hashed, monkeypatch):
    monkeypatch.setattr(tokens, "ALWAYS_HASHED_BYTES", always_hashed)
    files = prepare(corpus)
    os.utime(files.folder / "train.bin", (1, 1))
    files.verify()
    edit_in_secret(files.folder / "train.bin", b"D", b"M")
    with pytest.raises(InputError, match=r"train\.bin has changed"):
        files.verify()


@pytest.mark.parametrize("sample", ["format-1", None])
def test_a_manifest_keeps_its_format_and_fields_when_new_times_are_recorded(sample, corpus, tmp_path):
    folder = ROOT / "tests/harness/stored" / sample / "tokens" if sample else prepare(corpus).folder
    copy = shutil.copytree(folder, tmp_path / "copy")
    tokens.TokenFiles(copy).verify()
    before, after = (json.loads((place / "manifest.json").read_text()) for place in (folder, copy))
    assert after["splits"]["train"]["changed"] == (copy / "train.bin").stat().st_ctime_ns
    assert after["format"] == (1 if sample else storage.FORMAT)
    assert after | {"splits": None} == before | {"splits": None}


def test_a_manifest_that_lacks_a_field_is_named_as_damaged(corpus):
    storage.write_json(prepare(corpus).folder / "manifest.json", {"origin": "text"})
    with pytest.raises(storage.Damaged, match=r"manifest\.json is damaged: delete"):
        prepare(corpus)


def test_making_token_files_again_spares_a_users_link_to_the_old_ones(corpus, tmp_path):
    folder = prepare(corpus).folder
    (tmp_path / "kept.bin").hardlink_to(folder / "train.bin")
    (folder / "manifest.json").unlink()
    prepare(corpus)
    assert not (tmp_path / "kept.bin").samefile(folder / "train.bin")


@pytest.mark.parametrize("in_memory", [7, 10**6])
def test_validation_documents_that_are_trained_on_are_counted(in_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "HASHES_IN_MEMORY", in_memory)
    texts = [f"Text {number:03}" for number in range(200)]
    (tmp_path / "train.jsonl").write_text(jsonl(["", *texts[:104], texts[103]]))
    (tmp_path / "val.txt").write_text(plain(["", *texts[100:199], texts[100]]))
    overlap = prepare(Corpus.locate("mine", DataSettings(tokenizer="bytes"), tmp_path)).overlap
    assert (overlap.documents, overlap.share) == (5, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "counts"), [("tinystories", [502_585, 194_770]), ("openwebtext", [1_054_999])]
)
def test_real_excerpts_have_their_known_token_counts(name, counts, shared):
    files = prepare(Corpus.locate(name, DataSettings(), shared / "data" / name).fetched(), workers=2)
    found = [files.count("train"), files.count("validation")]
    assert counts in (found, [sum(found)])
    assert not files.complete


def test_the_installed_tiktoken_reads_gpt2s_files_from_a_disk(tmp_path, monkeypatch):
    """It needs no network, so `make test-lowest` runs it. The files have GPT-2's form, with only two merges."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    pieces = [*map(chr, printable), *map(chr, range(256, 512 - len(printable))), "Ġt", "he"]
    (tmp_path / "merges.txt").write_text("#version: 0.2\nĠ t\nh e\n", "utf-8")
    (tmp_path / "vocab.json").write_text(json.dumps({piece: rank for rank, piece in enumerate(pieces)}))
    for name in tokenizers.GPT2_FILES:
        monkeypatch.setitem(tokenizers.GPT2_FILES, name, storage.file_digest(tmp_path / name))
    assert load_tokenizer("gpt2-259", tmp_path).encode("a the").tolist() == [64, 256, 257]


@pytest.mark.slow
def test_the_cut_down_bpe_keeps_the_first_ranks_and_loses_no_text():
    whole, cut, text = (
        load_tokenizer("gpt2"),
        load_tokenizer("gpt2-1000"),
        "Hello world, the Zoë <|endoftext|>",
    )
    assert whole.encode("Hello world").tolist() == [15496, 995]
    assert cut.encode(" the").tolist() == whole.encode(" the").tolist() == [262]
    assert cut.encode(text).max() < cut.end_of_text == 999
    assert cut.decode(cut.encode(text).tolist()) == text


@pytest.mark.slow
def test_nanogpts_files_keep_their_tokens_or_are_tokenised_anew(tmp_path):
    stored = np.array([15496, 995, 50256] * 3, "<u2")
    stored.tofile(tmp_path / "train.bin")
    np.array([15496, 50256] * 3, "<u2").tofile(tmp_path / "val.bin")
    (tmp_path / "input.txt").write_text("the text that they were made of")
    kept, anew = (
        prepare(Corpus.locate("mine", DataSettings(tokenizer=t), tmp_path).fetched())
        for t in ("gpt2", "bytes")
    )
    assert kept.tokens("train").tolist() == stored.tolist()
    assert anew.tokens("validation").tolist() == [*b"Hello", 256] * 3


def test_the_embedded_corpus_is_tokenised_and_read_without_the_heavy_packages():
    script = """
import sys
sys.modules.update(dict.fromkeys(["datasets", "pyarrow", "huggingface_hub", "psutil", "submitit"]))
from harness.data.tokens import TrainingBatches
from harness.data.corpus import Corpus
from harness.data.preparation import prepare
from harness.spec import DataSettings
files = prepare(Corpus.locate("sotu", DataSettings(tokenizer="bytes", documents=2)).fetched())
print(TrainingBatches(files.tokens("train"), context=8, batch_size=2, seed=0)(1).shape)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(2, 9)\n"
