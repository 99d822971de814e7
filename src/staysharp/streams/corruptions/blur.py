"""Blurs."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from staysharp.streams.corruptions import filters
from staysharp.streams.corruptions.draws import Draws


def gaussian_blur(x: Tensor, draws: Draws, sigma: float) -> Tensor:
    return filters.gaussian(x, sigma)


def motion_blur(x: Tensor, draws: Draws, radius: float, sigma: float) -> Tensor:
    return filters.streak(x, radius, sigma, draws.uniform(-45, 45, len(x)))


def defocus_blur(x: Tensor, draws: Draws, radius: float, sigma: float) -> Tensor:
    kernel = _soft_disc(radius, sigma).to(x.device)
    corner = -(kernel.shape[-1] // 2)
    return filters.correlate(x, kernel, corner, corner, "mirror")


@functools.lru_cache(maxsize=32)
def _soft_disc(radius: float, sigma: float) -> Tensor:
    """The original's kernel. Mirroring at its border leaves a sum of about 1.01 from radius 8."""
    reach = min(8, math.ceil(radius) + 2) if radius <= 8 else radius
    grid = torch.arange(-reach, reach + 1, dtype=torch.float64)
    disc = (grid[:, None] ** 2 + grid**2 <= radius**2).float()
    softening = 1 if radius <= 8 else 2
    return filters.gaussian((disc / disc.sum())[None, None], sigma, softening / max(sigma, 1e-6), "mirror")


def zoom_blur(x: Tensor, draws: Draws, limit: float, step: float) -> Tensor:
    """The mean of the image and its zooms from 1 up to `limit`."""
    factors = np.arange(1, limit, step).tolist()  # its rounding decides the count and some crops' sizes
    # Interpolation is vectorized over channels, so the whole batch becomes the channels of one image.
    planes = x.view(1, -1, *x.shape[2:]).contiguous(memory_format=torch.channels_last)
    total = planes.clone()
    for factor in factors:
        total += filters.zoom(planes, factor)
    return total.div_(len(factors) + 1).reshape(x.shape)


def glass_blur(x: Tensor, draws: Draws, sigma: float, reach: float, passes: float) -> Tensor:
    count, channels, height, width = x.shape
    distance = max(1, round(reach))
    pixels = filters.truncate(filters.gaussian(x, sigma)).flatten(2)
    for _ in range(round(passes)):
        inner = max(0, height - 2 * distance), max(0, width - 2 * distance)
        offsets = draws.integers(-distance, distance, 2, count, *inner)
        sources = glass_sources(offsets, distance, height, width)
        pixels = pixels.gather(2, sources[:, None].expand(-1, channels, -1))
    return filters.gaussian(pixels.view(x.shape), sigma)


def glass_sources(offsets: Tensor, distance: int, height: int, width: int) -> Tensor:
    """Where each pixel's value comes from, after one pass of the original's loop (N, H * W).

    That loop runs backwards over the inner pixels and copies into each its neighbour's current value. A
    neighbour that comes later in the image has been overwritten already, so such links form chains.
    """
    count, rows, columns = offsets.shape[1:]
    steps = offsets.new_zeros(count, height, width)
    first = distance + 1
    steps[:, first : first + rows, first : first + columns] = offsets[0] * width + offsets[1]
    steps = steps.flatten(1)
    own = torch.arange(height * width, device=offsets.device)
    chain_ends = own + steps.clamp(min=0)
    while not torch.equal(further := chain_ends.gather(1, chain_ends), chain_ends):
        chain_ends = further
    return (own + steps).gather(1, chain_ends)
