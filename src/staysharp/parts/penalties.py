"""What holds the weights near the source."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from staysharp.parts.base import Part, require_number, state
from staysharp.parts.source import SourceData
from staysharp.parts.step import Step


@dataclass(eq=False)
class Fisher(Part):
    """EATA's: β Σ F (θ − θ₀)², where F is the mean squared batch gradient against the model's own labels."""

    weight: float | None = None
    images: int = 2000
    information: Tensor = state(on_reset="keep")

    def __post_init__(self) -> None:
        require_number("fisher_images", self.images, 1, whole=True)
        if self.weight is not None:
            require_number("fisher_weight", self.weight)

    def prepare(self, source: SourceData) -> None:
        squares = []
        for step, _ in source.steps(self.images):
            loss = functional.cross_entropy(step.live.logits, step.live.logits.argmax(1))
            squares.append(torch.autograd.grad(loss, step.weights)[0].square())
        self.information = torch.stack(squares).mean(0)

    def pull(self, step: Step) -> Tensor:
        weight = (1 if step.small else 2000) if self.weight is None else self.weight
        return 2 * weight * self.information * (step.student.weights - step.network.weights.source)


@dataclass(eq=False)
class WeightEnsembling(Part):
    """ROID's: after each update, θ ← momentum·θ + (1 − momentum)·θ₀."""

    momentum: float = 0.99

    def __post_init__(self) -> None:
        require_number("source_momentum", self.momentum, 0, 1)

    def updated(self, step: Step) -> None:
        step.student.weights = step.student.weights.lerp(step.network.weights.source, 1 - self.momentum)


@dataclass(eq=False)
class StochasticRestore(Part):
    """CoTTA's: after each update, each weight returns to its source value with probability `rate`."""

    rate: float | None = None

    def __post_init__(self) -> None:
        if self.rate is not None:
            require_number("restore_rate", self.rate, 0, 1)

    def updated(self, step: Step) -> None:
        source = step.network.weights.source
        rate = (0.01 if step.small else 0.001) if self.rate is None else self.rate
        draws = torch.rand(source.shape, generator=step.device_generator(), device=source.device)
        step.student.weights = source.where(draws < rate, step.student.weights)
