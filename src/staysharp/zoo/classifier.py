"""A network together with what it expects and what its outputs mean."""

import hashlib
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from staysharp.errors import ModelError, OptionError
from staysharp.model.outputs import ByImage, logits_of, marked
from staysharp.tasks import Detection, Segmentation, Task, declared, recognized
from staysharp.tasks.findings import FINDINGS, THRESHOLD, Findings
from staysharp.zoo.preprocessing import Preprocessing

BATCH_SIZE, DENSE_PIXELS = 64, 2**20


@dataclass
class Classifier:
    """What `zoo.load` returns, and what a user's factory may return in place of a bare module."""

    module: nn.Module
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    class_names: list[str] | None = None
    name: str = "model"
    task: str | None = None
    """A name in `tasks.TASKS`, where it is known without running the model."""

    @property
    def meaning(self) -> Task:
        """Its task, as its output shows."""
        return self._probed[0]

    @property
    def class_count(self) -> int:
        """How many classes or labels there are. A list of boxes does not tell, but the head or the names may."""
        task, output = self._probed
        if isinstance(output, ByImage):
            return _classes_of_head(self.module) or len(self.class_names or ())
        count = task.confidences(task.logits(output)).shape[1]
        no_object = logits_of(output).ndim == 3 and len(self.class_names or ()) != count
        return count - no_object

    @property
    def is_dense(self) -> bool:
        """Whether its answers have places in the picture."""
        return (self.task or self.meaning.name) in (Segmentation.name, Detection.name)

    @property
    def batch_size(self) -> int:
        """The default. A dense model's memory grows with its pixels."""
        fitting = max(2, DENSE_PIXELS // math.prod(self.preprocessing.size))
        return min(BATCH_SIZE, fitting) if self.is_dense else BATCH_SIZE

    def findings(self, threshold: float = THRESHOLD) -> Findings[Any]:
        """Reads the outputs of a model that does not give each image one class."""
        kind = FINDINGS[self.meaning.name]
        return kind(self.class_count, self.class_names, self.preprocessing.size, threshold)

    @cached_property
    def _probed(self) -> tuple[Task, Any]:
        """From two blank pictures."""
        height, width = self.preprocessing.size
        channels = self.preprocessing.channels
        like = next(self.module.parameters(), torch.zeros(()))
        last: list[Any] = [None]
        weighted = (x for x in self.module.modules() if isinstance(x, nn.Linear | nn.modules.conv._ConvNd))
        hooks = [layer.register_forward_hook(lambda _, __, y: last.__setitem__(0, y)) for layer in weighted]
        try:
            with torch.no_grad():
                output = self.module(torch.zeros(2, channels, height, width).to(like))
        except Exception as error:
            kind = "grey" if channels == 1 else "RGB"
            raise ModelError(f"{self.name} fails on a {height}x{width} {kind} image: {error}") from error
        finally:
            for hook in hooks:
                hook.remove()
        return recognized(marked(output), 2, declared(self.module, self.task), *last), marked(output)

    def check(self) -> None:
        """Refuse a module that fails at the input size, or whose outputs do not match the class names."""
        count = self.class_count
        if self.class_names is not None and len(self.class_names) != count:
            raise OptionError(
                f"Got {len(self.class_names)} class names for the {count} classes of {self.name}. "
                "Give one per line, with no header."
            )

    def fingerprint(self) -> str:
        """A hash of the weights and their names."""
        digest = hashlib.sha256()
        for key, value in sorted(self.module.state_dict().items()):
            if isinstance(value, torch.Tensor):
                digest.update(f"{key}{tuple(value.shape)}".encode())
                digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]


def _classes_of_head(detector: nn.Module) -> int | None:
    """Where torchvision's R-CNNs, RetinaNet, FCOS and SSD state it."""
    places = {
        "box_predictor.cls_score": ["out_features"],
        "classification_head": ["num_classes", "num_columns"],
    }
    for path, layer in detector.named_modules():
        for end, names in places.items():
            if path.endswith(end):
                return next((getattr(layer, name) for name in names if hasattr(layer, name)), None)
    return None
