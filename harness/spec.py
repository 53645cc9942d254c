"""A run's spec, which holds every setting that is meant to change its result. The run's id is its hash."""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from baselines.settings import (
    ModelSettings,
    OptimSettings,
    ScheduleSettings,
    Settings,
    TeleportSettings,
    symmetry_of,
)
from harness.storage import digest_of
from paper_tables.names import LENGTH_KEYS

AXES = ("dataset", "size", "rule", "teleport", "seed")

# List each new setting here, with the default that gives the behaviour from before it existed. At that value it
# stays out of ids and stored specs, so stored runs keep their ids.
ADDED_SETTINGS: dict[str, object] = {
    "data.validation": "split",
    "data.text_column": "text",
    "model.activation": "gelu",
    "model.qk_init_scale": 1.0,
    "model.norm": "layer",
    "model.qk_norm": False,
    "model.loops": 1,
    "schedule.warmup_steps": None,
    "train.tokens_per_parameter": None,
    "optim_code": "",
    "optim_settings": {},
    "teleportation.pairs": "qk+vo",
    "teleportation.after": 0.0,
    "teleportation.burst": 1,
    "teleportation.scales": "log-uniform",
    "teleportation.low": 0.8,
    "teleportation.high": 1.2,
    "teleportation.permute": False,
    "teleportation.shared": "none",
}
# These two stay out of the id in the same way, but every release has stored them.
_OPTIONAL_IN_ID = {"rule_code": "", "data.documents": None}
CODE_KEYS = ("rule_code", "optim_code")


def _without_added_defaults(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    return {
        key: _without_added_defaults(value, f"{key}.") if isinstance(value, dict) else value
        for key, value in values.items()
        if (prefix + key, value) not in ADDED_SETTINGS.items()
    }


# The last token of every tokenizer is its end-of-text token.
GPT2_TOKENS = 50_257
BYTE_TOKENS = 257


def token_count(tokenizer: str) -> int:
    if tokenizer in ("gpt2", "bytes"):
        return GPT2_TOKENS if tokenizer == "gpt2" else BYTE_TOKENS
    match = re.fullmatch(r"gpt2-([1-9]\d*)", tokenizer)
    if not match or not BYTE_TOKENS <= int(match[1]) < GPT2_TOKENS:
        raise ValueError(
            f"unknown tokenizer {tokenizer!r}: use gpt2, bytes, or gpt2-N with N from {BYTE_TOKENS} "
            f"to {GPT2_TOKENS - 1}"
        )
    return int(match[1])


def padded_vocabulary(tokenizer: str) -> int:
    """The token count rounded up to a multiple of 64, which suits tensor cores and gives the paper's 50,304."""
    return 64 * math.ceil(token_count(tokenizer) / 64)


def _valid_folder_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}", name):
        raise ValueError(
            f"{name!r} is used in folder names, so use at most 48 letters, digits, '.', '-' and '_'"
        )
    return name


def _known_tokenizer(name: str) -> str:
    token_count(name)
    return name


Name = Annotated[str, AfterValidator(_valid_folder_name)]


class DataSettings(Settings):
    tokenizer: Annotated[str, AfterValidator(_known_tokenizer)] = "gpt2"
    # Use only the first documents of each split.
    documents: PositiveInt | None = None
    # This share of the documents is held out if the source has no validation split.
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.05
    split_seed: NonNegativeInt = 0
    # With "held-out", that share is held out even if the source has a validation split, which is then not read.
    validation: Literal["split", "held-out"] = "split"
    # The column that holds the documents, in formats that have columns.
    text_column: Annotated[str, Field(min_length=1)] = "text"

    def stored(self) -> dict[str, Any]:
        """The settings as the names of token folders and reference scores hash them."""
        return _without_added_defaults(self.model_dump(), "data.")


class TrainSettings(Settings):
    steps: PositiveInt = 10_000
    # A suite turns this into `steps`, by the number of parameters that the baseline has at the run's size.
    tokens_per_parameter: PositiveFloat | None = None
    batch_size: PositiveInt = 480
    precision: Literal["bf16", "float32"] = "bf16"


class EvalSettings(Settings):
    every: PositiveInt = 100
    tokens: PositiveInt = 4_915_200


class ExecSettings(Settings):
    """How a run is executed, which is not part of its id. The first attempt chooses and stores any unset option."""

    device: Literal["cpu", "cuda"] | None = None
    threads: PositiveInt | None = None
    micro_batch_size: PositiveInt | None = None
    compile: bool | None = None
    deterministic: bool | None = None
    checkpoint_seconds: PositiveFloat = 600
    wandb_project: str | None = None


class RunSpec(Settings):
    dataset: Name
    size: Name
    rule: Name
    teleport: Literal["off", "on"] = "off"
    seed: NonNegativeInt = 0
    data: DataSettings = Field(default_factory=DataSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    optim: OptimSettings = Field(default_factory=OptimSettings)
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    teleportation: TeleportSettings = Field(default_factory=TeleportSettings)
    rule_settings: dict[str, Any] = {}
    rule_code: str = ""  # The digest of a plugin's code. It is empty for a built-in rule.
    # The same two for a plugin's optimiser.
    optim_settings: dict[str, Any] = {}
    optim_code: str = ""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.teleport == "on":
            self.teleportation.group_within(symmetry_of(self.model.positions))
            self.teleportation.moved_pairs(self.model.activation, self.model.qk_norm)
        if self.eval.tokens < self.model.context:
            raise ValueError(f"eval.tokens must be at least one context of {self.model.context} tokens")
        return self

    def settings(self) -> dict[str, Any]:
        """The axes and the settings that affect this run, under the keys that `--set` takes."""
        stored = self.model_dump(mode="json")
        if self.teleport == "off":
            del stored["teleportation"]
        rule = {f"rule.{key}": value for key, value in stored.pop("rule_settings").items()}
        own = {f"optim.{self.optim.name}_{key}": value for key, value in stored.pop("optim_settings").items()}
        return flatten(stored) | rule | own

    @property
    def plugin_code(self) -> str:
        """The digests of the plugins that it trains with."""
        return "+".join(filter(None, [self.rule_code, self.optim_code]))

    def _hashed(self) -> dict[str, Any]:
        left_out = (_OPTIONAL_IN_ID | ADDED_SETTINGS).items()
        return dict(setting for setting in self.settings().items() if setting not in left_out)

    def stored(self) -> dict[str, Any]:
        """The spec as run folders store it."""
        stored = _without_added_defaults(self.model_dump(mode="json"))
        if self.teleportation.selector == "majority":  # It has other defaults, which would fill any gap.
            stored["teleportation"] = self.teleportation.model_dump(mode="json")
        return stored

    @cached_property
    def id(self) -> str:
        axes = f"{self.dataset}_{self.size}_{self.rule}_teleport-{self.teleport}_seed-{self.seed}"
        return f"{axes}_{digest_of(self._hashed(), 10)}"

    @property
    def arm_digest(self) -> str:
        """A digest that is the same for runs that differ only in their seed."""
        return digest_of(self._hashed() | {"seed": None}, 10)

    @cached_property
    def trunk_digest(self) -> str:
        """A digest that is the same for runs that differ only in their length."""
        return digest_of(self._hashed() | dict.fromkeys(LENGTH_KEYS), 10)

    @cached_property
    def trunk_steps(self) -> int:
        """How many of its first steps any longer run would take alike. It is 0 unless the warm-up is fixed."""
        schedule, steps = self.schedule, self.train.steps
        if schedule.shape != "wsd" or schedule.warmup_steps is None:
            return 0
        # Teleports are placed by the run's length.
        teleports = self.teleportation.steps(steps) if self.teleport == "on" else ()
        return min(steps - max(1, math.ceil(schedule.decay_length(steps))), min(teleports, default=steps) - 1)

    @property
    def vocabulary(self) -> int:
        return padded_vocabulary(self.data.tokenizer)

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.model.context

    @property
    def tokens(self) -> int:
        return self.train.steps * self.tokens_per_step


SECTIONS: Mapping[str, type[Settings]] = {
    "data": DataSettings,
    "model": ModelSettings,
    "optim": OptimSettings,
    "schedule": ScheduleSettings,
    "train": TrainSettings,
    "eval": EvalSettings,
    "teleportation": TeleportSettings,
    "exec": ExecSettings,
}
SETTING_KEYS = tuple(f"{section}.{key}" for section, kind in SECTIONS.items() for key in kind.model_fields)


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[key] = value
    return flat
