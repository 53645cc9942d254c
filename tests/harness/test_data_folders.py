"""Every file in a folder is used or named, and a run keeps the token files that it began on."""

import os
from pathlib import Path

import pytest

from harness.commands.prepare import prepare
from harness.data.corpus import Corpus
from harness.data.documents import MANY_FILES
from harness.data.preparation import is_held_out
from harness.data.sources import sort_files
from harness.data.tokens import TokenFiles
from harness.errors import InputError
from harness.launch.inputs import Inputs
from harness.runs.folder import Attempt
from harness.runs.output import Output
from harness.spec import DataSettings
from harness.storage import digest_of, read_json, write_json
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import Selection
from tests.harness.test_sources import BYTES, arrow, jsonl, tar, tokens_of
from tests.tiny import TINY

PAGES = [f"Page {number}.\n" + "A line of it.\n" * 700 + "The end." for number in range(60)]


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
        ("a.jsonl", "a.tar.gz", "another format"),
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
    write(repository, {"refs/main": "2"})
    assert tokens_of(repository)["train"] == [*b"new", 256]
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
    source = write(tmp_path / "text", {"a.jsonl": jsonl(["x" * 99] * 60), "notes.md": "", "\x1b[2J.pdf": ""})
    for _ in ("tokenising", "from the cache"):
        prepare(grid_of(source), tmp_path / "out", download_only=False, workers=1)
        printed = capsys.readouterr()
        train, validation = (line.split() for line in printed.out.splitlines()[-2:])
        assert train == ["train", "57", "5,700", "a.jsonl"]
        assert validation[:6] == ["validation", "3", "300", "5%", "held", "out"]
        assert r"can be read: \x1b[2J.pdf, notes.md" in printed.err


def test_runs_keep_the_token_files_that_the_first_release_made(tmp_path, capsys):
    source = write(tmp_path / "text", {"a.txt": "\n".join(PAGES)})
    grid, output = grid_of(source), Output(tmp_path / "out")
    [planned] = grid.expand().planned_runs
    # We make token files of other text, and store them as the first release would have for this source.
    misread = Inputs(grid_of(write(tmp_path / "other", {"a.jsonl": jsonl(PAGES)})).data)
    misread.prepare([planned])
    old = misread.of(planned).folder
    manifest = read_json(old / "manifest.json") | {"origin": str(source)}
    del manifest["files"]
    write_json(old / "manifest.json", manifest)
    output.add([planned])
    output.run(planned).write_attempts([Attempt("local", "code", data_digest=TokenFiles(old).digest)])

    write(source, {"train-or-test.txt": "Today this source is even refused."})
    os.utime(source / "train-or-test.txt", (1, 1))
    inputs = Inputs(grid.data, output)
    assert inputs.fetch([planned]) == []
    inputs.check([planned], output)
    assert inputs.of(planned).folder == old
    assert "keep the token files that an earlier release made" in capsys.readouterr().err

    (source / "train-or-test.txt").unlink()
    assert Inputs(grid.data, Output(tmp_path / "new")).of(planned).folder != old
    os.utime(source / "a.txt", (2**32, 2**32))
    edited = Inputs(grid.data, output)
    edited.prepare([planned])
    with pytest.raises(InputError, match=r"began on other tokens.* pass --data mine=") as refusal:
        edited.check([planned], output)
    advised = Inputs(grid_of(Path(str(refusal.value).rpartition("mine=")[2])).data, output)
    assert advised.fetch([planned]) == []
    advised.check([planned], output)
    assert TokenFiles(advised.of(planned).folder).digest == TokenFiles(old).digest


def test_only_the_formats_whose_reading_changed_get_new_token_folders(tmp_path):
    def first_releases_key(path):
        files = [[str(path), path.stat().st_size, path.stat().st_mtime_ns]]
        recipe = {"tokenizer": "bytes", "documents": None, "validation_share": 0.05, "split_seed": 0}
        return digest_of([{"train": files}, recipe])

    for name, is_kept in (("a.jsonl", True), ("a.parquet", True), ("a.txt", False), ("a.bin", False)):
        path = write(tmp_path, {name: ""}) / name
        assert Corpus.locate("mine", BYTES, path).folder.name.endswith(first_releases_key(path)) == is_kept
