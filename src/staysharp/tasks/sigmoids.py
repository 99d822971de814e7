"""Heads in which each logit z is a choice of its own, between two classes with the logits 0 and z."""

from typing import Any

import torch
from torch import Tensor

from staysharp.model.outputs import logits_of, with_logits
from staysharp.tasks.classes import Task


class Binary(Task):
    name, shape = "binary", "batch or batch × 1"

    @classmethod
    def takes(cls, scores: Tensor) -> bool:
        return scores.shape[1:] in ((), (1,))

    @classmethod
    def is_squashed(cls, scores: Tensor, last: Any) -> bool:
        """Logits may lie between 0 and 1 by chance, so only the last layer's output can tell."""
        comparable = isinstance(last, Tensor) and last.numel() == scores.numel()
        return comparable and torch.allclose(last.sigmoid().flatten().to(scores), scores.flatten(), atol=1e-3)

    def logits(self, output: Any) -> Tensor:
        scores = self._by_place(logits_of(output))
        scores = scores.float().logit(1e-7) if self.squashed else scores
        return torch.stack([torch.zeros_like(scores), scores], 1)

    def returned(self, output: Any, logits: Tensor, probabilities: Tensor) -> Any:
        scores = probabilities[:, 1] if self.squashed else logits[:, 1] - logits[:, 0]
        return with_logits(output, scores.reshape_as(logits_of(output)))

    def _by_place(self, scores: Tensor) -> Tensor:
        return scores.flatten()


class Multilabel(Binary):
    name, shape, whole_images = "multilabel", "batch × labels", False

    @classmethod
    def takes(cls, scores: Tensor) -> bool:
        return scores.ndim == 2

    def confidences(self, probabilities: Tensor) -> Tensor:
        return probabilities[:, 1]

    def _by_place(self, scores: Tensor) -> Tensor:
        return scores
