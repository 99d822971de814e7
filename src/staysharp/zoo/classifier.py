"""A network together with what it expects and what its outputs mean."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from staysharp.errors import ModelError, OptionError
from staysharp.model.outputs import logits_of, require_class_scores
from staysharp.zoo.preprocessing import Preprocessing


@dataclass
class Classifier:
    """What `zoo.load` returns, and what a user's factory may return in place of a bare module."""

    module: nn.Module
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    class_names: list[str] | None = None
    name: str = "model"
    task: str | None = None
    """Either "segmentation" or "detection", or None for a model that returns a row for each image."""

    @cached_property
    def class_count(self) -> int:
        """The number of outputs, found by classifying two blank pictures."""
        height, width = self.preprocessing.size
        channels = self.preprocessing.channels
        like = next(self.module.parameters(), torch.zeros(()))
        try:
            with torch.no_grad():
                output = self.module(torch.zeros(2, channels, height, width).to(like))
        except Exception as error:
            kind = "grey" if channels == 1 else "RGB"
            raise ModelError(f"{self.name} fails on a {height}x{width} {kind} image: {error}") from error
        logits = logits_of(output)
        require_class_scores(logits, 2)
        return logits.shape[1]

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
