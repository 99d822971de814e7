"""Whether to adapt at all, and how deep: a comparison with the frozen model, without labels."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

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
SURE, SKEW_ALLOWANCE = 0.9, 0.05
"""On skewed classes, a frozen model this confident stays; otherwise the prior makes up for this much loss."""


def required_gain(shift: float) -> float:
    """The gain in confidence that justifies adapting. A larger shift excuses a larger loss."""
    return -0.03 * math.log(shift / 0.02)


class Verdict(NamedTuple):
    adapt: bool | None
    """`None` while the evidence is too thin to tell."""
    moments: Moments
    shallow: bool = False
    winner: Pass | None = None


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
        if block is not None and step.network.norms.layers:
            # Skewed predictions from a full estimate mean that the classes have changed, or that it has failed.
            suspect = estimate.active and not estimate.shallow and self.lessons.skewed(self.lessons.recent)
            if blocks.age >= self.due or suspect:
                seen = self._review(step, block, suspect)
        if seen is None or block is not step.images:
            seen = step.run(weights=estimate.deployed(step.student.weights, step.network.weights.source))
        self.lessons.note(seen.probabilities)
        step.signals["adapted"] = float(estimate.active)
        recent, fair = self.lessons.recent, self.lessons.fair
        if not (self.prior and estimate.active and estimate.shallow and self.lessons.skewed(recent)):
            return Prediction(seen, seen.logits, seen.probabilities)
        assert recent is not None and fair is not None  # noqa: PT018
        smoothing = max(1 / step.classes, 2 / BLOCK)
        scores = (
            seen.logits + PRIOR_STRENGTH * ((recent.mean(0) + smoothing) / (fair.mean(0) + smoothing)).log()
        )
        return Prediction(seen, scores, scores.softmax(1))

    def _review(self, step: Step, block: Tensor, suspect: bool) -> Pass | None:
        """Decide, and return the pass on the block that can serve as its prediction, if there is one."""
        network, blocks, estimate = step.network, self.lessons.blocks, self.lessons.estimate
        inputs = step.inputs.showing(block)
        measured = self._measure(step, inputs)
        self.lessons.fair = measured.probabilities
        early = max(1, len(network.norms.sizes) // 3)
        shift = step.signals["divergence"] = float(gaps(measured.moments, network)[1][:early].mean())
        if not self.reviews:
            verdict = Verdict(True, measured.moments)
        elif shift < LEAST_SHIFT:
            verdict = Verdict(False, measured.moments)
        else:
            verdict = self._compare(step, inputs, measured, shift)
        settled = shift < LEAST_SHIFT or (verdict.adapt and not verdict.shallow)
        least = 1 if verdict.adapt is None else 32 * BLOCK if settled else 6 * BLOCK
        self.due = blocks.age + min(max(least, blocks.age), LONGEST_GAP)
        usable = estimate.count >= BLOCK / 2 and estimate.shallow == verdict.shallow and not suspect
        if verdict.adapt is not False and usable and not estimate.outdated(measured.moments, network):
            return None  # what has been learned stands
        estimate.drop()
        step.student.weights = network.weights.source
        if verdict.adapt:
            estimate.shallow = verdict.shallow
            estimate.add(network.weights.source, verdict.moments)
        return verdict.winner

    def _measure(self, step: Step, inputs: Inputs) -> Pass:
        """The block under its own statistics, in the view that has so far come closer to the stored ones."""
        estimate = self.lessons.estimate

        def measured(images: Tensor) -> Pass:
            self.lessons.blocks.spend(MEASURING_COST)
            return step.network.run(inputs.showing(images), batch_share=1.0)

        def distance(result: Pass) -> float:
            means, variances = gaps(result.moments, step.network)
            return float((means + variances + 1e-9).log().mean())

        if abs(estimate.votes) >= ENOUGH_VOTES or not self.views or inputs.images.ndim != 4:
            return measured(estimate.view(step, inputs.images))
        plain = measured(inputs.images)
        viewed = measured(as_in_training(inputs.images, step.generator))
        lead = distance(plain) - distance(viewed)
        estimate.votes += lead + math.copysign(0.25, lead)  # the constant ends a tie after six reviews
        return viewed if estimate.votes > 0 else plain

    def _compare(self, step: Step, inputs: Inputs, measured: Pass, shift: float) -> Verdict:
        network, lessons = step.network, self.lessons

        def run(moments: Moments | None) -> Pass:
            lessons.blocks.spend(1)
            return network.run(inputs, moments=moments)

        frozen, rival, collapse = run(None), None, 0.0
        if lessons.skewed(frozen.probabilities):
            # Either the classes are skewed or the frozen model has collapsed. Mending the early layers undoes
            # a collapse and leaves a skew, whereas late statistics would erase both.
            early = sum(network.norms.sizes[: shallow_layers(network)])
            pairs = zip(measured.moments, network.norms.stored, strict=True)
            rival = run(Moments(*(torch.cat([new[:early], old[early:]]) for new, old in pairs)))
            if not lessons.skewed(rival.probabilities):
                rival, collapse = (
                    None,
                    concentration(frozen.probabilities) - concentration(measured.probabilities),
                )
        shallow, rival = rival is not None, rival or run(measured.moments)
        sureness = frozen.probabilities.square().sum(1)
        gain = rival.probabilities.square().sum(1) - sureness + collapse
        if shallow:  # classes differ in how they fare, so earlier blocks say little about this one
            self.gains = []
            in_doubt = shift > LEAST_SKEWED_SHIFT and float(sureness.mean()) < SURE
            adapt: bool | None = in_doubt and float(gain.mean()) > required_gain(shift) - SKEW_ALLOWANCE
        else:
            adapt = self._weigh(step, gain, shift)
        return Verdict(adapt, rival.moments, shallow, rival if adapt else frozen)

    def _weigh(self, step: Step, gain: Tensor, shift: float) -> bool | None:
        """Adapt one standard error above the bar, and give up two below it."""
        self.gains = [*self.gains[-3:], gain]
        gains = torch.cat(self.gains)
        margin = step.signals["margin"] = float(gains.mean()) - required_gain(shift)
        error = float(gains.std()) / math.sqrt(len(gains))
        return None if -2 * error < margin < error else margin > 0
