"""Samples text from a model, one token at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from baselines.model import generator
from harness.data.files import SEPARATOR
from harness.data.tokenizers import Tokenizer, with_separators
from harness.evaluation.model import LanguageModel


def draw(logits: Tensor, temperature: float, top_k: int | None, rng: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    kept, tokens = logits.double().topk(min(top_k or len(logits), len(logits)))
    # The largest logit is subtracted first, so that a tiny temperature cannot overflow.
    probabilities = ((kept - kept[0]) / temperature).softmax(0)
    return int(tokens[torch.multinomial(probabilities, 1, generator=rng)])


@torch.no_grad()
def continuation(
    model: LanguageModel, prompt: str, temperature: float = 0, top_k: int | None = None, seed: int = 0
) -> Iterator[int]:
    """Yields tokens without end. There is no KV cache, because a rule may carry any streams."""
    end = model.tokenizer.end_of_text
    head = model.head[: end + 1]  # The other rows only pad the vocabulary.
    tokens, rng = model.encode(prompt) or [end], generator(seed, "sample")
    while True:
        state = model.states(torch.tensor([tokens[-model.context :]], device=model.device))[0, -1]
        tokens.append(draw((head @ state).cpu(), temperature, top_k, rng))
        yield tokens[-1]


def as_text(tokenizer: Tokenizer, tokens: list[int]) -> str:
    """Decodes the tokens, and shows each end-of-text token on a line of its own."""
    return with_separators(tokenizer, tokens, f"\n{SEPARATOR}\n")
