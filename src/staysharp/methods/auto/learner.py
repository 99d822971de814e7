"""Improving a domain's correction, within a budget."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from staysharp.domains import BLOCK, Array, judge, updates
from staysharp.domains.bank import Domain
from staysharp.domains.budget import LEARNING_COST, MEASURING_COST
from staysharp.domains.review import SETTLED_GAP
from staysharp.domains.updates import STEP
from staysharp.methods.auto import labels
from staysharp.methods.auto.basis import Basis
from staysharp.methods.auto.budget import Budget
from staysharp.methods.auto.targets import Targets
from staysharp.methods.auto.views import Views
from staysharp.model.measuring import Measurement, measure, strengths
from staysharp.parts import held
from staysharp.parts.base import Part, require_number
from staysharp.parts.step import Step
from staysharp.parts.updates import Update

LARGEST_FALL, RETAINED = 3.0, 0.98


@dataclass(eq=False)
class Learner(Part):
    """Each update measures unused images, averages their correction into the domain's, and takes a gradient step.

    Under a label shift it aligns to the reference's statistics for the predicted class mix. Without those, a full
    correction is held as it is, and an early one is only measured.
    """

    targets: Targets
    views: Views
    update: Update
    budget: Budget
    alignment: float = 50.0
    clarity: float = 8.0

    def __post_init__(self) -> None:
        for name in ("alignment", "clarity"):
            require_number(name, getattr(self, name))

    def __call__(self, step: Step, domain: Domain) -> Domain:
        """The domain after as many updates as it has images and budget for."""
        while updates.is_due(domain, self.budget.rate):
            domain = self._updated(step, domain)
            if domain.labels and domain.measured >= 2 * domain.refit_at:  # the features have moved on
                domain = labels.refitted(step, domain)[0]
        return domain

    def _updated(self, step: Step, domain: Domain) -> Domain:
        network, mix = step.network, updates.other_mix(domain)
        target = self.targets.expected(network) if mix is None else self.targets.for_mix(network, mix)
        if target is None and domain.choice == "full":
            return updates.on_hold(domain)
        learns, shares = target is not None, domain.shares if mix is None else mix
        inputs = held.recall_latest(domain.sample, step.inputs, domain.unused)[:STEP]
        if len(inputs) < STEP:
            return replace(domain, unused=0)
        learned = None
        if learns and not network.corrections.named:
            learned = torch.zeros_like(network.weights.source) if domain.learned is None else domain.learned
            learned = learned.detach().requires_grad_()
        target = target or self.targets.expected(network)
        measured = measure(
            network, self.views(step, inputs), target, strengths(network, early=not learns), learned
        )
        if not measured.correction.isfinite().all():
            return replace(domain, unused=0)
        if learned is not None and shares is not None:
            # Noise costs more as a domain lasts.
            weight = min(1, SETTLED_GAP / (domain.measured + STEP)) * STEP / BLOCK
            domain = self._stepped(step, domain, measured, learned, shares, weight)
        step.updated = True
        cost = MEASURING_COST if learned is None else LEARNING_COST
        return updates.averaged(domain, measured.correction, in_full=learns, cost=cost)

    def _stepped(
        self, step: Step, domain: Domain, measured: Measurement, learned: Tensor, shares: Array, weight: float
    ) -> Domain:
        """One step at √`weight` times the rate, shortened if it would lower the loss by over √`weight`·`LARGEST_FALL`.

        What has been learned then shrinks to `RETAINED` of itself, as in ROID. Among few classes most predictions
        are sure, and teach only at twice the temperature.
        """
        logits = measured.result.logits
        temperature = judge.TEMPERATURE * (2 if step.classes <= 4 * BLOCK else 1)
        spread = judge.nuclear((logits / temperature).softmax(1), logits.new_tensor(shares)).mean()
        gaps = measured.mean_gaps + measured.variance_gaps / 2
        loss = self.alignment * gaps.sum() / max(1, len(gaps)) - self.clarity * spread
        step.signals["loss"] = loss.detach()
        [gradient] = torch.autograd.grad(loss, learned)
        if not gradient.isfinite().all():
            return domain
        basis, rate = Basis(step.network, measured.result.patches), math.sqrt(weight)
        start, slope = torch.zeros_like(gradient), basis(gradient, transposed=True)
        moved, optimizer = self.update.stepped(step, start, slope, domain.optimizer, rate)
        fall = float(-moved @ slope)
        change = basis(moved) * min(1, LARGEST_FALL * rate / max(fall, 1e-12))
        return replace(domain, learned=RETAINED * (learned.detach() + change), optimizer=optimizer)
