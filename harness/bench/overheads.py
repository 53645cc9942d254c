"""What a user waits for outside training: tokenising, and the start of a command."""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from harness.bench.timing import Rounds
from harness.data.corpus import Corpus, embedded_corpus
from harness.data.preparation import prepare
from harness.data.tokenizers import BytePairs, fetch_gpt2
from harness.hardware import usable_cpus
from harness.runs.output import Output
from harness.spec import DataSettings
from harness.suites.file import load_suite
from harness.suites.grid import Grid

DOCUMENT_CHARACTERS = 4000  # about those of OpenWebText
COPIES = 4


def tokenising() -> dict[str, float]:
    """Ours is all of `prepare`, from a JSON Lines file to hashed token files. tiktoken's has the texts in memory."""
    corpus = "".join(file.read_text("utf-8") for file in embedded_corpus()["train"]) * COPIES
    texts = [
        corpus[start : start + DOCUMENT_CHARACTERS] for start in range(0, len(corpus), DOCUMENT_CHARACTERS)
    ]
    cpus, numbers = usable_cpus(), count()
    encoding = BytePairs("gpt2", fetch_gpt2()).encoding
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "text.jsonl")
        source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        located = Corpus.locate("bench", DataSettings(), source).fetched()
        calls = {
            "ours": lambda: prepare(replace(located, folder=Path(scratch, str(next(numbers)))), cpus),
            "tiktoken": lambda: encoding.encode_ordinary_batch(texts, num_threads=cpus),
        }
        timed = Rounds(calls, rounds=3, warm_up=0)
    return {
        "megabytes_per_second": len(corpus) / 1e6 / timed.medians["ours"],
        "speed_over_tiktoken": timed.ratio("tiktoken", over="ours"),
    }


def startup() -> dict[str, float]:
    """Seconds for whole commands. `status` reads a folder of the paper's 48 runs."""
    with tempfile.TemporaryDirectory() as scratch:
        Output(Path(scratch)).add(Grid(load_suite("paper")).expand().planned_runs)
        program = [sys.executable, "-P", "-c", "from harness.cli import main; main()"]
        commands = {
            "--help": ["--help"],
            "plan paper": ["plan", "paper", "--out", scratch],
            "status": ["status", scratch],
        }
        calls = {
            name: partial(subprocess.check_output, [*program, *words]) for name, words in commands.items()
        }
        return Rounds(calls, rounds=5, warm_up=1).medians
