"""Test images as training would have shown them.

Stored statistics describe augmented images. Measured on plain ones, even clean input seems shifted, and the new
statistics cost several points. So statistics are measured on views like those of the usual training recipes.
"""

import torch
from torch import Tensor
from torch.nn import functional

from staysharp.sizes import is_imagenet_size


def as_in_training(images: Tensor, generator: torch.Generator) -> Tensor:
    """Padded and cropped at random up to 64 pixels a side, else a random resized crop."""
    return (_resized_crop if is_imagenet_size(images.shape[2:]) else _pad_and_crop)(images, generator)


def _pad_and_crop(images: Tensor, generator: torch.Generator) -> Tensor:
    """Pad by an eighth with black, which in photographs lies two deviations below the mean.

    Taking it from the images needs no knowledge of their normalization, and follows a change of contrast.
    """
    count, _, height, width = images.shape
    margin = min(height, width) // 8
    deviation, mean = torch.std_mean(images, (0, 2, 3), keepdim=True)
    padded = (mean - 2 * deviation).repeat(count, 1, height + 2 * margin, width + 2 * margin)
    padded[:, :, margin : margin + height, margin : margin + width] = images
    corners = torch.randint(2 * margin + 1, (count, 2), generator=generator).tolist()
    return torch.stack(
        [x[:, y0 : y0 + height, x0 : x0 + width] for x, (y0, x0) in zip(padded, corners, strict=True)]
    )


def _resized_crop(images: Tensor, generator: torch.Generator) -> Tensor:
    """10% to 100% of the area, at an aspect from 3/4 to 4/3."""
    area, aspect, *places = torch.rand(4, len(images), generator=generator)
    stretch = (4 / 3) ** (aspect - 0.5)
    sides = ((0.1 + 0.9 * area).sqrt() * torch.stack([stretch, 1 / stretch])).clamp(max=1).T
    centres = (1 - sides) * (2 * torch.stack(places, 1) - 1)
    matrices = torch.cat([sides.diag_embed(), centres[:, :, None]], 2).to(images)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
