"""Every file in a folder is used or named, and a run keeps the token files that it began on."""

import subprocess
from pathlib import Path

import pytest

from harness.cli.plan import prepare
from harness.data.corpus import Corpus
from harness.data.documents import MANY_FILES
from harness.data.preparation import is_held_out
from harness.data.sources import sort_files
from harness.data.tokens import TokenFiles
from harness.errors import InputError
from harness.launch.inputs import Inputs
from harness.runs.output import Output
from harness.runs.records import Attempt
from harness.spec import DataSettings
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import Selection
from harness.terminal import begin_command
from tests.harness.test_preparation import edit_in_secret
from tests.harness.test_sources import BYTES, arrow, jsonl, plain, tar, tokens_of
from tests.in_process import yuriibench
from tests.releases import RELEASE_COMMAND
from tests.tiny import TINY, tiny_options

PAGES = ["\n".join(f"Line {line} of {page}." for line in range(700)) for page in range(60)]


@pytest.fixture(autouse=True)
def _away_from_the_checkouts_results(tmp_path, monkeypatch):
    """A command without --out reads results/quick, which `make reproduce` may have left in the working folder."""
    monkeypatch.chdir(tmp_path)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def sorted_out(folder, names, dataset="mine", recipe=BYTES):
    """The names in each split, and the notices."""
    files = Corpus.locate(dataset, recipe, write(folder, dict.fromkeys(names, "a"))).files
    return {split: files.listed(paths) for split, paths in files.splits.items()}, "\n".join(files.notices())


def grid_of(source, **settings):
    only = {"dataset": ["mine"], "rule": ["gd-euler"], "teleport": ["off"]}
    return Grid(load_suite("quick"), Selection(only, TINY | settings, data={"mine": source}))


@pytest.mark.parametrize("form", ["files", "archive"])
def test_a_file_for_each_document_gives_the_tokens_of_json_lines(form, tmp_path):
    pages = {f"{number}-page.txt": f"{page}\n".encode() for number, page in enumerate(PAGES)}
    source = write(tmp_path / "pages", pages if form == "files" else {"pages.tar": tar(pages)})
    expected = tokens_of(write(tmp_path, {"pages.jsonl": jsonl(PAGES)}) / "pages.jsonl")
    assert expected["validation"]
    assert tokens_of(source) == expected


def test_a_few_long_texts_are_still_held_out_by_passage(tmp_path):
    tokens = tokens_of(write(tmp_path, {f"{n}.txt": "\n".join(PAGES[n::2]) for n in (0, 1)}))
    assert 0.01 < len(tokens["validation"]) / len(tokens["train"]) < 0.12
    assert any(is_held_out(index, BYTES) for index in range(MANY_FILES))


@pytest.mark.parametrize(
    ("beside", "name", "reason"),
    [
        ("a.txt", "license_notes.txt", "a description of data"),
        ("a.txt", "my-test-corpus.txt", "has the word test"),
        ("a.txt", "b.txt.lz4", "no ending of a format"),
        ("a.txt", ".b.txt", "hidden"),
        ("a.jsonl", "a.jsonl.zst", "decompressed copy"),
        ("train.jsonl", "embeddings.npy", "another format"),
        ("train.jsonl", "val_labels.npy", "another format"),
        ("train.bin", "input.txt", "token files beside it"),
        ("a-train.arrow", "cache-0f3a.arrow", "derived"),
    ],
)
def test_a_file_that_is_left_out_is_named(beside, name, reason, tmp_path):
    splits, notices = sorted_out(tmp_path, [beside, name])
    assert splits == {"train": beside}
    assert reason in notices
    assert notices.endswith(f": {name}")


def test_a_word_in_a_name_decides_a_split_only_with_a_notice(tmp_path):
    splits, notices = sorted_out(tmp_path / "a", ["animals.txt", "dev-diary.txt"])
    assert splits["validation"] == "dev-diary.txt"
    assert notices == "taken for validation data, because of a word in the name: dev-diary.txt"
    assert sorted_out(tmp_path / "b", ["wiki.train.txt", "wiki.valid.txt"])[1] == ""
    assert sorted_out(tmp_path / "d", ["news/a.txt", "dev-blog/b.txt"])[1].endswith("name: dev-blog/b.txt")
    assert sorted_out(tmp_path / "e", ["wiki_train/a.txt", "wiki_val/b.txt"])[1] == ""
    with pytest.raises(InputError, match=r"train-ride\.txt fits both train and validation"):
        sorted_out(tmp_path / "c", ["train/a.txt", "val/train-ride.txt"])


def test_among_many_documents_a_title_decides_nothing(tmp_path):
    titles = ["blood-test.txt", "dev-diary.txt", "license-to-kill.txt", "train-or-test.txt"]
    names = [f"wiki_{number}.txt" for number in range(MANY_FILES)]
    splits, notices = sorted_out(tmp_path, [*titles, *names, "wiki_valid.txt", "README.txt", "test.txt"])
    assert splits == {"train": ", ".join([*titles, *names]), "validation": "wiki_valid.txt"}
    assert all(name in notices for name in [*titles, "README.txt", " test.txt"])


def test_shards_may_differ_in_compression_and_a_gap_is_told(tmp_path):
    names = ["train-00000-of-00004.jsonl", "train-00001-of-00004.jsonl.zst"]
    splits, notices = sorted_out(tmp_path, names)
    assert splits == {"train": ", ".join(names)}
    assert "2 more train shard(s)" in notices


def test_shards_that_were_decompressed_into_another_folder_are_not_read_twice(tmp_path):
    with pytest.raises(InputError, match="two formats"):
        sorted_out(tmp_path, ["download/part-0.jsonl.zst", "plain/part-0.jsonl"])


def test_a_saved_data_set_on_the_hub_gives_its_arrow_files(tmp_path):
    files = [tmp_path / "train" / name for name in ("data-0.arrow", "dataset_info.json", "state.json")]
    assert sort_files(tmp_path, files).splits == {"train": files[:1]}


def test_an_empty_shard_is_named(tmp_path):
    write(tmp_path, {"0.jsonl": jsonl(["a"]), "1.jsonl": ""})
    assert Corpus.locate("mine", BYTES, tmp_path).files.notices() == ["empty: 1.jsonl"]


def test_the_hubs_cache_is_read_at_one_revision_and_through_its_links(tmp_path):
    repository = write(
        tmp_path / "datasets--me--tales", {"blobs/a1": jsonl(["old"]), "blobs/b2": jsonl(["new"])}
    )
    for revision, blob in (("1", "a1"), ("2", "b2")):
        (repository / "snapshots" / revision).mkdir(parents=True)
        (repository / "snapshots" / revision / "a.jsonl").symlink_to(f"../../blobs/{blob}")
    with pytest.raises(InputError, match=r"2 data sets or revisions\. Point to one: .*snapshots/1"):
        tokens_of(repository)
    assert tokens_of(repository / "snapshots/2")["train"] == [*b"new", 256]
    assert tokens_of(repository / "snapshots/1/a.jsonl")["train"] == [*b"old", 256]


def test_the_cache_of_datasets_is_read_at_one_configuration(tmp_path):
    for name in ("raw", "clean"):
        write(tmp_path / name / "0.0.0/ab12", {"tales-train.arrow": arrow([name]), "dataset_info.json": "{}"})
    assert tokens_of(tmp_path / "raw")["train"] == [*b"raw", 256]
    with pytest.raises(InputError, match="2 data sets or revisions"):
        tokens_of(tmp_path)


def test_a_clone_of_tinystories_gives_only_its_parquet_files(tmp_path):
    names = ["data/train-0.parquet", "data/validation-0.parquet", "TinyStoriesV2-GPT4-train.txt"]
    splits, notices = sorted_out(tmp_path, names, "tinystories")
    assert splits == {"train": names[0], "validation": names[1]}
    assert notices.endswith(names[2])


def test_held_out_validation_leaves_the_sources_split_unread(tmp_path):
    write(tmp_path, {"train.jsonl": jsonl(PAGES), "validation.jsonl": "not even JSON"})
    held_out = tokens_of(tmp_path, DataSettings(tokenizer="bytes", validation="held-out"))
    assert held_out == tokens_of(tmp_path / "train.jsonl")


def test_prepare_prints_each_splits_files_documents_and_tokens(tmp_path, capsys):
    text = jsonl(f"{number:x>99}" for number in range(60))
    source = write(
        tmp_path / "text",
        {"a.jsonl": text, "notes.md": "", "\x1b[2J.pdf": ""},
    )
    for _ in ("tokenising", "from the cache"):
        prepare(
            only=["dataset=mine"],
            settings=["model.context=16"],
            data=[f"mine={source}"],
            out=tmp_path / "out",
        )
        printed = capsys.readouterr()
        train, validation = (line.split() for line in printed.out.splitlines()[-2:])
        assert "0 validation document(s), or 0.0% of" in printed.out
        assert train == ["train", "57", "5,700", "a.jsonl"]
        assert validation[:6] == ["validation", "3", "300", "5%", "held", "out"]
        assert r"can be read: \x1b[2J.pdf, notes.md" in printed.err
        begin_command()


def mine(source, *more):
    return ["--only", "dataset=mine", "--data", f"mine={source}", *tiny_options(teleport="off"), *more]


@pytest.mark.parametrize("ending", [".jsonl", ".txt"])
def test_a_shard_beside_its_copy_is_refused_each_time(ending, tmp_path):
    content = jsonl(PAGES) if ending == ".jsonl" else "\n".join(PAGES)
    source = write(tmp_path / "text", {f"part{ending}": content, f"part (1){ending}": content})
    for command in ("prepare", "reproduce"):
        refusal = yuriibench(command, *mine(source, "--out", tmp_path / "out"), code=2).err
        assert "are training documents too" in refusal
    assert not (tmp_path / "out").exists()


def test_a_few_duplicates_are_told(tmp_path):
    source = write(tmp_path / "text", {"train.jsonl": jsonl(PAGES[:41]), "val.jsonl": jsonl(PAGES[40:])})
    told = yuriibench("reproduce", *mine(source, "--out", tmp_path / "out")).err
    assert "mine: 1 validation document(s), or 5.0% of the validation text, are training" in told


def test_epochs_are_estimated_and_then_exact_and_a_small_corpus_is_told(tmp_path):
    source = write(tmp_path / "text", {"train.jsonl": jsonl(["a" * 127] * 3), "val.jsonl": jsonl(["b" * 99])})
    options = mine(source, "--out", tmp_path / "out")  # The run trains on 12 × 8 × 16 tokens.

    estimate = yuriibench("plan", *options, "--json")
    [run] = estimate.json["runs"]
    assert (run["epochs"], run["epochs_estimated"]) == (pytest.approx(4, rel=0.2), True)
    assert "has an estimated" in estimate.err
    assert "about 3." in yuriibench("plan", *options).out
    [head] = yuriibench("plan", *options, "--set", "data.documents=1", "--json").json["runs"]
    assert head["epochs"] == pytest.approx(12, rel=0.05)

    for command in ("reproduce", "plan"):
        told = yuriibench(command, *options).err
        assert "mine has 384 training tokens, so runs make up to 4.00 passes" in told
        assert "mine has 100 validation tokens, which is fewer than the 256 that eval.tokens asks for" in told
    [run] = yuriibench("plan", *options, "--json").json["runs"]
    assert (run["epochs"], run["epochs_estimated"]) == (4, False)
    assert yuriibench("plan").err == ""


def test_the_papers_runs_get_their_epochs_before_any_download():
    runs = yuriibench("plan", "paper", "--only", "dataset=tinystories", "--json").json["runs"]
    assert runs[0]["epochs"] == pytest.approx(runs[0]["tokens"] / 473_992_236, rel=0.01)


@pytest.mark.parametrize("change", ["edit", "removal", "chmod"])
def test_runs_keep_a_releases_token_files_until_their_source_changes(change, release, tmp_path, monkeypatch):
    monkeypatch.setenv("YURIIBENCH_CACHE", str(tmp_path / "cache"))
    # The releases left out the empty document, and accepted the copy.
    text = plain(["", *PAGES[:30]])
    source, out = (
        write(tmp_path / "text", {"a.txt": text, "b.txt": text, "c.txt": plain(PAGES[30:])}),
        tmp_path / "out",
    )
    options = [str(word) for word in mine(source, "--out", out)]
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(release.snapshot))
        subprocess.run([*RELEASE_COMMAND, "prepare", *options[:-2]], check=True, capture_output=True)
    [old] = map(TokenFiles, tmp_path.glob("cache/tokens/*"))
    [planned] = grid_of(source).expand().planned_runs
    output = Output(out)
    output.add([planned])
    output.run(planned).write_attempts([Attempt("local", "code", data_digest=old.digest)])

    def folder_for(given):
        inputs = Inputs(grid_of(given).data, output)
        inputs.prepare([planned])
        inputs.check([planned], output)
        return inputs.of(planned).folder

    assert folder_for(source) == old.folder
    assert "training documents too" in yuriibench("prepare", *options[:-1], tmp_path / "new", code=2).err
    if change == "edit":
        edit_in_secret(source / "b.txt", b"Line", b"Verb")
    elif change == "removal":
        (source / "b.txt").unlink()
    else:
        (source / "b.txt").chmod(0o400)
    with pytest.raises(
        InputError, match=r"(began on other tokens|training documents too).* pass --data mine="
    ) as refusal:
        folder_for(source)
    assert folder_for(Path(str(refusal.value).rpartition("mine=")[2])) == old.folder
