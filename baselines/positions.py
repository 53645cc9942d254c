"""The two fixed positional encodings. Both pair neighbouring coordinates: (0, 1), (2, 3), …"""

import torch
from torch import Tensor, nn

from baselines.kernels import is_eager_cpu_float32

WAVELENGTH_BASE = 10_000.0


def _angles(context: int, width: int) -> Tensor:
    """(context, ⌈width / 2⌉), computed in float64, because late positions lose digits in float32."""
    frequencies = WAVELENGTH_BASE ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    return torch.outer(torch.arange(context, dtype=torch.float64), frequencies)


def sinusoids(context: int, width: int) -> Tensor:
    """The position encoding of the original transformer, (context, width)."""
    angles = _angles(context, width)
    return torch.stack((angles.sin(), angles.cos()), -1).flatten(1)[:, :width].float()


class Rotary(nn.Module):
    """Turns each pair of a head's coordinates by an angle proportional to the position."""

    def __init__(self, context: int, head_width: int) -> None:
        super().__init__()
        angles = _angles(context, head_width)
        self.cos = nn.Buffer(angles.cos().float(), persistent=False)
        self.sin = nn.Buffer(angles.sin().float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:  # (batch, heads, time, head width)
        cos, sin = self.cos[: x.shape[-2]], self.sin[: x.shape[-2]]
        if is_eager_cpu_float32(x):  # One complex product takes the place of seven passes.
            pairs = torch.view_as_complex(x.contiguous().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2)
        a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2).to(x.dtype)
