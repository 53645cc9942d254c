"""The tokenizers' names and sizes. The last token of each is the end of a text."""

import re

GPT2_TOKENS = 50_257
BYTE_TOKENS = 257


def token_count(tokenizer: str) -> int:
    if tokenizer in ("gpt2", "bytes"):
        return GPT2_TOKENS if tokenizer == "gpt2" else BYTE_TOKENS
    match = re.fullmatch(r"gpt2-([1-9]\d*)", tokenizer)
    if not match or not BYTE_TOKENS <= int(match[1]) < GPT2_TOKENS:
        raise ValueError(
            f"unknown tokenizer {tokenizer!r}: use gpt2, bytes, or gpt2-N with N from {BYTE_TOKENS} "
            f"to {GPT2_TOKENS - 1}"
        )
    return int(match[1])


def padded_vocabulary(tokenizer: str) -> int:
    """Rounded up to a multiple of 64, which suits tensor cores and gives the paper's 50,304."""
    return -(-token_count(tokenizer) // 64) * 64
