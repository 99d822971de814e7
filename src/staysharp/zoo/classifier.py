"""A network together with what it expects and what its outputs mean."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from staysharp.errors import ModelError, OptionError
from staysharp.model.outputs import ByImage, logits_of, marked
from staysharp.tasks import Task, declared, recognized
from staysharp.zoo.preprocessing import Preprocessing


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
        """How many classes or labels there are. A detector that lists its boxes has as many as it has names."""
        task, output = self._probed
        if isinstance(output, ByImage):
            return len(self.class_names or ())
        count = task.confidences(task.logits(output)).shape[1]
        no_object = logits_of(output).ndim == 3 and len(self.class_names or ()) != count
        return count - no_object

    @cached_property
    def _probed(self) -> tuple[Task, Any]:
        """From two blank pictures."""
        height, width = self.preprocessing.size
        channels = self.preprocessing.channels
        like = next(self.module.parameters(), torch.zeros(()))
        try:
            with torch.no_grad():
                output = self.module(torch.zeros(2, channels, height, width).to(like))
        except Exception as error:
            kind = "grey" if channels == 1 else "RGB"
            raise ModelError(f"{self.name} fails on a {height}x{width} {kind} image: {error}") from error
        return recognized(marked(output), 2, declared(self.module, self.task)), marked(output)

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
