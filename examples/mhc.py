"""Manifold-constrained hyper-connections (arXiv 2512.24880), as a template. It adds `mhc-lie-trotter`."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from baselines.plugin import Oracle, Settings, Start, Streams, Template, Unbounded, mix, register, train_as


class MhcSettings(Settings):
    streams: int = 4


@register("mhc")
class Mhc(Template):
    Settings = MhcSettings

    def __init__(self, width: int, settings: MhcSettings) -> None:
        super().__init__(width, settings)
        n, self.scale = settings.streams, Unbounded(0.01)
        # The columns are for reading, for writing, and for mixing, which starts near the identity.
        self.static = train_as(nn.Parameter(torch.cat([torch.randn(n, 2), 8 * torch.eye(n)], 1)), "scalars")
        self.dynamic = train_as(nn.Parameter(torch.zeros(n * width, n * (n + 2))), "norms")

    @classmethod
    def starts(cls, settings: MhcSettings) -> Mapping[str, Start]:
        return {f"h{i}": "copy" for i in range(1, settings.streams)}

    def forward(self, oracle: Oracle, *streams: Tensor) -> Streams:
        h, flat = torch.stack(streams, -2), torch.cat(streams, -1)
        change = (F.rms_norm(flat, flat.shape[-1:]) @ self.dynamic).unflatten(-1, self.static.shape)
        read, write, keep = (self.static + self.scale() * change).split([1, 1, len(streams)], -1)
        keep = keep.exp()
        for _ in range(20):  # Sinkhorn's iteration makes it doubly stochastic.
            keep = F.normalize(F.normalize(keep, 1, -2), 1, -1)
        update = oracle(mix(read.sigmoid().mT, h).squeeze(-2))
        return tuple((mix(keep, h) + 2 * write.sigmoid() * update.unsqueeze(-2)).unbind(-2))

    def read_out(self, *streams: Tensor) -> Tensor:
        return torch.stack(streams).sum(0)
