"""How fine-tuned weights depart from a published architecture: in classes, channels or input size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from staysharp.zoo.checkpoints import Checkpoint

POSITION_EMBEDDINGS = ("pos_embed", "pos_embedding", "position_embeddings")  # timm, torchvision, Transformers


@dataclass(frozen=True)
class Variant:
    """Each is `None` where the published value holds."""

    classes: int | None = None
    channels: int | None = None
    size: tuple[int, int] | None = None


def variant_in(checkpoint: Checkpoint, module: nn.Module, side: int, labels: int | None = None) -> Variant:
    """Read the shapes at which the file differs from `module`, which is built for images of that side.

    A segmenter or detector has heads anywhere, each with some rows for each of its `labels` and perhaps one more.
    """
    head = [key for key, value in module.state_dict().items() if value.ndim > 1][-1]
    classes = channels = size = None
    for key, (own, stored) in checkpoint.other_shapes(module).items():
        if key.endswith(POSITION_EMBEDDINGS):
            size = size or checkpoint.size or _size_for(stored, own, side)
        elif labels and len(own) >= labels and len(stored) != len(own):
            classes = classes or labels + (len(stored) - len(own)) // (len(own) // labels)
        elif key == head and stored.shape[1:] == own.shape[1:]:
            classes = len(stored)
        elif _is_grey_stem(own, stored):
            channels = 1
    return Variant(classes, channels, size)


def fitted(
    build: Callable[[Variant], Any], checkpoint: Checkpoint | None, side: int, labels: int | None = None
) -> tuple[Any, Variant]:
    """Build the variant of a network that the checkpoint holds."""
    module = build(Variant())
    variant = variant_in(checkpoint, module, side, labels) if checkpoint else Variant()
    return module if variant == Variant() else build(variant), variant


def fit_stem(module: nn.Module, checkpoint: Checkpoint) -> None:
    """Give a grey stem, if the checkpoint has one, to a network whose builder has no option for it."""
    for key, (own, stored) in checkpoint.other_shapes(module).items():
        stem = module.get_submodule(key.rpartition(".")[0])
        if isinstance(stem, nn.Conv2d) and _is_grey_stem(own, stored):
            stem.in_channels, stem.weight = 1, nn.Parameter(own[:, :1].clone())


def _is_grey_stem(own: Tensor, stored: Tensor) -> bool:
    return own.ndim == 4 and own.shape[1] == 3 and stored.shape == own[:, :1].shape


def _size_for(stored: Tensor, own: Tensor, side: int) -> tuple[int, int] | None:
    """The square input whose patches, with the same class tokens, are as many as the stored positions."""
    if not own.ndim == stored.ndim == 3:
        return None
    grid = math.isqrt(own.shape[1])
    patches = stored.shape[1] - (own.shape[1] - grid**2)
    if patches < 1 or math.isqrt(patches) ** 2 != patches:
        return None
    found = side * math.isqrt(patches) // grid
    return found, found
