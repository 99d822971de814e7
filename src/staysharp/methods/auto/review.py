"""A review's passes, on PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from staysharp.domains import BLOCK, LEAST_BLOCK, Array, dense, review
from staysharp.domains.bank import Domain
from staysharp.domains.budget import MEASURING_COST
from staysharp.domains.judge import Choice, Verdict
from staysharp.methods.auto import labels
from staysharp.methods.auto.budget import Budget
from staysharp.methods.auto.targets import Targets
from staysharp.methods.auto.views import Views
from staysharp.model.measuring import Measurement, measure, strengths
from staysharp.model.network import Inputs, Network, Pass
from staysharp.parts import held
from staysharp.parts.base import Part
from staysharp.parts.step import Step


@dataclass(eq=False)
class Review(Part):
    """Aligns a domain's latest images for the judge. See `domains.review`.

    Args:
        gate: False aligns always and in full.
    """

    targets: Targets
    views: Views
    budget: Budget
    gate: bool = True

    def __call__(self, step: Step, domain: Domain) -> Domain:
        """The domain after a review, if one is due."""
        if not step.network.task.whole_images:
            return self._dense(step, domain)
        if not review.is_due(domain, self.budget.rate):
            return domain
        inputs = held.recall_latest(domain.sample, step.inputs, min(BLOCK, domain.age))
        if len(inputs) < LEAST_BLOCK:
            return domain
        return labels.refitted(step, self.now(step, domain, inputs))[0]

    def now(self, step: Step, domain: Domain, inputs: Inputs) -> Domain:
        network, targets = step.network, self.targets
        view, full, passes = self._measured(step, inputs)
        early = network.corrections.only_at(full.correction, strengths(network, early=True))
        corrections: dict[Choice, Tensor | None] = {"frozen": None, "early": early, "full": full.correction}
        by_labels = partial(labels.overruled, step, domain, corrections=corrections)
        trial = _Trial(network, inputs, corrections, by_labels, _logits(full.result), full.early_gap, passes)
        if view is inputs:
            trial.known["full"] = trial.logits
        step.signals["divergence"] = trial.gap
        shares = review.expected_mix(targets.shares(), trial.logits, stored=targets.are_stored(network))
        known_mix, stand_in = targets.class_shares is not None, targets.are_stand_ins(network)
        domain = review.reviewed(
            domain, trial, shares, known_mix=known_mix, gate=self.gate, stand_in=stand_in
        )
        if domain.choice != "frozen" and trial.known.keys() >= {"frozen", domain.choice}:
            step.compared.append((trial.known[domain.choice], trial.known["frozen"]))
        return domain

    def _dense(self, step: Step, domain: Domain) -> Domain:
        """See `domains.dense`. Frozen BatchNorm layers keep another dataset's statistics, and are no target."""
        network, stored, pixels = (
            step.network,
            self.targets.are_stored(step.network),
            step.images[0, 0].numel(),
        )
        if not dense.is_due(domain, pixels):
            return domain
        if self.targets.reference is None and not (stored and network.norms.foldable):
            return dense.reviewed(domain, None, 0, 0)
        inputs = held.recall_latest(domain.sample, step.inputs, min(domain.age, dense.sample_size(pixels)))
        target, early = self.targets.expected(network), strengths(network, early=True)
        frozen = measure(network, inputs, target, [0] * len(early), watch=True)
        step.signals["divergence"] = frozen.late_gap
        if self.gate and not dense.could_gain(frozen.late_gap, len(inputs)):
            return dense.reviewed(domain, None, 0, 0)
        aligned = measure(network, inputs, target, early, watch=True)
        gaps = dense.Gaps(frozen.late_gap, aligned.late_gap, aligned.early_gap, len(inputs))
        gains = gaps.gains(domain, stored=stored) and not network.task.loses(
            frozen.result.logits, aligned.result.logits
        )
        correction = network.weights.source.lerp(aligned.correction, gaps.trust() if self.gate else 1.0)
        stands = (gains or not self.gate) and correction.isfinite().all()
        return dense.reviewed(domain, correction if stands else None, aligned.early_gap, len(inputs))

    def _measured(self, step: Step, inputs: Inputs) -> tuple[Inputs, Measurement, float]:
        """The view of the images that is measured, its full alignment, and how many passes that took."""
        network, targets = step.network, self.targets

        def aligned(view: Inputs) -> Measurement:
            return measure(network, view, targets.expected(network), strengths(network))

        if targets.are_stand_ins(network):
            targets.offer(network, inputs)
            return inputs, aligned(inputs), 2 * MEASURING_COST
        if targets.are_stored(network) and self.views.undecided(inputs):
            return *self.views.vote(step, inputs, aligned), 2 * MEASURING_COST
        view = self.views(step, inputs)
        return view, aligned(view), MEASURING_COST


@dataclass
class _Trial:
    network: Network
    inputs: Inputs
    corrections: dict[Choice, Tensor | None]
    by_labels: Callable[[Verdict], Verdict]
    logits: Array
    gap: float
    passes: float
    known: dict[str, Array] = field(default_factory=dict)

    @property
    def images(self) -> int:
        return len(self.inputs)

    def correction(self, choice: Choice) -> Tensor | None:
        return self.corrections[choice]

    def predicted(self, choice: Choice) -> Array:
        if choice not in self.known:
            self.known[choice] = _logits(self.network.run(self.inputs, self.corrections[choice]))
            self.passes += 1
        return self.known[choice]

    def overruled(self, verdict: Verdict) -> Verdict:
        return self.by_labels(verdict)


def _logits(result: Pass) -> Array:
    return result.logits.cpu().double().numpy()
