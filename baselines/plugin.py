"""All that a plugin file needs to define a template, a splitting or a whole rule. See `docs/rules.md`."""

from baselines.registry import register
from baselines.settings import Settings
from baselines.streams import (
    Oracle,
    Rule,
    Scalar,
    Sigmoid,
    Softplus,
    Splitting,
    Streams,
    Template,
    layer_norm,
)

__all__ = [
    "Oracle",
    "Rule",
    "Scalar",
    "Settings",
    "Sigmoid",
    "Softplus",
    "Splitting",
    "Streams",
    "Template",
    "layer_norm",
    "register",
]
