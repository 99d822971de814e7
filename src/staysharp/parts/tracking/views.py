"""Test images as training would have shown them.

Stored statistics describe augmented images. Measured on plain ones, even clean input seems shifted, and the new
statistics cost several points. So the statistics of small images are measured on padded crops, the usual training
recipe. Large images train on resized crops, but resizing changes the very noise or blur that is to be measured.
"""

import torch
from torch import Tensor

from staysharp.sizes import is_imagenet_size


def has_training_view(images: Tensor) -> bool:
    return images.ndim == 4 and not is_imagenet_size(images.shape[2:])


def as_in_training(images: Tensor, generator: torch.Generator) -> Tensor:
    """Pad by an eighth with black, which in photographs lies two deviations below the mean, and crop at random.

    Taking black from the images needs no knowledge of their normalization, and follows a change of contrast.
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
