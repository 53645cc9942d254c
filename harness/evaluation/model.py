"""A run or a reference model, behind the one interface that scoring, sampling and lm-eval use."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional as F

from baselines.kernels import matmul
from baselines.model import generator
from harness.data import SEPARATOR
from harness.data.tokenizers import Tokenizer, load_tokenizer
from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.spec import token_count
from harness.suites.downstream import REFERENCES, fetch_reference
from harness.training.ranks import open_device
from harness.training.weights import load_with_step

# The tokens in one forward pass, and the rows of logits computed at once. More does not speed up a CPU.
BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
LOGIT_ROWS = {"cpu": 256, "cuda": 2048}

# Some tokens, and how many at their end are the targets, whose likelihood given the others is asked for.
Request = tuple[Sequence[int], int]
States = Callable[[Tensor], Tensor]


class Likelihood(NamedTuple):
    log: float
    greedy: bool  # True if greedy decoding would produce every target.


@dataclass(frozen=True)
class LanguageModel:
    """The model always runs in float32, because bf16 moves a log-likelihood enough to flip a close choice."""

    # Maps tokens (batch, time) to the final hidden states (batch, time, width). The head is kept separate,
    # so that logits are computed only at the positions that are scored.
    states: States
    head: Tensor  # (vocabulary, width)
    context: int
    tokenizer_name: str
    step: int | None = None  # The step after which a run's weights were saved.

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_name)

    def encode(self, text: str) -> list[int]:
        """As in GPT-2's own tokenizer, `<|endoftext|>` is that one token."""
        parts = (self.tokenizer.encode(part).tolist() for part in text.split(SEPARATOR))
        return [token for part in parts for token in (self.tokenizer.end_of_text, *part)][1:]

    def request(self, prompt: str, continuation: str) -> Request:
        """As in lm-eval, both are encoded as one text, and the white space between them is scored too."""
        given, whole = self.encode(prompt.rstrip()), self.encode(prompt + continuation)
        # If the continuation merges into the prompt's last token, the merged token is the first target.
        shared = sum(takewhile(bool, map(eq, given, whole)))
        return whole if shared else [self.tokenizer.end_of_text, *whole], len(whole) - shared

    @torch.no_grad()
    def likelihoods(self, requests: Sequence[Request]) -> list[Likelihood]:
        windows = [(window, i) for i, request in enumerate(requests) for window in self._windows(*request)]
        # Windows of similar length share a batch, which keeps the padding short.
        windows.sort(key=lambda pair: -len(pair[0][0]))
        results, first = [Likelihood(0.0, True)] * len(requests), 0
        while first < len(windows):
            (longest, _), _ = windows[first]
            size = max(1, BATCH_TOKENS[self.head.device.type] // (len(longest) - 1))
            batch, indices = zip(*windows[first : first + size], strict=True)
            for i, part in zip(indices, self._score_batch(batch, len(longest)), strict=True):
                results[i] = Likelihood(results[i].log + part.log, results[i].greedy and part.greedy)
            first += size
        return results

    def _windows(self, tokens: Sequence[int], targets: int) -> Iterator[Request]:
        """Truncates the prompt from the left. A second window is needed only if the targets exceed the context."""
        for first in range(len(tokens) - targets, len(tokens), self.context):
            end = min(first + self.context, len(tokens))
            yield tokens[max(0, end - self.context - 1) : end], end - first

    def _score_batch(self, batch: Sequence[Request], length: int) -> Iterator[Likelihood]:
        # The model is causal, so padding on the right needs no attention mask.
        tokens = torch.zeros(len(batch), length, dtype=torch.long)
        is_target = torch.zeros_like(tokens, dtype=torch.bool)
        for row, (window, count) in enumerate(batch):
            tokens[row, : len(window)] = torch.tensor(window)
            is_target[row, len(window) - count : len(window)] = True
        tokens, is_target = tokens.to(self.head.device), is_target.to(self.head.device)
        states, targets = self.states(tokens[:, :-1])[is_target[:, 1:]], tokens[is_target]

        parts, rows = [], LOGIT_ROWS[self.head.device.type]
        for some_states, some_targets in zip(states.split(rows), targets.split(rows), strict=True):
            logs = matmul(some_states, self.head.T).log_softmax(1)
            # Decoding never takes a padding row.
            largest = logs[:, : token_count(self.tokenizer_name)].amax(1)
            parts.append(torch.stack([logs.gather(1, some_targets[:, None])[:, 0], largest]))
        for of_targets, largest in torch.cat(parts, 1).cpu().split([count for _, count in batch], 1):
            yield Likelihood(of_targets.double().sum().item(), torch.equal(of_targets, largest))

    @torch.no_grad()
    def continuation(
        self, prompt: str, temperature: float = 0, top_k: int | None = None, seed: int = 0
    ) -> Iterator[int]:
        """Yields tokens without end. There is no KV cache, because a rule may carry any streams."""
        end = self.tokenizer.end_of_text
        head = self.head[: end + 1]  # The other rows only pad the vocabulary.
        tokens, rng = self.encode(prompt) or [end], generator(seed, "sample")
        while True:
            state = self.states(torch.tensor([tokens[-self.context :]], device=head.device))[0, -1]
            tokens.append(draw((head @ state).cpu(), temperature, top_k, rng))
            yield tokens[-1]


def draw(logits: Tensor, temperature: float, top_k: int | None, rng: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    kept, tokens = logits.double().topk(min(top_k or len(logits), len(logits)))
    # The largest logit is subtracted first, so that a tiny temperature cannot overflow.
    probabilities = ((kept - kept[0]) / temperature).softmax(0)
    return int(tokens[torch.multinomial(probabilities, 1, generator=rng)])


def best_device() -> torch.device:
    return open_device("cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def _padded(states: States, context: int, device: torch.device) -> States:
    """A plugin's rule may work in chunks of tokens. It is causal, so a text can be padded to a whole number of them."""

    def takes(length: int) -> bool:
        with suppress(Exception):
            return states(torch.zeros(1, length, dtype=torch.long, device=device)).shape[1] == length
        return False

    divisors = (size for size in range(1, context) if context % size == 0)
    chunk = next((size for size in divisors if takes(size) and takes(context - size)), context)
    return lambda tokens: states(F.pad(tokens, (0, -tokens.shape[1] % chunk)))[:, : tokens.shape[1]]


def open_run(run: Path, which: str, plugins: Iterable[Path], device: torch.device) -> LanguageModel:
    (model, step), spec = load_with_step(run, which, plugins), RunFolder(run).spec
    model.to(device)
    states = _padded(model.states, spec.model.context, device) if spec.rule_code else model.states
    return LanguageModel(states, model.head.detach(), spec.model.context, spec.data.tokenizer, step)


def _affine(weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """GPT-2's linear layer, computed with the faster CPU matmul that our own models use."""
    return matmul(x, weight).add_(bias)


def open_reference(folder: Path, device: torch.device) -> LanguageModel:
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        model, loading = transformers.GPT2Model.from_pretrained(
            folder, dtype=torch.float32, local_files_only=True, use_safetensors=True, output_loading_info=True
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(f"the model in {folder} cannot be loaded ({error}): fetch it again") from None
    if missing := sorted(loading["missing_keys"]):  # transformers would initialise them at random.
        raise InputError(f"the model in {folder} lacks the weight {missing[0]}: fetch it again")
    model.to(device).eval()
    for layer in model.modules():
        if isinstance(layer, transformers.Conv1D):
            layer.forward = partial(_affine, layer.weight, layer.bias)

    def states(tokens: Tensor) -> Tensor:
        last: Tensor = model(tokens, use_cache=False).last_hidden_state
        return last

    return LanguageModel(states, model.wte.weight.detach(), model.config.n_positions, "gpt2")


def open_named(
    name: Path | str, which: str, plugins: Iterable[Path], device: torch.device, gpt2: Path | None = None
) -> LanguageModel:
    """Opens a reference model by its name, or a run by its folder. `gpt2` is a local copy of the references."""
    if isinstance(name, str) and name in REFERENCES:
        return open_reference(fetch_reference(name, gpt2), device)
    return open_run(Path(name), which, plugins, device)
