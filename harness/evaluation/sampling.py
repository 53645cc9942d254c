"""Draws text from a model, one token at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from baselines.seeding import generator
from harness.data.documents import SEPARATOR
from harness.data.tokenizers import Tokenizer
from harness.evaluation.model import LanguageModel


def draw(logits: Tensor, temperature: float, top_k: int | None, stream: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    kept, tokens = logits.double().topk(min(top_k or len(logits), len(logits)))
    # Less the largest first, so that a tiny temperature cannot overflow.
    shares = ((kept - kept[0]) / temperature).softmax(0)
    return int(tokens[torch.multinomial(shares, 1, generator=stream)])


@torch.no_grad()
def continuation(
    model: LanguageModel, prompt: str, temperature: float = 0, top_k: int | None = None, seed: int = 0
) -> Iterator[int]:
    """Endless. A rule may carry any streams, so there is no cache: each token takes a whole pass."""
    end = model.tokenizer.end_of_text
    head = model.head[: end + 1]  # the rest is padding
    tokens, stream = model.encode(prompt) or [end], generator(seed, "sample")
    while True:
        state = model.states(torch.tensor([tokens[-model.context :]], device=model.device))[0, -1]
        tokens.append(draw((head @ state).cpu(), temperature, top_k, stream))
        yield tokens[-1]


def as_text(tokenizer: Tokenizer, tokens: list[int]) -> str:
    """With each end of a text spelled out, on a line of its own."""
    stretches = itertools.groupby(tokens, lambda token: token == tokenizer.end_of_text)
    return "".join(
        f"\n{SEPARATOR}\n" * len(list(stretch)) if is_end else tokenizer.decode(list(stretch))
        for is_end, stretch in stretches
    )
