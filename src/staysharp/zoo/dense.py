"""What segmenters and detectors expect. Their answers cover the whole picture, so none of it is cropped."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from staysharp.errors import OptionError
from staysharp.zoo.classifier import Classifier
from staysharp.zoo.preprocessing import Preprocessing

STRIDE = 32


def landscape(height: int) -> tuple[int, int]:
    """About 4:3, for a model that states only a shorter side: a batch has one size."""
    return height, STRIDE * round(height * 4 / 3 / STRIDE)


def uncropped(preprocessing: Preprocessing, size: tuple[int, int]) -> Preprocessing:
    return replace(preprocessing, size=size, crop=1, squash=True, framing=None)


def seeing_all(classifier: Classifier, crop: float | None) -> Preprocessing:
    """Its preprocessing, less any crop if it is dense. `crop` is what the user asked for."""
    given = classifier.preprocessing
    if not classifier.is_dense or (given.crop == 1 and given.squash):
        return given
    if crop not in (None, 1):
        raise OptionError(
            "A segmenter or a detector sees the whole picture, so it takes no --crop. See --roi."
        )
    return uncropped(given, given.size)


def for_torchvision_detector(module: Any) -> Preprocessing:
    """It takes pixels from 0 to 1 and normalizes them itself. At this size it has no need to resize them again."""
    fixed, least = module.transform.fixed_size, module.transform.min_size[-1]
    return uncropped(
        Preprocessing(mean=(0.0,) * 3, std=(1.0,) * 3), fixed[::-1] if fixed else landscape(least)
    )


def described_by_output(module: nn.Module) -> Classifier:
    """A bare network with ImageNet's preprocessing, less the crop if it returns masks or boxes."""
    if hasattr(getattr(module, "transform", None), "fixed_size"):
        return Classifier(module, for_torchvision_detector(module), task="detection")
    usual = Preprocessing()
    try:
        with torch.no_grad():
            output = module.cpu().eval()(torch.zeros(1, usual.channels, *usual.size))
    except Exception:  # it may need another size, and `Classifier.check` names any other cause
        return Classifier(module)
    fields = output if isinstance(output, Mapping) else {"out": output}
    scores = fields.get("out", fields.get("logits"))
    is_mask = isinstance(scores, Tensor) and scores.ndim == 4
    task = "detection" if "pred_boxes" in fields else "segmentation" if is_mask else None
    return Classifier(module, uncropped(usual, usual.size) if task else usual, task=task)
