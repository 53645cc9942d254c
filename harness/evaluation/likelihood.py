"""How likely a model finds some tokens after others. Every score is made of these."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baselines.kernels import product
from harness.evaluation.model import LanguageModel

# Tokens in one forward pass, and rows of logits at a time. A CPU gains nothing from more.
BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
LOGIT_ROWS = {"cpu": 256, "cuda": 2048}


class Request(NamedTuple):
    """The last `scored` of the tokens are the targets."""

    tokens: Sequence[int]
    scored: int


class Likelihood(NamedTuple):
    log: float
    greedy: bool  # whether each target was the likeliest token


def text_request(model: LanguageModel, prompt: str, continuation: str) -> Request:
    """As in lm-eval: the two are encoded as one text, and white space between them is the continuation's."""
    given = model.encode(prompt.rstrip())
    targets = model.encode(prompt + continuation)[len(given) :]
    return Request((given or [model.tokenizer.end_of_text]) + targets, len(targets))


def _windows(request: Request, context: int) -> Iterator[Request]:
    """Cuts the prompt from the left. Only targets that outnumber the context need a second window."""
    tokens = request.tokens
    for first in range(len(tokens) - request.scored, len(tokens), context):
        end = min(first + context, len(tokens))
        yield Request(tokens[max(0, end - context - 1) : end], end - first)


def _score_batch(model: LanguageModel, batch: Sequence[Request]) -> list[Likelihood]:
    longest = max(len(window.tokens) for window in batch)
    # Padding on the right needs no mask, as the model is causal.
    tokens = torch.zeros(len(batch), longest, dtype=torch.long)
    is_target = torch.zeros_like(tokens, dtype=torch.bool)
    for row, (window, scored) in enumerate(batch):
        tokens[row, : len(window)] = torch.tensor(window)
        is_target[row, len(window) - scored : len(window)] = True
    tokens, is_target = tokens.to(model.device), is_target.to(model.device)
    states, targets = model.states(tokens[:, :-1])[is_target[:, 1:]], tokens[is_target]

    logs: list[Tensor] = []
    likeliest: list[Tensor] = []
    rows = LOGIT_ROWS.get(model.device.type, LOGIT_ROWS["cpu"])
    for some_states, some_targets in zip(states.split(rows), targets.split(rows), strict=True):
        log_probabilities = product(some_states, model.head.T).log_softmax(1)
        logs.append(log_probabilities.gather(1, some_targets[:, None])[:, 0])
        likeliest.append(logs[-1] == log_probabilities.amax(1))
    counts = [window.scored for window in batch]
    by_window = (torch.cat(parts).cpu().split(counts) for parts in (logs, likeliest))
    return [
        Likelihood(log.double().sum().item(), bool(hit.all())) for log, hit in zip(*by_window, strict=True)
    ]


@torch.no_grad()
def likelihoods(model: LanguageModel, requests: Iterable[Request]) -> list[Likelihood]:
    requests = list(requests)
    windows = [
        (i, window) for i, request in enumerate(requests) for window in _windows(request, model.context)
    ]
    # Like lengths share a batch, which keeps padding short.
    windows.sort(key=lambda pair: -len(pair[1].tokens))
    results = [Likelihood(0.0, True)] * len(requests)
    first, room = 0, BATCH_TOKENS.get(model.device.type, BATCH_TOKENS["cpu"])
    while first < len(windows):
        size = max(1, room // (len(windows[first][1].tokens) - 1))
        owners, batch = zip(*windows[first : first + size], strict=True)
        for i, part in zip(owners, _score_batch(model, batch), strict=True):
            results[i] = Likelihood(results[i].log + part.log, results[i].greedy and part.greedy)
        first += size
    return results
