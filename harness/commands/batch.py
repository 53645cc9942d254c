"""`batch`: prints the text that a run trains on at one step."""

from pathlib import Path

from harness.data.tokenizers import load_tokenizer, with_separators
from harness.data.tokens import required_tokens
from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.terminal import harmless, print_json


def batch(folder: Path, step: int, as_json: bool) -> None:
    run = RunFolder(folder)
    spec = run.spec
    if not 1 <= step <= spec.train.steps:
        raise InputError(f"--step must be from 1 to {spec.train.steps}, which is this run's last step")
    if (digest := run.data_digest()) is None:
        raise InputError(f"{folder} has not started, so it has not recorded which token files it trains on")
    files = required_tokens(digest, folder.name)
    files.verify()
    batches, tokenizer = files.batches(spec), load_tokenizer(spec.data.tokenizer)
    sequences = [
        {"start": start, "tokens": tokens, "text": with_separators(tokenizer, tokens)}
        for start, tokens in zip(batches.starts(step).tolist(), batches(step).tolist(), strict=True)
    ]
    if as_json:
        print_json({"run": spec.id, "step": step, "sequences": sequences})
        return
    for number, sequence in enumerate(sequences, 1):
        print(f"--- step {step}, sequence {number} of {len(sequences)}, from token {sequence['start']:,}")
        print(harmless(sequence["text"]))
