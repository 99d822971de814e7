"""A class for each pixel."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from staysharp.tasks.classes import Task
from staysharp.tasks.sigmoids import Binary

SIDE = 32
"""About how many rows and columns of a map stand for all of it."""


class Segmentation(Task):
    name, shape, whole_images = "segmentation", "batch × classes × height × width", False

    @classmethod
    def fitted(cls, output: Any, images: int, last: Any) -> Any:
        """A single map is the logit of the foreground."""
        task = super().fitted(output, images, last)
        return task if task.logits(output).shape[1] > 1 else _Foreground.fitted(output, images, last)

    @classmethod
    def takes(cls, scores: Tensor) -> bool:
        return scores.ndim == 4

    def places(self, values: Tensor) -> Tensor:
        down, across = (max(1, side // SIDE) for side in values.shape[2:])
        return super().places(values[:, :, down // 2 :: down, across // 2 :: across])


class _Foreground(Binary):
    name, shape, whole_images = Segmentation.name, Segmentation.shape, False

    @classmethod
    def takes(cls, scores: Tensor) -> bool:
        return True

    def places(self, values: Tensor) -> Tensor:
        return Segmentation().places(values)

    def _by_place(self, scores: Tensor) -> Tensor:
        return scores[:, 0]


def masks(probabilities: Tensor, size: Sequence[int]) -> Tensor:
    """Each pixel's likeliest class, in maps of this height and width."""
    if probabilities.shape[2:] != tuple(size):
        probabilities = functional.interpolate(probabilities, tuple(size), mode="bilinear")
    return probabilities.max(1).indices
