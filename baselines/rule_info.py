"""What is known of each rule without building it: its settings, its parameters and its cost."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat

from baselines.settings import Fraction, ModelSettings, Settings

# A stream starts from embeddings of its own (`table`), from those that x starts from (`shared`), as x itself
# (`copy`, which differs only in having sinusoidal positions too), or at a constant.
Start = Literal["table", "shared", "copy", "zero", "one"]
# One velocity LayerNorm for each step, one shared within a block, or none.
Norm = Literal["step", "block", "none"]


class MomentumSettings(Settings):
    """Initial values of the learned scalars. A β or μ of exactly 0 or 1 stays fixed."""

    beta: Fraction = 0.5
    gamma: PositiveFloat = math.log(2)  # softplus(0)
    v0: Start = "table"
    norm: Norm = "step"


class LookaheadSettings(MomentumSettings):
    mu: Fraction = 0.5


class HamiltonianSettings(MomentumSettings):
    """Friction or a velocity norm would make the step no longer symplectic, so both are off."""

    beta: Fraction = 1.0
    norm: Norm = "none"


class SkipSettings(Settings):
    x0: Literal["shared", "table"] = "shared"


class ValueSettings(Settings):
    learned: bool = True


class HyperSettings(Settings):
    streams: Annotated[int, Field(ge=1, le=64)] = 4
    dynamic: bool = True


@dataclass(frozen=True)
class Footprint:
    """What a rule adds to the plain GPT, and how often a block calls each oracle, on average over the blocks."""

    tables: int = 0  # the streams that have embeddings of their own
    block_parameters: float = 0  # less those of any oracle that it leaves unused
    attention_calls: float = 1
    mlp_calls: float = 1
    block_flops: float = 0  # of its own matmuls, for one token, forwards and backwards


@dataclass(frozen=True)
class RuleInfo:
    settings: type[Settings]
    footprint: Callable[[Any, ModelSettings], Footprint]  # of its settings and the model's
    code: str = ""  # the digest of the plugin that defines it
    # Values that pass between layers keep the loss only under a teleport that moves them all alike.
    shares_values: bool = False


def is_learned(fraction: float) -> bool:
    return 0 < fraction < 1


def _stateless(settings: Settings, model: ModelSettings, *, mlp_calls: int) -> Footprint:
    return Footprint(mlp_calls=mlp_calls)


def _momentum(
    settings: MomentumSettings,
    model: ModelSettings,
    *,
    steps: int = 1,
    attention_calls: int = 1,
    mlp_calls: int = 1,
) -> Footprint:
    scalars = 1 + is_learned(settings.beta) + is_learned(getattr(settings, "mu", 0))
    norms = {"step": steps, "block": 1, "none": 0}[settings.norm]
    parameters = steps * scalars + norms * model.width
    return Footprint(int(settings.v0 == "table"), parameters, attention_calls, mlp_calls)


def _verlet(settings: MomentumSettings, model: ModelSettings, *, attention_calls: int) -> Footprint:
    # The model's last kick changes only v, which the head does not read, so it has no backward pass.
    spared = 2 * oracle_flops(model, attention_calls - 1, 1) / 3 / (model.loops * model.layers)
    momentum = _momentum(settings, model, attention_calls=attention_calls, mlp_calls=2)
    return replace(momentum, block_flops=-spared)


def _hamiltonian(settings: HamiltonianSettings, model: ModelSettings) -> Footprint:
    momentum = _momentum(settings, model)
    return replace(momentum, block_parameters=momentum.block_parameters + 1)  # δ


def _embedding_skip(settings: SkipSettings, model: ModelSettings) -> Footprint:
    return Footprint(int(settings.x0 == "table"), block_parameters=2)


def _value_residual(settings: ValueSettings, model: ModelSettings) -> Footprint:
    return Footprint(block_parameters=2 * settings.learned * (model.layers - 1) / model.layers)


def _hyper_connections(settings: HyperSettings, model: ModelSettings) -> Footprint:
    n, width = settings.streams, model.width
    parameters = n * (n + 2) + settings.dynamic * (width * (n + 3) + 2)
    products = n * (n + 1) * width + settings.dynamic * n * width * (n + 2)
    return Footprint(block_parameters=2 * parameters, block_flops=2 * 6 * products)


def _built_in() -> dict[str, RuleInfo]:
    rules = {
        "embedding-skip": RuleInfo(SkipSettings, _embedding_skip),
        "value-residual": RuleInfo(ValueSettings, _value_residual, shares_values=True),
        "hyper-connections": RuleInfo(HyperSettings, _hyper_connections),
        "denseformer": RuleInfo(Settings, lambda _, m: Footprint(block_parameters=(m.layers + 3) / 2)),
        "attention-residuals": RuleInfo(Settings, lambda _, m: Footprint(block_parameters=2 * m.width)),
        "verlet": RuleInfo(MomentumSettings, partial(_verlet, attention_calls=2)),
        "verlet-strang": RuleInfo(MomentumSettings, partial(_verlet, attention_calls=1)),
        "symplectic-euler": RuleInfo(HamiltonianSettings, _hamiltonian),
        "imex-1": RuleInfo(MomentumSettings, _momentum),
        "imex-2": RuleInfo(MomentumSettings, partial(_momentum, attention_calls=2)),
    }
    for splitting, steps, mlp_calls in (("euler", 1, 1), ("lie-trotter", 2, 1), ("strang", 3, 2)):
        footprint = partial(_momentum, steps=steps, mlp_calls=mlp_calls)
        rules[f"gd-{splitting}"] = RuleInfo(Settings, partial(_stateless, mlp_calls=mlp_calls))
        rules[f"polyak-{splitting}"] = RuleInfo(MomentumSettings, footprint)
        rules[f"nesterov-{splitting}"] = RuleInfo(LookaheadSettings, footprint)
    return rules


BUILT_IN_RULES: Mapping[str, RuleInfo] = _built_in()


def _mlp_weights(model: ModelSettings) -> int:
    return (3 if model.activation == "swiglu" else 2) * model.width * model.hidden_width


def non_positional_parameters(model: ModelSettings, vocabulary: int, rule: Footprint) -> int:
    """The count that the paper states: everything but the position embeddings."""
    embeddings = 1 + (not model.tied_head) + rule.tables
    norms = 2 * model.width + 2 * model.qk_norm * model.width // model.heads
    block = 4 * model.width**2 + _mlp_weights(model) + norms + rule.block_parameters
    return embeddings * vocabulary * model.width + round(model.layers * block) + model.width


def oracle_flops(model: ModelSettings, attention_calls: float, mlp_calls: float) -> float:
    attention = 4 * model.width**2 + 2 * model.context * model.width
    return 6 * (attention_calls * attention + mlp_calls * _mlp_weights(model))


def flops_per_token(model: ModelSettings, vocabulary: int, rule: Footprint) -> int:
    """The matmul FLOPs of one forward and backward pass, counted as in PaLM's definition of MFU."""
    block = oracle_flops(model, rule.attention_calls, rule.mlp_calls) + rule.block_flops
    return round(model.loops * model.layers * block) + 6 * vocabulary * model.width
