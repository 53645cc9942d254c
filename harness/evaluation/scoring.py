"""Scores a model: log-likelihoods, and from them the accuracy on a task and the loss on blocks of tokens."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from baselines.kernels import matmul
from harness.data.tokenizers import Tokens
from harness.data.tokens import TokenFiles, validation_blocks
from harness.errors import InputError
from harness.evaluation.model import LanguageModel
from harness.evaluation.tasks import FewShotTask, Item
from harness.spec import RunSpec

T = TypeVar("T")

# The tokens in one forward pass, and the rows of logits computed at once. More does not speed up a CPU.
BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
LOGIT_ROWS = {"cpu": 256, "cuda": 2048}
# An evaluation can stop and save after each chunk of this many items or blocks.
CHUNK = 16


class Request(NamedTuple):
    """Asks for the log-likelihood of the last `targets` tokens, given the ones before them."""

    tokens: Sequence[int]
    targets: int


class Likelihood(NamedTuple):
    log: float
    greedy: bool  # True if greedy decoding would produce every target.


def text_request(model: LanguageModel, prompt: str, continuation: str) -> Request:
    """As in lm-eval, both are encoded as one text, and the white space between them is scored too."""
    given = model.encode(prompt.rstrip())
    targets = model.encode(prompt + continuation)[len(given) :]
    return Request((given or [model.tokenizer.end_of_text]) + targets, len(targets))


def _windows(request: Request, context: int) -> Iterator[Request]:
    """Truncates the prompt from the left. A second window is needed only if the targets exceed the context."""
    tokens = request.tokens
    for first in range(len(tokens) - request.targets, len(tokens), context):
        end = min(first + context, len(tokens))
        yield Request(tokens[max(0, end - context - 1) : end], end - first)


def _score_batch(model: LanguageModel, batch: Sequence[Request]) -> list[Likelihood]:
    longest = max(len(window.tokens) for window in batch)
    # The model is causal, so padding on the right needs no attention mask.
    tokens = torch.zeros(len(batch), longest, dtype=torch.long)
    is_target = torch.zeros_like(tokens, dtype=torch.bool)
    for row, window in enumerate(batch):
        length = len(window.tokens)
        tokens[row, :length] = torch.tensor(window.tokens)
        is_target[row, length - window.targets : length] = True
    tokens, is_target = tokens.to(model.device), is_target.to(model.device)
    states, targets = model.states(tokens[:, :-1])[is_target[:, 1:]], tokens[is_target]

    logs: list[Tensor] = []
    is_greedy: list[Tensor] = []
    rows = LOGIT_ROWS.get(model.device.type, LOGIT_ROWS["cpu"])
    for some_states, some_targets in zip(states.split(rows), targets.split(rows), strict=True):
        log_probabilities = matmul(some_states, model.head.T).log_softmax(1)
        logs.append(log_probabilities.gather(1, some_targets[:, None])[:, 0])
        is_greedy.append(logs[-1] == log_probabilities.amax(1))
    counts = [window.targets for window in batch]
    logs_by_window = torch.cat(logs).cpu().split(counts)
    greedy_by_window = torch.cat(is_greedy).cpu().split(counts)
    return [
        Likelihood(log.double().sum().item(), bool(greedy.all()))
        for log, greedy in zip(logs_by_window, greedy_by_window, strict=True)
    ]


@torch.no_grad()
def likelihoods(model: LanguageModel, requests: Iterable[Request]) -> list[Likelihood]:
    requests = list(requests)
    windows = [
        (i, window) for i, request in enumerate(requests) for window in _windows(request, model.context)
    ]
    # Windows of similar length share a batch, which keeps the padding short.
    windows.sort(key=lambda pair: -len(pair[1].tokens))
    results = [Likelihood(0.0, True)] * len(requests)
    first, batch_tokens = 0, BATCH_TOKENS.get(model.device.type, BATCH_TOKENS["cpu"])
    while first < len(windows):
        _, longest = windows[first]
        size = max(1, batch_tokens // (len(longest.tokens) - 1))
        indices, batch = zip(*windows[first : first + size], strict=True)
        for i, part in zip(indices, _score_batch(model, batch), strict=True):
            results[i] = Likelihood(results[i].log + part.log, results[i].greedy and part.greedy)
        first += size
    return results


def _finite_logs(model: LanguageModel, requests: Sequence[Request]) -> list[float]:
    logs = [likelihood.log for likelihood in likelihoods(model, requests)]
    if not all(map(math.isfinite, logs)):  # Otherwise the first choice would win, and look like a real score.
        raise InputError(
            "the model's outputs are not finite, so it cannot be scored: its weights are unusable"
        )
    return logs


@dataclass
class RunningMean:
    """Averages scores chunk by chunk. A subclass can save or show the sums over the first `done` inputs."""

    done: int = 0
    sums: dict[str, float] = field(default_factory=dict)

    def after_chunk(self, total: int) -> None:
        """A hook for subclasses."""

    def over(
        self, inputs: Sequence[T], summed_scores: Callable[[Sequence[T]], dict[str, float]]
    ) -> dict[str, float]:
        while self.done < len(inputs):
            chunk = inputs[self.done : self.done + CHUNK]
            self.sums = {key: self.sums.get(key, 0) + value for key, value in summed_scores(chunk).items()}
            self.done += len(chunk)
            self.after_chunk(len(inputs))
        return {key: value / len(inputs) for key, value in self.sums.items()}


def choice_likelihoods(model: LanguageModel, items: Sequence[Item]) -> list[list[float]]:
    requests = [text_request(model, item.query, f" {choice}") for item in items for choice in item.choices]
    logs = iter(_finite_logs(model, requests))
    return [list(itertools.islice(logs, len(item.choices))) for item in items]


def correct_answers(items: Sequence[Item], logs: Sequence[Sequence[float]]) -> dict[str, float]:
    """`acc_norm` divides each log-likelihood by the choice's length in characters. In a tie the first wins."""
    counts = {"acc": 0.0, "acc_norm": 0.0}
    for item, plain in zip(items, logs, strict=True):
        normalised = [
            log / len(text) if text else -math.inf for log, text in zip(plain, item.choices, strict=True)
        ]
        for key, scores in (("acc", plain), ("acc_norm", normalised)):
            counts[key] += scores.index(max(scores)) == item.answer
    return counts


def accuracy(model: LanguageModel, task: FewShotTask, mean: RunningMean) -> dict[str, Any]:
    # Sorting by length keeps the padding in each chunk short.
    items = sorted(task.prompts(), key=lambda item: len(item.query) + max(map(len, item.choices)))
    accuracies = mean.over(items, lambda chunk: correct_answers(chunk, choice_likelihoods(model, chunk)))
    count = len(items)
    errors = {
        f"{key}_stderr": math.sqrt(p * (1 - p) / (count - 1)) if count > 1 else None
        for key, p in accuracies.items()
    }
    return {**accuracies, **errors, "items": count, "complete": task.why_incomplete is None}


def mean_loss(model: LanguageModel, blocks: Tokens, mean: RunningMean) -> float:
    """The loss in nats per token. `blocks` has the shape (count, length + 1), to include the last target."""
    length: int = blocks.shape[1] - 1

    def summed_loss(chunk: Sequence[Tokens]) -> dict[str, float]:
        return {"loss": -sum(_finite_logs(model, [Request(block.tolist(), length) for block in chunk]))}

    return mean.over(list(blocks), summed_loss)["loss"] / length


def run_blocks(files: TokenFiles, spec: RunSpec) -> Tokens:
    """The blocks that a run validates on."""
    files.verify()
    return validation_blocks(files.tokens("validation"), spec.model.context, spec.eval.tokens)
