"""A slow copy of the student."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from staysharp.model.network import Network, Pass
from staysharp.parts.augment import Augmentation
from staysharp.parts.base import Part, by_classes, require_number, state
from staysharp.parts.step import Step


@dataclass(eq=False)
class Teacher(Part):
    """Follows the student after each update: φ ← momentum·φ + (1 − momentum)·θ."""

    momentum: float = 0.999
    weights: Tensor = state(on_reset="restore")

    def __post_init__(self) -> None:
        require_number("teacher_momentum", self.momentum, 0, 1)

    def start(self, network: Network) -> None:
        self.weights = network.weights.source

    def updated(self, step: Step) -> None:
        self.weights = self.weights.lerp(step.student.weights, 1 - self.momentum)

    def __call__(self, step: Step) -> Pass:
        return step.once(self, lambda: self.teach(step))

    def teach(self, step: Step) -> Pass:
        return step.run(weights=self.weights)


@dataclass(eq=False)
class AveragingTeacher(Teacher):
    """CoTTA's: where the anchor's mean confidence is below `gate`, average logits over augmented views."""

    gate: float | None = None
    views: int = 32
    augmentation: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("views", self.views, 1, whole=True)
        if self.gate is not None:
            require_number("gate", self.gate, 0, 1)

    def teach(self, step: Step) -> Pass:
        gate = by_classes(step.classes, {10: 0.92, 100: 0.72, 1000: 0.1}) if self.gate is None else self.gate
        if step.anchor.probabilities.amax(1).mean() >= gate:
            return super().teach(step)
        views = (self.augmentation(step, step.images) for _ in range(self.views))
        logits = torch.stack([step.run(view, weights=self.weights).logits for view in views]).mean(0)
        return Pass(step.anchor.output, logits, step.anchor.features, step.anchor.moments)
