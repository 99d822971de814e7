"""One step of the default recipe: route each image, review, predict, learn."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from staysharp.domains import BLOCK, LEAST_BLOCK, Array, dense, judge, updates
from staysharp.domains.bank import MOST_SAMPLED, Domain
from staysharp.methods.auto import labels
from staysharp.methods.auto.domains import Domains
from staysharp.methods.auto.learner import Learner
from staysharp.methods.auto.review import Review
from staysharp.model.network import Inputs, Network, Pass
from staysharp.model.norms import Moments
from staysharp.parts import held
from staysharp.parts.deployment import Deployment, Lane, answer
from staysharp.parts.readouts import Prediction, Readout, Taught
from staysharp.parts.step import Step


@dataclass(eq=False)
class Tracker(Readout):
    """Gives each image one pass with its domain's correction. The student's weights are that of the stream as a whole.

    Args:
        prior_correction: Add 2·ln(recent share / expected share) to the logits of a corrected domain that
            shows a label shift.
    """

    domains: Domains
    review: Review
    learner: Learner
    prior_correction: bool = False
    learns = True

    def predict(self, step: Step) -> Prediction:
        self.review.targets.require_classes(step.classes if step.network.task.whole_images else None)

        def reviewed(domain: Domain, rows: list[int]) -> Domain:
            kept = step.inputs if len(rows) == len(step.inputs) else step.inputs[torch.tensor(rows)]
            return self.review(step, domain.given(held.lend(kept[-MOST_SAMPLED:]), len(rows)))

        self._each_domain(step, reviewed)
        bank, routes = self.domains.bank, self.domains.routes(step)
        lanes = self.deployment(step.network, step.student.weights).lanes
        rows = (
            [lanes[route] for route in routes] if routes else [Lane(step.student.weights)] * len(step.images)
        )
        seen = step.once(self, lambda: step.answered(rows) or answer(step.network, step.inputs, rows))
        step.signals["adapted"] = float(any(lane.adapted for lane in lanes))
        step.signals["shifted"] = float(
            step.signals["adapted"] or any(d.gap > judge.LEAST_GAP for d in bank.playing)
        )
        if bank.mixture:
            step.signals["lanes"] = float(len(bank.playing))
        if not self.prior_correction or routes is None:
            return Prediction.of(seen)
        priors = np.stack([_prior(domain, step.classes) for domain in bank.playing])
        scores = seen.logits + seen.logits.new_tensor(priors[routes])
        return Prediction(seen, scores, scores.softmax(1))

    def deployment(self, network: Network, weights: Tensor) -> Deployment:
        bank, source = self.domains.bank, network.weights.source
        lanes = (
            Lane(domain.deployed(source) if bank.mixture else weights, domain.refit, domain.adapted)
            for domain in bank.playing
        )
        return Deployment(tuple(lanes), bank.mixture, complete=not self.prior_correction)

    def steady(self, network: Network, inputs: Inputs, weights: Tensor, moments: Moments | None) -> Pass:
        if self.domains.bank.mixture and not network.corrects_by_row(inputs):
            return network.run(inputs, weights)
        return answer(network, inputs, self.deployment(network, weights).by_row(inputs.images))

    def finish(self, step: Step) -> None:
        probabilities = step.summary(step.once(self, lambda: step.live).probabilities)

        def learned(domain: Domain, rows: list[int]) -> Domain:
            domain = self.learner(step, domain.predicted(probabilities[rows]))
            wanted = updates.samples_wanted(domain, self.learner.budget.rate, held.image_bytes(step.images))
            if not step.network.task.whole_images:
                wanted = min(wanted, dense.sample_size(step.images[0, 0].numel()))
            sample = held.kept(domain.sample, wanted)
            return replace(domain, sample=sample, unused=min(domain.unused, wanted))

        self._each_domain(step, learned)

    def current(self, step: Step) -> list[int]:
        bank = self.domains.bank
        return [row for row, at in enumerate(bank.owners(step.glance.signatures)) if at < len(bank.playing)]

    def teach(self, step: Step, given: Tensor) -> Taught | None:
        """Give each label to its domain. One that plays is reviewed once its labels have grown by a tenth."""
        if self.domains.bank.detector.domain is None:  # so that a stream unlike these images is a shift
            self.domains.bank = self.domains.bank.see(step.glance.signatures, 0, 1)[0]
        bank, taught = self.domains.bank, None
        domains, owners = [*bank.playing, *bank.remembered], torch.tensor(bank.owners(step.glance.signatures))
        for index in owners.unique().tolist():
            rows = (owners == index).nonzero()[:, 0]
            domain = domains[index] = labels.with_labels(
                domains[index], step.inputs[rows], given[rows].tolist()
            )
            known = labels.labelled(step, domain)
            if known and index < len(bank.playing) and 10 * domain.untaught >= len(domain.labels):
                sample = held.recall_latest((*domain.labelled, *domain.sample), step.inputs, BLOCK)
                domain = self.review.now(step, domain, sample) if len(sample) >= LEAST_BLOCK else domain
                domains[index], left_out = labels.refitted(step, replace(domain, work=domains[index].work))
                if left_out is not None:
                    taught = Taught(left_out.softmax(1), step.network.run(known[0]).probabilities, known[1])
        self.domains.bank = replace(bank, remembered=tuple(domains[len(bank.playing) :]))
        self._play(step, domains[: len(bank.playing)])
        return taught

    def waiting_bytes(self) -> int:
        return sum(held.size(domain.sample) for domain in self.domains.bank.playing)

    def restored(self, step: Step, share: float) -> None:
        if not step.once("domain changed", bool):  # the reset is that of another policy
            self._play(step, [domain.restored(share) for domain in self.domains.bank.playing])

    def _each_domain(self, step: Step, advance: Callable[[Domain, list[int]], Domain]) -> None:
        """Give each domain that plays the rows of the batch that are samples of it."""
        routes, domains = self.domains.routes(step), list(self.domains.bank.playing)
        for index, domain in enumerate(domains):
            if rows := [row for row in step.samples if routes and routes[row] == index]:
                domains[index] = advance(domain, rows)
        self._play(step, domains)

    def _play(self, step: Step, domains: list[Domain]) -> None:
        bank = self.domains.bank = replace(self.domains.bank, playing=tuple(domains))
        whole = Domain(bank.undivided) if bank.mixture else domains[0]
        step.student.weights = whole.deployed(step.network.weights.source)


def _prior(domain: Domain, classes: int) -> Array:
    if (
        domain.choice == "frozen"
        or domain.recent is None
        or domain.shares is None
        or not domain.mix_changed()
    ):
        return np.zeros(classes)
    smoothing = max(1 / classes, 2 / BLOCK)
    return 2 * np.log((domain.recent.mean(0) + smoothing) / (domain.shares + smoothing))
