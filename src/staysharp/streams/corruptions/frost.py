"""Frost, which is approximate: a generated texture stands in for the original's photographs.

The texture has the photographs' mean colours and contrast. Its share of fine detail was chosen so that
frozen CIFAR networks lose about as much accuracy as they do under the photographs.
"""

import functools
import math

import torch
from torch import Tensor

from staysharp.streams.corruptions.draws import Draws

_SIDE = 640
# Mean red, green and blue, and the grey deviation within a crop, of the five photographs that are drawn.
_PHOTOGRAPHS = (
    (78, 149, 166, 16),
    (201, 205, 214, 20),
    (201, 205, 214, 20),
    (138, 153, 165, 26),
    (112, 123, 135, 34),
)
_CRYSTAL_SHARE = 0.85  # of the variance; the rest is cloud
_NEEDLES = 12000


def frost(x: Tensor, draws: Draws, kept: float, added: float, shrink: float) -> Tensor:
    count, _, height, width = x.shape
    rows, columns = (
        (draws.integers(0, _SIDE, count, 1) + round(shrink) * torch.arange(size, device=x.device)) % _SIDE
        for size in (height, width)
    )
    crops = _texture(x.device)[rows[:, None, :, None], columns[:, None, None, :]]
    looks = x.new_tensor(_PHOTOGRAPHS)[draws.integers(0, len(_PHOTOGRAPHS), count), :, None, None]
    ice = (looks[:, :3] + looks[:, 3:] * crops).clamp_(0, 255)
    return ice.mul_(added).add_(x, alpha=kept)


@functools.cache
def _texture(device: torch.device) -> Tensor:
    """One tile that wraps around, with mean 0 and deviation 1: ice needles over a cloudy film."""
    draws = Draws(torch.Generator().manual_seed(0), torch.device("cpu"))
    frequency = torch.hypot(torch.fft.fftfreq(_SIDE)[:, None], torch.fft.rfftfreq(_SIDE))

    def shaped(layer: Tensor, gain: Tensor) -> Tensor:
        layer = torch.fft.irfft2(torch.fft.rfft2(layer) * gain)
        return (layer - layer.mean()) / layer.std()

    cloud = shaped(draws.normal(0, 1, _SIDE, _SIDE), (frequency**2 + 200**-2) ** -0.75)
    crystals = shaped(_needles(draws), torch.exp(-2 * (math.pi * frequency) ** 2))
    return (math.sqrt(_CRYSTAL_SHARE) * crystals + math.sqrt(1 - _CRYSTAL_SHARE) * cloud).to(device)


def _needles(draws: Draws) -> Tensor:
    """Short straight lines that fade towards their tips, in sheaves that share a root."""
    roots = draws.uniform(0, _SIDE, 2, _NEEDLES // 6, 1).repeat_interleave(6, dim=1)
    angles = draws.uniform(0, 2 * math.pi, _NEEDLES, 1)
    lengths = draws.uniform(4, 40, _NEEDLES, 1)
    along = torch.linspace(0.15, 1, 40)
    rows, columns = (roots + torch.stack([angles.sin(), angles.cos()]) * lengths * along).long() % _SIDE
    ink = lengths * (1.2 - along) * draws.uniform(0, 1, _NEEDLES, 1)
    return torch.bincount((rows * _SIDE + columns).flatten(), ink.flatten(), _SIDE**2).view(_SIDE, _SIDE)
