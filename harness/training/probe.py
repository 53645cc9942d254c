"""A run's probe: a few steps of a narrow model with the run's settings, on fixed tokens.

Code that gives the same numbers is taken to train the run alike. Stored probes depend on every constant here, so
none of them may change.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from baselines.rule_info import BUILT_IN_RULES
from harness.data.tokenizers import Tokens
from harness.rules import RuleRegistry
from harness.runs.metrics import finite
from harness.runs.records import Probe
from harness.runs.snapshot import source_digest
from harness.spec import RunSpec
from harness.training import loop
from harness.training.execution import Execution
from harness.training.ranks import Ranks
from harness.training.recorder import TrainingState
from harness.training.trainer import Trainer
from harness.training.weights import build_model, forward_probe

BASELINE = "gd-lie-trotter"
# docs/formats.md has the drift between processors that this allows for.
TOLERANCE = 2e-5
_NARROW = {"heads": 2, "width": 16, "context": 12}
# Higher learning rates make training chaotic, so that two processors would disagree.
_HIGHEST_RATES = {"muon_lr": 0.05, "adamw_lr": 0.01, "sgd_lr": 1.0}
_FIXED: dict[str, Any] = {
    "dataset": "probe",
    "size": "probe",
    "seed": 0,
    "data": {"tokenizer": "bytes"},
    "train": {"steps": 10, "batch_size": 4, "precision": "float32"},
    "eval": {"every": 10, "tokens": 48},
}


def narrow(spec: RunSpec) -> RunSpec:
    """It keeps the depth, because a rule may behave differently in each layer."""
    values = spec.model_dump() | _FIXED
    values["model"] |= _NARROW
    values["optim"] |= {key: min(values["optim"][key], most) for key, most in _HIGHEST_RATES.items()}
    return RunSpec.model_validate(values)


def with_baseline_rule(spec: RunSpec) -> RunSpec:
    settings = BUILT_IN_RULES[BASELINE].settings().model_dump(mode="json")
    return spec.model_copy(update={"rule": BASELINE, "rule_settings": settings, "rule_code": ""})


def _tokens(split: str) -> Tokens:
    """Few distinct tokens give the model something to learn, and the steps reach a second epoch."""
    return np.frombuffer(hashlib.shake_128(split.encode()).digest(400), np.uint8).astype(np.uint16) % 32


def trained_numbers(spec: RunSpec, registry: RuleRegistry) -> list[float | None]:
    """Each step's losses and gradient norm, and then the weights' norm, which shows a change of weight decay."""
    spec, threads = narrow(spec), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        model = build_model(spec, registry)
        trainer = Trainer(model, spec, Execution(micro_batch_size=3), Ranks())
        lines = [line for line, _ in loop.steps(trainer, _tokens, TrainingState())]
    finally:
        torch.set_num_threads(threads)
    numbers = [
        line.get(key) for line in lines for key in ("train_loss", "val_loss", "grad_norm") if key in line
    ]
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    return list(finite([*numbers, weights.double().norm().item()]))


def agree(ours: Sequence[float | None], theirs: Sequence[float | None]) -> bool:
    return len(ours) == len(theirs) and all(
        a == b if a is None or b is None else math.isclose(a, b, rel_tol=TOLERANCE)
        for a, b in zip(ours, theirs, strict=True)
    )


def take_probe(spec: RunSpec, registry: RuleRegistry) -> Probe:
    """A plugin's run also gets the baseline's numbers, so that the harness can be checked without that plugin."""
    specs = [with_baseline_rule(spec)] if spec.rule_code else []
    forward = None
    if registry.has_rule_of(spec):
        specs.append(spec)
        forward = forward_probe(spec, registry)
    training = {each.rule: trained_numbers(each, registry) for each in specs}
    return Probe(code=[source_digest()], training=training, forward=finite(forward))


def same_training(ours: Probe, theirs: Probe) -> bool:
    shared = ours.training.keys() & theirs.training.keys()
    return all(agree(ours.training[rule], theirs.training[rule]) for rule in shared)
