"""Losses on unlabelled images. A method's objectives are added up."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from staysharp.parts import losses
from staysharp.parts.augment import Augmentation
from staysharp.parts.base import Part, require_number, state
from staysharp.parts.statistics import RunningStatistics
from staysharp.parts.step import Step
from staysharp.parts.teacher import Teacher


@dataclass(eq=False)
class Objective(Part):
    def loss(self, step: Step) -> Tensor:
        """One value per image, which the selection weighs, or one value for the batch."""
        raise NotImplementedError


@dataclass(eq=False)
class Entropy(Objective):
    def loss(self, step: Step) -> Tensor:
        entropies = losses.entropy(step.live.logits.movedim(1, -1))
        return entropies if entropies.ndim == 1 else entropies.flatten(1).mean(1)


@dataclass(eq=False)
class RobustPseudoLabel(Objective):
    q: float = 0.8

    def __post_init__(self) -> None:
        require_number("q", self.q, 1e-6, 1)

    def loss(self, step: Step) -> Tensor:
        return losses.robust_pseudo_label(step.live.logits, self.q)


@dataclass(eq=False)
class SoftLikelihoodRatio(Objective):
    weight: float = 1.0

    def loss(self, step: Step) -> Tensor:
        return self.weight * losses.soft_likelihood_ratio(step.live.logits)


@dataclass(eq=False)
class ClassBalance(Objective):
    """KL(p̄ ‖ uniform), where p̄ ← 0.9·sg(p̄) + 0.1·mean p starts uniform."""

    average: Tensor | None = state()

    def loss(self, step: Step) -> Tensor:
        mean = step.live.probabilities.mean(0)
        average = 0.9 * (1 / step.classes if self.average is None else self.average) + 0.1 * mean
        self.average = average.detach()
        return losses.divergence_from_uniform(average)


@dataclass(eq=False)
class ConjugatePseudoLabel(Objective):
    epsilon: float | None = None

    def __post_init__(self) -> None:
        if self.epsilon is not None:
            require_number("epsilon", self.epsilon)

    def loss(self, step: Step) -> Tensor:
        epsilon = (6 if step.small else 8) if self.epsilon is None else self.epsilon
        return losses.conjugate_pseudo_label(step.live.logits, epsilon)


@dataclass(eq=False)
class AttractAndDisperse(Objective):
    neighbours: int = 5
    dispersion: float = 1.0

    def __post_init__(self) -> None:
        require_number("neighbours", self.neighbours, 1, whole=True)
        require_number("dispersion", self.dispersion)

    def loss(self, step: Step) -> Tensor:
        return losses.attract_and_disperse(
            step.live.logits, step.live.features, self.neighbours, self.dispersion
        )


@dataclass(eq=False)
class SelfConsistency(Objective):
    """ROID's: SCE between the selected images and their augmented views, with neither side detached."""

    augmentation: Augmentation = field(default_factory=lambda: Augmentation(gentle=True))

    def loss(self, step: Step) -> Tensor:
        rows = step.importance.nonzero()[:, 0]
        viewed = step.run(self.augmentation(step, step.images[rows]), weights=step.weights, rows=rows)
        return (
            losses.symmetric_cross_entropy(viewed.logits, step.live.logits[rows]) * step.importance[rows]
        ).sum()


@dataclass(eq=False)
class FollowTeacher(Objective):
    """CoTTA's: CE(teacher→student) on tasks like CIFAR, and the symmetric form on the others."""

    teacher: Teacher

    def loss(self, step: Step) -> Tensor:
        compare = losses.cross_entropy if step.small else losses.symmetric_cross_entropy
        return compare(self.teacher(step).logits, step.live.logits)


@dataclass(eq=False)
class SelfTraining(Objective):
    """RMT's: ½SCE(student, teacher) + ½SCE(student on an augmented view, teacher)."""

    teacher: Teacher
    augmentation: Augmentation

    def loss(self, step: Step) -> Tensor:
        views = torch.stack([step.live.logits, self.augmentation.student(step).logits])
        return losses.symmetric_cross_entropy(views, self.teacher(step).logits).mean(0)


@dataclass(eq=False)
class SourceAnchoring(Objective):
    """SATA's: ½CE(student→anchor) + ½CE(student on an augmented view→anchor)."""

    augmentation: Augmentation

    def loss(self, step: Step) -> Tensor:
        views = torch.stack([step.live.logits, self.augmentation.student(step).logits])
        return losses.cross_entropy(views, step.anchor.logits).mean(0)


@dataclass(eq=False)
class AugmentedStudent(Objective):
    """RoTTA's: CE(teacher→student on an augmented view), the student having statistics of its own."""

    teacher: Teacher
    augmentation: Augmentation = field(default_factory=Augmentation)
    statistics: RunningStatistics = field(default_factory=RunningStatistics)

    def loss(self, step: Step) -> Tensor:
        view = step.inputs.showing(self.augmentation(step, step.images))
        return losses.cross_entropy(
            self.teacher(step).logits, self.statistics.run(step, view, step.weights).logits
        )
