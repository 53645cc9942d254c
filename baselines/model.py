"""A GPT whose blocks are steps of an update rule. Under `gd-lie-trotter` it is nanoGPT."""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from baselines.kernels import compiled_cross_entropy, summed_cross_entropy
from baselines.oracles import MLP, Attention, norm_of
from baselines.positions import sinusoids
from baselines.registry import Scheme
from baselines.rules import Scalar, Streams, read_out
from baselines.settings import ModelSettings


def generator(seed: int, *purpose: str | int) -> torch.Generator:
    """Each purpose has a generator of its own, so that drawing from one never affects another."""
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))


class Block(nn.Module):
    """The attention and MLP oracles, and the rule that turns their outputs into a step."""

    def __init__(self, settings: ModelSettings, scheme: Scheme, causal: bool = True, layer: int = 0) -> None:
        super().__init__()
        self.attention = Attention(settings, causal)
        self.mlp = MLP(settings)
        self.rule = scheme.build(settings, layer)

    def forward(self, *streams: Tensor) -> Streams:
        return tuple(self.rule(self.attention, self.mlp, *streams))


class Embeddings(nn.Module):
    """A token embedding, with a position embedding if positions are learned."""

    def __init__(self, settings: ModelSettings, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, settings.width)
        learned = settings.positions == "learned"
        self.positions = nn.Embedding(settings.context, settings.width) if learned else None

    def forward(self, tokens: Tensor) -> Tensor:
        x: Tensor = self.tokens(tokens)
        return x if self.positions is None else x + self.positions.weight[: tokens.shape[1]]


class GPT(nn.Module):
    def __init__(self, settings: ModelSettings, vocabulary: int, scheme: Scheme, seed: int = 0) -> None:
        super().__init__()
        self.settings = settings
        self.starts = dict(scheme.starts)
        # Checkpoints store the embeddings under these two names.
        self.tables = Embeddings(settings, vocabulary)
        with_table = (name for name, start in self.starts.items() if start == "table")
        self.stream_tables = nn.ModuleDict({name: Embeddings(settings, vocabulary) for name in with_table})
        if settings.positions == "sinusoidal":
            # Sinusoids of amplitude 1 would drown the token embeddings, so they get the same mean square.
            waves = math.sqrt(2) * settings.init_std * sinusoids(settings.context, settings.width)
            self.waves = nn.Buffer(waves, persistent=False)
        # A plugin may initialise its parameters from torch's global generator, so that is seeded too.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.set_state(generator(seed, "rule").get_state())
            self.blocks = nn.ModuleList(Block(settings, scheme, layer=i) for i in range(settings.layers))
        self.norm = norm_of(settings)
        self.untied_head = None if settings.tied_head else nn.Embedding(vocabulary, settings.width)
        self._cross_entropy: Callable[[Tensor, Tensor, Tensor], Tensor] = summed_cross_entropy
        self._initialise(seed)

    @torch.no_grad()
    def _initialise(self, seed: int) -> None:
        """Each matrix is seeded by its own name, so all rules start with the same values in shared weights."""
        for name, weight in self.named_parameters():
            if weight.ndim == 2 and ".rule." not in name:
                std = self.settings.initial_std(name.endswith(".out.weight"))
                weight.normal_(0, std, generator=generator(seed, "init", name))
        for part in self.modules():
            if isinstance(part, Attention):
                part.scale_queries_and_keys(self.settings.qk_init_scale)

    @property
    def head(self) -> Tensor:
        return (self.untied_head or self.tables.tokens).weight

    def _initial_streams(self, tokens: Tensor) -> Streams:
        embedded = self.tables(tokens)
        x = embedded + self.waves[: tokens.shape[1]] if self.settings.positions == "sinusoidal" else embedded
        streams = [x]
        for name, start in self.starts.items():
            if start == "table":
                streams.append(self.stream_tables[name](tokens))
            elif start in ("shared", "copy"):
                streams.append(embedded if start == "shared" else x)
            else:
                streams.append(torch.ones_like(x) if start == "one" else torch.zeros_like(x))
        return tuple(streams)

    def stack(self) -> list[Block]:
        """The blocks in the order in which they are applied."""
        return self.settings.loops * [block for block in self.blocks if isinstance(block, Block)]

    def streams(self, tokens: Tensor) -> Iterator[Streams]:
        """Yields the streams before the first block and after each one, for tokens (batch, time)."""
        streams = self._initial_streams(tokens)
        for index, block in enumerate(self.stack()):
            if index % self.settings.layers == 0:  # The streams that a rule adds last for one loop.
                streams = streams[: 1 + len(self.starts)]
            yield streams
            streams = block(*streams)
        yield streams

    def trajectory(self, tokens: Tensor) -> Iterator[Tensor]:
        """Yields x alone at the same points."""
        return (x for x, *_ in self.streams(tokens))

    def states(self, tokens: Tensor) -> Tensor:
        """The input of the head, which is what the last rule reads out, after the final norm."""
        [streams] = deque(self.streams(tokens), maxlen=1)
        normed: Tensor = self.norm(read_out(self.stack()[-1].rule, streams))
        return normed

    def logits(self, tokens: Tensor) -> Tensor:
        return F.linear(self.states(tokens), self.head)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The loss in nats, summed over all targets, so that batches of any size add up."""
        return self._cross_entropy(self.states(tokens).flatten(0, 1), self.head, targets.flatten())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode for a while, since a rule may read `self.training`."""
        was_training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(was_training)

    def uncompiled(self) -> AbstractContextManager[object]:
        """Runs the plain code for a while. Asking for that imports torch's compiler, so only a compiled model does."""
        is_compiled = self._cross_entropy is not summed_cross_entropy
        return torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()

    def compile_parts(self, **options: Any) -> None:
        """Compiles the loss and each block in place: alike blocks share a graph, and no weight is renamed."""
        self._cross_entropy = compiled_cross_entropy(dynamic=False, **options)
        for block in self.blocks:
            block.compile(dynamic=False, **options)

    def scalars(self) -> list[dict[str, float]]:
        """The rule's scalars in each layer, by names such as `attention.mu`. Several in one tensor are numbered."""
        return [
            {
                name.removeprefix("rule.") + (f".{i}" if part().numel() > 1 else ""): value
                for name, part in block.named_modules()
                if isinstance(part, Scalar)
                for i, value in enumerate(part().flatten().tolist())
            }
            for block in self.blocks
        ]
