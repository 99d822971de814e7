"""From a picture to the tensor that a model expects."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from staysharp.errors import OptionError

MAX_SIDE = 4096


@dataclass(frozen=True)
class Preprocessing:
    """Resize, take the centre, and normalize. The defaults are ImageNet's.

    Args:
        size: The model's input, as (height, width).
        mean: Per channel, for pixels from 0 to 1.
        std: Likewise.
        crop: The share of each side of the resized picture that is kept.
        resample: Pillow's filter.
        squash: Whether resizing ignores the picture's proportions.
    """

    size: tuple[int, int] = (224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop: float = 0.875
    resample: Image.Resampling = Image.Resampling.BILINEAR
    squash: bool = False

    def __post_init__(self) -> None:
        if len(self.size) != 2 or not all(1 <= side <= MAX_SIDE for side in self.size):
            raise OptionError(f"size must be a height and a width from 1 to {MAX_SIDE}, not {self.size}.")
        if len(self.mean) != 3 or not all(0 <= value <= 1 for value in self.mean):
            raise OptionError(f"mean must be three numbers for pixels from 0 to 1, not {self.mean}.")
        if len(self.std) != 3 or not all(0 < value <= 1 for value in self.std):
            raise OptionError(f"std must be three numbers above 0, for pixels from 0 to 1, not {self.std}.")
        if not 0.1 <= self.crop <= 2:
            raise OptionError(f"crop is the share of each side that is kept, such as 0.875, not {self.crop}.")

    @property
    def resized(self) -> tuple[int, int]:
        """The least height and width that a picture is resized to before the crop."""
        height, width = (max(side, math.floor(side / self.crop + 1e-6)) for side in self.size)
        return height, width

    def prepare(self, image: Image.Image) -> Tensor:
        """Return an RGB picture as uint8 CHW. One that already has the model's size is left as it is."""
        height, width = self.size
        if image.size != (width, height):
            image = image.resize((width, height), self.resample, box=self._centre(image))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)

    def normalize(self, images: Tensor) -> Tensor:
        """Return uint8 NCHW images as normalized float32, on their own device."""
        mean, std = torch.tensor([self.mean, self.std], device=images.device).view(2, 3, 1, 1)
        return images.to(torch.float32, copy=True).div_(255).sub_(mean).div_(std)

    def _centre(self, image: Image.Image) -> tuple[float, float, float, float]:
        """The region that resizing and cropping would keep.

        Resampling only this region is faster, and needs no huge picture when the input is a thin strip.
        """
        height, width = self.resized
        if not self.squash:
            height, width = (
                max(height, width * image.height // image.width),
                max(width, height * image.width // image.height),
            )
        top, left = round((height - self.size[0]) / 2), round((width - self.size[1]) / 2)
        return (
            left * image.width / width,
            top * image.height / height,
            (left + self.size[1]) * image.width / width,
            (top + self.size[0]) * image.height / height,
        )
