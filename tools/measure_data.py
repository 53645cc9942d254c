"""Measures data handling at scale: peak memory of `prepare` for 100 MB and 1 GB, and a batch of 9 billion tokens.

The text is the embedded corpus, repeated, with a number before each document so that none is a duplicate.
It needs 2 GB of temporary disk, and Linux for its memory figures.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from harness.data.corpus import embedded_corpus
from harness.data.tokenizers import fetch_gpt2
from harness.data.tokens import SPLITS
from harness.storage import write_json

DOCUMENT, ROW_GROUP = 4000, 1000
FIRST_BATCH = """
import sys; from pathlib import Path
from harness.data.tokens import TokenFiles, TrainingBatches
files = TokenFiles(Path(sys.argv[1])); files.verify()
TrainingBatches(files.tokens("train"), 1024, 480, 0)(29_999)
"""


def write_text(path: Path, megabytes: int) -> None:
    corpus = "".join(file.read_text("utf-8") for file in embedded_corpus()["train"])
    pieces = itertools.cycle(corpus[start : start + DOCUMENT] for start in range(0, len(corpus), DOCUMENT))
    texts = (f"{number} {piece}" for number, piece in enumerate(pieces))
    groups = (
        list(itertools.islice(texts, ROW_GROUP)) for _ in range(megabytes * 10**6 // DOCUMENT // ROW_GROUP)
    )
    if path.suffix == ".jsonl":
        with path.open("w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for group in groups for text in group)
    else:
        with parquet.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
            for group in groups:
                writer.write_table(pa.table({"text": group}))


def peak_of_prepare(suffix: str, megabytes: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, f"text{suffix}")
        write_text(source, megabytes)
        command = [str(Path(sys.executable).with_name("yuriibench")), "prepare", "--only", "dataset=text"]
        command += [
            "--data",
            f"text={source}",
            "--data",
            f"gpt2={fetch_gpt2()}",
            "--set",
            "data.tokenizer=gpt2",
        ]
        process = subprocess.Popen(command, env=os.environ | {"YURIIBENCH_CACHE": scratch})
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("prepare failed")
    return usage.ru_maxrss * 1024 / 1e6


def seconds_to_a_late_batch() -> float:
    with tempfile.TemporaryDirectory() as scratch:
        splits = {}
        for split in SPLITS:
            with Path(scratch, f"{split}.bin").open("wb") as file:
                file.truncate(18 * 10**9)
                status = os.fstat(file.fileno())
            splits[split] = {
                "tokens": 9 * 10**9,
                "sha256": "",  # A large file with its recorded times is not hashed.
                "modified": status.st_mtime_ns,
                "changed": status.st_ctime_ns,
            }
        about = {
            "dataset": "zeros",
            "origin": "",
            "recipe": {},
            "rows": {},
            "complete": False,
            "shortfall": None,
        }
        write_json(Path(scratch, "manifest.json"), about | {"splits": splits})
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", FIRST_BATCH, scratch], check=True)
        return time.perf_counter() - began


def main() -> None:
    print(f"From a process's start to the batch of step 29,999: {seconds_to_a_late_batch():.2f} s")
    for suffix, megabytes in itertools.product((".jsonl", ".parquet"), (100, 1000)):
        print(
            f"{megabytes} MB of text as {suffix}: peak {peak_of_prepare(suffix, megabytes):.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
