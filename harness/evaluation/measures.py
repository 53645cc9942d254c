"""Accuracy on a multiple-choice task, and the loss on blocks of tokens."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from harness.data.tokenizers import Tokens
from harness.errors import InputError
from harness.evaluation.exam import Exam
from harness.evaluation.items import Item
from harness.evaluation.likelihood import Request, likelihoods, text_request
from harness.evaluation.model import LanguageModel
from harness.evaluation.tally import Tally


def _finite_logs(model: LanguageModel, requests: Sequence[Request]) -> list[float]:
    logs = [likelihood.log for likelihood in likelihoods(model, requests)]
    if not all(map(math.isfinite, logs)):  # or the first choice would win, and pass for a score
        raise InputError(
            "the model's outputs are not finite, so it cannot be scored: its weights are unusable"
        )
    return logs


def choice_likelihoods(model: LanguageModel, items: Sequence[Item]) -> list[list[float]]:
    requests = [text_request(model, item.query, f" {choice}") for item in items for choice in item.choices]
    logs = iter(_finite_logs(model, requests))
    return [list(itertools.islice(logs, len(item.choices))) for item in items]


def correct_answers(items: Sequence[Item], logs: Sequence[Sequence[float]]) -> dict[str, float]:
    """`acc_norm` divides by a choice's length in characters. The first of equal choices wins."""
    counts = {"acc": 0.0, "acc_norm": 0.0}
    for item, plain in zip(items, logs, strict=True):
        normalised = [
            log / len(text) if text else -math.inf for log, text in zip(plain, item.choices, strict=True)
        ]
        for key, scores in (("acc", plain), ("acc_norm", normalised)):
            counts[key] += scores.index(max(scores)) == item.answer
    return counts


def accuracy(model: LanguageModel, exam: Exam, tally: Tally) -> dict[str, Any]:
    # By length, so that each piece needs little padding.
    items = sorted(exam.prompted(), key=lambda item: len(item.query) + max(map(len, item.choices)))
    shares = tally.means(items, lambda piece: correct_answers(piece, choice_likelihoods(model, piece)))
    count = len(items)
    errors = {
        f"{key}_stderr": math.sqrt(share * (1 - share) / (count - 1)) if count > 1 else None
        for key, share in shares.items()
    }
    return {**shares, **errors, "items": count, "complete": exam.shortfall is None}


def mean_loss(model: LanguageModel, blocks: Tokens, tally: Tally) -> float:
    """In nats a token, for blocks (count, length + 1) of inputs that are followed by their last target."""
    length: int = blocks.shape[1] - 1

    def summed(piece: Sequence[Tokens]) -> dict[str, float]:
        return {"loss": -sum(_finite_logs(model, [Request(block.tolist(), length) for block in piece]))}

    return tally.means(list(blocks), summed)["loss"] / length
