"""Test images as training would have shown them.

Stored statistics describe augmented images. Measured on plain ones, even clean input seems shifted, and the new
statistics cost several points. So the statistics of small images are measured on padded crops, the usual training
recipe. Large images train on resized crops, but resizing changes the very noise or blur that is to be measured.
A reference describes plain images, and needs none of this.
"""

import math
from collections.abc import Callable
from types import ModuleType

import numpy as np

from staysharp.domains import Values

ENOUGH_VOTES = 1.5


def vote(plain: Values, cropped: Values, xp: ModuleType = np) -> float:
    """How much closer the crops came, from each view's gaps by point. The constant ends a tie after six reviews."""
    lead = float(xp.nan_to_num(xp.log((plain + 1e-9) / (cropped + 1e-9)).mean()))
    return lead + math.copysign(0.25, lead)


def as_in_training(
    images: Values, integers: Callable[[int, tuple[int, int]], Values], xp: ModuleType = np
) -> Values:
    """Pad by an eighth with black, which in photographs lies two deviations below the mean, and crop at random.

    Taking black from the images needs no knowledge of their normalization, and follows a change of contrast.

    Args:
        integers: Draws an array of some shape from 0 up to a bound.
    """
    count, _, height, width = images.shape
    margin = min(height, width) // 8
    mean = images.mean((0, 2, 3))[:, None, None]
    variance = ((images - mean) ** 2).sum((0, 2, 3))[:, None, None] / (count * height * width - 1)
    padded = xp.tile(mean - 2 * variance**0.5, (count, 1, height + 2 * margin, width + 2 * margin))
    padded[:, :, margin : margin + height, margin : margin + width] = images
    corners = integers(2 * margin + 1, (count, 2)).tolist()
    return xp.stack(
        [x[:, y0 : y0 + height, x0 : x0 + width] for x, (y0, x0) in zip(padded, corners, strict=True)]
    )
