"""What a model's outputs mean. A correction does not depend on that, so each task is a small translation."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from staysharp.errors import look_up
from staysharp.model.outputs import ByImage, logits_of
from staysharp.tasks.classes import Task
from staysharp.tasks.detection import Detection
from staysharp.tasks.segmentation import Segmentation
from staysharp.tasks.sigmoids import Binary, Multilabel

__all__ = ["TASKS", "Binary", "Detection", "Multilabel", "Segmentation", "Task", "declared", "recognized"]
TASKS: dict[str, type[Task]] = {
    kind.name: kind for kind in (Task, Binary, Multilabel, Segmentation, Detection)
}


def declared(model: nn.Module, task: str | None) -> str | None:
    """The task that the caller has named, or that the model's class or configuration does."""
    if task is not None:
        return look_up("task", task, TASKS).name
    if getattr(getattr(model, "config", None), "problem_type", None) == "multi_label_classification":
        return Multilabel.name
    names = [f"{kind.__module__}.{kind.__name__}" for kind in type(model).__mro__]
    detects = any(
        name.startswith("torchvision.models.detection.") or name.endswith("ForObjectDetection")
        for name in names
    )
    return Detection.name if detects else None


def recognized(output: Any, images: int, name: str | None, last: Any = None) -> Task:
    """The task of this output for so many images. `last` is what the model's last layer with weights gave.

    Raises:
        ModelError: The output does not fit the named task, or no task.
    """
    if name is None or name == Task.name:
        if isinstance(output, ByImage) or (isinstance(output, Mapping) and "pred_boxes" in output):
            name = name or Detection.name
        elif (scores := logits_of(output)).shape in ((images,), (images, 1)):
            name = Binary.name
        elif scores.ndim == 4 and scores.shape[2:] != (1, 1):
            name = name or Segmentation.name
        else:
            name = name or (Multilabel.name if Multilabel.is_squashed(scores, last) else Task.name)
    return TASKS[name].fitted(output, images, last)
