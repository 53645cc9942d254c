"""Turns text from the hub or a disk into token files, and token files into batches."""

from typing import Any, NamedTuple

SEPARATOR = "<|endoftext|>"


class Record(NamedTuple):
    """What each reader yields: a row of a table, or a document."""

    where: str  # For error messages, such as "train.jsonl, line 7".
    content: Any  # A document's content is a string, or an array of GPT-2 tokens.
    closed: bool = True  # False for a passage that the next one continues, with no end-of-text between.
