"""Random generators that are seeded by their purpose, so that drawing from one never affects another."""

import hashlib

import torch


def generator(seed: int, *purpose: str | int) -> torch.Generator:
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
