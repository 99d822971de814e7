"""Harder versions of clean images, on which a model makes mistakes even if it was trained on them."""

import torch
from torch import Tensor
from torch.nn import functional

STRENGTHS = (0.25, 0.5, 0.75, 1.0)


def speckled(images: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    low, high = images.amin((0, 2, 3), keepdim=True), images.amax((0, 2, 3), keepdim=True)
    noise = torch.randn(images.shape, generator=generator).to(images)
    return (images + 0.6 * strength * (images - low) * noise).clamp(low, high)


def blurred(images: Tensor, strength: float, _generator: torch.Generator) -> Tensor:
    deviation = 1.8 * strength * (min(images.shape[2:]) / 32) ** 0.6

    def smoothing(side: int) -> Tensor:
        places = torch.arange(side).to(images)
        return (-(((places[:, None] - places) / deviation) ** 2) / 2).softmax(1)

    return smoothing(images.shape[2]) @ images @ smoothing(images.shape[3]).T


def blotched(images: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    """With blots of another image, upside down."""
    coarse = torch.rand(len(images), 1, 12, 12, generator=generator).to(images)
    blots = functional.interpolate(coarse, images.shape[2:], mode="bilinear") < 0.15 + 0.3 * strength
    return images.roll(1, 0).flip(2).where(blots, images)


DEGRADATIONS = [(degrade, strength) for degrade in (speckled, blurred, blotched) for strength in STRENGTHS]
