"""What the adapter returns."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from staysharp.model.network import Inputs, Network, Pass
from staysharp.model.norms import Moments
from staysharp.parts.base import Part, require_number
from staysharp.parts.deployment import Deployment
from staysharp.parts.step import Step
from staysharp.parts.teacher import Teacher


class Prediction(NamedTuple):
    basis: Pass
    """The pass that lends its output structure and its features."""
    scores: Tensor
    """What takes the place of the logits."""
    probabilities: Tensor
    """Confidences that rank the classes as the scores do."""

    @classmethod
    def of(cls, result: Pass) -> Prediction:
        return cls(result, result.logits, result.probabilities)


class Taught(NamedTuple):
    """Labelled images: the adapted and the frozen model's probabilities, and the labels."""

    adapted: Tensor
    frozen: Tensor
    labels: Tensor


@dataclass(eq=False)
class Readout(Part):
    """The student's logits, and the base of all other readouts."""

    gives_probabilities: ClassVar[bool] = False
    learns: ClassVar[bool] = False
    """Whether it keeps something of the stream."""
    edits_layers: ClassVar[bool] = False
    """Whether it reaches into the network, which a compiled graph does not allow."""

    def predict(self, step: Step) -> Prediction:
        return Prediction(step.live, step.live.logits.detach(), step.live.probabilities.detach())

    def steady(self, network: Network, inputs: Inputs, weights: Tensor, moments: Moments | None) -> Pass:
        """A pass that learns nothing, in which no image affects another."""
        return network.run(inputs, weights, moments)

    def deployment(self, network: Network, weights: Tensor) -> Deployment | None:
        """What predicts, if that is one pass with fixed weights, so that it can run apart from the step."""
        return None

    def current(self, step: Step) -> list[int]:
        """The rows of a labelled batch that are of the present conditions, rather than of earlier ones."""
        return list(range(len(step.images)))

    def teach(self, step: Step, given: Tensor) -> Taught | None:
        """Learn from labels. If they have refit the head, give its answer to each with that one left out."""
        return None

    def waiting_bytes(self) -> int:
        return 0

    def write(self, network: Network, model: nn.Module) -> None:
        """Put what has been learned into an exported model."""


@dataclass(eq=False)
class TeacherLogits(Readout):
    """The teacher's logits times `teacher_share`, plus the student's times `student_share`."""

    teacher: Teacher
    teacher_share: float = 1.0
    student_share: float = 0.0

    def predict(self, step: Step) -> Prediction:
        taught = self.teacher(step)
        scores = self.teacher_share * taught.logits
        if self.student_share:
            scores = scores + self.student_share * step.live.logits.detach()
        return Prediction(taught, scores, (scores / (self.teacher_share + self.student_share)).softmax(1))


@dataclass(eq=False)
class PriorCorrection(Readout):
    """ROID's: multiply the logits by the batch's smoothed class prior.

    That shrinks them about C-fold, so confidences come from the result stretched back to its former spread.
    """

    def predict(self, step: Step) -> Prediction:
        logits = step.live.logits.detach()
        prior = logits.softmax(1).mean(0)
        smoothing = max(1 / len(logits), 1 / step.classes) / prior.max()
        scores = logits * (prior + smoothing) / (1 + smoothing * step.classes)
        stretch = logits.std(1, keepdim=True) / scores.std(1, keepdim=True).clamp(min=1e-20)
        return Prediction(step.live, scores, (scores * stretch).softmax(1))


@dataclass(eq=False)
class LaplacianSmoothing(Readout):
    """LAME's: let images with close features agree. The scores are probabilities."""

    neighbours: int = 5
    gives_probabilities = True

    def __post_init__(self) -> None:
        require_number("neighbours", self.neighbours, 1, whole=True)

    def predict(self, step: Step) -> Prediction:
        p, unit = step.live.probabilities.detach(), functional.normalize(step.live.features.detach())
        distance = torch.cdist(unit, unit, compute_mode="donot_use_mm_for_euclid_dist")
        width = distance.kthvalue(min(self.neighbours, len(p))).values.mean()
        if width < 1e-6:  # one image, or duplicates
            return Prediction(step.live, p, p)
        affinity, cost = (-(distance**2) / (2 * width**2)).exp(), -(p + 1e-10).log()
        belief, before = (-cost).softmax(1), torch.inf
        for round_ in range(100):
            support = affinity @ belief
            belief = (support - cost).softmax(1)
            energy = float((belief * (cost - support + belief.clamp(min=1e-20).log())).sum())
            if round_ > 1 and abs(energy - before) <= 1e-8 * abs(before):
                break
            before = energy
        return Prediction(step.live, belief, belief)
