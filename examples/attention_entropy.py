"""Logs the entropy of attention in each layer, at every validation of every run.

yuriibench reproduce quick --plugin attention_entropy.py --only teleport=off
"""

import torch
from torch import Tensor

from baselines.plugin import Layer, metric


@metric("attention_entropy")
def attention_entropy(layer: Layer) -> Tensor:
    """In nats, averaged over the sequences, heads and queries."""
    entropy: Tensor = torch.special.entr(layer.attention_weights()).sum(-1)
    return entropy.mean()
