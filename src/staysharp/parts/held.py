"""Images kept for a later pass, each with its own arguments.

    self.waiting = [*self.waiting, hold(step.inputs)]           # in a `state` field
    self.waiting = [h for h in self.waiting if fits(h, step.inputs)]
    lesson = step.lesson(recall(self.waiting, step.inputs), "label")

What is held is plain state, so it is saved, moved and rolled back like any other.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from staysharp.domains.packing import Packed
from staysharp.model.inputs import Column, Inputs
from staysharp.model.outputs import map_tensors, tensors_in
from staysharp.sizes import is_imagenet_size

Held = Tensor | Packed | tuple[Tensor | Packed, dict[str, Any]]
"""A batch of images: alone, or with its per-image arguments by place."""


def hold(inputs: Inputs) -> Held:
    """A copy, since the caller may reuse its buffers."""
    return map_tensors(torch.clone, lend(inputs))


def lend(inputs: Inputs) -> Held:
    """No copy: it must go through `kept` before the step is over."""
    columns = {
        place: column if isinstance(column, Tensor) else np.array(column, object).tolist()
        for place, column in _per_image(inputs).items()
    }
    return (inputs.images, columns) if columns else inputs.images


def kept(held: Sequence[Held], images: int) -> tuple[Held, ...]:
    """The last `images`, with a copy of the last batch, which may be lent. Large pictures are packed."""
    pieces = list(_latest(held, images))
    if surplus := max(0, sum(map(_count, pieces)) - images):
        pieces[0] = _without_first(pieces[0], surplus)
    if pieces:
        last, columns = _opened(pieces[-1])
        last = _packed(last) if isinstance(last, Tensor) and _packs(last) else map_tensors(torch.clone, last)
        pieces[-1] = (last, map_tensors(torch.clone, columns)) if columns else last
    return tuple(pieces)


def image_bytes(images: Tensor) -> int:
    """What one of them takes once it is `kept`."""
    return images.shape[1:].numel() * (1 if _packs(images) else images.itemsize)


def size(held: Sequence[Held]) -> int:
    """In bytes."""
    return sum(tensor.nbytes for tensor in tensors_in(held))


def fits(held: Held, present: Inputs) -> bool:
    """Whether it can share a pass with this batch: it has the same channels, and per-image arguments alike."""
    images, columns = _opened(held)
    images = images.codes if isinstance(images, Packed) else images

    def form(images: Tensor, columns: dict[str, Any]) -> Any:
        shapes = {place: (isinstance(c, Tensor), np.shape(c)[1:]) for place, c in columns.items()}
        return images.ndim, images.shape[1], shapes

    return form(images, columns) == form(present.images, _per_image(present))


def recall(held: Sequence[Held], present: Inputs) -> Inputs:
    """All that `fits` as one batch, at the size of the present one and with its shared arguments."""
    images, columns = zip(*map(_opened, held), strict=True)

    def joined(place: str, now: Column) -> Column:
        if place not in present.per_image:
            return now
        if isinstance(now, Tensor):
            return torch.cat([own[place].to(now) for own in columns])
        items = [item for own in columns for item in own[place]]
        return (
            items if isinstance(now, list) else np.array(items, None if now.dtype.kind == "U" else now.dtype)
        )

    pixels = (each.unpacked() if isinstance(each, Packed) else each for each in images)
    sides = present.images.shape[2:]
    return replace(present.mapped(joined), images=torch.cat([resized(each, sides) for each in pixels]))


def recall_latest(held: Sequence[Held], present: Inputs, images: int) -> Inputs:
    """As many of the last `images` as fit the present batch, of which one must."""
    return recall([each for each in _latest(held, images) if fits(each, present)], present)[-images:]


def resized(images: Tensor, size: Sequence[int]) -> Tensor:
    """By the nearest pixel, since blending would smooth away the noise that is to be adapted to."""
    if images.shape[2:] == tuple(size):
        return images
    return functional.interpolate(images, tuple(size), mode="nearest-exact")


def _per_image(inputs: Inputs) -> dict[str, Column]:
    if not inputs.per_image:
        return {}
    return {place: column for place, column in inputs.columns().items() if place in inputs.per_image}


def _opened(held: Held) -> tuple[Tensor | Packed, dict[str, Any]]:
    return held if isinstance(held, tuple) else (held, {})


def _count(held: Held) -> int:
    images = _opened(held)[0]
    return (images.codes if isinstance(images, Packed) else images).shape[0]


def _latest(held: Sequence[Held], images: int) -> Sequence[Held]:
    """The fewest of the last ones that hold this many images."""
    start = len(held)
    while start and images > 0:
        start -= 1
        images -= _count(held[start])
    return held[start:]


def _without_first(held: Held, count: int) -> Held:
    images, columns = _opened(held)
    images = map_tensors(lambda tensor: tensor[count:].clone(), images)
    return (images, {place: column[count:] for place, column in columns.items()}) if columns else images


def _packs(images: Tensor) -> bool:
    return images.ndim == 4 and is_imagenet_size(images.shape[2:])


def _packed(images: Tensor) -> Packed:
    if not images.is_cpu:
        return Packed.of(images.float(), torch)
    return Packed(*map(torch.from_numpy, vars(Packed.of(images.float().numpy())).values()))
