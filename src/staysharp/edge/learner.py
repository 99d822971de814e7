"""A domain's reviews and updates, by the rules in `domains`, without gradient steps."""

from dataclasses import dataclass, field, replace

import numpy as np

from staysharp.domains import BLOCK, LEAST_BLOCK, Array, gaps, review, updates, views
from staysharp.domains.alignment import Statistics
from staysharp.domains.bank import Domain
from staysharp.domains.budget import MEASURING_COST, RATE
from staysharp.domains.judge import Choice, Verdict
from staysharp.domains.packing import Packed
from staysharp.domains.updates import STEP
from staysharp.edge.graphs import Graphs, Measurement
from staysharp.runtimes import Floats
from staysharp.sizes import is_imagenet_size


class Learner:
    """A domain's sample holds one packed image in each item."""

    def __init__(self, graphs: Graphs, seed: int) -> None:
        self._graphs, self._seed, self._draws = graphs, seed, 0
        model, self._reference = graphs.model, graphs.model.reference
        self._target = Statistics(*model.target)
        self._shares = None if model.class_shares is None else np.array(model.class_shares)
        may_crop = self._reference is None and not is_imagenet_size(model.preprocessing["size"])
        self._votes = 0.0 if may_crop else -views.ENOUGH_VOTES

    def reviewed(self, domain: Domain, images: Floats) -> tuple[Domain, tuple[Array, Array] | None]:
        """With these samples, and after a review if one is due; and the adapted and frozen logits that it saw."""
        sample = (*domain.sample, *(Packed.of(image[None]) for image in images))
        domain = replace(domain.given(None, len(images)), sample=sample)
        count = min(BLOCK, domain.age, len(sample))
        if not review.is_due(domain, RATE) or count < LEAST_BLOCK:
            return domain, None
        trial, stored = self._trial(_unpacked(sample[-count:])), self._reference is None
        known = self._reference.shares() if self._reference and self._shares is None else self._shares
        shares = review.expected_mix(known, trial.logits, stored=stored)
        domain = review.reviewed(domain, trial, shares, known_mix=self._shares is not None)
        compared = domain.choice != "frozen" and trial.known.keys() >= {"frozen", domain.choice}
        return domain, (trial.known[domain.choice], trial.known["frozen"]) if compared else None

    def updated(self, domain: Domain, probabilities: Array) -> Domain:
        """After the updates that it has samples and budget for, given the answers to its latest ones."""
        domain = domain.predicted(probabilities)
        while updates.is_due(domain, RATE):
            domain = self._updated(domain)
        wanted = updates.samples_wanted(domain, RATE, domain.sample[-1].codes.size)
        sample = domain.sample[max(0, len(domain.sample) - wanted) :]
        return replace(domain, sample=sample, unused=min(domain.unused, len(sample)))

    def _updated(self, domain: Domain) -> Domain:
        mix = updates.other_mix(domain)
        target = self._target if mix is None else self._reference and self._reference.for_mix(mix)
        if target is None and domain.choice == "full":
            return updates.on_hold(domain)
        images = _unpacked(domain.sample[-domain.unused :][:STEP])
        view = self._cropped(images) if self._votes > 0 else images
        correction = self._graphs.measure(view, target or self._target).correction
        if not np.isfinite(correction).all():
            return replace(domain, unused=0)
        correction = correction if target else self._graphs.early(correction)
        return updates.averaged(domain, correction, in_full=target is not None, cost=MEASURING_COST)

    def _trial(self, images: Floats) -> _Trial:
        undecided = abs(self._votes) < views.ENOUGH_VOTES
        measured = {
            crops: self._graphs.measure(self._cropped(images) if crops else images, self._target)
            for crops in ((False, True) if undecided else (self._votes > 0,))
        }
        if undecided:
            self._votes += views.vote(measured[False].gaps.sum(0), measured[True].gaps.sum(0))
        full = measured[self._votes > 0]
        trial = _Trial(self._graphs, images, full, full.logits.astype(float), gaps.early(full.gaps[1]))
        trial.passes = len(measured) * MEASURING_COST
        if full.exact and self._votes <= 0:
            trial.known["full"] = trial.logits
        return trial

    def _cropped(self, images: Floats) -> Floats:
        self._draws += 1  # a count is rolled back with a failed call, and a generator would not be
        random = np.random.default_rng([self._seed, self._draws])
        return views.as_in_training(images, lambda bound, shape: random.integers(bound, size=shape))


@dataclass
class _Trial:
    graphs: Graphs
    sample: Floats
    full: Measurement
    logits: Array
    gap: float
    passes: float = 0
    known: dict[str, Array] = field(default_factory=dict)

    @property
    def images(self) -> int:
        return len(self.sample)

    def correction(self, choice: Choice) -> Floats | None:
        full = self.full.correction
        return {"frozen": None, "early": self.graphs.early(full), "full": full}[choice]

    def predicted(self, choice: Choice) -> Array:
        if choice not in self.known:
            self.known[choice] = self.graphs.predict(self.sample, self.correction(choice))[0].astype(float)
            self.passes += 1
        return self.known[choice]

    def overruled(self, verdict: Verdict) -> Verdict:
        return verdict


def _unpacked(sample: tuple[Packed, ...]) -> Floats:
    images = np.empty((len(sample), *sample[0].codes.shape[1:]), np.float32)
    for row, packed in enumerate(sample):
        images[row] = packed.unpacked()[0]
    return images
