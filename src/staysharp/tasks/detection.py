"""Boxes: DETR's queries, or torchvision's list of detections for each image."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from staysharp.errors import ModelError
from staysharp.model.outputs import ByImage, logits_of, with_logits
from staysharp.tasks.classes import Task

SUREST = 20
"""How many of an image's listed detections stand for all."""


class Boxes(NamedTuple):
    """One image's detections."""

    corners: Tensor
    """Left, top, right and bottom, from 0 to 1."""
    labels: Tensor
    scores: Tensor


class Detection(Task):
    """The places are the queries, or the surest of a list, each of which is an object or not."""

    name, shape, whole_images = "detection", "batch × queries × classes", False
    rounds = False  # a corner would be off by pixels

    @classmethod
    def fitted(cls, output: Any, images: int, last: Any) -> Self:
        listed = (
            isinstance(output, ByImage) and len(output) == images and all("scores" in each for each in output)
        )
        if not (
            listed or (isinstance(output, Mapping) and "pred_boxes" in output and logits_of(output).ndim == 3)
        ):
            raise ModelError(
                "For task='detection' the model must return logits and pred_boxes, as DETR does, or a list with "
                "each image's boxes, labels and scores, as torchvision's detectors do."
            )
        return cls()

    def logits(self, output: Any) -> Tensor:
        if not isinstance(output, ByImage):
            return logits_of(output).transpose(1, 2)
        surest = [functional.pad(each["scores"], (0, SUREST)).topk(SUREST).values for each in output]
        odds = torch.stack(surest).float().logit(1e-3)
        return torch.stack([odds, torch.zeros_like(odds)], 1)

    def loses(self, frozen: Tensor, adapted: Tensor) -> bool:
        """Whether it finds less: the five surest objects of an image have lower odds against none, on average."""
        before, after = (
            (logits[:, :-1].amax(1) - logits[:, -1]).topk(min(5, logits.shape[2])).values.mean()
            for logits in (frozen, adapted)
        )
        return bool(after < before)

    def returned(self, output: Any, logits: Tensor, probabilities: Tensor) -> Any:
        if not isinstance(output, ByImage):
            return with_logits(output, logits.transpose(1, 2))
        broken = logits[:, 0, 0].isnan().tolist()
        return [
            {key: values[:0] for key, values in each.items()} if none else each
            for each, none in zip(output, broken, strict=True)
        ]


def boxes(output: Any, size: Sequence[int], classes: int | None = None) -> list[Boxes]:
    """A detector's output for images of this height and width, in one form.

    Queries have a softmax whose last class is "no object", unless they have a sigmoid for each of just `classes`.
    """
    if isinstance(output, list):
        scale = [size[1], size[0]] * 2
        return [
            Boxes(each["boxes"] / each["boxes"].new_tensor(scale), each["labels"], each["scores"])
            for each in output
        ]
    logits, (centres, sides) = logits_of(output).float(), output["pred_boxes"].float().split(2, 2)
    scores, labels = (logits.sigmoid() if logits.shape[2] == classes else logits.softmax(2)[..., :-1]).max(2)
    corners = torch.cat([centres - sides / 2, centres + sides / 2], 2).clamp(0, 1)
    return [*map(Boxes, corners, labels, scores, strict=True)]
