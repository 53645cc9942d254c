"""All that a plugin file needs to define a template, a splitting, a rule or a metric. See `docs/rules.md`."""

from baselines.metrics import Layer, metric
from baselines.registry import register
from baselines.rules import Oracle, Rule, Scalar, Sigmoid, Softplus, Splitting, Streams, Template, layer_norm
from baselines.settings import Settings

__all__ = [
    "Layer",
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
    "metric",
    "register",
]
