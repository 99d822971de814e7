"""Whether to adapt at all, and how deep: a comparison with the frozen model, without labels."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from staysharp.model.network import Inputs, Pass
from staysharp.model.norms import Moments
from staysharp.parts.base import state
from staysharp.parts.readouts import Prediction, Readout
from staysharp.parts.step import Step
from staysharp.parts.tracking.blocks import BLOCK
from staysharp.parts.tracking.estimate import (
    MEASURING_COST,
    SKEW,
    Lessons,
    concentration,
    gaps,
    shallow_layers,
)
from staysharp.parts.tracking.views import as_in_training

LEAST_SHIFT, LEAST_SKEWED_SHIFT = 0.008, 0.03
"""Below these, the early layers' variances differ from the stored ones no more than on clean images."""
ENOUGH_VOTES, LONGEST_GAP = 1.5, 64 * BLOCK
PRIOR_STRENGTH = 2.0


def required_gain(shift: float) -> float:
    """The gain in confidence that justifies adapting. A larger shift excuses a larger loss."""
    return -0.03 * math.log(shift / 0.02)


@dataclass(eq=False)
class Gate(Readout):
    """Predicts with the estimate, after a review of it where one is due.

    A review measures a block with the source weights, so that learning cannot flatter it. The frozen model
    stays unless the early layers see a shift and the measured statistics keep the model confident enough.

    Args:
        reviews: False adapts always and in full.
        views: False measures on plain images.
        prior: False leaves out the correction for skewed classes.
    """

    lessons: Lessons = field(default_factory=Lessons)
    reviews: bool = True
    views: bool = True
    prior: bool = True
    due: int = state(0)
    gains: list[Tensor] = state([])
    """Per image, the measured statistics' gain in confidence at the last few reviews."""

    def predict(self, step: Step) -> Prediction:
        blocks, estimate = self.lessons.blocks, self.lessons.estimate
        block, seen = blocks(step), None
        if block is not None and step.network.norms.layers and blocks.age >= self.due:
            seen = self._review(step, block)
        if seen is None or block is not step.images:
            seen = step.run(weights=estimate.deployed(step.student.weights, step.network.weights.source))
        self.lessons.note(seen.probabilities)
        step.signals["adapted"] = float(estimate.active)
        if not (self.prior and estimate.active and step.network.norms.layers and self.lessons.skewed()):
            return Prediction(seen, seen.logits, seen.probabilities)
        assert self.lessons.recent is not None
        scores = seen.logits + PRIOR_STRENGTH * (step.classes * self.lessons.recent.mean(0) / 2 + 0.5).log()
        return Prediction(seen, scores, scores.softmax(1))

    def _review(self, step: Step, block: Tensor) -> Pass | None:
        """Decide, and return the pass on the block that can serve as its prediction, if there is one."""
        network, blocks, estimate = step.network, self.lessons.blocks, self.lessons.estimate
        inputs = step.inputs.showing(block)
        moments = self._measure(step, inputs)
        early = max(1, len(network.norms.sizes) // 3)
        shift = step.signals["divergence"] = float(gaps(moments, network)[1][:early].mean())
        verdict, shallow, passes = (None if self.reviews else True), False, {}
        if self.reviews and shift < LEAST_SHIFT:
            verdict = False
        elif self.reviews:
            frozen, measured = network.run(inputs), network.run(inputs, moments=moments)
            blocks.spend(2)
            fair, collapse = concentration(measured.probabilities), 0.0
            if concentration(frozen.probabilities) > fair + SKEW:
                # Either the classes are skewed or the frozen model has collapsed. Mending the early layers
                # undoes a collapse and leaves a skew, whereas late statistics would erase both.
                kept = sum(network.norms.sizes[: shallow_layers(network)])
                pairs = zip(moments, network.norms.stored, strict=True)
                half = network.run(
                    inputs, moments=Moments(*(torch.cat([a[:kept], b[kept:]]) for a, b in pairs))
                )
                blocks.spend(1)
                shallow = concentration(half.probabilities) > fair + SKEW
                collapse = 0.0 if shallow else concentration(frozen.probabilities) - fair
                measured, moments = (half, half.moments) if shallow else (measured, moments)
            gain = measured.probabilities.square().sum(1) - frozen.probabilities.square().sum(1) + collapse
            verdict, passes = self._weigh(step, gain, shift, shallow), {False: frozen, True: measured}
        wait = blocks.age if verdict is None else max(32 * BLOCK, blocks.age)
        self.due = blocks.age + min(max(wait, 1), LONGEST_GAP)
        standing = estimate.count >= BLOCK / 2 and estimate.shallow == shallow
        if standing and verdict is not False:
            return None
        estimate.drop()
        step.student.weights = network.weights.source
        if verdict:
            estimate.shallow = shallow
            estimate.add(network.weights.source, moments)
        return passes.get(bool(verdict))

    def _measure(self, step: Step, inputs: Inputs) -> Moments:
        """The block's statistics, on the kind of view that has so far come closer to the stored ones."""
        estimate = self.lessons.estimate

        def measured(images: Tensor) -> Moments:
            self.lessons.blocks.spend(MEASURING_COST)
            return step.network.run(inputs.showing(images), batch_share=1.0).moments

        if abs(estimate.votes) >= ENOUGH_VOTES or not self.views or inputs.images.ndim != 4:
            return measured(estimate.view(step, inputs.images))
        plain = measured(inputs.images)
        viewed = measured(as_in_training(inputs.images.to(step.network.dtype), step.generator))
        far, near = (
            float(sum(gaps(moments, step.network)).add(1e-9).log().mean()) for moments in (plain, viewed)
        )
        estimate.votes += math.copysign(0.25, far - near) + far - near
        return viewed if estimate.votes > 0 else plain

    def _weigh(self, step: Step, gain: Tensor, shift: float, shallow: bool) -> bool | None:
        """True to adapt, False not to, and None while the evidence is within a standard error of the bar."""
        if shallow:  # classes differ in how they fare, so earlier blocks say little about this one
            self.gains = []
            return shift > LEAST_SKEWED_SHIFT and float(gain.mean()) > required_gain(shift) - 0.05
        self.gains = [*self.gains[-3:], gain]
        gains = torch.cat(self.gains)
        margin = step.signals["margin"] = float(gains.mean()) - required_gain(shift)
        return None if abs(margin) < float(gains.std()) / math.sqrt(len(gains)) else margin > 0
