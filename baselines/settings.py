"""Settings of the model, its optimisers and teleportation. The defaults are the paper's small model."""

from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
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
Selector = Literal["best-of-n", "diagonal-optimum", "full-optimum", "random", "orthogonal"]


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
    tied_head: bool = True
    init_std: PositiveFloat = 0.02
    # Start the output projections smaller by 1/√(2L), as GPT-2 does.
    scaled_projections: bool = True

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} is not a multiple of heads {self.heads}")
        if self.positions == "rotary" and self.width // self.heads % 2:
            raise ValueError(f"rotary positions need an even head width, not {self.width // self.heads}")
        return self


class OptimSettings(Settings):
    # `muon` is Muon on the blocks' matrices with AdamW on the rest; the others train everything alone.
    name: Literal["muon", "adamw", "sgd"] = "muon"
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
    # The share of all steps over which `wsd` falls linearly to the floor.
    decay: Annotated[float, Field(gt=0, le=1)] = 0.2
    floor: Fraction = 0.1

    def warmup_steps(self, steps: int) -> int:
        return round(self.warmup * steps)


class TeleportSettings(Settings):
    selector: Selector = "best-of-n"
    # `auto` is the largest group that the model's positional encoding allows.
    group: Literal["auto"] | Group = "auto"
    events: PositiveInt = 4
    # The events are spread evenly over this first share of training.
    until: Annotated[float, Field(gt=0, le=1)] = 0.2
    draws: PositiveInt = 16
    radius: Annotated[float, Field(gt=1)] = 1.25
    total_radius: Annotated[float, Field(gt=1)] = 2.0
    state: Literal["move", "reset"] = "move"

    def steps(self, total: int) -> frozenset[int]:
        span = self.until * total
        return frozenset(max(1, round(span * k / self.events)) for k in range(1, self.events + 1))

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
