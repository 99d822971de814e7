"""How a lesson of the default recipe moves the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from staysharp.parts.losses import entropy
from staysharp.parts.selection import reliability_margin
from staysharp.parts.step import Step
from staysharp.parts.tracking.blocks import BLOCK, lesson_size
from staysharp.parts.tracking.estimate import Estimate
from staysharp.parts.tracking.lessons import cautious
from staysharp.parts.updates import MakeOptimizer, Update, sgd

USUAL_SIZE, FULL_RATE_IMAGES = 0.22, 8 * BLOCK
FILTER_GAIN, DAMPING = 4.0, 0.1


def whitening(patches: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
    """A gain for each filter, and a basis for their steps in which the patches are nearly white.

    Neighbouring pixels are so alike that a plain step changes little but a filter's response to smooth shapes,
    whereas noise and blur act on fine ones. With these gains, a random step of ±1 along each row of the basis
    changes a filter's output by `FILTER_GAIN` times its deviation.
    """
    centred = patches - patches.mean(0)
    covariance = centred.T @ centred / len(centred)
    identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
    root = torch.linalg.cholesky_ex(covariance + (DAMPING * covariance.diag().mean() + 1e-12) * identity).L
    basis = torch.linalg.solve_triangular(root, identity, upper=False)
    outputs, steps = (((rows @ covariance) * rows).sum(1, keepdim=True) for rows in (filters, basis))
    return FILTER_GAIN * (outputs.clamp(min=0) / (steps.sum() + 1e-12)).sqrt(), basis


@dataclass(eq=False)
class AnchoredUpdate(Update):
    """Takes large steps only where stored statistics hold the weights in place.

    Without them, a step shrinks with the share of images that the model is unsure of, which is small on clean
    input. Adam ignores the size of the weights, so steps are scaled down for a model with small ones. They also
    shrink in a short lesson, and as a domain lasts, since noise then costs more than speed gains. The caller's
    own optimizer gets none of this, and moves no filter.
    """

    estimate: Estimate = field(default_factory=Estimate)
    _callers_own = False

    def use(self, make: MakeOptimizer) -> None:
        super().use(make)
        self._callers_own = True

    def maker(self, step: Step) -> MakeOptimizer:
        return sgd(1e-3) if cautious(step) and not self._callers_own else super().maker(step)

    def apply(self, step: Step, gradients: Sequence[Tensor], rate: float = 1.0) -> bool:
        weights, before = step.network.weights, step.student.weights
        source, seen = weights.source.split(weights.sizes), {} if self._callers_own else step.live.patches
        bases = {
            index: whitening(patches.to(before.dtype), source[index].view(-1, patches.shape[1]))
            for index, patches in seen.items()
        }

        def through(vector: Tensor, oriented: Callable[[Tensor], Tensor]) -> Tensor:
            pieces = list(vector.masked_fill(weights.in_filters, 0).split(weights.sizes))
            for index, (gains, basis) in bases.items():
                rows = vector.split(weights.sizes)[index].view(len(gains), -1)
                pieces[index] = (gains * rows @ oriented(basis)).flatten()
            return torch.cat(pieces)

        own, *others = gradients
        if not super().apply(step, [through(own, torch.t), *others], rate * self._rate(step)):
            return False
        moved = before + through(step.student.weights - before, lambda basis: basis)
        step.student.weights = moved.where(weights.in_filters, step.student.weights)
        return True

    def _rate(self, step: Step) -> float:
        if cautious(step) or self._callers_own:
            return 1.0
        weights = step.network.weights
        size = float(weights.source[~weights.in_filters].square().mean().sqrt())
        youth = min(1, FULL_RATE_IMAGES / float(self.estimate.count))
        rate = min(1, size / USUAL_SIZE) * (youth * len(step.images) / lesson_size(step.images)) ** 0.5
        if step.network.norms.layers:
            return rate
        return rate * float((entropy(step.live.logits) > reliability_margin(step.classes)).float().mean())
