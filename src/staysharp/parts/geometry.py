"""Objectives on the layout of classes in feature space."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from staysharp.errors import ModelError
from staysharp.parts import losses
from staysharp.parts.augment import Augmentation
from staysharp.parts.base import state
from staysharp.parts.objectives import Objective
from staysharp.parts.source import SourceData
from staysharp.parts.step import Step

PROJECTION = 128
PROTOTYPE_IMAGES = 100_000
MOST_TOPOLOGY_CLASSES = 5000
"""TCA keeps a weight for every pair of classes."""


def class_sums(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    members = functional.one_hot(labels, classes).to(features.dtype)
    return members.T @ features, members.sum(0)


@dataclass(eq=False)
class PrototypeContrast(Objective):
    """RMT's and SATA's: draw an image, its augmented view and the nearest source prototype together."""

    augmentation: Augmentation
    prototypes: Tensor = state(on_reset="keep")
    projector: Tensor = state()

    def prepare(self, source: SourceData) -> None:
        sums: Tensor | float = 0.0
        counts = torch.zeros(())
        for step, labels in source.steps(PROTOTYPE_IMAGES, labelled=True):
            assert labels is not None
            more, members = class_sums(step.anchor.features, labels, step.classes)
            sums, counts = sums + more, counts + members
        self.prototypes = (sums / counts[:, None])[counts > 0]
        # Two linear layers, each with its bias as a last column and drawn as PyTorch draws them.
        layers = [
            (2 * torch.rand(PROJECTION * (width + 1), generator=step.generator) - 1) / math.sqrt(width)
            for width in (self.prototypes.shape[1], PROJECTION)
        ]
        self.projector = torch.cat(layers).to(self.prototypes)

    def trained(self) -> int:
        return self.projector.numel()

    def loss(self, step: Step) -> Tensor:
        features = step.live.features
        nearest = (features.detach() @ functional.normalize(self.prototypes).T).argmax(1)
        views = torch.stack([self.prototypes[nearest], features, self.augmentation.student(step).features])
        first, second = (
            layer.view(PROJECTION, -1)
            for layer in step.trainable(self, "projector").tensor_split([-PROJECTION * (PROJECTION + 1)])
        )
        hidden = functional.linear(views, first[:, :-1], first[:, -1]).relu()
        return losses.contrastive(functional.linear(hidden, second[:, :-1], second[:, -1]))


@dataclass(eq=False)
class Topology(Objective):
    """TCA's: topology·(L_inter + L_intra) + alignment·L_align, on unit features of two augmented views."""

    augmentation: Augmentation
    topology: float = 0.15
    alignment: float = 0.025
    centres: Tensor | None = state()
    pair_weights: Tensor | None = state()

    def loss(self, step: Step) -> Tensor:
        if step.classes > MOST_TOPOLOGY_CLASSES:
            raise ModelError(
                f"'tca' weighs every pair of classes, and takes {MOST_TOPOLOGY_CLASSES} at most."
            )
        first, second = (self.augmentation.student(step, view) for view in range(2))
        unit, labels = functional.normalize(first.features), first.logits.argmax(1)
        misalignment = (unit - functional.normalize(second.features)).square().sum(1).mean()
        sums, counts = class_sums(unit, labels, step.classes)
        groups = [losses.log_mean_kernel(unit[labels == label]) for label in (counts > 1).nonzero()[:, 0]]
        within = torch.stack(groups).mean() if groups else 0.0
        return self.topology * (self._between(sums, counts) + within) + self.alignment * misalignment

    def _between(self, sums: Tensor, counts: Tensor) -> Tensor | float:
        new = sums / counts.clamp(min=1)[:, None]
        old = torch.zeros_like(new) if self.centres is None else self.centres
        known, present = old.any(1), counts > 0
        centres = old.lerp(new, (present * torch.where(known, 0.1, 1.0))[:, None].to(new))
        sizes = functional.normalize((counts + 1e-6).sqrt(), p=1, dim=0)
        earlier = 1 / len(counts) if self.pair_weights is None else self.pair_weights
        self.centres, self.pair_weights = centres.detach(), 0.8 * earlier + 0.1 * (sizes[:, None] + sizes)
        seen = known | present
        return (
            losses.log_mean_kernel(centres[seen], self.pair_weights[seen][:, seen]) if seen.sum() > 1 else 0.0
        )
