"""Spatter: drops of water at severities 1 to 3, and mud at 4 and 5."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from staysharp.streams.corruptions import filters
from staysharp.streams.corruptions.draws import Draws

_WATER = (175, 238, 238)
_MUD = (63, 42, 20)
_BOX = (1 / 9,) * 9
_EMBOSS = (-2, -1, 0, -1, 1, 1, 0, 1, 2)
_SOBEL_ACROSS = (-1, 0, 1, -2, 0, 2, -1, 0, 1)
_SOBEL_DOWN = (-1, -2, -1, 0, 0, 0, 1, 2, 1)


def spatter(
    x: Tensor,
    draws: Draws,
    mean: float,
    deviation: float,
    sigma: float,
    threshold: float,
    strength: float,
    muddiness: float,
) -> Tensor:
    layer = filters.gaussian(draws.normal(mean, deviation, len(x), 1, *x.shape[2:]), sigma)
    wet = layer >= threshold
    if muddiness > 0.5:
        opacity = filters.gaussian(wet.float(), strength)
        return x.lerp(x.new_tensor(_MUD)[:, None, None], opacity * (opacity >= 0.8))
    drops = _shade(filters.truncate(255 * layer * wet))
    drops *= strength / drops.amax((2, 3), keepdim=True).clamp(min=1)
    return x + drops * x.new_tensor(_WATER)[:, None, None]


def _shade(layer: Tensor) -> Tensor:
    """Give flat drops a relief, from each pixel's distance to their outlines."""
    distance = distance_to(canny(layer, 50, 150), limit=20)
    relief = _equalize(filters.truncate(_filter(distance, _BOX, "mirror")))
    relief = _filter(relief, _EMBOSS, "mirror").clamp_(0, 255)
    return layer * _filter(relief, _BOX, "mirror").round_()


def _neighbours(padded: Tensor) -> list[Tensor]:
    """The nine shifted views of a layer padded by one, in reading order."""
    height, width = padded.shape[2] - 2, padded.shape[3] - 2
    return [padded[..., i : i + height, j : j + width] for i in range(3) for j in range(3)]


def _filter(layer: Tensor, weights: tuple[float, ...], border: filters.Border) -> Tensor:
    padded = filters.extend(layer, range(-1, layer.shape[2] + 1), range(-1, layer.shape[3] + 1), border)
    total = torch.zeros_like(layer)
    for view, weight in zip(_neighbours(padded), weights, strict=True):
        total.add_(view, alpha=weight)
    return total


def canny(layer: Tensor, low: float, high: float) -> Tensor:
    """Canny's edges as OpenCV defines them: Sobel gradients, L1 strength, no smoothing."""
    across, down = _filter(layer, _SOBEL_ACROSS, "repeat"), _filter(layer, _SOBEL_DOWN, "repeat")
    strength = across.abs() + down.abs()
    nw, north, ne, west, _, east, sw, south, se = _neighbours(functional.pad(strength, (1, 1, 1, 1)))
    sideways = down.abs() < math.tan(math.pi / 8) * across.abs()
    upright = down.abs() > math.tan(3 * math.pi / 8) * across.abs()
    diagonal_rival = torch.where(across * down < 0, ne.maximum(sw), nw.maximum(se))
    ridge = (
        (sideways & (strength > west) & (strength >= east))
        | (upright & (strength > north) & (strength >= south))
        | (~(sideways | upright) & (strength > diagonal_rival))
    )
    candidates = ridge & (strength > low)
    edges = ridge & (strength > high)
    while True:
        grown = edges.clone()
        for view in _neighbours(functional.pad(edges, (1, 1, 1, 1))):
            grown |= view
        grown &= candidates
        if torch.equal(grown, edges):
            return edges
        edges = grown


def distance_to(marks: Tensor, limit: int) -> Tensor:
    """The Euclidean distance to the nearest marked pixel, or `limit` if that is less."""
    squared = (~marks).float() * limit**2
    for axis in (2, 3):
        size, before = squared.shape[axis], squared.clone()
        for shift in range(1, min(limit, size)):
            for target, source in ((0, shift), (shift, 0)):
                rival = before.narrow(axis, source, size - shift) + shift**2
                squared.narrow(axis, target, size - shift).clamp_(max=rival)
    return squared.sqrt_()


def _equalize(layer: Tensor) -> Tensor:
    """Equalize each layer's histogram over 0-255. A constant layer stays as it is."""
    levels = layer.flatten(1).long()
    counts = levels.new_zeros(len(layer), 256).scatter_add_(1, levels, torch.ones_like(levels))
    rank = counts.cumsum(1) - counts.gather(1, levels.amin(1, keepdim=True))
    top = rank[:, -1:]
    table = torch.where(top > 0, (255 * rank / top).round(), torch.arange(256, device=layer.device))
    return table.gather(1, levels).view(layer.shape)
