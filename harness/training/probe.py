"""A run's probe: a few steps on fixed tokens, of a narrow model with the run's settings and of one full-size layer.

Code that gives the same numbers is taken to train the run alike. Stored probes depend on every constant here, so
none of them may change.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from baselines.model import GPT
from baselines.optimisers import choices_for, group_by_shape, rate_factor
from baselines.settings import ModelSettings
from baselines.vetting import Trial, one_thread
from harness.data.tokenizers import Tokens
from harness.rules import RuleRegistry
from harness.runs.metrics import Line, finite
from harness.runs.records import Formulas, Probe
from harness.runs.snapshot import source_digest
from harness.spec import RunSpec
from harness.training import loop
from harness.training.execution import Execution
from harness.training.ranks import Ranks
from harness.training.recorder import TrainingState
from harness.training.trainer import Trainer
from harness.training.weights import build_model, forward_probe, narrow_model
from paper_tables.names import BASELINE

# docs/formats.md has the drift between processors that this allows for.
TOLERANCE = 2e-5
# Higher learning rates make training chaotic, so that two processors would disagree.
_HIGHEST_RATES = {"muon_lr": 0.05, "adamw_lr": 0.01, "sgd_lr": 1.0}
# At this width and context, the one layer takes a few seconds on one core.
_LARGEST = 1024
# In a wide model, higher values of these are chaotic too.
_HIGHEST_AT_FULL_SIZE = {"qk_init_scale": 4.0, "init_std": 0.05}
_MOST_NEWTON_SCHULZ_STEPS = 6
_FIXED: dict[str, Any] = {
    "dataset": "probe",
    "size": "probe",
    "seed": 0,
    "data": {"tokenizer": "bytes"},
    "train": {"steps": 10, "batch_size": 4, "precision": "float32"},
}


def narrow(spec: RunSpec, model: ModelSettings) -> RunSpec:
    values: dict[str, Any] = spec.model_dump() | _FIXED | {"model": model}
    values["eval"] = {"every": 10, "tokens": 4 * model.context}
    if spec.schedule.warmup_steps:  # The probe must reach the decay too.
        values["schedule"]["warmup_steps"] = 2
    if spec.optim_code:
        values["optim_settings"]["lr"] = min(spec.optim_settings["lr"], _HIGHEST_RATES["adamw_lr"])
    values["optim"] |= {key: min(values["optim"][key], most) for key, most in _HIGHEST_RATES.items()}
    return RunSpec.model_validate(values)


def without_plugins(spec: RunSpec) -> RunSpec:
    if spec.rule_code:
        spec = spec.model_copy(update={"rule": BASELINE, "rule_settings": {}, "rule_code": ""})
    if spec.optim_code:
        adamw = spec.optim.model_copy(update={"name": "adamw"})
        spec = spec.model_copy(update={"optim": adamw, "optim_settings": {}, "optim_code": ""})
    return spec


def _tokens(context: int, split: str) -> Tokens:
    """Few distinct tokens give the model something to learn, and the steps reach a second epoch."""
    digest = hashlib.shake_128(split.encode()).digest(400 * context // 12)
    return np.frombuffer(digest, np.uint8).astype(np.uint16) % 32


@one_thread()
def trained_numbers(spec: RunSpec, registry: RuleRegistry) -> list[float | None]:
    """Each step's losses and gradient norm, and then the weights' norm, which shows a change of weight decay."""
    spec = narrow(spec, narrow_model(spec, registry))
    model = build_model(spec, registry)
    trainer = Trainer(model, spec, Execution(micro_batch_size=3), Ranks(), registry.optimiser(spec))
    return _numbers(model, [line for line, _ in _steps_after(0, trainer)])


def _steps_after(step: int, trainer: Trainer) -> Iterator[tuple[Line, bool]]:
    return loop.steps(trainer, partial(_tokens, trainer.spec.model.context), TrainingState(step))


def _numbers(model: GPT, lines: Sequence[Line]) -> list[float | None]:
    keys = "train_loss", "val_loss", "grad_norm"
    numbers = [line.get(key) for line in lines for key in keys if key in line]
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    return list(finite([*numbers, weights.double().norm().item()]))


class _WithoutRounding(TorchDispatchMode):
    """Skips every cast to bf16, whose rounding differs between processors by more than an edit may change."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and kwargs.get("dtype") == torch.bfloat16:
            kwargs = kwargs | {"dtype": torch.float32}
        return operation(*args, **(kwargs or {}))


def formulas_of(spec: RunSpec, options: Execution) -> Formulas:
    if options.compile:
        return "compiled"
    return "cpu" if (options.device, spec.train.precision) == ("cpu", "float32") else "plain"


def one_layer(spec: RunSpec) -> RunSpec:
    """The run with one layer and one sequence a step. The narrow model covers its plugins and its teleports."""
    spec = without_plugins(spec)
    model = spec.model.model_dump() | {"layers": 1, "loops": 1, "context": min(spec.model.context, _LARGEST)}
    model |= {key: min(model[key], most) for key, most in _HIGHEST_AT_FULL_SIZE.items()}
    if spec.model.width > _LARGEST:
        model |= {"width": _LARGEST, "heads": 16}
    train, validation = spec.train.model_dump() | {"batch_size": 1}, {"every": spec.train.steps}
    changes = {"teleport": "off", "schedule": spec.schedule, "train": train}
    changes["eval"] = validation | {"tokens": model["context"]}
    values: dict[str, Any] = narrow(spec, ModelSettings(**model)).model_dump() | changes
    values["optim"]["newton_schulz_steps"] = min(spec.optim.newton_schulz_steps, _MOST_NEWTON_SCHULZ_STEPS)
    return RunSpec.model_validate(values)


@one_thread()
def full_size_numbers(spec: RunSpec, formulas: Formulas) -> list[float | None]:
    """Shows an edit that acts only at the run's width or context, late in the run, in bf16 or in compiled code."""
    spec = one_layer(spec)
    model, steps = build_model(spec, RuleRegistry()), spec.train.steps
    trainer = Trainer(model, spec, Execution(), Ranks())
    if formulas == "compiled":  # Compiling would take minutes, so the same Python runs eagerly.
        from unittest.mock import patch

        model.compile_parts(disable=True)
        model.forward = patch("torch.compiler.is_compiling", lambda: True)(model.forward)  # type: ignore[method-assign]
    with nullcontext() if formulas == "cpu" else _WithoutRounding():  # type: ignore[no-untyped-call]
        lines = [next(_steps_after(step, trainer))[0] for step in (steps // 2, steps - 1)]
    rates = (rate_factor(spec.schedule, step, steps) for step in range(1, steps + 1, 1 + steps // 10_000))
    return [*_numbers(model, lines), sum(rates)]


def agree(ours: Sequence[float | None], theirs: Sequence[float | None]) -> bool:
    return len(ours) == len(theirs) and all(
        a == b if a is None or b is None else math.isclose(a, b, rel_tol=TOLERANCE)
        for a, b in zip(ours, theirs, strict=True)
    )


def take_probe(spec: RunSpec, registry: RuleRegistry) -> Probe:
    """A plugin's run also gets the baseline's numbers, so that the harness can be checked without that plugin."""
    training, forward, is_unlike = {}, None, False
    if spec.plugin_code:
        training[without_plugins(spec).rule] = trained_numbers(without_plugins(spec), registry)
    if registry.can_train(spec):
        name = f"{spec.rule} {spec.optim.name}" if spec.optim_code else spec.rule
        training[name], forward = trained_numbers(spec, registry), finite(forward_probe(spec, registry))
        is_unlike = bool(spec.rule_code) and _unlike_releases(spec, registry)
    return Probe(code=[source_digest()], training=training, forward=forward, unlike_releases=is_unlike)


@torch.no_grad()
def _unlike_releases(spec: RunSpec, registry: RuleRegistry) -> bool:
    """The releases without probes chose each weight's group by its shape, and validated in training mode."""
    trial = Trial(registry.scheme(spec), spec.model)
    model = trial.model(moved=True)
    groups = ((choices_for(w).get("group"), group_by_shape(name, w)) for name, w in model.named_parameters())
    is_regrouped = any(chosen not in (None, by_shape) for chosen, by_shape in groups)
    return is_regrouped or bool(trial.loss(model.train()) != trial.loss(model.eval()))


def same_training(ours: Probe, theirs: Probe) -> bool:
    shared = ours.training.keys() & theirs.training.keys()
    return all(agree(ours.training[rule], theirs.training[rule]) for rule in shared)


def repeats(stored: Probe, spec: RunSpec, registry: RuleRegistry) -> bool:
    """Whether this process's code gives the probe that a run of this spec has stored."""
    if source_digest() in stored.code and not spec.plugin_code:
        return True
    return same_training(take_probe(spec, registry), stored) and same_at_full_size(stored, spec)


def same_at_full_size(
    stored: Probe,
    spec: RunSpec,
    numbers: Callable[[RunSpec, Formulas], list[float | None]] = full_size_numbers,
) -> bool:
    if source_digest() in stored.code:  # No plugin has a part in these numbers.
        return True
    return all(agree(numbers(spec, formulas), theirs) for formulas, theirs in stored.full_size.items())
