"""Token files that other tools wrote give the same documents as the text, or are refused."""

import gzip
import io

import numpy as np
import pytest

from harness.data.corpus import Corpus, embedded_corpus
from harness.data.documents import split_documents
from harness.data.tokenizers import load_tokenizer
from harness.errors import InputError
from harness.spec import DataSettings

END = 50_256
DOCUMENTS = [[464, 3290, 13], [40_000, 7, 0, 0, 9, 50_255], [11]]
TRAILING = np.array([token for document in DOCUMENTS for token in (*document, END)])
LEADING = np.roll(TRAILING, 1)


def llmc(tokens, magic=20240520, version=1):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    return header.tobytes() + tokens.astype("<u2").tobytes()


def npy(tokens):
    np.save(buffer := io.BytesIO(), tokens)
    return buffer.getvalue()


def read(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [(d.content.tolist(), d.closed) for d in split_documents([folder / name for name in files])]


FORMS = {
    "16 bits": {"a.bin": TRAILING.astype("<u2").tobytes()},
    "32 bits": {"a.bin": TRAILING.astype("<u4").tobytes()},
    "64 bits": {"a.bin": TRAILING.astype("<i8").tobytes()},
    "npy": {"a.npy": npy(TRAILING.astype(">i4"))},
    "llm.c, cut inside a document": {"0.bin": llmc(LEADING[:7]), "1.bin": llmc(LEADING[7:])},
    "npy, cut before a document": {"0.npy": npy(LEADING[:4].astype("u2")), "1.npy": npy(LEADING[4:])},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_documents(form, tmp_path):
    assert read(tmp_path, FORMS[form]) == [(document, True) for document in DOCUMENTS]


@pytest.mark.parametrize("form", ["16 bits", "npy", "llm.c"])
def test_empty_documents_are_kept_at_either_end(form, tmp_path):
    tokens = np.array([END, 464, 13, END, END])
    content = {
        "16 bits": tokens.astype("<u2").tobytes(),
        "npy": npy(tokens),
        "llm.c": llmc(np.roll(tokens, 1)),
    }
    assert read(tmp_path, {"a.bin": content[form]}) == [([], True), ([464, 13], True), ([], True)]


def test_nanogpts_files_keep_an_end_of_text_that_leads(tmp_path):
    pieces = read(tmp_path, {"a.bin": LEADING.astype("<u2").tobytes()})
    assert [token for tokens, closed in pieces for token in [*tokens, *[END] * closed]] == LEADING.tolist()


def test_a_stretch_without_an_end_of_text_stays_whole_across_shards(tmp_path):
    tokens = np.random.default_rng(0).integers(1, END, 200_000)
    pieces = read(tmp_path, {"0.npy": npy(tokens[:70_000]), "1.npy": npy(tokens[70_000:])})
    assert [token for piece, _ in pieces for token in piece] == tokens.tolist()
    assert not any(closed for _, closed in pieces)


BAD = {
    "cut shard": (llmc(LEADING)[:-4], "has 11 tokens, and its header says 13"),
    "cut array": (npy(TRAILING)[:-8], "cannot be read"),
    "cut token": (TRAILING.astype("<u4").tobytes()[:-2], "in the middle of a 32-bit token"),
    "Llama 3": (llmc(LEADING, 20240801, 7), "Llama 3's tokens"),
    "large vocabulary": (np.array([5, 128_000] * 9, "<u4").tobytes(), "As 32-bit numbers .* to 128,000"),
    "negative": (npy(np.array([5, -100])), "from -100 to 5"),
    "floats": (npy(np.ones(3)), "holds float64"),
    "padded rows": (npy(np.ones((2, 3), int)), r"in the shape \(2, 3\)"),
    "zeroed": (TRAILING.astype("<u2").tobytes() + bytes(8192), "all zeros"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_refused_with_its_cause(case, tmp_path):
    content, cause = BAD[case]
    with pytest.raises(InputError, match=rf"a\.bin.*{cause}"):
        read(tmp_path, {"a.bin": content})


def test_compressed_tokens_are_refused(tmp_path):
    with pytest.raises(InputError, match="decompress it"):
        read(tmp_path, {"a.bin.gz": gzip.compress(llmc(LEADING))})


@pytest.mark.slow
def test_only_gpt2s_own_tokens_are_plausible(tmp_path):
    text, gpt2 = embedded_corpus()["train"][-1].read_text("utf-8"), load_tokenizer("gpt2")
    own = gpt2.encode(text)

    def fetch(tokens):
        tokens.astype("<u2").tofile(tmp_path / "train.bin")
        return Corpus.locate("mine", DataSettings(), tmp_path).fetched()

    assert fetch(own).splits
    assert fetch(np.concatenate([gpt2.encode(line) for line in text.splitlines(keepends=True)])).splits
    by_frequency = np.argsort(np.argsort(-np.bincount(own), kind="stable"))[own]
    others = (load_tokenizer(name).encode(text) for name in ("bytes", "gpt2-8000"))
    for tokens in (*others, by_frequency, np.random.default_rng(0).integers(END, size=5000)):
        with pytest.raises(InputError, match=r"train\.bin does not hold GPT-2's tokens"):
            fetch(tokens)
