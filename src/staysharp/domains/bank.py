"""The domains of a stream: those that are playing, and those that it has left."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from staysharp.domains import BLOCK, LEAST_BLOCK, Array, Values
from staysharp.domains.detection import Detector, Jump, sampling_limit
from staysharp.domains.judge import LABEL_SHIFT, LEAST_GAP, Choice, Evidence, label_shift
from staysharp.domains.mixture import Mixture, fit
from staysharp.domains.signatures import SIZE, distance, log_density
from staysharp.records import record

DOMAINS, LANES = 32, 8
"""How many are remembered by default, and how many may be interleaved."""
HALF_RESTORE = 5.0
"""The distance at which a new domain starts halfway back to the source."""
FIRST_LOOK, WINDOW = 8 * BLOCK, 16 * BLOCK
LONGEST_MEMORY, LONGEST_REVIEW_GAP = 48 * BLOCK, 64 * BLOCK
MOST_SAMPLED = 4 * BLOCK
"""The budget allows no more of one batch to be learned from."""
PRESENT_ODDS = 3.0
"""The logarithm of how much likelier a labelled image is from the present domain than from an earlier one."""
COMMON_SHARE = 0.5
"""Much of what one domain teaches serves the next, so learning starts this far towards the mean of all."""


def restore_share(jump: float) -> float:
    """ABR's balanced λ, with the size of the shift in place of the label flips: d² / (d² + d₀²)."""
    return jump**2 / (jump**2 + HALF_RESTORE**2)


@record("domain")
@dataclass(frozen=True)
class Domain:
    """All that is known of one domain. The predictor needs only `correction`, which is `None` while frozen."""

    correction: Values | None = None
    spread: Array | None = None
    choice: Choice = "frozen"
    evidence: Evidence = field(default_factory=Evidence)
    gap: float = 0.0
    """How far the early layers' variances lay from their targets at the last review."""
    skewed: bool = False
    shares: Array | None = None
    """The class mix that full alignment gives it."""
    residue: float = 0.0
    """The `label_shift` that a collapse leaves even then."""
    learned: Values | None = None
    """What gradient steps have added to the alignment."""
    optimizer: dict[str, Any] | None = None
    measured: float = 0
    """How many images the correction describes."""
    novelty: float = 1.0
    """The λ with which it began."""
    stale: float = 0.0
    """The share of the correction that the next measurement must replace."""
    age: int = 0
    work: float = 0
    """In forward passes of one image."""
    review_at: int = 0
    sample: tuple[Any, ...] = ()
    """Its latest images, of which `unused` have not been learned from."""
    unused: int = 0
    recent: Array | None = None
    """The probabilities that its latest images were given."""
    labelled: tuple[Any, ...] = ()
    """The latest images that have labels, which are `labels`."""
    labels: tuple[int, ...] = ()
    refit: Any = None
    """What those have taught the head, when the correction described `refit_at` images."""
    refit_at: float = 0
    untaught: int = 0
    """How many labels have come since."""

    @property
    def adapted(self) -> bool:
        return self.choice != "frozen" or self.refit is not None

    def given(self, images: Any, count: int) -> Domain:
        """With `count` more samples."""
        unused = min(self.unused + count, max(BLOCK, min(count, MOST_SAMPLED)))
        return replace(self, sample=(*self.sample, images), age=self.age + count, unused=unused)

    def predicted(self, probabilities: Array) -> Domain:
        recent = probabilities if self.recent is None else np.vstack([self.recent, probabilities])
        return replace(self, recent=recent[-min(self.age, BLOCK) :].copy())

    def restored(self, share: float, start: Values | None = None) -> Domain:
        """A new domain that is `share` of the way from this one to the source, or to what `start` has learned."""
        learned = self.learned if self.learned is None else (1 - share) * self.learned
        if start is not None:
            learned = share * start if learned is None else learned + share * start
        return replace(
            self.left(),
            evidence=self.evidence.kept(1 - share),
            learned=learned,
            labelled=(),
            labels=(),
            refit=None,
            measured=(1 - share) * min(self.measured, 2 * BLOCK),
            novelty=share,
            stale=1 - (1 - self.stale) * (1 - share),
            review_at=0 if share > 0.1 or self.choice != "full" else max(0, self.review_at - self.age) // 2,
        )

    def deployed(self, source: Values) -> Values:
        """The correction that predicts. Until it is measured anew, its stale share is the frozen model's `source`."""
        if self.correction is None:
            return source
        return self.correction + self.stale * (source - self.correction) if self.stale else self.correction

    def blended(self, correction: Values, images: int, share: float) -> Domain:
        """With a correction that was measured on these images, which replaces at least the stale share."""
        share = max(share, self.stale)
        blend = correction if share == 1 else self.correction + share * (correction - self.correction)
        return replace(
            self, correction=blend, measured=min(self.measured + images, LONGEST_MEMORY), stale=0.0
        )

    def mix_changed(self) -> bool:
        """Whether its latest predictions show a label shift."""
        if self.recent is None or self.shares is None or len(self.recent) < LEAST_BLOCK:
            return False
        return label_shift(self.recent, self.shares)[0] > LABEL_SHIFT + max(0, self.residue)

    def left(self) -> Domain:
        """Without what holds only while it plays."""
        return replace(self, optimizer=None, age=0, work=0, review_at=0, sample=(), unused=0, recent=None)


@record("bank")
@dataclass(frozen=True)
class Bank:
    """One domain plays, or several if the stream is divided by a `mixture`."""

    playing: tuple[Domain, ...] = (Domain(),)
    remembered: tuple[Domain, ...] = ()
    detector: Detector = field(default_factory=Detector)
    mixture: Mixture | None = None
    window: Array = field(default_factory=lambda: np.empty((0, SIZE)))
    """The latest signatures since the stream as a whole shifted, `age` images ago."""
    age: int = 0
    look_at: int = FIRST_LOOK
    undivided: Values | None = None
    """The correction from before the division."""

    def see(self, values: Array, capacity: int, lanes: int) -> tuple[Bank, Jump | None]:
        """Take the signatures of new samples. It may remember `capacity` domains, and play `lanes` at once."""
        detector, jump = self.detector.see(values)
        window = np.vstack([self.window, values])[-WINDOW:]
        if jump and jump.is_shift:
            assert detector.domain is not None
            bank = self._entering([(detector.domain, jump.images)], capacity)
            # Its age counts the images since the shift, once these are added.
            carried = min(jump.images - len(values), BLOCK if self.mixture is None else 0)
            sample = self.playing[0].sample if carried > 0 else ()
            entered = replace(bank.playing[0], sample=sample, age=carried, unused=carried)
            return Bank(
                (entered,), bank.remembered, detector, None, window[-jump.images :], jump.images
            ), jump
        bank = replace(self, detector=detector, window=window, age=self.age + len(values))
        return bank._divided(capacity, lanes) if bank.age >= bank.look_at else bank, jump

    def owners(self, values: Array) -> list[int]:
        """For signatures from any time, the likeliest place in `playing + remembered`. The present is favoured."""
        routes = np.array(self.mixture.route(values) if self.mixture else [0] * len(values))
        spreads = [self.detector.domain, *(domain.spread for domain in self.remembered)]
        if any(each is None for each in spreads):
            return routes.tolist()
        likelihoods = np.stack([log_density(values, each) for each in spreads if each is not None])
        likelihoods[0] += PRESENT_ODDS
        earlier = likelihoods.argmax(0)
        return np.where(earlier, len(self.playing) + earlier - 1, routes).tolist()

    def _divided(self, capacity: int, lanes: int) -> Bank:
        bank = replace(self, look_at=self.age + min(self.age, LONGEST_REVIEW_GAP))
        values = self.window[len(self.window) % BLOCK :]
        shifted = any(domain.gap > LEAST_GAP for domain in self.playing)
        if not shifted or len(self.playing) >= lanes or len(values) < FIRST_LOOK:
            return bank
        found = fit(values, lanes)
        if found.domains.shape[1] <= len(self.playing):
            return bank
        undivided = self.undivided if self.mixture else self.playing[0].correction
        return replace(
            bank._entering(found.spreads(values), capacity, parts=self.mixture is None),
            mixture=found,
            undivided=undivided,
        )

    def _entering(self, spreads: list[tuple[Array, int]], capacity: int, *, parts: bool = False) -> Bank:
        """Play domains with these spreads and image counts: known ones where they match, or else new ones.

        What holds for a mixture need not for its `parts`, however near they lie, so those start afresh.
        """
        leaving = [d if self.mixture else replace(d, spread=self.detector.domain) for d in self.playing]
        known = [*self.remembered, *([] if parts else leaving)]
        lessons = [
            domain.learned for domain in known if domain.learned is not None and domain.choice == "full"
        ]
        start = COMMON_SHARE * sum(lessons) / len(lessons) if lessons else None
        playing = []
        for spread, images in spreads:
            jump, index = _nearest(spread, known)
            if jump < sampling_limit(max(LEAST_BLOCK, min(images, BLOCK)), WINDOW):
                domain = known.pop(index)
                playing.append(replace(domain.left(), evidence=domain.evidence.kept(0.5), novelty=0.25))
            else:
                jump, index = _nearest(spread, leaving)
                playing.append(
                    replace(
                        leaving[index].restored(1 if parts else restore_share(jump), start), spread=spread
                    )
                )
        kept = [domain.left() for domain in known if domain.spread is not None]
        return replace(self, playing=tuple(playing), remembered=tuple(kept[max(0, len(kept) - capacity) :]))


def _nearest(spread: Array, domains: list[Domain]) -> tuple[float, int]:
    jumps = (np.inf if domain.spread is None else distance(spread, domain.spread) for domain in domains)
    return min(((jump, index) for index, jump in enumerate(jumps)), default=(np.inf, 0))
