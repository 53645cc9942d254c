"""What is known of each rule without building it: its settings, its parameters and its cost."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from pydantic import PositiveFloat

from baselines.settings import Fraction, ModelSettings, Settings

# A stream starts from embeddings of its own (`table`), from those that x starts from (`shared`), or at a constant.
Start = Literal["table", "shared", "zero", "one"]
# One velocity LayerNorm for each step, one shared within a block, or none.
Norm = Literal["step", "block", "none"]

PAPER_RULES = tuple(
    f"{template}-{splitting}"
    for splitting in ("euler", "lie-trotter")
    for template in ("gd", "polyak", "nesterov")
)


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


@dataclass(frozen=True)
class Footprint:
    """What a rule adds to the plain GPT, and how often a block calls each oracle, on average over the blocks."""

    tables: int = 0  # the streams that have embeddings of their own
    block_parameters: int = 0
    attention_calls: float = 1
    mlp_calls: float = 1


@dataclass(frozen=True)
class RuleInfo:
    settings: type[Settings]
    footprint: Callable[[Any, ModelSettings], Footprint]  # of its settings and the model's
    code: str = ""  # the digest of the plugin that defines it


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


def _hamiltonian(settings: HamiltonianSettings, model: ModelSettings) -> Footprint:
    momentum = _momentum(settings, model)
    return replace(momentum, block_parameters=momentum.block_parameters + 1)  # δ


def _built_in() -> dict[str, RuleInfo]:
    rules = {
        "verlet": RuleInfo(MomentumSettings, partial(_momentum, attention_calls=2, mlp_calls=2)),
        "verlet-strang": RuleInfo(MomentumSettings, partial(_momentum, mlp_calls=2)),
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


def non_positional_parameters(model: ModelSettings, vocabulary: int, rule: Footprint) -> int:
    """The count that the paper states: everything but the position embeddings."""
    embeddings = 1 + (not model.tied_head) + rule.tables
    block = 12 * model.width**2 + 2 * model.width + rule.block_parameters
    return embeddings * vocabulary * model.width + model.layers * block + model.width


def flops_per_token(model: ModelSettings, vocabulary: int, rule: Footprint) -> int:
    """The matmul FLOPs of one forward and backward pass, counted as in PaLM's definition of MFU."""
    attention = 4 * model.width**2 + 2 * model.context * model.width
    block = rule.attention_calls * attention + rule.mlp_calls * 8 * model.width**2
    return 6 * (round(model.layers * block) + vocabulary * model.width)
