"""Text as people have it gives the same tokens; what cannot be read gets its file, line and cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from harness.data import documents
from harness.data.corpus import Corpus
from harness.data.preparation import check_readable, prepare
from harness.errors import InputError
from harness.spec import DataSettings

TEXTS = {
    "train": ['She said, "no; never".\n\nThen she left.', "", "Zoë paid 3 €, or so"],
    "validation": ["", "A last\ttale.", ""],
}
BYTES = DataSettings(tokenizer="bytes")


def tokens_of(path, recipe=BYTES):
    corpus = Corpus.locate("mine", recipe, path)
    check_readable(corpus)
    files = prepare(corpus.fetched())
    return {split: np.fromfile(files.folder / f"{split}.bin", "<u2").tolist() for split in TEXTS}


def jsonl(texts, key="text"):
    return "".join(json.dumps({"id": 1, key: text}, ensure_ascii=False) + "\n" for text in texts)


def table(texts, header=("id", "text"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", **dialect).writerows(
        [header, *([1, text][-len(header) :] for text in texts)]
    )
    return buffer.getvalue()


def plain(texts):
    return "".join(f"{text}\n<|endoftext|>\n" for text in texts)


def as_windows_saves(text):
    return b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def arrow(texts, new_writer=pa.ipc.new_stream):
    rows, sink = pa.table({"text": texts}), io.BytesIO()
    with new_writer(sink, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=2)
    return sink.getvalue()


def tar(members):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return sink.getvalue()


def pages(texts):
    return tar({f"{number}.txt": text.encode() for number, text in enumerate(texts)})


def openwebtext(texts):
    parts = enumerate((texts[:1], texts[1:]))
    return tar({f"openwebtext/urlsf_subset00-{n}_data.xz": lzma.compress(pages(part)) for n, part in parts})


def tinystories(texts):
    return json.dumps([{"story": text, "instruction": {}, "summary": "A day."} for text in texts]).encode()


FORMS = {
    "jsonl": (".jsonl", lambda texts: jsonl(texts).encode()),
    "jsonl from Windows": (".JSONL", lambda texts: as_windows_saves(jsonl(texts, "Text"))),
    "jsonl with blank lines": (".jsonl", lambda texts: ("\n" + jsonl(texts).replace("\n", "\n \n")).encode()),
    "jsonl in UTF-16": (".jsonl", lambda texts: jsonl(texts).encode("utf-16")),
    "gzip": (".jsonl.gz", lambda texts: gzip.compress(jsonl(texts).encode())),
    "bzip2": (".csv.bz2", lambda texts: bz2.compress(table(texts).encode("utf-16"))),
    "xz": (".txt.xz", lambda texts: lzma.compress(plain(texts).encode())),
    "zstd in frames": (".jsonl.zst", lambda texts: b"".join(zstd(jsonl([text]).encode()) for text in texts)),
    "big-endian UTF-16": (".txt", lambda texts: f"\ufeff{plain(texts)}".encode("utf-16-be")),
    "TinyStories' shards": (".json", tinystories),
    "Arrow stream": (".arrow", arrow),
    "Arrow file": (".arrow", lambda texts: arrow(texts, pa.ipc.new_file)),
    "archive": (".tgz", lambda texts: gzip.compress(pages(texts))),
    "OpenWebText's archive": (".tar.xz", lambda texts: lzma.compress(openwebtext(texts))),
    "OpenWebText's inner archive": ("_data.xz", lambda texts: lzma.compress(pages(texts))),
    "csv with bars": (".csv", lambda texts: table(texts, delimiter="|", quoting=csv.QUOTE_ALL).encode()),
    "csv with a bar in a name": (".csv", lambda texts: table(texts, ("label (0|1)", "text")).encode()),
    "JSON array": (".json", lambda texts: json.dumps([{"text": text} for text in texts], indent=2).encode()),
    "csv": (".csv", lambda texts: table(texts).encode()),
    "csv from Excel": (
        ".csv",
        lambda t: as_windows_saves(f"Stories;\n;\n{table(t, ('id', 'Text'), delimiter=';')};\n"),
    ),
    "csv of one column": (".csv", lambda texts: table(texts, ["text"], delimiter=";").encode()),
    "tsv": (".tsv", lambda texts: table(texts, delimiter="\t").encode()),
    "text": (".txt", lambda texts: plain(texts).encode()),
    "text from Windows": (
        ".txt",
        lambda texts: as_windows_saves(plain(texts).replace("\n<|", "\n\n<|") + "\n\n"),
    ),
    "parquet": (".parquet", lambda texts: pd.DataFrame({"Text": texts}).to_parquet()),
}
EXPECTED = {
    split: [token for text in texts for token in [*text.encode(), 256]] for split, texts in TEXTS.items()
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tokens(form, tmp_path):
    suffix, encode = FORMS[form]
    folder = tmp_path / "my [own] data"
    folder.mkdir()
    (folder / f"stories-train{suffix}").write_bytes(encode(TEXTS["train"]))
    (folder / f"stories-valid{suffix}").write_bytes(encode(TEXTS["validation"]))
    (folder / "README.txt").write_text("not data")
    (folder / f"test{suffix}").write_bytes(encode(["never read"]))
    assert tokens_of(folder) == EXPECTED


@pytest.mark.parametrize("start", ["", "<|endoftext|>"])
def test_a_separator_may_stand_between_documents_or_lead_each(start, tmp_path):
    (tmp_path / "train.txt").write_text(start + "<|endoftext|>".join(TEXTS["train"]))
    (tmp_path / "val.txt").write_text(plain(TEXTS["validation"]))
    assert tokens_of(tmp_path) == EXPECTED


SPACED = ["  An indented line,\n\tand a tab. ", "Spaces end it.  "]
ONLY_IN_CELLS = ["\nBlank lines around it.\n\n", "A\r\nB\rC", "\n", " "]


@pytest.mark.parametrize("header", [("text",), ("id", "text")])
def test_a_csv_file_keeps_all_the_white_space_that_json_lines_does(header, tmp_path):
    (tmp_path / "a.csv").write_bytes(table(SPACED + ONLY_IN_CELLS, header, quoting=csv.QUOTE_ALL).encode())
    assert [d.content for d in documents.split_documents([tmp_path / "a.csv"])] == SPACED + ONLY_IN_CELLS


@pytest.mark.parametrize("saved", [str.encode, lambda text: as_windows_saves(f" \n{text}\n\n")])
def test_a_text_file_loses_only_the_blank_lines_around_it(saved, tmp_path):
    for text in SPACED:
        (tmp_path / "a.txt").write_bytes(saved(text))
        assert [d.content for d in documents.split_documents([tmp_path / "a.txt"])] == [text]


def test_an_empty_text_file_is_an_empty_document(tmp_path):
    for split, texts in TEXTS.items():
        for number, text in enumerate(texts):
            (tmp_path / f"{split}-{number}.txt").write_text(text)
    assert tokens_of(tmp_path) == EXPECTED


def test_an_archive_may_hold_the_split_that_its_name_gives(tmp_path):
    for split, texts in TEXTS.items():
        members = {f"{split}/{number}.txt": text.encode() for number, text in enumerate(texts)}
        (tmp_path / f"{split}.tar").write_bytes(tar(members))
    assert tokens_of(tmp_path) == EXPECTED


def test_a_json_file_may_be_one_indented_record(tmp_path):
    for split, texts in TEXTS.items():
        for number, text in enumerate(texts):
            (tmp_path / f"{split}-{number}.json").write_text(json.dumps({"text": text}, indent=2))
    assert tokens_of(tmp_path) == EXPECTED


def test_a_saved_datasets_folder(tmp_path):
    from datasets import Dataset, DatasetDict

    DatasetDict({split: Dataset.from_dict({"text": texts}) for split, texts in TEXTS.items()}).save_to_disk(
        tmp_path
    )
    assert tokens_of(tmp_path) == EXPECTED


def test_shards_are_read_in_the_order_of_their_numbers(tmp_path):
    for folder in ("train", "val"):
        (tmp_path / folder).mkdir()
    for number, text in zip((2, 9, 10), TEXTS["train"], strict=True):
        (tmp_path / "train" / f"part-{number}.jsonl").write_text(jsonl([text]))
    (tmp_path / "val" / "0.jsonl").write_text(jsonl(TEXTS["validation"]))
    assert tokens_of(tmp_path) == EXPECTED


def test_text_without_separators_is_one_text_of_which_passages_are_held_out(tmp_path):
    text = "".join(f"Line number {number}.\n\n" for number in range(20_000)).strip()
    (tmp_path / "input.txt").write_bytes(as_windows_saves(f"\n{text}\n"))
    assert (
        "".join(document.content for document in documents.split_documents([tmp_path / "input.txt"])) == text
    )
    tokens = tokens_of(tmp_path / "input.txt")
    assert len(tokens["train"]) + len(tokens["validation"]) == len(text) + 1
    assert 0.01 < len(tokens["validation"]) / len(text) < 0.12


def test_nanogpts_token_files_are_read_as_they_are(tmp_path):
    stored = np.random.default_rng(0).integers(50_200, 50_257, 200_000).astype("<u2")
    stored[1000:150_000] = 7  # one long stretch without an end-of-text
    stored.tofile(tmp_path / "train.bin")
    read = [[*d.content, *[50_256] * d.closed] for d in documents.split_documents([tmp_path / "train.bin"])]
    assert [token for document in read for token in document] == stored.tolist()


def test_another_column_can_hold_the_text(tmp_path):
    (tmp_path / "train.csv").write_text(table(TEXTS["train"], ("text", "Body")))
    (tmp_path / "val.jsonl").write_text(jsonl(TEXTS["validation"], "body"))
    assert tokens_of(tmp_path, DataSettings(tokenizer="bytes", text_column="body")) == EXPECTED


def test_a_json_array_may_be_longer_than_a_document(tmp_path):
    texts = ["a" * (documents.LONGEST_DOCUMENT // 2)] * 2
    (tmp_path / "data00.json").write_bytes(tinystories(texts))
    assert [document.content for document in documents.split_documents([tmp_path / "data00.json"])] == texts


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:5e5e\nsize 248731904\n"
BAD = {
    **{
        f"LFS pointer as {ending}": (
            {f"0{ending}": b"a", f"1{ending}": POINTER},
            r"1\..* only a Git LFS pointer",
        )
        for ending in (".txt", ".jsonl.gz", ".parquet", ".bin", ".tar")
    },
    "one object": (
        {"a.json": json.dumps({"version": 2, "data": [{"text": "a"}]}, indent=1).encode()},
        r"no column is named `text`; it has version, data\. Each row, line or item of an array",
    ),
    "two delimiters in a header": (
        {"a.csv": b"id, old;text\n1;a\n"},
        "quotes around a name that holds a delimiter",
    ),
    "two CSV columns": ({"a.csv": b"text,text\na,b\n"}, r"line 1: several columns"),
    "cut zstd": ({"a.txt.zst": zstd(plain(TEXTS["train"]).encode())[:-9]}, r"a\.txt\.zst.*cannot be read"),
    "cut Arrow": ({"a.arrow": arrow(TEXTS["train"])[:-20]}, r"a\.arrow cannot be read"),
    "archive cut between files": ({"a.tar": pages(["a", "b"])[:1024]}, r"a\.tar cannot be read \(it is cut"),
    "archive cut in a file": ({"a.tar": pages(["a" * 900])[:1024]}, r"a\.tar cannot be read"),
    "other files in an archive": ({"a.tar": tar({"a.txt": b"a", "b.json": b""})}, r"b\.json: .*Unpack it"),
    "splits in an archive": ({"a.tar": tar({"test/a.txt": b"a"})}, r"test/a\.txt: .*of one split"),
    "splits by name in an archive": (
        {"a.tar": tar({"ptb.train.txt": b"a", "ptb.valid.txt": b"b"})},
        r"ptb\.valid\.txt: .*of one split",
    ),
    "hidden copies in an archive": (
        {"a.tar": tar({"a.txt": b"a", "._a.txt": b"\0", ".ipynb_checkpoints/a.txt": b"a"})},
        r"checkpoints/a\.txt: .*Unpack it",
    ),
    "an archive and its inner ones": (
        {"openwebtext.tar.xz": b"", "urlsf_subset00-0_data.xz": b""},
        r"two formats, openwebtext\.tar\.xz, urlsf",
    ),
    "shards and their concatenation": ({"train.jsonl": b"", "train-0.jsonl.gz": b""}, "two formats"),
    "Arrow with a zeroed end": (
        {"a.arrow": arrow(["a", "b"])[:-8] + bytes(400)},
        r"a\.arrow cannot be read",
    ),
    "two compressions": ({"a.txt.gz": b"", "a.txt.xz": b""}, r"two formats, a\.txt\.gz, a\.txt\.xz"),
    "empty": ({"a.jsonl": b"\n\n"}, r"a\.jsonl is empty"),
    "empty column": ({"a.csv": b"id,text\n1,\n2,\n"}, r"a\.csv is empty"),
    "NUL": ({"a.txt": "no mark".encode("utf-16-le")}, r"a\.txt, line 1: it holds a NUL byte"),
    "not JSON": ({"a.jsonl": b'{"text": "a"}\n\n{"text": "b\n'}, r"a\.jsonl, line 3: not JSON"),
    "Latin-1": ({"a.jsonl": b'{"text": "a"}\n{"text": "caf\xe9"}\n'}, r"a\.jsonl, line 2: this is not UTF-8"),
    "no column": ({"a.jsonl": b'{"story": "a"}\n'}, r"line 1: no column is named `text`; it has story"),
    "two columns": ({"a.jsonl": b'{"text": "a", "Text": "b"}\n'}, r"line 1: several columns"),
    "null": ({"a.jsonl": b'{"text": "a"}\n{"text": null}\n'}, r"line 2: the text is None"),
    "half a pair": ({"a.jsonl": b'{"text": "a"}\n{"text": "\\ud83d"}\n'}, r"line 2: cannot be tokenised"),
    "no header": ({"a.csv": b"once,upon\n"}, r"a\.csv, line 1: no header names a column `text`"),
    "unquoted": ({"a.csv": b"id,text\n1,a\n2,b, c\n"}, r"a\.csv, line 3: 3 cells under 2 names"),
    "open quote": ({"a.csv": b'text\na\n"b\nc\n'}, r"a\.csv, line 3: .*check its quotes"),
    "cut gzip": (
        {"a.jsonl.gz": gzip.compress(jsonl(TEXTS["train"]).encode())[:-20]},
        r"a\.jsonl\.gz cannot be read",
    ),
    "cut Parquet": ({"a.parquet": b"PAR1 and no more"}, r"a\.parquet cannot be read"),
    "two formats": ({"train.jsonl": b"", "train.csv": b""}, r"two formats, train\.csv, train\.jsonl"),
    "unclear split": ({"train.txt": b"", "extra.txt": b""}, r"extra\.txt, whose split is unclear"),
    "validation only": ({"valid.txt": b"a"}, r"holds no training data"),
    "other tokens": ({"train.bin": b"\xff\xff"}, r"not GPT-2 tokens"),
    "characters": ({"train.bin": b"\1\0", "meta.pkl": b""}, r"meta\.pkl"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_source_is_named(case, tmp_path):
    files, message = BAD[case]
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        tokens_of(tmp_path)


def test_an_overlong_document_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl(["a", "b" * (documents.LONGEST_DOCUMENT + 1)]))
    with pytest.raises(InputError, match=r"line 2: a document may have 16,000,000 characters"):
        tokens_of(tmp_path)


def test_too_little_text_is_refused_before_any_run(cli, tmp_path):
    (tmp_path / "mine.txt").write_text("Too short.")
    own = ["--data", f"mine={tmp_path / 'mine.txt'}", "--only", "dataset=mine"]
    assert "mine.txt is too short" in cli("reproduce", *own, "--out", tmp_path / "out", code=2).err
    assert not (tmp_path / "out").exists()
