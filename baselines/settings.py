"""Settings of the model, its optimisers and teleportation. The defaults are the paper's small model."""

import math
from contextvars import ContextVar
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Positions = Literal["learned", "sinusoidal", "rotary"]
Group = Literal["general", "rotary"]
Activation = Literal["gelu", "relu", "relu2", "swiglu"]
Selector = Literal["best-of-n", "majority", "diagonal-optimum", "full-optimum", "random", "orthogonal"]
Pairs = Literal["qk", "vo", "mlp", "qk+vo", "qk+mlp", "vo+mlp", "qk+vo+mlp"]

BUILT_IN_OPTIMISERS = ("muon", "adamw", "sgd")
# The defaults that the selector `majority` brings. They are the public code's on its text task.
MAJORITY_DEFAULTS = {
    "pairs": "qk",
    "draws": 8,
    "scales": "uniform",
    "permute": True,
    "shared": "auto",
    "burst": 16,
    "total_radius": None,
    "state": "keep",
}


class Settings(BaseModel):
    """Settings are frozen and refuse unknown keys, so that a typo never trains the default instead."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_bool_as_number(cls, value: object, info: ValidationInfo) -> object:
        takes_bool = cls.model_fields[str(info.field_name)].annotation in (bool, bool | None)
        if isinstance(value, bool) and not takes_bool:
            raise ValueError(f"{str(value).lower()} does not fit this setting")
        return value


class ModelSettings(Settings):
    layers: PositiveInt = 12
    heads: PositiveInt = 12
    width: PositiveInt = 768
    context: PositiveInt = 1024
    positions: Positions = "learned"
    activation: Activation = "gelu"
    norm: Literal["layer", "rms"] = "layer"
    qk_norm: bool = False
    # The stack of blocks is applied this many times, with the same weights.
    loops: PositiveInt = 1
    tied_head: bool = True
    init_std: PositiveFloat = 0.02
    # Start the output projections smaller by 1/√(2L), as GPT-2 does.
    scaled_projections: bool = True
    # Start the queries' and the keys' matrices larger by this factor.
    qk_init_scale: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} is not a multiple of heads {self.heads}")
        if self.positions == "rotary" and self.width // self.heads % 2:
            raise ValueError(f"rotary positions need an even head width, not {self.width // self.heads}")
        return self

    @property
    def hidden_width(self) -> int:
        """SwiGLU has a third matrix, so as in Llama it is two thirds as wide, and has about as many parameters."""
        return 8 * max(1, round(self.width / 3)) if self.activation == "swiglu" else 4 * self.width

    def initial_std(self, is_output: bool) -> float:
        is_scaled = is_output and self.scaled_projections
        return self.init_std / math.sqrt(2 * self.layers * self.loops) if is_scaled else self.init_std


class Place(NamedTuple):
    model_settings: ModelSettings
    layer: int
    layers: int


# Where in the model the rule that is being built will be.
PLACE: ContextVar[Place] = ContextVar("PLACE")


class OptimSettings(Settings):
    # `muon` is Muon on the blocks' matrices with AdamW on the rest; `adamw` and `sgd` train everything alone.
    name: str = "muon"
    muon_lr: PositiveFloat = 0.02
    muon_momentum: Decay = 0.95
    muon_nesterov: bool = True
    newton_schulz_steps: PositiveInt = 5
    adamw_lr: PositiveFloat = 6e-4
    adamw_beta1: Decay = 0.9
    adamw_beta2: Decay = 0.95
    sgd_lr: PositiveFloat = 0.1
    sgd_momentum: Decay = 0.9
    matrix_decay: NonNegativeFloat = 0.0
    embedding_decay: NonNegativeFloat = 0.1
    stream_table_decay: NonNegativeFloat = 0.1
    scalar_lr_factor: PositiveFloat = 5.0
    clip: PositiveFloat = 1.0


class ScheduleSettings(Settings):
    shape: Literal["cosine", "wsd"] = "cosine"
    warmup: Fraction = 0.1
    # This takes the place of the share `warmup`, so that runs of any length start alike.
    warmup_steps: NonNegativeInt | None = None
    # The share of all steps over which `wsd` falls linearly to the floor.
    decay: Annotated[float, Field(gt=0, le=1)] = 0.2
    floor: Fraction = 0.1

    def warmup_length(self, steps: int) -> int:
        return round(self.warmup * steps) if self.warmup_steps is None else self.warmup_steps

    def decay_length(self, steps: int) -> float:
        return min(self.decay * steps, steps - self.warmup_length(steps))


class TeleportSettings(Settings):
    selector: Selector = "best-of-n"
    # `auto` is the largest group that the model's positional encoding allows.
    group: Literal["auto"] | Group = "auto"
    pairs: Pairs = "qk+vo"
    # The events are spread evenly between two shares of training, and each teleports on `burst` steps in a row.
    events: PositiveInt = 4
    after: Annotated[float, Field(ge=0, lt=1)] = 0.0
    until: Annotated[float, Field(gt=0, le=1)] = 0.2
    burst: PositiveInt = 1
    draws: PositiveInt = 16
    # A draw's scales are log-uniform within `radius`, or uniform between `low` and `high`.
    scales: Literal["log-uniform", "uniform"] = "log-uniform"
    radius: Annotated[float, Field(gt=1)] = 1.25
    low: PositiveFloat = 0.8
    high: PositiveFloat = 1.2
    # Each move ends with a random permutation, or under rotary positions with a random rotation of each pair.
    permute: bool = False
    # What one move serves. `auto` is all heads and layers, but only all layers for rotary queries and keys.
    shared: Literal["none", "heads", "layers", "all", "auto"] = "none"
    total_radius: Annotated[float, Field(gt=1)] | None = 2.0
    state: Literal["move", "reset", "keep"] = "move"

    @model_validator(mode="before")
    @classmethod
    def _with_the_selectors_defaults(cls, values: Any) -> Any:
        is_majority = isinstance(values, dict) and values.get("selector") == "majority"
        return MAJORITY_DEFAULTS | values if is_majority else values

    @field_validator("total_radius", mode="before")
    @classmethod
    def _none_removes_the_bound(cls, value: object) -> object:
        return None if value == "none" else value  # TOML has no null.

    @model_validator(mode="after")
    def _ranges_are_not_empty(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low = {self.low} must be below high = {self.high}")
        if self.after >= self.until:
            raise ValueError(f"after = {self.after} must be below until = {self.until}")
        if self.selector == "majority" and self.draws < 3:
            raise ValueError("majority needs draws of at least 3: with fewer, it could never accept a move")
        return self

    def steps(self, total: int) -> frozenset[int]:
        start, span = self.after * total, (self.until - self.after) * total
        firsts = sorted({max(1, round(start + span * k / self.events)) for k in range(1, self.events + 1)})
        # A burst ends early where the next one starts, or the run ends.
        ends = [*firsts[1:], total + 1]
        bursts = (range(first, min(first + self.burst, end)) for first, end in zip(firsts, ends, strict=True))
        return frozenset(step for burst in bursts for step in burst)

    def moved_pairs(self, activation: Activation = "relu", qk_norm: bool = False) -> list[str]:
        """The pairs of matrices that move. It refuses those that such a model has no symmetry for."""
        pairs = self.pairs.split("+")
        if "mlp" in pairs and activation != "relu":
            raise ValueError(
                f"{activation.upper()} lacks ReLU's scaling symmetry, so a teleport of the MLP would change the "
                "loss; set model.activation to `relu`, or leave `mlp` out of teleportation.pairs"
            )
        if "qk" in pairs and qk_norm:
            raise ValueError(
                "under model.qk_norm a teleport of the queries and keys would change the loss; "
                "leave teleport off, or set teleportation.pairs to `vo`"
            )
        return pairs

    @property
    def shares_layers(self) -> bool:
        return self.shared in ("layers", "all", "auto")

    def group_within(self, symmetry: Group) -> Group:
        """The group to move along in a model whose attention has the given symmetry."""
        if self.group == "general" and symmetry == "rotary":
            raise ValueError(
                "rotary positions have no `general` symmetry, so such a teleport would change the loss; "
                "use the group `auto` or `rotary`"
            )
        return symmetry if self.group == "auto" else self.group


def symmetry_of(positions: Positions) -> Group:
    """The group that can act on a head's queries and keys without changing its attention scores."""
    return "rotary" if positions == "rotary" else "general"
