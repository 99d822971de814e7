"""Checking the caller's batch, and reading its pixels."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from staysharp.domains import Array
from staysharp.domains.glance import Glance, extremes, thumbnails
from staysharp.domains.signatures import signatures
from staysharp.errors import InputError


def as_batch(images: Any, device: torch.device) -> Tensor:
    """The caller's images as a tensor that is safe to keep in a graph, or an error that names the cause."""
    if isinstance(images, np.ndarray):
        raise InputError("The batch is a NumPy array. Pass a tensor: torch.from_numpy(images).")
    if not isinstance(images, Tensor):
        raise InputError(f"The batch must be a tensor of normalized images, not a {type(images).__name__}.")
    if not images.is_floating_point():
        raise InputError(
            f"The batch is {images.dtype}. Convert it to floats, normalized as the model expects."
        )
    if images.ndim < 2 or 0 in images.shape[1:]:
        raise InputError(f"The batch has shape {tuple(images.shape)}, not batch × channels × height × width.")
    if images.device != device:
        raise InputError(f"The batch is on {images.device} but the model is on {device}. Move one of them.")
    return images.clone() if images.is_inference() else images.detach()


def is_list_of_images(images: Any) -> bool:
    listed = isinstance(images, list | tuple) and len(images) > 0
    return listed and all(isinstance(image, Tensor) and image.ndim == 3 for image in images)


def by_size(images: Sequence[Tensor]) -> list[Tensor]:
    """A batch for each run of images of one size."""
    return [torch.stack([*run]) for _, run in groupby(images, lambda image: image.shape)]


def as_labels(given: Any, images: int, classes: int) -> Tensor:
    try:
        labels = torch.as_tensor(given).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Labels must be class indices from 0 to {classes - 1}, not names or gaps."
        ) from error
    if labels.numel() != images or (labels.ndim > 1 and len(labels) != images):
        raise InputError(
            f"There are {images} images, but labels of shape {tuple(labels.shape)}. Give one index each."
        )
    wrong = labels[(labels != labels.long()) | (labels.long() < 0) | (labels.long() >= classes)]
    if len(wrong):
        raise InputError(f"The label {wrong[0].item()} is not a class index from 0 to {classes - 1}.")
    return labels.long().flatten()


def shape_advice(images: Tensor) -> str | None:
    """The likely cause, if the model has rejected images of this shape."""
    shape = tuple(images.shape)
    if images.ndim == 4 and shape[3] in (1, 3, 4) and shape[1] > 4:
        return f"The batch has shape {shape}, with channels last. Pass images.permute(0, 3, 1, 2)."
    if images.ndim == 3:
        return f"The batch has shape {shape}, without a batch or channel dimension. For one image, pass image[None]."
    return None


def glance_at(images: Tensor) -> Glance:
    return glance_with(images)[0]


def glance_with(images: Tensor, *others: Tensor) -> tuple[Glance, list[Array]]:
    """A glance, and other values with a row for each image, from one wait for the device.

    On a CPU NumPy does it, which is quicker at such small sums and wakes no other thread.
    """
    pixels = images.float().contiguous()
    if pixels.is_cpu:
        return Glance.of(pixels.numpy()), [each.float().numpy() for each in others]
    return _on_device(pixels, others)


def _on_device(pixels: Tensor, others: Sequence[Tensor]) -> tuple[Glance, list[Array]]:
    parts = [extremes(pixels, torch), thumbnails(pixels, torch), signatures(pixels, torch), *others]
    joined = torch.cat([part.flatten(1).float() for part in parts], 1).cpu()
    pieces = joined.split([part[0].numel() for part in parts], 1)
    ranges, cells, known, *rest = (a.reshape(b.shape).numpy() for a, b in zip(pieces, parts, strict=True))
    return Glance(ranges, cells, known=known.astype(float)), rest
