"""The blocks of tokens that a loss is taken over: a run's validation blocks, or a user's text."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from harness import places
from harness.data.batches import validation_blocks
from harness.data.documents import documents
from harness.data.encoding import DocumentEncoder
from harness.data.sources import FORMATS, format_of, named_splits
from harness.data.tokenizers import Tokenizer, Tokens
from harness.data.tokens import TokenFiles
from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.spec import RunSpec


def cached_tokens(run: RunFolder) -> TokenFiles | None:
    """The token files that the run was trained on, if the cache has them."""
    digest = run.data_digest()
    cached = (
        TokenFiles(manifest.parent) for manifest in sorted(places.cache().glob("tokens/*/manifest.json"))
    )
    return next((files for files in cached if files.digest == digest), None)


def own_tokens(run: RunFolder) -> TokenFiles:
    if files := cached_tokens(run):
        return files
    raise InputError(
        f"the token files of {run.path.name} are not in {places.cache()}: make them again with `yuriibench "
        "prepare` and the run's options, or score other text with --data loss=PATH"
    )


def own_blocks(files: TokenFiles, spec: RunSpec) -> Tokens:
    files.verify()
    return validation_blocks(files.tokens("validation"), spec.model.context, spec.eval.tokens)


def _text_files(path: Path) -> list[Path]:
    if format_of(path):
        return [path]
    if path.is_dir() and (splits := named_splits(path)):
        return [file for files in splits.values() for file in files]
    raise InputError(f"{path} holds no text to score: a file's name must end in one of {', '.join(FORMATS)}")


def _encoded(path: Path, tokenizer: Tokenizer) -> Iterator[Tokens]:
    encode = DocumentEncoder(tokenizer)
    return (part for file in _text_files(path) for document in documents(file) for part in encode(document))


def text_blocks(path: Path, tokenizer: Tokenizer, context: int, limit: int | None) -> Tokens:
    """Whole blocks from the start, in file order. With a limit, only what they need is read."""
    parts, count = [], 0
    for part in _encoded(path, tokenizer):
        parts.append(part)
        count += len(part)
        if limit and count > limit * context:
            count = limit * context + 1
            break
    if count <= context:
        raise InputError(f"{path} is too short: it has {count} tokens, and one block needs {context + 1}")
    return validation_blocks(np.concatenate(parts)[:count], context, count)
