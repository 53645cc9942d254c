"""Chooses the tokens that each step trains on, and the tokens to validate on.

The order depends only on the file's length, the seed and the position in the run. It uses no library's random
generator, because those change between releases. It keeps no state, so a run can resume at any step.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from harness.data.tokenizers import Tokens

Indices = NDArray[np.uint64]
_FEISTEL_ROUNDS = 6


def _key(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little")


def _mix(x: Indices) -> Indices:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def permute(indices: Indices, size: int, key: int) -> Indices:
    """Applies the permutation of range(size) that the key selects, without building the whole permutation.

    A Feistel network permutes a range whose size is a power of four. Results that are too large go through it
    again until they fit, which is known as cycle walking.
    """
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = [np.uint64(_key(key, number)) for number in range(_FEISTEL_ROUNDS)]
    result, outside = indices.copy(), np.ones(len(indices), bool)
    while outside.any():
        left, right = result[outside] >> half, result[outside] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_mix(right ^ round_key) & mask)
        result[outside] = (left << half) | right
        outside = result >= size
    return result


def windows(tokens: Tokens, starts: NDArray[np.int64], context: int) -> Tokens:
    """Has the shape (len(starts), context + 1), as the targets are the inputs shifted by one token."""
    return np.take(tokens, starts[:, None] + np.arange(context + 1))


class TrainingBatches:
    """An epoch visits each block once. Later epochs shift the blocks' boundaries and use a new order."""

    def __init__(self, tokens: Tokens, context: int, batch_size: int, seed: int) -> None:
        self.tokens, self.context, self.batch_size, self.seed = tokens, context, batch_size, seed
        # One block is left over as room for the shift, so that every epoch has the same length.
        self.blocks = len(tokens) // context - 1

    def starts(self, step: int) -> NDArray[np.int64]:
        positions = (step - 1) * self.batch_size + np.arange(self.batch_size, dtype=np.int64)
        epochs, within = np.divmod(positions, self.blocks)
        starts = np.empty_like(positions)
        for epoch in map(int, np.unique(epochs)):
            shift = _key(self.seed, "shift", epoch) % self.context if epoch else 0
            order = permute(
                within[epochs == epoch].astype(np.uint64), self.blocks, _key(self.seed, "order", epoch)
            )
            starts[epochs == epoch] = shift + self.context * order.astype(np.int64)
        return starts

    def __call__(self, step: int) -> Tokens:
        """The global batch of a step, counted from 1."""
        return windows(self.tokens, self.starts(step), self.context)


def validation_blocks(tokens: Tokens, context: int, wanted_tokens: int) -> Tokens:
    """Distinct blocks that are spread evenly over the split. They are the same for every seed."""
    available = (len(tokens) - 1) // context
    count = min(available, wanted_tokens // context)
    return windows(tokens, np.arange(count, dtype=np.int64) * available // count * context, context)


def extend_digest(digest: str, batch: Tokens) -> str:
    """Adds a batch to the running digest of the tokens that a run has trained on."""
    return hashlib.sha256(digest.encode() + batch.astype("<u2").tobytes()).hexdigest()[:16]
