"""Registers our runs with lm-evaluation-harness as the model `yuriibench`.

`python -m harness.evaluation.adapter` is lm-eval's own command line, with that model added.
"""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from harness.evaluation.model import best_device, open_named

# This is lm-eval's default for a task that sets no length.
GENERATED_TOKENS = 256


class YuriibenchLM(LM):  # type: ignore[misc]
    def __init__(
        self,
        run: Path | str,
        weights: str = "best",
        plugins: str = "",
        device: str | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
    ) -> None:
        """`plugins` lists files as $PATH does. lm-eval's batch sizes are ignored, as we batch by tokens."""
        super().__init__()
        # lm-eval's command line asks for cuda:0 by default, even on a machine without a GPU.
        chosen = torch.device(device) if device and torch.cuda.is_available() else best_device()
        files = [Path(plugin) for plugin in plugins.split(os.pathsep) if plugin]
        self.model = open_named(str(run), weights, files, chosen)
        self._seeds = itertools.count()

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return list(self.model.likelihoods([self.model.request(*request.args) for request in requests]))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        texts = (self.model.encode(request.args[0]) for request in requests)
        whole = [([self.model.tokenizer.end_of_text, *tokens], len(tokens)) for tokens in texts]
        return [likelihood.log for likelihood in self.model.likelihoods(whole)]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return [self._generate(*request.args) for request in requests]

    def _generate(self, prompt: str, options: dict[str, Any]) -> str:
        until = options.get("until") or []
        stops = [stop for stop in ([until] if isinstance(until, str) else until) if stop]
        max_tokens = options.get("max_gen_toks") or options.get("max_new_tokens") or GENERATED_TOKENS
        temperature = float(options.get("temperature", 1)) if options.get("do_sample") else 0
        drawn = self.model.continuation(prompt, temperature, options.get("top_k"), next(self._seeds))
        tokenizer, tokens, text = self.model.tokenizer, [], ""
        for token in itertools.islice(drawn, max_tokens):
            tokens.append(token)
            text = tokenizer.decode(tokens)
            if token == tokenizer.end_of_text or any(stop in text for stop in stops):
                break
        first_stop = min((text.index(stop) for stop in stops if stop in text), default=len(text))
        return text[:first_stop]


register_model("yuriibench")(YuriibenchLM)

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
