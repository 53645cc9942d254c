"""Made-up task data and tiny models."""

import json
import pickle

import torch

from harness.evaluation.model import LanguageModel
from harness.rules import RuleRegistry
from harness.runs.folder import RunFolder
from harness.training.weights import build_model, model_weights, write_tensors
from slurm.job import Job
from tests.tiny import DONE, store_result, tiny_run

CPU = torch.device("cpu")
WORDS = ("rain", "a stone", "the moon", "warm air", "salt", "two magnets", "ice")


def words(index, count):
    return [WORDS[(index + offset) % len(WORDS)] for offset in range(count)]


def arc_row(index):
    count = 3 + index % 3
    labels = list("12345" if index % 4 == 0 else "ABCDE")[:count]
    return {
        "question": f"What is thing {index}?",
        "choices": {"text": words(index, count), "label": labels},
        "answerKey": labels[index % count],
    }


def hellaswag_row(index):
    return {
        "activity_label": f"Game {index}",
        "ctx_a": "A child stands in a yard.",
        "ctx_b": "the child",
        "endings": [f"looks at {word}." for word in words(index, 4)],
        "label": str(index % 4),
    }


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def task_folders(root, items=20, examples=30):
    """Both tasks, as --data names them."""
    for task, split, row in (("arc_easy", "test", arc_row), ("hellaswag", "validation", hellaswag_row)):
        write_rows(root / task / f"{split}.jsonl", map(row, range(items)))
        if examples:
            write_rows(root / task / "train.jsonl", map(row, range(100, 100 + examples)))
    return {task: root / task for task in ("arc_easy", "hellaswag")}


def run_job(evaluation, job=None):
    """A real job receives its evaluation as a pickle."""
    pickle.loads(pickle.dumps(evaluation.call))(job or Job(), device="cpu")


def untrained_run(folder, **settings):
    """Its weights are large and all differ, so that a misplaced token or weight shows in the logits."""
    run, spec = RunFolder(folder), tiny_run(**settings).spec
    run.create(spec)
    stream = torch.Generator().manual_seed(0)
    weights = model_weights(build_model(spec, RuleRegistry()))
    moved = {name: w + 0.3 * torch.randn(w.shape, generator=stream) for name, w in weights.items()}
    write_tensors(run.weights("best"), moved, {})
    store_result(run, DONE)
    return run


def counting_model(context=8):
    """After byte b it all but surely says b + 1. It would like a padding token even better."""
    head = 20 * torch.eye(320).roll(1, 0)
    head[300] = 30
    return LanguageModel(lambda tokens: torch.eye(320)[tokens], head, context, "bytes")
