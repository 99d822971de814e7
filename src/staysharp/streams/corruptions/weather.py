"""Snow and fog."""

import torch
from torch import Tensor

from staysharp.streams.corruptions import filters
from staysharp.streams.corruptions.draws import Draws


def snow(
    x: Tensor,
    draws: Draws,
    mean: float,
    deviation: float,
    flake_size: float,
    threshold: float,
    radius: float,
    sigma: float,
    kept: float,
) -> Tensor:
    layer = filters.zoom(draws.normal(mean, deviation, len(x), 1, *x.shape[2:]), flake_size)
    layer = filters.truncate(255 * layer * (layer >= threshold))
    flakes = filters.streak(layer, radius, sigma, draws.uniform(-135, -45, len(x)))
    red, green, blue = x.split(1, dim=1)
    grey = 0.299 * red + 0.587 * green + 0.114 * blue
    whitened = torch.maximum(x, 1.5 * grey + 127.5)
    return whitened.lerp_(x, kept).add_(flakes + flakes.flip(2, 3))


def fog(x: Tensor, draws: Draws, thickness: float, decay: float) -> Tensor:
    height, width = x.shape[2:]
    levels = max(1, (max(height, width) - 1).bit_length())
    haze = _height_maps(draws, x.new_zeros(len(x), 1, 1), levels, decay)[:, None, :height, :width]
    peak = x.amax((1, 2, 3), keepdim=True)
    return x.add(haze, alpha=255 * thickness).mul_(peak / (peak + 255 * thickness).clamp(min=1e-6))


def _height_maps(draws: Draws, corners: Tensor, levels: int, decay: float) -> Tensor:
    """Refine wrapping grids by diamond-square steps, each doubling the side, and stretch them to [0, 1]."""
    for level in range(levels):
        count, side, _ = corners.shape
        roughness = decay ** (-2 * level)
        noise = draws.uniform(-roughness, roughness, 3, count, side, side)
        across, down = corners + corners.roll(-1, 2), corners + corners.roll(-1, 1)
        centres = (across + across.roll(-1, 1)) / 4 + noise[0]
        finer = corners.new_empty(count, 2 * side, 2 * side)
        finer[:, ::2, ::2] = corners
        finer[:, 1::2, 1::2] = centres
        finer[:, ::2, 1::2] = (across + centres + centres.roll(1, 1)) / 4 + noise[1]
        finer[:, 1::2, ::2] = (down + centres + centres.roll(1, 2)) / 4 + noise[2]
        corners = finer
    corners = corners - corners.amin((1, 2), keepdim=True)
    return corners / corners.amax((1, 2), keepdim=True)
