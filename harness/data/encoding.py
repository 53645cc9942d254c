"""A document's tokens, with the end-of-text that follows it."""

from pathlib import Path

import numpy as np

from harness.data.documents import Document
from harness.data.tokenizers import Tokenizer, Tokens, load_tokenizer
from harness.data.vocabulary import GPT2_TOKENS
from harness.errors import InputError


class DocumentEncoder:
    def __init__(self, tokenizer: Tokenizer, gpt2_folder: Path | None = None) -> None:
        self.tokenizer, self.gpt2_folder = tokenizer, gpt2_folder
        self.end = np.array([tokenizer.end_of_text], np.uint16)
        self._gpt2: Tokenizer | None = None

    def __call__(self, document: Document) -> list[Tokens]:
        return [self._content(document), self.end] if document.closed else [self._content(document)]

    def _content(self, document: Document) -> Tokens:
        content = document.content
        if not isinstance(content, str):  # nanoGPT's files hold GPT-2's tokens
            if self.tokenizer.end_of_text == GPT2_TOKENS - 1:
                return content
            self._gpt2 = self._gpt2 or load_tokenizer("gpt2", self.gpt2_folder)
            content = self._gpt2.decode(content.tolist())
        try:
            return self.tokenizer.encode(content)
        except ValueError as error:  # half of a surrogate pair, or a run that exhausts the BPE's pattern
            raise InputError(f"{document.where}: cannot be tokenised ({error}); mend or remove it") from None
