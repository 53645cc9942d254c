"""Small float64 models whose every weight differs from its start, so that no term can hide behind a 1 or a 0."""

import torch

from baselines.model import GPT
from baselines.registry import scheme
from baselines.settings import ModelSettings

VOCABULARY = 23
POSITIONS = ("learned", "sinusoidal", "rotary")


MODERN = {"norm": "rms", "activation": "swiglu", "qk_norm": True, "positions": "rotary"}


def small_model(
    rule="nesterov-lie-trotter", positions="learned", seed=0, activation="gelu", block=(), **rule_settings
):
    shape = {"layers": 2, "heads": 2, "width": 8, "context": 7}
    settings = ModelSettings(**shape | {"positions": positions, "activation": activation} | dict(block))
    model = GPT(settings, VOCABULARY, scheme(rule, **rule_settings), seed).double()
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.3 * torch.randn(weight.shape, generator=random, dtype=torch.float64))
    return model


def batch(seed=0):
    tokens = torch.randint(VOCABULARY, (3, 8), generator=torch.Generator().manual_seed(seed))
    return tokens[:, :-1], tokens[:, 1:]


def gradients(model, seed=0):
    model.zero_grad()
    model(*batch(seed)).backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters()}
