"""The line between images like CIFAR's and images like ImageNet's, on which many conventions depend."""

from collections.abc import Sequence


def is_imagenet_size(size: Sequence[int]) -> bool:
    """Whether ImageNet's conventions apply to images with these sides, rather than CIFAR's."""
    return max(size, default=0) > 64
