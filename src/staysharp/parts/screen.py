"""Checking a batch, and keeping frames that carry no information away from the learning."""

from dataclasses import dataclass
from statistics import median_low
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from staysharp.errors import InputError
from staysharp.parts.base import Part, require_number, state
from staysharp.parts.step import Normalization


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


def shape_advice(images: Tensor) -> str | None:
    """The likely cause, if the model has rejected images of this shape."""
    shape = tuple(images.shape)
    if images.ndim == 4 and shape[3] in (1, 3, 4) and shape[1] > 4:
        return f"The batch has shape {shape}, with channels last. Pass images.permute(0, 3, 1, 2)."
    if images.ndim == 3:
        return f"The batch has shape {shape}, without a batch or channel dimension. For one image, pass image[None]."
    return None


@dataclass(eq=False)
class Screen(Part):
    """Sorts a batch into sound images, and among them the fresh ones: neither blank nor a repeat.

    Args:
        tolerance: A frame repeats the one before if their thumbnails differ by at most this share of its
            contrast. `None` takes every sound frame as fresh.
    """

    tolerance: float | None = 0.15
    last: Tensor | None = state(on_reset="keep")

    def __post_init__(self) -> None:
        if self.tolerance is not None:
            require_number("repeat_tolerance", self.tolerance)

    def __call__(self, images: Tensor, normalization: Normalization | None) -> tuple[list[bool], list[bool]]:
        # Extremes over the planes of a channels-last batch are five times slower.
        images = images.contiguous()
        flat = images.flatten(1)
        columns = [flat.amin(1), flat.amax(1)]
        if self.tolerance is not None and images.ndim == 4:
            columns += self._novelty(images, self.tolerance)
        lows, highs, *novelty = torch.stack([column.float() for column in columns]).tolist()
        sound = _sound(lows, highs)
        _refuse_raw_pixels([(a, b) for a, b, ok in zip(lows, highs, sound, strict=True) if ok], normalization)
        if not novelty:
            return sound, sound
        fresh = [ok and not blank and not repeat for ok, blank, repeat in zip(sound, *novelty, strict=True)]
        if sum(fresh) == 1 and sum(sound) > 1:  # the first frame of a still scene
            fresh = [False] * len(fresh)
        return sound, fresh

    def _novelty(self, images: Tensor, tolerance: float) -> list[Tensor]:
        blank = (images.amax((2, 3)) - images.amin((2, 3))).amax(1) <= 1e-3
        blank &= images[0, 0].numel() > 1
        thumbnails = functional.adaptive_avg_pool2d(images.float(), 16).flatten(2).nan_to_num(0, 0, 0)
        change = (thumbnails - thumbnails.roll(1, 0)).square().mean((1, 2))
        change[0] = torch.inf
        if len(images) == 1 and self.last is not None and self.last.shape == thumbnails[0].shape:
            change[0] = (thumbnails[0] - self.last).square().mean()
        self.last = thumbnails[-1].clone()
        contrast = (thumbnails - thumbnails.mean(2, keepdim=True)).square().mean((1, 2))
        return [blank, change <= tolerance**2 * contrast]


def _sound(lows: list[float], highs: list[float]) -> list[bool]:
    """Which images are finite, and not so large beside the others that they would swamp the statistics."""
    peaks = [max(-low, high) for low, high in zip(lows, highs, strict=True)]
    typical = median_low([peak for peak in peaks if peak < 1e12] or [0])
    return [peak < max(1e4, 100 * typical) for peak in peaks]


def _refuse_raw_pixels(ranges: list[tuple[float, float]], normalization: Normalization | None) -> None:
    white = 1.0 if normalization is None else (1 - min(normalization[0])) / min(normalization[1])
    raw = sum(low >= 0 and max(16.0, 2 * white) < high <= 255 for low, high in ranges)
    if 2 * raw > len(ranges):
        raise InputError(
            "The batch looks like raw pixels from 0 to 255. Normalize it as the model expects. If the model "
            "does take raw pixels, pass normalization=(0, 1 / 255) to adapt()."
        )
