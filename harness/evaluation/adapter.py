"""Our runs as a model of lm-evaluation-harness, named `yuriibench`.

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

from harness.evaluation.likelihood import Request, likelihoods, text_request
from harness.evaluation.model import best_device, open_named
from harness.evaluation.sampling import continuation

# lm-eval's default for a task that names none.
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
        """`plugins` are joined as in $PATH. lm-eval always passes batch sizes; we batch by tokens instead."""
        super().__init__()
        # lm-eval's command line asks for cuda:0 unless it is told otherwise, on any machine.
        opened = torch.device(device) if device and torch.cuda.is_available() else best_device()
        files = [Path(plugin) for plugin in plugins.split(os.pathsep) if plugin]
        self.model = open_named(str(run), weights, files, opened)
        self._draws = itertools.count()

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        found = likelihoods(self.model, (text_request(self.model, *request.args) for request in requests))
        return [(log, greedy) for log, greedy in found]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        texts = (self.model.encode(request.args[0]) for request in requests)
        whole = (Request([self.model.tokenizer.end_of_text, *tokens], len(tokens)) for tokens in texts)
        return [likelihood.log for likelihood in likelihoods(self.model, whole)]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return [self._generate(*request.args) for request in requests]

    def _generate(self, prompt: str, options: dict[str, Any]) -> str:
        until = options.get("until") or []
        stops = [stop for stop in ([until] if isinstance(until, str) else until) if stop]
        most = options.get("max_gen_toks") or options.get("max_new_tokens") or GENERATED_TOKENS
        temperature = float(options.get("temperature", 1)) if options.get("do_sample") else 0
        drawn = continuation(self.model, prompt, temperature, options.get("top_k"), next(self._draws))
        tokenizer, tokens, text = self.model.tokenizer, [], ""
        for token in itertools.islice(drawn, most):
            tokens.append(token)
            text = tokenizer.decode(tokens)
            if token == tokenizer.end_of_text or any(stop in text for stop in stops):
                break
        return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


register_model("yuriibench")(YuriibenchLM)

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
