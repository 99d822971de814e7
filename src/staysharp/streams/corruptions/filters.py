"""The image operations that several corruptions share. All take and return float NCHW tensors."""

import functools
import itertools
import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

# How "abc" goes on to the left: "aa|abc", "cb|abc" or "ba|abc".
Border = Literal["repeat", "mirror", "symmetric"]

_ROUNDING_SLACK = 1e-3  # so that a flat area's 99.99999 still truncates to 100


def truncate(pixels: Tensor) -> Tensor:
    """Clip to 0-255 and drop the fraction, as storing in 8 bits does."""
    return (pixels + _ROUNDING_SLACK).clamp_(0, 255).floor_()


def fold(positions: Tensor, size: int, border: Border) -> Tensor:
    """Map positions, however far outside `range(size)`, to the pixels that stand for them."""
    if border == "repeat" or size == 1:
        return positions.clamp(0, size - 1)
    repeats_edge = int(border == "symmetric")
    period = 2 * (size - 1 + repeats_edge)
    phase = positions % period
    return torch.minimum(phase, period - repeats_edge - phase)


def extend(x: Tensor, rows: range, columns: range, border: Border) -> Tensor:
    """The given rows and columns of the images, continued past their edges."""
    down, across = (
        fold(torch.arange(span.start, span.stop, device=x.device), size, border)
        for span, size in zip((rows, columns), x.shape[2:], strict=True)
    )
    return x.gather(3, across.expand(*x.shape[:3], -1)).index_select(2, down)


def gaussian_weights(positions: Tensor, sigma: float) -> Tensor:
    return torch.softmax(-0.5 * (positions / max(sigma, 1e-6)) ** 2, dim=0)


@functools.lru_cache(maxsize=32)
def _gaussian_matrix(size: int, sigma: float, cut: float, border: Border, device: torch.device) -> Tensor:
    radius = int(cut * sigma + 0.5)
    taps = torch.arange(-radius, radius + 1)
    sources = fold(torch.arange(size)[:, None] + taps, size, border)
    weights = gaussian_weights(taps, sigma).expand(size, -1)
    return torch.zeros(size, size).scatter_add_(1, sources, weights).to(device)


def gaussian(x: Tensor, sigma: float, cut: float = 4, border: Border = "repeat") -> Tensor:
    """Blur with a Gaussian cut at `cut` deviations. As a matrix per axis, a wide one costs no more."""
    down, across = (_gaussian_matrix(size, sigma, cut, border, x.device) for size in x.shape[2:])
    return down @ (x @ across.T)


def _fast_length(length: int) -> int:
    """The next even length with no prime factor above 5."""
    return next(n for n in itertools.count(length + length % 2, 2) if 30**32 % n == 0)


def correlate(x: Tensor, kernels: Tensor, top: int, left: int, border: Border) -> Tensor:
    """Filter by FFT with one kernel, or one for each image (N, 1, h, w).

    A kernel's first entry weighs the pixel `top` rows down and `left` columns to the right.
    """
    height, width = x.shape[2:]
    size = _fast_length(height + kernels.shape[-2] - 1), _fast_length(width + kernels.shape[-1] - 1)
    spectrum = torch.fft.rfft2(extend(x, range(top, top + size[0]), range(left, left + size[1]), border))
    spectrum *= torch.fft.rfft2(kernels, size).conj()
    return torch.fft.irfft2(spectrum, size)[..., :height, :width]


def streak(x: Tensor, radius: float, sigma: float, degrees: Tensor) -> Tensor:
    """ImageMagick's one-sided motion blur, at one angle for each image, rounded to whole levels."""
    taps = torch.arange(2 * math.ceil(radius) + 1, device=x.device)
    angles = degrees.deg2rad()[:, None]
    rows, columns = ((taps * part - 0.5).ceil().long() for part in (angles.sin(), angles.cos()))
    top, left = int(rows.min()), int(columns.min())
    height, width = int(rows.max()) - top + 1, int(columns.max()) - left + 1
    kernels = x.new_zeros(len(x), height * width).scatter_add_(
        1, (rows - top) * width + columns - left, gaussian_weights(taps, sigma).expand(len(x), -1)
    )
    return correlate(x, kernels.view(-1, 1, height, width), top, left, "repeat").round()


def _centre(x: Tensor, height: int, width: int) -> Tensor:
    return x.narrow(2, (x.shape[2] - height) // 2, height).narrow(3, (x.shape[3] - width) // 2, width)


def zoom(x: Tensor, factor: float) -> Tensor:
    """Enlarge the middle of the images bilinearly, keeping their size."""
    height, width = x.shape[2:]
    middle = _centre(x, math.ceil(height / factor), math.ceil(width / factor))
    size = [round(side * factor) for side in middle.shape[2:]]
    return _centre(functional.interpolate(middle, size, mode="bilinear", align_corners=True), height, width)
